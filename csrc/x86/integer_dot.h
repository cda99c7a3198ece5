// x @ W.T for 4-bit tables in 16-bit integers, which is fast enough to wait on memory.
//
// The table, and each run of 32 inputs, is scaled to +-16383. That errs by 2^-15 of the largest value
// in each, less than rounding a weight to bf16 or fp16 does. fp32 weights keep the generic kernel.

// 64 inputs, in the order in which unpacking 32 bytes of codes yields weights. In every vector the low
// half belongs to the first 32 columns, and the high half to the rest.
struct InputBlock {
  int16_t values[4][16];
  float steps[8];
};

// Eight products of this size fit in 32 bits.
constexpr float kIntegerRange = 16383;

bool suits_integers(const OlLayout &layout, int weight_type) {
  const bool is_plain_table = layout.codec == OL_TABLE4 && !layout.zero_point && !layout.column_groups;
  return is_plain_table && weight_type != OL_F32 && (layout.group == 32 || layout.group % 64 == 0);
}

void prepare_x86_dot(const Dot &job) {
  const OlLayout &layout = *job.layout;
  if (!suits_integers(layout, job.weight_type)) return;
  const __m256i evens_then_odds = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                                   0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  InputBlock *block = reinterpret_cast<InputBlock *>(job.prepared);
  for (int64_t i = 0; i < job.m; ++i) {
    for (int64_t column = 0; column + 64 <= layout.width; column += 64, ++block) {
      for (int half = 0; half < 2; ++half) {
        const float *x = job.x + i * layout.width + column + 32 * half;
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
          store(block->values[part] + 8 * half, _mm256_castsi256_si128(sorted));
          store(block->values[2 + part] + 8 * half, _mm256_extracti128_si256(sorted, 1));
        }
        store(block->steps + 4 * half, _mm_set1_ps(peak * (layout.largest / kIntegerRange / kIntegerRange)));
      }
    }
  }
}

// The low and the high bytes of the integer table, once for each half of a vector.
struct BytePlanes {
  uint8_t low[32], high[32];
};

template <int M, bool PairedScales>
void integer_dot_row(const Dot &job, const BytePlanes &planes, int64_t r, int64_t first) {
  const OlLayout &layout = *job.layout;
  const int64_t blocks = layout.width / 64;
  const uint8_t *row = job.packed + r * layout.row_bytes, *scales = row + layout.code_bytes;
  const InputBlock *inputs = reinterpret_cast<const InputBlock *>(job.prepared) + first * blocks;
  const __m256i low = load<__m256i>(planes.low), high = load<__m256i>(planes.high),
                nibble = _mm256_set1_epi8(15);
  const __m256i widen_pair = _mm256_setr_m128i(_mm_set1_epi32(0x0100FFFF), _mm_set1_epi32(0x0302FFFF));
  __m256 sums[M] = {};
  for (int64_t b = 0, group = 0, left = layout.group; b < blocks; ++b) {
    prefetch(row, 32 * b + kPrefetchBytes);
    __m256 scale;
    if (PairedScales && layout.scale_type == OL_BF16) {
      scale = _mm256_castsi256_ps(
          _mm256_shuffle_epi8(_mm256_set1_epi32(load<int32_t>(scales + 4 * b)), widen_pair));
    } else if (PairedScales) {
      scale = _mm256_setr_m128(_mm_set1_ps(read_scale(layout, row, 2 * b)),
                               _mm_set1_ps(read_scale(layout, row, 2 * b + 1)));
    } else {
      scale = _mm256_set1_ps(read_scale(layout, row, group));
      if ((left -= 64) == 0) left = layout.group, ++group;
    }
    const __m256i codes = load<__m256i>(row + 32 * b);
    __m256i weights[4];
    OL_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const __m256i index = _mm256_and_si256(odd ? _mm256_srli_epi16(codes, 4) : codes, nibble);
      const __m256i lows = _mm256_shuffle_epi8(low, index), highs = _mm256_shuffle_epi8(high, index);
      weights[2 * odd] = _mm256_unpacklo_epi8(lows, highs);
      weights[2 * odd + 1] = _mm256_unpackhi_epi8(lows, highs);
    }
    OL_UNROLL
    for (int i = 0; i < M; ++i) {
      const InputBlock &input = inputs[i * blocks + b];
      __m256i total = _mm256_setzero_si256();
      OL_UNROLL
      for (int v = 0; v < 4; ++v) {
        total = _mm256_add_epi32(total, _mm256_madd_epi16(weights[v], load<__m256i>(input.values[v])));
      }
      sums[i] = _mm256_fmadd_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(total), load<__m256>(input.steps)), scale,
                                sums[i]);
    }
  }
  for (int64_t byte = 0; byte < layout.row_bytes - layout.code_bytes + 63; byte += 64) {
    prefetch(scales, byte + kPrefetchBytes);
  }
  float *out = job.out + first * job.rows + r;
  OL_UNROLL
  for (int i = 0; i < M; ++i) {
    __m128 sum = _mm_add_ps(_mm256_castps256_ps128(sums[i]), _mm256_extractf128_ps(sums[i], 1));
    sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
    out[i * job.rows] = _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
  }
  for (int i = 0; i < M && 64 * blocks < layout.width; ++i) {
    out[i * job.rows] += dot_tail(layout, row, job.x + (first + i) * layout.width, 64 * blocks);
  }
}

template <bool PairedScales>
void integer_dot(const Dot &job, Range rows) {
  BytePlanes planes;
  for (int i = 0; i < 32; ++i) {
    const float value = job.layout->values[i % 16] / job.layout->largest * kIntegerRange;
    const uint16_t integer = uint16_t(int(value < 0 ? value - 0.5f : value + 0.5f));
    planes.low[i] = uint8_t(integer);
    planes.high[i] = uint8_t(integer >> 8);
  }
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    int64_t i = 0;
    for (; i + 4 <= job.m; i += 4) integer_dot_row<4, PairedScales>(job, planes, r, i);
    for (; i + 2 <= job.m; i += 2) integer_dot_row<2, PairedScales>(job, planes, r, i);
    if (i < job.m) integer_dot_row<1, PairedScales>(job, planes, r, i);
  }
}

int x86_dot_limit(const OlLayout &layout, int weight_type) {
  return suits_integers(layout, weight_type) ? 16 : dot_limit(layout, weight_type);
}

void x86_dot(const Dot &job, Range rows) {
  if (!suits_integers(*job.layout, job.weight_type)) return dot(job, rows);
  (job.layout->group == 32 ? integer_dot<true> : integer_dot<false>)(job, rows);
}
