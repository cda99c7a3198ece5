// AVX-512 intrinsics in software, on a CPU with AVX2. Included ahead of csrc/isa_avx512.cpp.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these conversions. Each works lane by lane, so two AVX2 halves make one.
namespace emulated {

template <class Whole, class Half>
Whole join(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  static_assert(sizeof whole == sizeof halves);
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
Half part(Whole whole, int index) {
  Half halves[2];
  static_assert(sizeof whole == sizeof halves);
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[index];
}

inline __m128i truncate_to_16_bits(__m256i values) {
  const __m256i low = _mm256_and_si256(values, _mm256_set1_epi32(0xFFFF));
  return _mm_packus_epi32(part<__m128i>(low, 0), part<__m128i>(low, 1));
}

}  // namespace emulated

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(v)                                                \
  emulated::join<__m512i>(_mm256_cvtepu16_epi32(emulated::part<__m128i>(v, 0)), \
                          _mm256_cvtepu16_epi32(emulated::part<__m128i>(v, 1)))

#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(v) \
  emulated::join<__m512i>(_mm256_cvtepi8_epi32(v), _mm256_cvtepi8_epi32(_mm_srli_si128(v, 8)))

#undef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16(v)                                                        \
  emulated::join<__m256i>(emulated::truncate_to_16_bits(emulated::part<__m256i>(v, 0)), \
                          emulated::truncate_to_16_bits(emulated::part<__m256i>(v, 1)))

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(v)                                               \
  emulated::join<__m512>(_mm256_cvtph_ps(emulated::part<__m128i>(v, 0)), \
                         _mm256_cvtph_ps(emulated::part<__m128i>(v, 1)))

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, mode)                                               \
  emulated::join<__m256i>(_mm256_cvtps_ph(emulated::part<__m256>(v, 0), mode), \
                          _mm256_cvtps_ph(emulated::part<__m256>(v, 1), mode))

// SIMDe 0.7 has this one, but gives its alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
