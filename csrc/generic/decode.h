// Packed rows to floats.

// A small float moved into the fields of an fp16 is its own value times this factor's inverse. That
// keeps subnormal codes exact, and away from slow fp32 subnormals.
constexpr float half_factor(int codec) {
  return codec >= OL_E4M3 ? float(1 << (15 - exponent_bias(codec))) : 1.0f;
}

// The values of kLanes codes, divided by half_factor. Tables are looked up by Reader instead.
// Neither encode nor pack writes a NaN code, so a kernel that is short of time may ignore E4M3's.
template <int Codec, bool KeepNan = true>
OL_INLINE F load_values(const uint8_t *codes) {
  if constexpr (Codec == OL_F32) return load<F>(codes);
  if constexpr (Codec == OL_BF16) return (F)(widen(load<H>(codes)) << 16);
  if constexpr (Codec == OL_F16) return from_half(load<H>(codes));
  if constexpr (Codec == OL_INT8) return __builtin_convertvector(load_int8(codes), F);
  if constexpr (Codec >= OL_E4M3) {
    typedef int16_t SignedH __attribute__((vector_size(sizeof(H))));
    constexpr int bits = code_bits(Codec), gap = 5 - exponent_bits(Codec);
    constexpr uint16_t magnitude = ((1 << (bits - 1)) - 1) << (16 - bits - gap);
    H half = (H)((SignedH)load_high<bits>(codes) >> gap) & uint16_t(0x8000 | magnitude);
    // E4M3's one NaN is the magnitude that carries into the unused exponent bit.
    if constexpr (Codec == OL_E4M3 && KeepNan) half |= (half + uint16_t(0x80)) & uint16_t(0x4000);
    return from_half(half);
  }
  return F{};
}

// Where in its byte the vector at `column` starts. Only four codes of 3 bits can end within one.
constexpr int first_bit(int codec, int64_t column) { return kLanes * code_bits(codec) % 8 ? column & 4 : 0; }

// Each lane gets a 3-bit code in its lowest bits. It may read one byte too many, which a scale provides.
OL_INLINE U load_triples(const uint8_t *codes, int skipped) {
  const U lanes = lane_numbers(), shifts = (lanes & 7u) * 3u;
  if constexpr (kLanes == 4) return (U{} + uint32_t(load<uint16_t>(codes) >> skipped)) >> shifts;
  const U first = U{} + load<uint32_t>(codes);
  if constexpr (kLanes == 8) return first >> shifts;
  return ((I)lanes < 8 ? first : U{} + load<uint32_t>(codes + 3)) >> shifts;
}

// Decodes the codes of one group at a time, rounded through `Through`.
template <int Codec, int Through>
struct Reader {
  static constexpr int kTableVectors = 16 / kLanes;
  const OlLayout &layout;
  // Whether an 8-bit code needs more than its scale.
  const bool is_shifted = (Codec == OL_INT8 && layout.unit != 1) || layout.zero_point;
  // For reduced_less_zero: bf16 has 16 bits fewer than fp32, and fp16 has 13.
  const F multiple =
      splat(layout.scale_type == OL_BF16 ? 0x1p16f : layout.scale_type == OL_F16 ? 0x1p13f : 0);
  F table[kTableVectors] = {}, scale = {}, zero = {};

  OL_INLINE void start_group(const uint8_t *row, int64_t group) {
    if constexpr (!is_dense(Codec)) {
      scale = splat(read_scale(layout, row, group));
      if (Through == OL_BF16 && layout.scale_type != OL_BF16) scale = with_plain_nans(scale);
      if (layout.zero_point) zero = splat(read_zero(layout, row, group));
    }
    if constexpr (is_table(Codec)) {
      OL_UNROLL
      for (int v = 0; v < kTableVectors; ++v) {
        // A 3-bit table repeats, so that the bit above a code does not matter.
        const float *values = layout.values + v * kLanes % (1 << code_bits(Codec));
        table[v] = round_plain_through<Through>((load<F>(values) - zero) * scale);
      }
    }
  }

  OL_INLINE F operator()(const uint8_t *codes, int skipped) const {
    if constexpr (Codec == OL_TABLE3) return lookup(table, load_triples(codes, skipped));
    if constexpr (Codec == OL_TABLE4) return lookup(table, load_nibbles(codes));
    F values = load_values<Codec>(codes);
    if constexpr (half_factor(Codec) != 1) values *= half_factor(Codec);
    if (Codec == OL_INT8 && is_shifted) values = (values - zero) * scale * layout.unit;
    else if (Codec == OL_E4M3 && is_shifted) values = round_through(values - zero, layout.scale_type) * scale;
    else if (!is_dense(Codec)) values *= scale;
    if constexpr (!is_dense(Codec)) return round_plain_through<Through>(values);
    return Codec == Through ? values : round_through<Through>(values);
  }

  // The weights divided by half_factor, for a sum that is multiplied by it once at the end.
  OL_INLINE F reduced(const uint8_t *codes, int skipped) const {
    if constexpr (Codec >= OL_E4M3) return load_values<Codec, false>(codes) * scale;
    return (*this)(codes, skipped);
  }

  // The same for E4M3 with zero points.
  OL_INLINE F reduced_less_zero(const uint8_t *codes) const {
    const F difference = load_values<OL_E4M3, false>(codes) - zero * (1 / half_factor(OL_E4M3));
    // Adding a multiple of itself, and taking that away again, rounds it to the bits of the scale's type.
    const F sum = multiply_add(difference, multiple, difference);
    return multiply_add(difference, -multiple, sum) * scale;
  }
};

// Decodes 4-bit or 8-bit integers whose groups are given column by column.
template <int Codec, int Through>
OL_INLINE F read_ordered(const OlLayout &layout, const uint8_t *row, const int16_t *groups, int64_t column) {
  // One load takes a 16-bit scale and its zero point. The row's tail keeps the last one within bounds.
  const auto words_from = [&](int64_t byte) {
    U words;
    OL_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] =
          load<uint32_t>(row + layout.code_bytes + byte + groups[column + lane] * layout.group_bytes);
    }
    return words;
  };
  const U words = words_from(0);
  const F scales = layout.scale_type == OL_F32    ? (F)words
                   : layout.scale_type == OL_BF16 ? (F)(words << 16)
                                                  : from_half(narrow(words & 0xFFFFu));
  // A 4-bit code is its value plus 8.
  I values = Codec == OL_INT8 ? load_int8(row + column) : (I)(load_nibbles(row + column / 2) & 15u) - 8;
  if (layout.zero_point) {
    const U zeros = layout.scale_type == OL_F32 ? words_from(4) : words >> 16;
    values -= Codec == OL_INT8 ? (I)(zeros << 24) >> 24 : (I)(zeros & 15u) - 8;
  }
  return round_through<Through>(__builtin_convertvector(values, F) * scales * layout.unit);
}

// Up to kLanes weights from any column, in any groups, followed by zeros.
F gather(const OlLayout &layout, const uint8_t *row, int64_t first, int64_t count) {
  const int bits = code_bits(layout.codec);
  if (is_dense(layout.codec)) {
    uint8_t bytes[sizeof(F)] = {};
    memcpy(bytes, row + first * bits / 8, count * bits / 8);
    if (layout.codec == OL_F32) return load_values<OL_F32>(bytes);
    return layout.codec == OL_BF16 ? load_values<OL_BF16>(bytes) : load_values<OL_F16>(bytes);
  }
  F values = {}, scales = {};
  const int16_t *groups = layout.column_groups ? read_order(layout, row) : nullptr;
  int64_t run = first / layout.group, position = first % layout.group;
  for (int64_t lane = 0; lane < count; ++lane) {
    // A code never spans more than two bytes, and a scale always follows the last one.
    const int64_t bit = (first + lane) * bits, group = groups ? groups[first + lane] : run;
    const int code = (load<uint16_t>(row + bit / 8) >> (bit % 8)) & ((1 << bits) - 1);
    values[lane] = layout.values[code] - (layout.zero_point ? read_zero(layout, row, group) : 0);
    scales[lane] = read_scale(layout, row, group);
    if (++position == layout.group) position = 0, ++run;
  }
  return (layout.zero_point ? round_through(values, layout.scale_type) : values) * scales * layout.unit;
}

template <int Type>
OL_INLINE void store_rounded(uint8_t *out, F values) {
  if constexpr (Type == OL_F32) store(out, values);
  if constexpr (Type == OL_BF16) store(out, narrow((U)values >> 16));
  if constexpr (Type == OL_F16) store(out, to_half(values));
}

template <int Codec, int Through, int Out>
void decode_span(const OlLayout &shared, const uint8_t *row, Range columns, uint8_t *out) {
  // A copy, because the compiler must assume that stores through `out` change the original.
  const OlLayout layout = shared;
  constexpr int64_t size = type_bytes(Out);
  int64_t column = columns.begin;
  const int64_t end = column % kLanes ? column : columns.end - columns.end % kLanes;
  if (layout.column_groups) {
    if constexpr (Codec == OL_TABLE4 || Codec == OL_INT8) {
      for (const int16_t *groups = read_order(layout, row); column < end; column += kLanes) {
        store_rounded<Out>(out, read_ordered<Codec, Through>(layout, row, groups, column));
        out += kLanes * size;
      }
    }
  } else if (layout.group % kLanes == 0 || layout.group == layout.width) {
    const uint8_t *codes = row + column * code_bits(Codec) / 8;
    Reader<Codec, Through> reader{layout};
    for (int64_t group = is_dense(Codec) ? 0 : column / layout.group; column < end; ++group) {
      reader.start_group(row, group);
      for (const int64_t stop = lesser(end, (group + 1) * layout.group); column < stop; column += kLanes) {
        store_rounded<Out>(out, reader(codes, first_bit(Codec, column)));
        codes += (first_bit(Codec, column) + kLanes * code_bits(Codec)) / 8;
        out += kLanes * size;
      }
    }
  }
  for (; column < columns.end; column += kLanes) {
    const int64_t count = lesser(kLanes, columns.end - column);
    uint8_t rounded[sizeof(F)];
    store_rounded<Out>(rounded, round_through<Through>(gather(shared, row, column, count)));
    memcpy(out, rounded, count * size);
    out += count * size;
  }
}

// decode_span for 4-bit tables as bf16, without its cost for each group, which at 32 columns is most of it.
void decode_nibbles(const OlLayout &layout, const uint8_t *row, Range columns, uint8_t *out) {
  if (layout.group % 32 || (columns.begin | columns.end) % 32 || layout.column_groups) {
    return decode_span<OL_TABLE4, OL_BF16, OL_BF16>(layout, row, columns, out);
  }
  constexpr int kVectors = 16 / kLanes;
  F values[kVectors], table[kVectors];
  OL_UNROLL
  for (int v = 0; v < kVectors; ++v) values[v] = load<F>(layout.values + v * kLanes);
  const auto fill = [&](F zero, F scale) {
    OL_UNROLL
    for (int v = 0; v < kVectors; ++v) table[v] = round_plain_through<OL_BF16>((values[v] - zero) * scale);
  };
  const auto decode_run = [&](int64_t run) {
    OL_UNROLL
    for (int byte = 0; byte < 16; byte += kLanes, out += sizeof(U)) {
      // The two codes of a byte become the two halves of a lane.
      const U bytes = (U)load_int8(row + 16 * run + byte);
      store(out, (U)lookup(table, bytes) >> 16 | (U)lookup(table, bytes >> 4));
    }
  };
  int64_t run = columns.begin / 32;
  const int64_t end = columns.end / 32, each = layout.group / 32;
  if (each == 1 && layout.scale_type == OL_BF16 && !layout.zero_point) {
    for (const uint8_t *scales = row + layout.code_bytes; run < end; ++run) {
      fill(F{}, (F)(U{} + (uint32_t{load<uint16_t>(scales + 2 * run)} << 16)));
      decode_run(run);
    }
    return;
  }
  for (int64_t group = run / each; run < end; ++group) {
    const F scale = with_plain_nans(splat(read_scale(layout, row, group)));
    fill(splat(layout.zero_point ? read_zero(layout, row, group) : 0), scale);
    for (const int64_t stop = lesser(end, (group + 1) * each); run < stop; ++run) decode_run(run);
  }
}

template <int Through, int Out>
void decode_blocks(const OlLayout &layout, const uint8_t *row, Range columns, uint8_t *out) {
  constexpr int64_t size = type_bytes(Out);
  const BlockReader read = find_block_reader(layout.codec);
  float values[kBlockColumns + kSlack];
  for (int64_t first = columns.begin; first < columns.end;) {
    const int64_t skipped = first % kBlockColumns, count = lesser(columns.end - first, kBlockColumns - skipped);
    read(layout, row, {first, first + count}, values);
    int64_t k = 0;
    for (; k + kLanes <= count; k += kLanes) {
      store_rounded<Out>(out + k * size, round_through<Through>(load<F>(values + skipped + k)));
    }
    if (k < count) {
      F rest = {};
      uint8_t rounded[sizeof(F)];
      memcpy(&rest, values + skipped + k, 4 * (count - k));
      store_rounded<Out>(rounded, round_through<Through>(rest));
      memcpy(out + k * size, rounded, (count - k) * size);
    }
    first += count, out += count * size;
  }
}

typedef void (*Decoder)(const OlLayout &, const uint8_t *row, Range columns, uint8_t *out);

Decoder find_decoder(int codec, int weight_type, int out_type) {
  if (is_blocks(codec)) {
    if (out_type != OL_F32)
      return out_type == OL_BF16 ? decode_blocks<OL_BF16, OL_BF16> : decode_blocks<OL_F32, OL_F16>;
    if (weight_type == OL_BF16) return decode_blocks<OL_BF16, OL_F32>;
    return weight_type == OL_F16 ? decode_blocks<OL_F16, OL_F32> : decode_blocks<OL_F32, OL_F32>;
  }
  Decoder found = nullptr;
  with_codec(codec, [&](auto constant) {
    constexpr int Codec = decltype(constant)::value;
    if (out_type == OL_BF16)
      found = Codec == OL_TABLE4 ? decode_nibbles : decode_span<Codec, OL_BF16, OL_BF16>;
    else if (out_type == OL_F16) found = decode_span<Codec, OL_F32, OL_F16>;
    else if (weight_type == OL_BF16) found = decode_span<Codec, OL_BF16, OL_F32>;
    else if (weight_type == OL_F16) found = decode_span<Codec, OL_F16, OL_F32>;
    else found = decode_span<Codec, OL_F32, OL_F32>;
  });
  return found;
}

void decode_row(const OlLayout &layout, const uint8_t *row, Range columns, int weight_type, void *out,
                int out_type) {
  find_decoder(layout.codec, weight_type, out_type)(layout, row, columns, static_cast<uint8_t *>(out));
}
