// x @ W.T for GGUF's blocks in 16-bit integers, 32 weights at a time.
//
// The inputs of each block are scaled to +-32767. That errs by 2^-16 of their largest, less than rounding a
// weight to bf16 or fp16 does. The minimums stay out of the loop: each meets the sum of its inputs.

typedef int16_t Shorts __attribute__((vector_size(32)));

// The inputs that meet one block. Of each 32 come first the even ones, and then the odd.
template <class T>
struct BlockInputs {
  int16_t values[T::kWeights];
  float sums[T::kScales], step;
  // With this, no load of the next block's values crosses a cache line.
  float padding[7 - T::kScales % 8];
};

template <class T>
void prepare_block_dot(const Dot &job) {
  static_assert(sizeof(BlockInputs<T>) <= 4 * T::kWeights);
  BlockInputs<T> *out = reinterpret_cast<BlockInputs<T> *>(job.prepared);
  for (const float *x = job.x; x < job.x + job.m * job.layout.width; x += T::kWeights, ++out) {
    I top = {};
    for (int k = 0; k < T::kWeights; k += kLanes) top = greater(top, magnitude_bits(load<F>(x + k)));
    // A NaN or an infinity gives a step that is not finite, and so reaches the results.
    const float peak = bit_cast<float>(largest(top)), reach = peak < 0x1p-100f ? 0x1p-100f : peak;
    out->step = reach / 32767;
    for (int first = 0; first < T::kWeights; first += 32) {
      int32_t whole[32];
      for (int k = 0; k < 32; k += kLanes) {
        store(whole + k, round_to_integer(load<F>(x + first + k) * (32767 / reach)));
      }
      for (int k = 0; k < 16; ++k) {
        out->values[first + k] = int16_t(whole[2 * k]);
        out->values[first + 16 + k] = int16_t(whole[2 * k + 1]);
      }
      // Of the rounded inputs, so that their errors cancel as the codes and the minimums do.
      for (int part = 0; part < 32; part += T::kSpan) {
        int32_t sum = 0;
        for (int k = 0; k < T::kSpan; ++k) sum += int16_t(whole[part + k]);
        out->sums[(first + part) / T::kSpan] = float(sum);
      }
    }
  }
}

// The scales of the 32 weights from `first` on, for the lanes that their products end in.
template <class T>
OL_INLINE __m256 lane_scales(const BlockScales &own, int first) {
  const float *scales = own.scales + first / T::kSpan;
  if constexpr (T::kSpan == 32) return _mm256_set1_ps(scales[0]);
  return _mm256_blend_ps(_mm256_set1_ps(scales[0]), _mm256_set1_ps(scales[1]), 0xF0);
}

// What the minimums of a block add to each lane.
template <class T>
OL_INLINE __m256 from_minimums(const BlockScales &own, const BlockInputs<T> &x) {
  const float *minimums = T::kHasMinimums ? own.minimums : own.scales;
  const float factor = T::kHasMinimums ? -1 : -T::kZero;
  __m256 total = {};
  if constexpr (T::kSigned) return total;
  if constexpr (T::kScales == 1) return _mm256_set1_ps(factor / 8 * minimums[0]) * _mm256_set1_ps(x.sums[0]);
  OL_UNROLL
  for (int s = 0; s + 8 <= T::kScales; s += 8) total += load<__m256>(minimums + s) * load<__m256>(x.sums + s);
  return total * factor;
}

// One row of weights against `M` rows of x, whose inputs are `count` blocks apart.
template <class T, int M>
void block_dot_row(const uint8_t *row, const int8_t *table, const BlockInputs<T> *x, int64_t count, float *out) {
  __m256 totals[M] = {};
  for (const BlockInputs<T> *end = x + count; x < end; ++x, row += T::kSize) {
    OL_UNROLL
    for (int line = 0; line < T::kSize; line += 64) prefetch(row, kPrefetchBytes + line);
    BlockScales own;
    T::read(row, own);
    // Otherwise each scale is shuffled out of a register, where a load would cost nothing.
    if constexpr (T::kScales > 1) asm("" : "+m"(own.scales));
    __m256 sums[M];
    OL_UNROLL
    for (int i = 0; i < M; ++i) sums[i] = from_minimums<T>(own, x[i * count]);
    OL_UNROLL
    for (int first = 0; first < T::kWeights; first += 32) {
      const Pairs codes = (Pairs)T::codes(row, first, table);
      const __m256i even = T::kSigned ? (__m256i)((Shorts)(codes << 8) >> 8) : (__m256i)(codes & 0xFF);
      const __m256i odd = T::kSigned ? (__m256i)((Shorts)codes >> 8) : (__m256i)(codes >> 8);
      const __m256 scales = lane_scales<T>(own, first);
      OL_UNROLL
      for (int i = 0; i < M; ++i) {
        const int16_t *inputs = x[i * count].values + first;
        const __m256i products = _mm256_add_epi32(_mm256_madd_epi16(even, load<__m256i>(inputs)),
                                                  _mm256_madd_epi16(odd, load<__m256i>(inputs + 16)));
        sums[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scales, sums[i]);
      }
    }
    OL_UNROLL
    for (int i = 0; i < M; ++i) totals[i] = _mm256_fmadd_ps(sums[i], _mm256_set1_ps(x[i * count].step), totals[i]);
  }
  OL_UNROLL
  for (int i = 0; i < M; ++i) out[i * kSumsStride] = sum_of_eight(totals[i]);
}

template <class T>
void block_dot(const Dot &job, Range rows, float *sums) {
  const OlLayout &layout = job.layout;
  const int64_t count = layout.width / T::kWeights;
  const BlockInputs<T> *x = reinterpret_cast<const BlockInputs<T> *>(job.prepared);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    for (int64_t i = 0; i < job.m;) {
      const bool takes_four = job.m - i >= 4;
      (takes_four ? block_dot_row<T, 4> : block_dot_row<T, 1>)(job.packed + r * layout.row_bytes, layout.block_table,
                                                               x + i * count, count,
                                                               sums + i * kSumsStride + (r - rows.begin));
      i += takes_four ? 4 : 1;
    }
  }
}
