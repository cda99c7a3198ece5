// A row's scales and zero points as floats, read a vector of groups at a time.

constexpr int64_t group_count(const OlLayout &layout) { return ceil_div(layout.width, layout.group); }

// `at`, or if fewer than `Size` bytes lie between it and `end`, a copy of those that is padded with zeros.
template <int Size>
OL_INLINE const uint8_t *readable(const uint8_t *at, const uint8_t *end, uint8_t (&copy)[Size]) {
  if (__builtin_expect(end - at >= Size, true)) return at;
  memset(copy, 0, Size);
  memcpy(copy, at, end - at);
  return copy;
}

// What the row's weights are multiplied by, beyond the scales that stage_groups gives.
OL_INLINE float row_factor(const OlLayout &layout, const uint8_t *row) {
  if (layout.scale_type != OL_E4M3) return layout.unit;
  const uint8_t *factors = row + layout.row_bytes - 8;
  return load<float>(factors) / load<float>(factors + 4) * half_factor(OL_E4M3) * layout.unit;
}

template <int ScaleType>
OL_INLINE F load_scales(const uint8_t *at) {
  if constexpr (ScaleType == OL_E8M0) return (F)greater((load_int8(at) & 0xFF) << 23, I{} + (1 << 22));
  else return load_values<ScaleType, false>(at);
}

// Scales that are each followed by a zero point's code. That goes to the low bits of `codes`.
template <int ScaleType>
OL_INLINE F load_scales(const uint8_t *at, U *codes) {
  const U place = lane_numbers() & 3u;
  if constexpr (ScaleType == OL_F32) {
    const U firsts = load_quarters(at, 20), seconds = load_quarters(at + 4, 20);
    *codes = seconds >> 8u * place;
    // Two shifts, since one of 32 bits is undefined.
    return (F)(firsts >> 8u * place | seconds << 8 << (24u - 8u * place));
  }
  const F quarters = pick_lanes(load<F>(at), lane_numbers() / 4u * 3u + place);
  *codes = (U)shuffle_bytes((I)quarters, (I)(place * 3u + 2u));
  // An index with its top bit set gives a zero byte.
  const U halves = place * 0x0303u + 0x0100u;
  if constexpr (ScaleType == OL_BF16) return (F)shuffle_bytes((I)quarters, (I)(halves << 16 | 0x8080u));
  return from_half(narrow((U)shuffle_bytes((I)quarters, (I)(halves | 0x80800000u))));
}

template <int ScaleType, bool HasZeros>
void stage_groups(const OlLayout &layout, const uint8_t *row, const uint8_t *end, int64_t count,
                  float *scales, float *offsets) {
  constexpr int kBytes = (ScaleType <= OL_F16 ? type_bytes(ScaleType) : 1) + HasZeros;
  // A 4-bit code is its value plus 8, and an 8-bit one with its top bit flipped is its value plus 128.
  // As the low bits of 2^23, it needs no conversion.
  const uint32_t mask = layout.codec == OL_INT8 ? 0xFF : 0x0F;
  const uint32_t flip = bit_cast<uint32_t>(0x1p23f) | (mask & 0x80);
  const float bias = 0x1p23f + (mask + 1) / 2;
  const uint8_t *first = row + layout.code_bytes;
  for (int64_t group = 0; group < count; group += kLanes) {
    uint8_t copy[5 * kLanes];
    const uint8_t *at = readable(first + group * kBytes, end, copy);
    U codes = {};
    F found;
    if constexpr (HasZeros) found = load_scales<ScaleType>(at, &codes);
    else found = load_scales<ScaleType>(at);
    if (__builtin_expect(count - group < kLanes, false)) {
      found = (I)lane_numbers() < int(count - group) ? found : F{};
    }
    store(scales + group, found);
    if constexpr (HasZeros) store(offsets + group, ((F)((codes & mask) ^ flip) - bias) * found);
  }
}

// Writes the scales of the row's first `count` groups, then zeros up to a whole vector. With zero points it
// writes their offsets too: each one's value times its scale. Nothing is read from `end` on.
typedef void (*GroupStager)(const OlLayout &, const uint8_t *row, const uint8_t *end, int64_t count,
                            float *scales, float *offsets);

GroupStager find_stager(const OlLayout &layout) {
  const bool zeros = layout.zero_point;
  switch (layout.scale_type) {
    case OL_F32: return zeros ? stage_groups<OL_F32, true> : stage_groups<OL_F32, false>;
    case OL_BF16: return zeros ? stage_groups<OL_BF16, true> : stage_groups<OL_BF16, false>;
    case OL_F16: return zeros ? stage_groups<OL_F16, true> : stage_groups<OL_F16, false>;
    case OL_E4M3: return stage_groups<OL_E4M3, false>;
    default: return stage_groups<OL_E8M0, false>;
  }
}

// What zero points take from a product, spread over the lanes. `sums` has the sum of each group's inputs.
OL_INLINE F sum_offsets(const float *offsets, const float *sums, int64_t count) {
  F total = {};
  for (int64_t group = 0; group < count; group += kLanes) {
    total = multiply_add(load<F>(offsets + group), load<F>(sums + group), total);
  }
  return total;
}
