// x @ W.T for 4-bit tables and int8 in 16-bit integers, which is fast enough to wait on memory.
//
// The table, and each run of 32 inputs, is scaled to +-16383. That errs by 2^-15 of the largest value
// in each, less than rounding a weight to bf16 or fp16 does. fp32 weights keep the generic kernel.
//
// Zero points stay out of the loop. Each is applied once, to the sum of its group's inputs.

// The rows of weights, and the most rows of x, that the registers can take at once.
constexpr int kWeightRows = kLanes / 8, kInputRows = kLanes / 2;

// More rows of x than this go to tiles.
constexpr int kIntegerDotRows = 16;

// Eight products of this size fit in 32 bits.
constexpr float kIntegerRange = 16383;

// How the loop reads a row. `Span` columns share a scale, which is bf16 in the row itself if `Direct`.
template <int Bits, int Span, bool Direct = false>
struct Walk {
  static constexpr int kBits = Bits, kSpan = Span;
  static constexpr bool kDirect = Direct;
  // A vector of codes holds this many runs, each in `Bits` lanes, and unpacks to this many of weights.
  static constexpr int kRuns = kLanes / Bits, kVectors = 16 / Bits;

  // The inputs that meet one vector of codes, in the order in which unpacking those yields weights.
  struct InputBlock {
    int16_t values[kVectors][2 * kLanes];
    float steps[kLanes];
  };

  // The last block ends where the runs do. It may overlap the one before, and has zeros for those inputs.
  static constexpr int64_t first_run(int64_t block, int64_t runs) {
    return lesser(block * kRuns, runs - kRuns);
  }
};

constexpr bool has_whole_runs(const OlLayout &layout) {
  return layout.group % 32 == 0 || layout.group == layout.width;
}

bool suits_integers(const OlLayout &layout, int weight_type) {
  if (layout.column_groups || weight_type == OL_F32 || layout.width < 8 * kLanes) return false;
  if (layout.codec == OL_INT8) return has_whole_runs(layout);
  return layout.codec == OL_TABLE4 && (has_whole_runs(layout) || layout.group % 16 == 0);
}

template <class Body>
OL_INLINE void with_walk(const OlLayout &layout, Body body) {
  if (layout.codec == OL_INT8) return body(Walk<8, 32>{});
  if (!has_whole_runs(layout)) return body(Walk<4, 16>{});
  if (layout.group == 32 && layout.scale_type == OL_BF16 && !layout.zero_point) {
    return body(Walk<4, 32, true>{});
  }
  body(Walk<4, 32>{});
}

// The parts of `Dot::prepared`.
template <class W>
struct DotMemory {
  const int64_t runs, spans, groups;
  // The floats between rows of the arrays below, which leave room for a vector to overrun.
  const int64_t stride;
  // [column, row of x]
  typename W::InputBlock *const blocks;
  // For each of the kWeightRows rows at hand. Where a group is one span, the last two are the same.
  float *const offsets, *const group_scales, *const span_scales;
  // For each row of x, the sum of the inputs of each group.
  float *const group_sums;

  explicit DotMemory(const Dot &job)
      : runs(job.layout.width / 32),
        spans(32 * runs / W::kSpan),
        groups(ceil_div(32 * runs, job.layout.group)),
        stride((ceil_div(spans, kLanes) + 1) * kLanes),
        blocks(reinterpret_cast<typename W::InputBlock *>(job.prepared)),
        offsets(reinterpret_cast<float *>(blocks + ceil_div(runs, W::kRuns) * job.m)),
        group_scales(offsets + kWeightRows * stride),
        span_scales(job.layout.group == W::kSpan ? group_scales : group_scales + kWeightRows * stride),
        group_sums(span_scales + kWeightRows * stride) {}
};

// Rounds 32 inputs to integers, of which kIntegerRange stands for `reach`.
OL_INLINE void round_run(const float *x, float reach, uint16_t *integers) {
  for (int j = 0; j < 32; j += kLanes) {
    store(integers + j, narrow(round_to_integer(load<F>(x + j) / divisor(reach) * kIntegerRange) & 0xFFFFu));
  }
}

// Puts 32 inputs where unpack_weights puts the weights of run `run`.
template <class W>
OL_INLINE void place_run(const float *x, float unit, int64_t run, typename W::InputBlock *block) {
  const __m256i evens_then_odds = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                   0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  uint16_t integers[32];
  // A peak of NaN or infinity reaches the result through the step.
  const float peak = bit_cast<float>(peak_bits(x, 32)), step = peak * unit;
  round_run(x, peak, integers);
  for (int part = 0; part < 2; ++part) {
    const __m256i sixteen = W::kSpan == 32 ? load<__m256i>(integers + 16 * part)
                                           : _mm256_setr_m128i(load<__m128i>(integers + 8 * part),
                                                               load<__m128i>(integers + 8 * part + 16));
    const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(sixteen, evens_then_odds), 0xD8);
    const int vector = W::kBits == 4 ? part : 0;
    const int64_t place = W::kBits == 4 ? 8 * run : 16 * run + 8 * part;
    store(block->values[vector] + place, _mm256_castsi256_si128(sorted));
    store(block->values[vector + W::kVectors / 2] + place, _mm256_extracti128_si256(sorted, 1));
  }
  for (int lane = 0; lane < W::kBits; ++lane) block->steps[W::kBits * run + lane] = step;
}

// Columns past the last run are left to dot_tail.
template <class W>
void sum_groups(const Dot &job, const DotMemory<W> &memory) {
  const OlLayout &layout = job.layout;
  memset(memory.group_sums, 0, 4 * job.m * memory.stride);
  for (int64_t i = 0; i < job.m; ++i) {
    const float *x = job.x + i * layout.width;
    for (int64_t group = 0, column = 0; group < memory.groups; ++group) {
      const int64_t stop = lesser(32 * memory.runs, column + layout.group);
      F sum = {};
      for (; column < stop; column += kLanes) sum += load<F>(x + column);
      memory.group_sums[i * memory.stride + group] = add_lanes(sum);
    }
  }
}

template <class W>
void prepare_integer_dot(const Dot &job) {
  const OlLayout &layout = job.layout;
  const DotMemory<W> memory(job);
  const float weight_step = W::kBits == 4 ? layout.largest / kIntegerRange : 1.0f / 256;
  typename W::InputBlock *block = memory.blocks;
  for (int64_t b = 0; b * W::kRuns < memory.runs; ++b) {
    const int64_t first = W::first_run(b, memory.runs), overlap = b * W::kRuns - first;
    for (int64_t i = 0; i < job.m; ++i, ++block) {
      if (overlap) *block = {};
      for (int64_t run = overlap; run < W::kRuns; ++run) {
        place_run<W>(job.x + i * layout.width + 32 * (first + run), weight_step / kIntegerRange, run, block);
      }
    }
  }
  if (layout.zero_point) sum_groups(job, memory);
}

// The low and the high bytes of the integer table, once for each run.
struct BytePlanes {
  uint8_t low[sizeof(I)], high[sizeof(I)];
};

BytePlanes table_planes(const OlLayout &layout) {
  BytePlanes planes;
  for (unsigned i = 0; i < sizeof(I); ++i) {
    const float value = layout.values[i % 16] / layout.largest * kIntegerRange;
    const uint16_t integer = uint16_t(int(value < 0 ? value - 0.5f : value + 0.5f));
    planes.low[i] = uint8_t(integer);
    planes.high[i] = uint8_t(integer >> 8);
  }
  return planes;
}

// Fills `spans` values with `each` copies of one scale after another.
OL_INLINE void repeat_scales(const float *scales, int64_t each, int64_t spans, float *out) {
  for (int64_t first = 0; first < spans; first += each, ++scales) {
    store(out + first, splat(*scales));
    for (int64_t more = kLanes; more < each && first + more < spans; more += kLanes) {
      store(out + first + more, splat(*scales));
    }
  }
}

// The scales of one vector of codes, from run `first` on, each in the lanes that sum its columns.
template <class W>
OL_INLINE F load_lane_scales(const uint8_t *scales, int64_t first) {
  const U spans = lane_numbers() / unsigned{W::kBits * W::kSpan / 32};
  if constexpr (W::kDirect) {
    typedef int64_t Wide __attribute__((vector_size(sizeof(I))));
    const I all = W::kRuns == 2 ? I{} + load<int32_t>(scales + 2 * first)
                                : (I)(Wide{} + load<int64_t>(scales + 2 * first));
    return (F)shuffle_bytes(all, (I)(spans * 0x02020000u + 0x0100FFFFu));
  }
  const uint8_t *own = scales + 4 * first * (32 / W::kSpan);
  if constexpr (W::kRuns == 1) return splat(load<float>(own));
  return pick_lanes(load<F>(own), spans);
}

template <class W>
OL_INLINE void unpack_weights(U codes, I low, I high, I *weights) {
  if constexpr (W::kBits == 8) {
    // Each is 256 times its code. A lane sums only four such products.
    weights[0] = (I)(codes << 8 & 0xFF00FF00u);
    weights[1] = (I)(codes & 0xFF00FF00u);
  } else {
    // Zipping would otherwise bring both halves of a run into each lane.
    if constexpr (W::kSpan == 16) codes = swap_middle_lanes(codes);
    OL_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const I index = (I)((codes >> 4 * odd) & 0x0F0F0F0Fu);
      const I lows = shuffle_bytes(low, index), highs = shuffle_bytes(high, index);
      weights[2 * odd] = zip_first_bytes(lows, highs);
      weights[2 * odd + 1] = zip_last_bytes(lows, highs);
    }
  }
}

// The kWeightRows rows of weights at hand.
struct WeightRows {
  const uint8_t *codes[kWeightRows], *scales[kWeightRows];
  // Prefetching starts this many bytes into a row, and moves on by `pace` with each vector of codes.
  int64_t ahead, pace;
};

// The rows of weights against `M` of the `m` rows of x. The lanes of `out` are still to be added up.
template <class W, int M, bool Vnni>
OL_NOINLINE void integer_dot_rows(const WeightRows &rows, const BytePlanes &planes, int64_t runs,
                                  const typename W::InputBlock *inputs, int64_t m, F (*out)[kWeightRows]) {
  const I low = load<I>(planes.low), high = load<I>(planes.high);
  F sums[M][kWeightRows] = {};
  for (int64_t b = 0, ahead = rows.ahead; b * W::kRuns < runs; ++b, inputs += m, ahead += rows.pace) {
    const int64_t run = W::first_run(b, runs);
    I weights[kWeightRows][W::kVectors];
    F scale[kWeightRows];
    OL_UNROLL
    for (int r = 0; r < kWeightRows; ++r) {
      // With its share of the scales, a vector as long as a cache line can touch two.
      OL_UNROLL
      for (int half = 0; half < kLanes / 8; ++half) prefetch(rows.codes[r], ahead + 32 * half);
      scale[r] = load_lane_scales<W>(rows.scales[r], run);
      unpack_weights<W>(load<U>(rows.codes[r] + 4 * W::kBits * run), low, high, weights[r]);
    }
    OL_UNROLL
    for (int i = 0; i < M; ++i) {
      I totals[kWeightRows];
      OL_UNROLL
      for (int v = 0; v < W::kVectors; ++v) {
        const I values = load<I>(inputs[i].values[v]);
        OL_UNROLL
        for (int r = 0; r < kWeightRows; ++r) {
          totals[r] =
              v ? add_pairs<Vnni>(totals[r], weights[r][v], values) : multiply_pairs(weights[r][v], values);
        }
      }
      OL_UNROLL
      for (int r = 0; r < kWeightRows; ++r) {
        const F total = __builtin_convertvector(totals[r], F) * load<F>(inputs[i].steps);
        sums[i][r] = multiply_add(total, scale[r], sums[i][r]);
      }
    }
  }
  OL_UNROLL
  for (int i = 0; i < M; ++i) {
    OL_UNROLL
    for (int r = 0; r < kWeightRows; ++r) out[i][r] = sums[i][r];
  }
}

// Where the loop will find the scales of `row`, which is number `r` of those at hand.
template <class W>
OL_INLINE const uint8_t *stage_scales(const OlLayout &layout, const DotMemory<W> &memory, const uint8_t *row,
                                      const uint8_t *end, int r) {
  if constexpr (W::kDirect) return row + layout.code_bytes;
  float *by_group = memory.group_scales + r * memory.stride;
  float *by_span = memory.span_scales + r * memory.stride;
  find_stager(layout)(layout, row, end, memory.groups, by_group, memory.offsets + r * memory.stride);
  if (by_span != by_group) repeat_scales(by_group, ceil_div(layout.group, W::kSpan), memory.spans, by_span);
  return reinterpret_cast<const uint8_t *>(by_span);
}

// The result for row `i` of x and `row`, from what integer_dot_rows gave.
template <class W>
OL_INLINE float finish_sum(const Dot &job, const DotMemory<W> &memory, const uint8_t *row, int r, int64_t i,
                           F sum) {
  const OlLayout &layout = job.layout;
  if (layout.zero_point) {
    const float *offsets = memory.offsets + r * memory.stride;
    sum -= sum_offsets(offsets, memory.group_sums + i * memory.stride, memory.groups);
  }
  const float total = add_lanes(sum) * row_factor(layout, row);
  if (32 * memory.runs == layout.width) return total;
  return total + dot_tail(layout, row, job.x + i * layout.width, 32 * memory.runs);
}

template <class W, bool Vnni>
void integer_dot(const Dot &job, Range wanted, float *sums) {
  const OlLayout &layout = job.layout;
  const DotMemory<W> memory(job);
  const BytePlanes planes = W::kBits == 4 ? table_planes(layout) : BytePlanes{};
  const uint8_t *end = job.packed + wanted.end * layout.row_bytes;
  const int64_t apart = ceil_div(wanted.size(), kWeightRows);
  WeightRows rows;
  // A row's scales come last but are needed first, so prefetching stays more than a row ahead.
  rows.ahead = layout.row_bytes + kPrefetchBytes;
  rows.pace = ceil_div(layout.row_bytes, ceil_div(memory.runs, W::kRuns));
  for (int64_t turn = 0; turn < apart; ++turn) {
    // Rows that lie far apart give the memory several streams to fetch. An odd last one is done twice.
    int64_t indices[kWeightRows];
    for (int r = 0; r < kWeightRows; ++r) {
      indices[r] = turn + r * apart < wanted.size() ? turn + r * apart : turn;
      rows.codes[r] = job.packed + (wanted.begin + indices[r]) * layout.row_bytes;
      rows.scales[r] = stage_scales(layout, memory, rows.codes[r], end, r);
    }
    F found[kIntegerDotRows][kWeightRows];
    for (int64_t i = 0; i < job.m; i += kInputRows) {
      with_count<kInputRows>(job.m - i, [&](auto count) {
        integer_dot_rows<W, decltype(count)::value, Vnni>(rows, planes, memory.runs, memory.blocks + i, job.m,
                                                          found + i);
      });
    }
    for (int64_t i = 0; i < job.m; ++i) {
      for (int r = 0; r < kWeightRows; ++r) {
        sums[i * kSumsStride + indices[r]] = finish_sum(job, memory, rows.codes[r], r, i, found[i][r]);
      }
    }
  }
}
