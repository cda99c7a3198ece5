// The primitives of generic/all.h and x86/ for AVX-512 F, BW, DQ and VL.
//
// The bf16 conversion instruction is not used: it flushes subnormals, which other paths keep.
#include "kernels.h"

#if defined(__x86_64__)

// Tests on older CPUs define OL_EMULATE_AVX512, and supply the intrinsics in software.
#if !defined(OL_EMULATE_AVX512)
#if !defined(__clang__)
// GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#endif
#endif

namespace optlinear {
namespace {

constexpr int kLanes = 16, kStripVectors = 4;
typedef float F __attribute__((vector_size(64)));
typedef int32_t I __attribute__((vector_size(64)));
typedef uint32_t U __attribute__((vector_size(64)));
typedef uint16_t H __attribute__((vector_size(32)));

#include "x86/codes.h"

OL_INLINE F multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

OL_INLINE U widen(H values) { return (U)_mm512_cvtepu16_epi32((__m256i)values); }

OL_INLINE H narrow(U values) { return (H)_mm512_cvtepi32_epi16((__m512i)values); }

OL_INLINE F from_half(H values) { return _mm512_cvtph_ps((__m256i)values); }

OL_INLINE H to_half(F values) { return (H)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

OL_INLINE I load_int8(const uint8_t *codes) { return (I)_mm512_cvtepi8_epi32(load_sixteen_bytes(codes)); }

template <int Bits>
OL_INLINE H load_high(const uint8_t *codes) {
  if constexpr (Bits == 8) return (H)_mm256_cvtepu8_epi16(load_sixteen_bytes(codes)) << 8;
  else return (H)_mm256_setr_m128i(load_high_eight<Bits>(codes), load_high_eight<Bits>(codes + Bits));
}

OL_INLINE U load_nibbles(const uint8_t *codes) {
  uint32_t first, second;
  memcpy(&first, codes, 4);
  memcpy(&second, codes + 4, 4);
  const U words = (U)_mm512_mask_blend_epi32(0xFF00, _mm512_set1_epi32(first), _mm512_set1_epi32(second));
  return words >> U{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
}

OL_INLINE F lookup(const F *table, U index) { return _mm512_permutexvar_ps((__m512i)index, table[0]); }

OL_INLINE int32_t largest(I values) {
  const __m256i high = _mm512_extracti64x4_epi64((__m512i)values, 1);
  return largest_of_eight(_mm256_max_epi32(_mm512_castsi512_si256((__m512i)values), high));
}

// Interleaving the first half of the rows with the second, four times over, transposes them.
OL_INLINE void transpose(F *rows) {
  const I front = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, back = front + 8;
  OL_UNROLL
  for (int round = 0; round < 4; ++round) {
    F mixed[16];
    OL_UNROLL
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)front, rows[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)back, rows[i + 8]);
    }
    OL_UNROLL
    for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}

constexpr int kPairRows = 6;

#if defined(OL_EMULATE_AVX512)
constexpr bool has_vnni() { return false; }

template <bool Vnni>
OL_INLINE I add_pairs(I sum, I a, I b) {
  return sum + (I)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#else
bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }

// Adds to each lane the products of its two 16-bit halves. Both forms give the same bits. In assembly, so
// that no other code can come to need VNNI, and because GCC otherwise spills the products.
template <bool Vnni>
OL_INLINE I add_pairs(I sum, I a, I b) {
  if constexpr (Vnni) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm("vpmaddwd %2, %1, %%zmm15\n\tvpaddd %%zmm15, %0, %0" : "+v"(sum) : "v"(a), "v"(b) : "xmm15");
  return sum;
}
#endif

OL_INLINE I shuffle_bytes(I bytes, I index) { return (I)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)index); }

OL_INLINE I zip_first_bytes(I a, I b) { return (I)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }

OL_INLINE I zip_last_bytes(I a, I b) { return (I)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }

// What add_pairs adds.
OL_INLINE I multiply_pairs(I a, I b) { return (I)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

// a * b / 2^15 for each 16-bit half, rounded to nearest.
OL_INLINE I multiply_fractions(I a, I b) { return (I)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b); }

// The low half of each lane of `low`, and the high half of each lane of `high`.
OL_INLINE I join_halves(I low, I high) {
  return (I)_mm512_mask_blend_epi16(0xAAAAAAAA, (__m512i)low, (__m512i)high);
}

OL_INLINE F pick_lanes(F values, U index) { return lookup(&values, index); }

// Of each four lanes.
OL_INLINE U swap_middle_lanes(U values) { return (U)_mm512_shuffle_ps((F)values, (F)values, 0xD8); }

// Each four lanes come from `stride` bytes further on.
OL_INLINE U load_quarters(const uint8_t *bytes, int stride) {
  __m512i all = _mm512_castsi128_si512(load_sixteen_bytes(bytes));
  all = _mm512_inserti32x4(all, load_sixteen_bytes(bytes + stride), 1);
  all = _mm512_inserti32x4(all, load_sixteen_bytes(bytes + 2 * stride), 2);
  return (U)_mm512_inserti32x4(all, load_sixteen_bytes(bytes + 3 * stride), 3);
}

// sum_lanes, which the compiler works out one lane at a time.
OL_INLINE float add_lanes(F values) {
  const __m256 high = (__m256)_mm512_extracti64x4_epi64((__m512i)values, 1);
  return sum_of_eight((__m256)_mm512_castsi512_si256((__m512i)values) + high);
}

OL_INLINE F square_root(F values) { return _mm512_sqrt_ps(values); }

#include "generic/all.h"
#include "x86/dots.h"
#include "x86/integer_gemm.h"

}  // namespace

const Kernels kAvx512 = {encode_row, decode_row, read_floats, write_sums, x86_dot_limit, prepare_x86_dot,
                         x86_dot, x86_gemm, kGaussian, kParts};

}  // namespace optlinear

#if defined(__clang__) && !defined(OL_EMULATE_AVX512)
#pragma clang attribute pop
#endif

#endif
