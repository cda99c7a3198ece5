// The primitives of generic/all.h and x86/ for AVX2 with FMA and F16C.
#include "kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace optlinear {
namespace {

constexpr int kLanes = 8, kStripVectors = 2;
typedef float F __attribute__((vector_size(32)));
typedef int32_t I __attribute__((vector_size(32)));
typedef uint32_t U __attribute__((vector_size(32)));
typedef uint16_t H __attribute__((vector_size(16)));

#include "x86/codes.h"

OL_INLINE F multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

OL_INLINE U widen(H values) { return (U)_mm256_cvtepu16_epi32((__m128i)values); }

OL_INLINE H narrow(U values) {
  return (H)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                             _mm256_extracti128_si256((__m256i)values, 1));
}

OL_INLINE F from_half(H values) { return _mm256_cvtph_ps((__m128i)values); }

OL_INLINE H to_half(F values) { return (H)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

OL_INLINE I load_int8(const uint8_t *codes) { return (I)_mm256_cvtepi8_epi32(load_eight_bytes(codes)); }

template <int Bits>
OL_INLINE H load_high(const uint8_t *codes) {
  if constexpr (Bits == 8) return (H)_mm_unpacklo_epi8(_mm_setzero_si128(), load_eight_bytes(codes));
  else return (H)load_high_eight<Bits>(codes);
}

OL_INLINE U load_nibbles(const uint8_t *codes) {
  uint32_t word;
  memcpy(&word, codes, 4);
  return (U{} + word) >> U{0, 4, 8, 12, 16, 20, 24, 28};
}

OL_INLINE F lookup(const F *table, U index) {
  const F low = _mm256_permutevar8x32_ps(table[0], (__m256i)index);
  const F high = _mm256_permutevar8x32_ps(table[1], (__m256i)index);
  return _mm256_blendv_ps(low, high, (F)(index << 28));
}

OL_INLINE int32_t largest(I values) { return largest_of_eight((__m256i)values); }

OL_INLINE void transpose(F *rows) {
  F pairs[8], quads[8];
  OL_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  OL_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int source = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0xEE);
  }
  OL_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// With more rows of input in a block, the sums leave too few registers for the products.
constexpr int kPairRows = 4;

constexpr bool has_vnni() { return false; }

// Adds to each lane the products of its two 16-bit halves. In assembly, because GCC otherwise puts off the
// additions and spills the products.
template <bool Vnni>
OL_INLINE I add_pairs(I sum, I a, I b) {
  asm("vpmaddwd %2, %1, %%ymm15\n\tvpaddd %%ymm15, %0, %0" : "+x"(sum) : "x"(a), "x"(b) : "xmm15");
  return sum;
}

OL_INLINE I shuffle_bytes(I bytes, I index) { return (I)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)index); }

OL_INLINE I zip_first_bytes(I a, I b) { return (I)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }

OL_INLINE I zip_last_bytes(I a, I b) { return (I)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

// What add_pairs adds.
OL_INLINE I multiply_pairs(I a, I b) { return (I)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// a * b / 2^15 for each 16-bit half, rounded to nearest.
OL_INLINE I multiply_fractions(I a, I b) { return (I)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }

// The low half of each lane of `low`, and the high half of each lane of `high`.
OL_INLINE I join_halves(I low, I high) { return (I)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xAA); }

OL_INLINE F pick_lanes(F values, U index) { return _mm256_permutevar8x32_ps(values, (__m256i)index); }

// Of each four lanes.
OL_INLINE U swap_middle_lanes(U values) { return (U)_mm256_shuffle_epi32((__m256i)values, 0xD8); }

// Each four lanes come from `stride` bytes further on.
OL_INLINE U load_quarters(const uint8_t *bytes, int stride) {
  return (U)_mm256_setr_m128i(load_sixteen_bytes(bytes), load_sixteen_bytes(bytes + stride));
}

// sum_lanes, which the compiler works out one lane at a time.
OL_INLINE float add_lanes(F values) { return sum_of_eight(values); }

OL_INLINE F square_root(F values) { return _mm256_sqrt_ps(values); }

#include "generic/all.h"
#include "x86/dots.h"
#include "x86/integer_gemm.h"

}  // namespace

const Kernels kAvx2 = {encode_row, decode_row, read_floats, write_sums, x86_dot_limit, prepare_x86_dot,
                       x86_dot, x86_gemm, kGaussian, kParts};

}  // namespace optlinear

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
