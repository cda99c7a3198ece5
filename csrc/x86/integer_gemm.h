// bf16 times bf16 in 16-bit integers, of which an instruction multiplies twice as many as it does floats.
//
// Within a tile, each row of the left and each column of the right is scaled to the same length, and rounded.
// No sum of products can exceed the product of the lengths, so none overflows. The error is about 2e-4 of a
// typical result, a tenth of what rounding that to bf16 adds.
//
// A lane holds a pair: two neighbours along the depth, first as bf16 and then as integers.

constexpr float kLength = 32700;
constexpr int kRowPairs = kTileDepth / 2, kStripPairs = (kRowPairs + 1) * kStrip,
              kStagedRows = kLanes / kPairRows * kPairRows;

OL_INLINE F first_of(U pairs) { return (F)(pairs << 16); }

OL_INLINE F second_of(U pairs) { return (F)(pairs & 0xFFFF0000u); }

// Lane by lane, the sum of squares of `count` vectors of pairs, each multiplied by `boost` if `Boosted`.
template <bool Boosted>
OL_INLINE F sum_squares(const uint32_t *pairs, int64_t count, int64_t stride, F boost) {
  F firsts = {}, seconds = {};
  for (int64_t v = 0; v < count; ++v, pairs += stride) {
    F first = first_of(load<U>(pairs)), second = second_of(load<U>(pairs));
    if constexpr (Boosted) first *= boost, second *= boost;
    firsts = multiply_add(first, first, firsts);
    seconds = multiply_add(second, second, seconds);
  }
  return firsts + seconds;
}

// What brings each of kLanes vectors to kLength. `squares(boosted, boost)` gives their squared lengths.
// A NaN or an infinity gives a factor whose inverse is not finite, and so reaches the results.
template <class Squares>
OL_INLINE F find_factors(Squares squares) {
  const F one = splat(1), least = splat(0x1p-60f);
  F total = squares(Constant<false>{}, one);
  // Squares span more than a float can hold.
  const F boost = total < least ? splat(0x1p80f) : total > 0x1p120f ? splat(0x1p-80f) : one;
  if (largest((boost != one) & 1)) total = squares(Constant<true>{}, boost);
  return kLength / square_root(total < least ? least : total) * boost;
}

OL_INLINE void round_pairs(uint32_t *pairs, int64_t count, int64_t stride, F factor) {
  // Adding this leaves the nearest integer in the low bits.
  const F shift = splat(12582912.0f);
  for (int64_t v = 0; v < count; ++v, pairs += stride) {
    const U given = load<U>(pairs);
    store(pairs, ((U)multiply_add(first_of(given), factor, shift) & 0xFFFFu) |
                     (U)multiply_add(second_of(given), factor, shift) << 16);
  }
}

// Turns up to kLanes staged rows of `depth` values into integers, and returns what a 1 stands for in each.
F round_rows(uint32_t *staged, int64_t rows, int64_t depth) {
  const int64_t vectors = ceil_div(depth, 2 * kLanes);
  for (int64_t i = 0; i < rows && depth % (2 * kLanes); ++i) {
    memset(reinterpret_cast<uint8_t *>(staged + i * kRowPairs) + 2 * depth, 0,
           4 * vectors * kLanes - 2 * depth);
  }
  const F factors = find_factors([&](auto boosted, F boost) {
    F parts[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      parts[i] = i < rows ? sum_squares<decltype(boosted)::value>(staged + i * kRowPairs, vectors, kLanes,
                                                                  splat(boost[i]))
                          : splat(1);
    }
    transpose(parts);
    OL_UNROLL
    for (int lane = 1; lane < kLanes; ++lane) parts[0] += parts[lane];
    return parts[0];
  });
  for (int64_t i = 0; i < rows; ++i) round_pairs(staged + i * kRowPairs, vectors, kLanes, splat(factors[i]));
  return 1 / factors;
}

// The tile is W[columns, depths].T.
void fill_pairs_transposed(const Gemm &job, Decoder decoder, Range depths, uint32_t *staged, uint32_t *tile,
                           float *steps) {
  for (int64_t j = 0; j < job.columns.size(); j += kLanes) {
    const int64_t rows = lesser(kLanes, job.columns.size() - j);
    for (int64_t i = 0; i < rows; ++i) {
      stage_row(job, decoder, job.columns.begin + j + i, depths, staged + i * kRowPairs);
    }
    store(steps + j, round_rows(staged, rows, depths.size()));
    transpose_into(staged, 4 * kRowPairs, ceil_div(depths.size(), 2),
                   tile + j / kStrip * kStripPairs + j % kStrip);
  }
}

// The tile is W[depths, columns].
void fill_pairs(const Gemm &job, Decoder decoder, Range depths, uint32_t *staged, uint32_t *tile,
                float *steps) {
  const int64_t count = job.columns.size(), pairs = ceil_div(depths.size(), 2);
  uint8_t *even = reinterpret_cast<uint8_t *>(staged), *odd = even + 4 * kTileColumns;
  store(even + 2 * count, H{});
  store(odd + 2 * count, H{});
  for (int64_t p = 0, k = depths.begin; p < pairs; ++p, k += 2) {
    stage_row(job, decoder, k, job.columns, even);
    if (k + 1 < depths.end) stage_row(job, decoder, k + 1, job.columns, odd);
    else memset(odd, 0, 2 * count);
    for (int64_t j = 0; j < count; j += kLanes) {
      store(tile + j / kStrip * kStripPairs + p * kStrip + j % kStrip,
            widen(load<H>(even + 2 * j)) | widen(load<H>(odd + 2 * j)) << 16);
    }
  }
  for (int64_t j = 0; j < count; j += kLanes) {
    uint32_t *columns = tile + j / kStrip * kStripPairs + j % kStrip;
    const F factors = find_factors([&](auto boosted, F boost) {
      return sum_squares<decltype(boosted)::value>(columns, pairs, kStrip, boost);
    });
    round_pairs(columns, pairs, kStrip, factors);
    store(steps + j, 1 / factors);
  }
}

// As copy_left, for kLanes rows of a transposed matrix.
void turn_left(const OlMatrix &left, int64_t first, Range depths, uint32_t *staged) {
  const auto column = [&](int64_t k) {
    return k < depths.end ? widen(load<H>(left.data + k * left.stride + 2 * first)) : U{};
  };
  for (int64_t k = depths.begin; k < depths.end; k += 2 * kLanes, staged += kLanes) {
    F block[kLanes];
    OL_UNROLL
    for (int p = 0; p < kLanes; ++p) block[p] = (F)(column(k + 2 * p) | column(k + 2 * p + 1) << 16);
    transpose(block);
    OL_UNROLL
    for (int i = 0; i < kLanes; ++i) store(staged + i * kRowPairs, block[i]);
  }
}

// As multiply_block. Each result is multiplied by the steps of its row and its column.
// It starts on a cache line, since where the linker happens to put its loop changes its speed by 5%.
template <int Rows, int Vectors, bool Vnni>
__attribute__((noinline, aligned(64))) void multiply_pairs(const uint32_t *x, const float *x_steps,
                                                           const uint32_t *strip, const float *steps,
                                                           int64_t pairs, float *out, bool add) {
  I sums[Rows][Vectors] = {};
  prefetch_sums<Rows, Vectors>(out);
  // GCC spills or copies the sums of an unrolled loop.
  OL_UNROLL_BY(1)
  for (int64_t p = 0; p < pairs; ++p) {
    I weights[Vectors];
    OL_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = load<I>(strip + p * kStrip + v * kLanes);
    OL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const I input = I{} + load<int32_t>(x + i * kRowPairs + p);
      OL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] = add_pairs<Vnni>(sums[i][v], input, weights[v]);
    }
  }
  OL_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float *target = out + i * kSumsStride + v * kLanes;
      const F sum = __builtin_convertvector(sums[i][v], F) * load<F>(steps + v * kLanes);
      store(target, multiply_add(sum, splat(x_steps[i]), add ? load<F>(target) : F{}));
    }
  }
}

template <bool Vnni>
void integer_gemm(const Gemm &job, float *scratch) {
  const OlTerm &term = job.term;
  uint32_t *tile = reinterpret_cast<uint32_t *>(scratch), *staged = tile + (kRowPairs + 1) * kTileColumns;
  float steps[kTileColumns], x_steps[kLanes];
  const Decoder decoder = find_decoder(job.layout.codec, OL_BF16, OL_BF16);
  for (int64_t k = 0, step = tile_depth(term.depth); k < term.depth; k += step) {
    const Range depths = {k, lesser(k + step, term.depth)};
    (term.right.transposed ? fill_pairs_transposed : fill_pairs)(job, decoder, depths, staged, tile, steps);
    for (int64_t first = job.rows.begin; first < job.rows.end; first += kStagedRows) {
      const Range rows = {first, lesser(first + kStagedRows, job.rows.end)};
      if (term.left.transposed && first + kLanes <= job.rows.end) turn_left(term.left, first, depths, staged);
      else copy_left<uint16_t>(term.left, rows, depths, reinterpret_cast<uint8_t *>(staged));
      store(x_steps, round_rows(staged, rows.size(), depths.size()) * float(term.scale));
      for (int64_t j = 0; j < job.columns.size(); j += kStrip) {
        for (int64_t i = 0; i < rows.size(); i += kPairRows) {
          with_count<kPairRows>(rows.size() - i, [&](auto height) {
            with_count<kStripVectors>(ceil_div(job.columns.size() - j, kLanes), [&](auto vectors) {
              multiply_pairs<decltype(height)::value, decltype(vectors)::value, Vnni>(
                  staged + i * kRowPairs, x_steps + i, tile + j / kStrip * kStripPairs, steps + j,
                  ceil_div(depths.size(), 2), job.sums + (first - job.rows.begin + i) * kSumsStride + j,
                  job.add || k > 0);
            });
          });
        }
      }
    }
  }
}

void x86_gemm(const Gemm &job, float *scratch) {
  (!is_all_bf16(job.term) ? gemm : has_vnni() ? integer_gemm<true> : integer_gemm<false>)(job, scratch);
}
