// Unpacking that AVX2 and AVX-512 share.

// Eight packed codes, each in the top bits of a 16-bit lane. Reads exactly `Bits` bytes.
template <int Bits>
OL_INLINE __m128i load_high_eight(const uint8_t *codes) {
  static_assert(Bits == 6 || Bits == 12);
  // Each lane takes the two bytes that hold its code. Multiplying then shifts each by its own amount.
  if constexpr (Bits == 6) {
    int32_t head;
    int16_t tail;
    memcpy(&head, codes, 4);
    memcpy(&tail, codes + 4, 2);
    const __m128i bytes = _mm_insert_epi16(_mm_cvtsi32_si128(head), tail, 2);
    const __m128i pairs =
        _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 1, 0, 1, 1, 2, 1, 2, 3, 4, 3, 4, 4, 5, 4, 5));
    return _mm_mullo_epi16(pairs, _mm_setr_epi16(1024, 16, 64, 1, 1024, 16, 64, 1));
  } else {
    int64_t head;
    int32_t tail;
    memcpy(&head, codes, 8);
    memcpy(&tail, codes + 8, 4);
    const __m128i bytes = _mm_insert_epi32(_mm_cvtsi64_si128(head), tail, 2);
    const __m128i pairs =
        _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11));
    return _mm_mullo_epi16(pairs, _mm_setr_epi16(16, 1, 16, 1, 16, 1, 16, 1));
  }
}

OL_INLINE __m128i load_eight_bytes(const uint8_t *bytes) {
  int64_t word;
  memcpy(&word, bytes, 8);
  return _mm_cvtsi64_si128(word);
}

OL_INLINE __m128i load_sixteen_bytes(const uint8_t *bytes) {
  __m128i value;
  memcpy(&value, bytes, 16);
  return value;
}

constexpr int kRun = 32;
typedef __m256i Bytes;

OL_INLINE Bytes repeat_sixteen(const uint8_t *bytes) {
  return _mm256_broadcastsi128_si256(load_sixteen_bytes(bytes));
}

OL_INLINE Bytes pick_bytes(Bytes table, Bytes index) { return _mm256_shuffle_epi8(table, index); }

OL_INLINE float sum_of_eight(__m256 values) {
  __m128 sum = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

OL_INLINE int32_t largest_of_eight(__m256i values) {
  __m128i best = _mm_max_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  best = _mm_max_epi32(best, _mm_shuffle_epi32(best, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(best, _mm_shuffle_epi32(best, 0xB1)));
}
