// Floats to packed rows, bit for bit as formats/reference.py does it.
//
// Every step is one correctly rounded operation or integer arithmetic, so the vector width cannot show.
// Each stage runs over the whole row before the next starts, which lets the CPU overlap many groups. A
// group's last vector may spill into the next group, which then overwrites it.

constexpr int32_t kInfinityBits = 0x7F800000;

// The bits of the largest magnitude. As integers, they put infinity and NaN above everything finite.
OL_INLINE int32_t peak_bits(const float *weights, int64_t count) {
  I peaks = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) peaks = greater(peaks, magnitude_bits(load<F>(weights + i)));
  int32_t peak = largest(peaks);
  for (; i < count; ++i) {
    const int32_t bits = load<int32_t>(weights + i) & 0x7FFFFFFF;
    peak = bits > peak ? bits : peak;
  }
  return peak;
}

OL_INLINE F divisor(float value) { return splat(value == 0 ? 1.0f : value); }

// The loss of every candidate over at most 32 weights, each given as the offset of its row of losses.
typedef uint16_t Losses __attribute__((vector_size(sizeof(F))));
constexpr int kLossLanes = 2 * kLanes, kLossVectors = OL_CANDIDATES / kLossLanes;

OL_INLINE void add_losses(const uint16_t *table, const uint16_t *offsets, int64_t count, Losses *sums) {
  OL_UNROLL_BY(8)
  for (int64_t i = 0; i < count; ++i) {
    const uint16_t *losses = table + offsets[i];
    OL_UNROLL
    for (int v = 0; v < kLossVectors; ++v) sums[v] += load<Losses>(losses + v * kLossLanes);
  }
}

// The least loss, and among equals the first. `penalties` is null, or has one to add for each candidate.
OL_INLINE int best_candidate(const uint16_t *table, const uint16_t *offsets, int64_t count,
                             const uint32_t *penalties) {
  if (count <= 32) {
    Losses sums[kLossVectors] = {};
    add_losses(table, offsets, count, sums);
    const U lanes = lane_numbers();
    // The greatest complement of (loss, index) is the least loss, and among equals the first.
    I best = I{} + INT32_MIN;
    OL_UNROLL
    for (int first = 0; first < OL_CANDIDATES; first += kLanes) {
      U losses = widen(load<H>(reinterpret_cast<const uint8_t *>(sums) + 2 * first));
      if (penalties) losses += load<U>(penalties + first);
      best = greater(best, (I) ~(losses << 8 | (lanes + uint32_t(first))));
    }
    return ~largest(best) & 0xFF;
  }
  uint64_t totals[OL_CANDIDATES] = {};
  for (int c = 0; penalties && c < OL_CANDIDATES; ++c) totals[c] = uint64_t{penalties[c]} << 24;
  for (int64_t i = 0; i < count; i += 32) {
    Losses sums[kLossVectors] = {};
    add_losses(table, offsets + i, lesser(32, count - i), sums);
    uint16_t flat[OL_CANDIDATES];
    memcpy(flat, sums, sizeof flat);
    for (int c = 0; c < OL_CANDIDATES; ++c) totals[c] += flat[c];
  }
  uint64_t best = UINT64_MAX;
  for (int c = 0; c < OL_CANDIDATES; ++c) best = (totals[c] << 8 | c) < best ? totals[c] << 8 | c : best;
  return best & 0xFF;
}

OL_INLINE float scale_cap(const OlLayout &layout, float peak) {
  return peak <= 65504.0f ? layout.half_cap : layout.full_cap;
}

// Stores the scale of a group, and returns it as it will be read back.
OL_INLINE float write_scale(const OlLayout &layout, uint8_t *row, int64_t group, float peak, float ratio) {
  const float cap = scale_cap(layout, peak);
  float scale = peak * ratio;
  scale = scale > cap ? cap : scale < -cap ? -cap : scale;
  if (layout.scale_type == OL_BF16) scale = bit_cast<float>(round_bits_to_bf16(bit_cast<uint32_t>(scale)));
  if (layout.half_scales && __builtin_fabsf(scale) < 0x1p-14f) scale = scale + 0.75f - 0.75f;
  if (layout.scale_type == OL_F32) store(row + layout.code_bytes + 4 * group, scale);
  else store(row + layout.code_bytes + 2 * group, uint16_t(bit_cast<uint32_t>(scale) >> 16));
  return scale;
}

// Stores the factors of a row whose scales are E4M3, and returns the one that is not 1.
OL_INLINE float write_factors(const OlLayout &layout, uint8_t *row, float peak) {
  const float needed = peak / (448.0f * layout.largest);
  const float power = bit_cast<float>((bit_cast<int32_t>(needed) + 0x007FFFFF) & kInfinityBits);
  const float factors[2] = {power < OL_ROW_FACTOR ? OL_ROW_FACTOR : power, 1};
  memcpy(row + layout.row_bytes - sizeof factors, factors, sizeof factors);
  return factors[0];
}

// The nearest numbers that a scale of one byte can hold.
OL_INLINE F round_to_byte(F scales, int type) {
  if (type == OL_E8M0) return (F)greater(((I)scales + (1 << 22)) & kInfinityBits, I{} + (1 << 23));
  const I least = (I)splat(0x1p-9f), most = (I)splat(448.0f), raised = greater((I)scales, least);
  const F clamped = (F)((I)scales == 0 ? I{} : raised > most ? most : raised);
  // Floats near this one are as far apart as E4M3 is near the scale, so the sum does the rounding.
  const F carrier = (F)(greater((I)clamped & kInfinityBits, (I)splat(0x1p-6f)) + (20 << 23));
  return clamped + carrier - carrier;
}

// As write_scale, for a scale of one byte. It also does the search, among the numbers that the byte can hold.
OL_INLINE float write_byte_scale(const OlLayout &layout, uint8_t *row, int64_t group, float peak,
                                 float factor, const uint16_t *offsets, int64_t count) {
  float scales[OL_CANDIDATES];
  uint32_t penalties[OL_CANDIDATES];
  const F cap = splat(scale_cap(layout, peak));
  for (int c = 0; c < OL_CANDIDATES; c += kLanes) {
    const F wanted = load<F>(layout.ratios + c) * peak;
    const F held = round_to_byte((wanted > cap ? cap : wanted) / factor, layout.scale_type);
    store(scales + c, held);
    store(penalties + c, (U)((F)magnitude_bits(held * factor - wanted) > wanted * OL_TOLERANCE) & 0x10000u);
  }
  const float scale = scales[best_candidate(layout.losses, offsets, count, penalties)];
  // An E4M3 number over 256 has the same bits in fp16, but for their place.
  row[layout.code_bytes + group] = uint8_t(
      layout.scale_type == OL_E8M0 ? bit_cast<uint32_t>(scale) >> 23 : to_half(splat(scale / 256))[0] >> 7);
  return scale * factor;
}

// Turns fixed-point values into the codes of the nearest table entries, in place.
template <int Bits>
OL_INLINE void look_up_codes(const OlLayout &layout, uint16_t *codes) {
  typedef int16_t Shorts __attribute__((vector_size(sizeof(F))));
  // Passing each threshold flips the bits in which the codes on its two sides differ.
  constexpr int count = (1 << Bits) - 1;
  Shorts thresholds[count], flips[count];
  for (int i = 0; i < count; ++i) {
    thresholds[i] = Shorts{} + layout.thresholds[i];
    flips[i] = Shorts{} + int16_t(layout.order[i] ^ layout.order[i + 1]);
  }
  const Shorts lowest = Shorts{} + layout.order[0];
  for (int64_t column = 0; column < layout.width; column += 2 * kLanes) {
    const Shorts values = load<Shorts>(codes + column);
    Shorts code = lowest;
    OL_UNROLL
    for (int i = 0; i < count; ++i) code ^= (values > thresholds[i]) & flips[i];
    store(codes + column, code);
  }
}

// For a table, these are fixed-point values that await look_up_codes.
template <int Codec>
OL_INLINE U nearest_codes(const OlLayout &layout, F scaled) {
  if constexpr (is_table(Codec)) {
    return round_to_integer(scaled * layout.fixed_point) & 0xFFFFu;
  } else {
    const I limit = (I)splat(layout.largest), unclamped = magnitude_bits(scaled);
    const U bits = (U)(unclamped < limit ? unclamped : limit), sign = (U)scaled & 0x80000000u;
    if constexpr (Codec == OL_INT8) {
      return round_to_integer((F)(bits | sign)) & 0xFFu;
    } else {
      constexpr int bias = exponent_bias(Codec), mantissa = code_bits(Codec) - 1 - exponent_bits(Codec);
      constexpr int dropped = 23 - mantissa;
      const U rounded = (bits + ((1u << (dropped - 1)) - 1) + ((bits >> dropped) & 1u)) >> dropped;
      const U normal = rounded - uint32_t((127 - bias) << mantissa);
      const U subnormal = round_to_integer((F)bits * float(1 << (bias - 1 + mantissa)));
      return ((I)bits < ((128 - bias) << 23) ? subnormal : normal) | sign >> (32 - code_bits(Codec));
    }
  }
}

template <int Bits>
OL_INLINE uint64_t pack_four(const uint16_t *codes) {
  constexpr uint64_t even = 0x0000FFFF0000FFFF;
  const uint64_t four = load<uint64_t>(codes), pairs = (four & even) | (four >> 16 & even) << Bits;
  return uint32_t(pairs) | (pairs >> 32) << (2 * Bits);
}

// Four codes fill a whole number of bytes, or eight if they have 3 bits. `codes` ends with seven zeros.
template <int Bits>
OL_INLINE void pack_codes(const uint16_t *codes, int64_t bytes, uint8_t *row) {
  constexpr int count = Bits % 2 ? 8 : 4, step = count * Bits / 8;
  for (int64_t done = 0; done < bytes; done += step, codes += count) {
    uint64_t word = pack_four<Bits>(codes);
    if constexpr (count == 8) word |= pack_four<Bits>(codes + 4) << (4 * Bits);
    if (done + step <= bytes) memcpy(row + done, &word, step);
    else
      for (int64_t i = done; i < bytes; ++i) row[i] = uint8_t(word >> 8 * (i - done));
  }
}

template <int Codec>
bool encode_groups(const OlLayout layout, const float *weights, uint8_t *row, float *scales,
                   uint16_t *codes) {
  const int64_t width = layout.width, size = layout.group, groups = ceil_div(width, size);
  for (int64_t group = 0, first = 0; group < groups; ++group, first += size) {
    const int32_t peak = peak_bits(weights + first, lesser(size, width - first));
    if (peak >= kInfinityBits) return false;
    scales[group] = bit_cast<float>(peak);
  }
  if constexpr (is_table(Codec)) {
    for (int64_t group = 0, first = 0; group < groups; ++group, first += size) {
      const F peak = divisor(scales[group]);
      for (int64_t i = first; i < lesser(first + size, width); i += kLanes) {
        const U bins =
            round_to_integer(load<F>(weights + i) / peak * float(OL_HALF_BINS)) + uint32_t(OL_HALF_BINS);
        store(codes + i, narrow(bins * uint32_t(OL_CANDIDATES)));
      }
    }
  }
  const float factor = layout.scale_type == OL_E4M3
                           ? write_factors(layout, row, bit_cast<float>(peak_bits(scales, groups)))
                           : 1;
  for (int64_t group = 0, first = 0; group < groups; ++group, first += size) {
    const int64_t count = lesser(size, width - first);
    if (Codec == OL_TABLE4 && layout.group_bytes == 1) {
      scales[group] = write_byte_scale(layout, row, group, scales[group], factor, codes + first, count);
      continue;
    }
    const int choice = is_table(Codec) ? best_candidate(layout.losses, codes + first, count, nullptr) : 0;
    scales[group] = write_scale(layout, row, group, scales[group], layout.ratios[choice]);
  }
  for (int64_t group = 0, first = 0; group < groups; ++group, first += size) {
    const F scale = divisor(scales[group]);
    for (int64_t i = first; i < lesser(first + size, width); i += kLanes) {
      store(codes + i, narrow(nearest_codes<Codec>(layout, load<F>(weights + i) / scale)));
    }
  }
  store(codes + width, F{});
  if constexpr (is_table(Codec)) look_up_codes<code_bits(Codec)>(layout, codes);
  store(codes + width, F{});
  pack_codes<code_bits(Codec)>(codes, layout.code_bytes, row);
  return true;
}

bool encode_row(const OlLayout &layout, const uint8_t *source, int source_type, uint8_t *row,
                float *scratch) {
  const int64_t width = layout.width;
  float *weights = scratch, *scales = weights + width + kSlack;
  uint16_t *codes = reinterpret_cast<uint16_t *>(scales + width + kSlack);
  read_floats(source, source_type, width, weights);
  store(weights + width, F{});
  bool finite = false;
  with_codec(layout.codec, [&](auto constant) {
    constexpr int Codec = decltype(constant)::value;
    if constexpr (is_dense(Codec)) {
      // The least magnitude that rounds to infinity.
      constexpr int32_t overflow = Codec == OL_F16    ? 0x477FF000
                                   : Codec == OL_BF16 ? 0x7F7F8000
                                                      : kInfinityBits;
      finite = peak_bits(weights, width) < overflow;
      write_sums(weights, nullptr, OL_F32, width, row, Codec);
    } else {
      finite = encode_groups<Codec>(layout, weights, row, scales, codes);
    }
  });
  return finite;
}
