// x @ W.T for 4-bit tables in 16-bit integers, which is fast enough to wait on memory.
//
// The table, and each run of 32 inputs, is scaled to +-16383. That errs by 2^-15 of the largest value
// in each, less than rounding a weight to bf16 or fp16 does. fp32 weights keep the generic kernel.

// A vector of codes holds this many runs, each in four lanes.
constexpr int kRuns = kLanes / 4;
// The rows of weights, and the most rows of x, that the registers can take at once.
constexpr int kWeightRows = kLanes / 8, kInputRows = kLanes / 2;

// The inputs that meet one vector of codes, in the order in which unpacking those yields weights.
struct InputBlock {
  int16_t values[4][2 * kLanes];
  float steps[kLanes];
};

// Eight products of this size fit in 32 bits.
constexpr float kIntegerRange = 16383;

bool suits_integers(const OlLayout &layout, int weight_type) {
  const bool is_plain_table = layout.codec == OL_TABLE4 && !layout.zero_point && !layout.column_groups;
  return is_plain_table && weight_type != OL_F32 && layout.group % 32 == 0 && layout.width >= 32 * kRuns;
}

// The last block ends where the runs do. It may overlap the one before, and has zeros for those inputs.
constexpr int64_t first_run(int64_t block, int64_t runs) { return lesser(block * kRuns, runs - kRuns); }

// The blocks are [column, row of x]. Room for the scales of kWeightRows rows follows them.
void prepare_x86_dot(const Dot &job) {
  const OlLayout &layout = job.layout;
  if (!suits_integers(layout, job.weight_type)) return;
  const __m256i evens_then_odds = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                   0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const int64_t runs = layout.width / 32;
  InputBlock *block = reinterpret_cast<InputBlock *>(job.prepared);
  for (int64_t b = 0; b * kRuns < runs; ++b) {
    const int64_t first = first_run(b, runs), overlap = b * kRuns - first;
    for (int64_t i = 0; i < job.m; ++i, ++block) {
      if (overlap) *block = {};
      for (int64_t run = overlap; run < kRuns; ++run) {
        const float *x = job.x + i * layout.width + 32 * (first + run);
        // A peak of NaN or infinity reaches the result through the step.
        const float peak = bit_cast<float>(peak_bits(x, 32));
        uint16_t integers[32];
        for (int j = 0; j < 32; j += kLanes) {
          store(integers + j,
                narrow(round_to_integer(load<F>(x + j) / divisor(peak) * kIntegerRange) & 0xFFFFu));
        }
        for (int part = 0; part < 2; ++part) {
          const __m256i quarters = _mm256_shuffle_epi8(load<__m256i>(integers + 16 * part), evens_then_odds);
          const __m256i sorted = _mm256_permute4x64_epi64(quarters, 0xD8);
          store(block->values[part] + 8 * run, _mm256_castsi256_si128(sorted));
          store(block->values[2 + part] + 8 * run, _mm256_extracti128_si256(sorted, 1));
        }
        store(block->steps + 4 * run, _mm_set1_ps(peak * (layout.largest / kIntegerRange / kIntegerRange)));
      }
    }
  }
}

// The low and the high bytes of the integer table, once for each run.
struct BytePlanes {
  uint8_t low[sizeof(I)], high[sizeof(I)];
};

// The scales of kRuns runs, each in its four lanes. They are bf16 if `Direct`, and otherwise floats.
template <bool Direct>
OL_INLINE F load_run_scales(const uint8_t *scales, int64_t first) {
  const U runs = lane_numbers() >> 2;
  if constexpr (Direct) {
    typedef int64_t Wide __attribute__((vector_size(sizeof(I))));
    const I all = kRuns == 2 ? I{} + load<int32_t>(scales + 2 * first)
                             : (I)(Wide{} + load<int64_t>(scales + 2 * first));
    return (F)shuffle_bytes(all, (I)(runs * 0x02020000u + 0x0100FFFFu));
  }
  const F table[2] = {load<F>(scales + 4 * first)};
  return lookup(table, runs);
}

// kWeightRows rows of weights against `M` rows of x, from `first` on.
template <int M, bool Direct, bool Vnni>
void integer_dot_rows(const Dot &job, const BytePlanes &planes, const uint8_t *const *rows,
                      const uint8_t *const *scales, int64_t first, float *const *out) {
  const int64_t runs = job.layout.width / 32, m = job.m;
  const InputBlock *inputs = reinterpret_cast<const InputBlock *>(job.prepared) + first;
  const I low = load<I>(planes.low), high = load<I>(planes.high);
  F sums[kWeightRows][M] = {};
  for (int64_t b = 0; b * kRuns < runs; ++b, inputs += m) {
    const int64_t run = first_run(b, runs);
    I weights[kWeightRows][4];
    F scale[kWeightRows];
    OL_UNROLL
    for (int r = 0; r < kWeightRows; ++r) {
      prefetch(rows[r], 16 * run + kPrefetchBytes);
      scale[r] = load_run_scales<Direct>(scales[r], run);
      const U codes = load<U>(rows[r] + 16 * run);
      OL_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const I index = (I)((codes >> 4 * odd) & 0x0F0F0F0Fu);
        const I lows = shuffle_bytes(low, index), highs = shuffle_bytes(high, index);
        weights[r][2 * odd] = zip_first_bytes(lows, highs);
        weights[r][2 * odd + 1] = zip_last_bytes(lows, highs);
      }
    }
    OL_UNROLL
    for (int i = 0; i < M; ++i) {
      I totals[kWeightRows] = {};
      OL_UNROLL
      for (int v = 0; v < 4; ++v) {
        const I values = load<I>(inputs[i].values[v]);
        OL_UNROLL
        for (int r = 0; r < kWeightRows; ++r) totals[r] = add_pairs<Vnni>(totals[r], weights[r][v], values);
      }
      OL_UNROLL
      for (int r = 0; r < kWeightRows; ++r) {
        const F total = __builtin_convertvector(totals[r], F) * load<F>(inputs[i].steps);
        sums[r][i] = multiply_add(total, scale[r], sums[r][i]);
      }
    }
  }
  OL_UNROLL
  for (int r = 0; r < kWeightRows; ++r) {
    OL_UNROLL
    for (int i = 0; i < M; ++i) out[r][(first + i) * kSumsStride] = sum_lanes(sums[r][i]);
  }
}

template <bool Direct, bool Vnni>
void integer_dot(const Dot &job, Range wanted, float *sums) {
  const OlLayout &layout = job.layout;
  BytePlanes planes;
  for (unsigned i = 0; i < sizeof(I); ++i) {
    const float value = layout.values[i % 16] / layout.largest * kIntegerRange;
    const uint16_t integer = uint16_t(int(value < 0 ? value - 0.5f : value + 0.5f));
    planes.low[i] = uint8_t(integer);
    planes.high[i] = uint8_t(integer >> 8);
  }
  const int64_t runs = layout.width / 32, apart = ceil_div(wanted.size(), kWeightRows);
  float *spare = reinterpret_cast<float *>(job.prepared + ceil_div(runs, kRuns) * job.m * sizeof(InputBlock));
  for (int64_t turn = 0; turn < apart; ++turn) {
    // Rows that lie far apart give the memory several streams to fetch. An odd last one is done twice.
    const uint8_t *rows[kWeightRows], *scales[kWeightRows];
    float *out[kWeightRows];
    for (int r = 0; r < kWeightRows; ++r) {
      const int64_t index = turn + r * apart < wanted.size() ? turn + r * apart : turn;
      rows[r] = job.packed + (wanted.begin + index) * layout.row_bytes, out[r] = sums + index;
      scales[r] = Direct ? rows[r] + layout.code_bytes : reinterpret_cast<uint8_t *>(spare + r * runs);
      for (int64_t run = 0, group = 0; !Direct && run < runs; ++group) {
        const float scale = read_scale(layout, rows[r], group);
        for (const int64_t stop = lesser(runs, run + layout.group / 32); run < stop; ++run)
          spare[r * runs + run] = scale;
      }
      for (int64_t byte = layout.code_bytes; byte < layout.row_bytes + 63; byte += 64) {
        prefetch(rows[r], byte + kPrefetchBytes);
      }
    }
    for (int64_t i = 0; i < job.m; i += kInputRows) {
      with_count<kInputRows>(job.m - i, [&](auto count) {
        integer_dot_rows<decltype(count)::value, Direct, Vnni>(job, planes, rows, scales, i, out);
      });
    }
  }
  for (int64_t index = 0; index < wanted.size() && 32 * runs < layout.width; ++index) {
    const uint8_t *row = job.packed + (wanted.begin + index) * layout.row_bytes;
    for (int64_t i = 0; i < job.m; ++i) {
      sums[i * kSumsStride + index] += dot_tail(layout, row, job.x + i * layout.width, 32 * runs);
    }
  }
}

int x86_dot_limit(const OlLayout &layout, int weight_type) {
  return suits_integers(layout, weight_type) ? 16 : dot_limit(layout, weight_type);
}

void x86_dot(const Dot &job, Range rows, float *sums) {
  if (!suits_integers(job.layout, job.weight_type)) return dot(job, rows, sums);
  const bool direct = job.layout.group == 32 && job.layout.scale_type == OL_BF16;
  if (has_vnni()) return (direct ? integer_dot<true, true> : integer_dot<false, true>)(job, rows, sums);
  (direct ? integer_dot<true, false> : integer_dot<false, false>)(job, rows, sums);
}
