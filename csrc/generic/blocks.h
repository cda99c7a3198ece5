// GGUF's blocks. A weight is scale * code - minimum, as in formats/blocks.py.
//
// Each type gives the scales and minimums of a block, and the codes of any kRun neighbours in it.

typedef int8_t B __attribute__((vector_size(kRun)));
// The same bytes in pairs, which shift in one instruction.
typedef uint16_t Pairs __attribute__((vector_size(kRun)));
typedef uint32_t Quads __attribute__((vector_size(kRun)));
typedef uint64_t Octets __attribute__((vector_size(kRun)));
// One byte for each scale of a block.
typedef uint8_t Small __attribute__((vector_size(16)));

// Of each byte, `Bits` bits from `shift` on, moved up by `Up`.
template <int Bits, int Up = 0>
OL_INLINE B field(B bytes, int shift) {
  constexpr uint16_t mask = (((1 << Bits) - 1) << Up) * 0x0101;
  return (B)((shift >= Up ? (Pairs)bytes >> (shift - Up) : (Pairs)bytes << (Up - shift)) & mask);
}

template <int Bits, int Up = 0>
OL_INLINE B field(const uint8_t *bytes, int shift) {
  return field<Bits, Up>(load<B>(bytes), shift);
}

// For 32 weights in 16 bytes, of which byte j holds the weights j and j + 16.
OL_INLINE B halves_apart(const uint8_t *bytes, int first) {
  if constexpr (kRun == 16) return field<4>(bytes, first & 16 ? 4 : 0);
  Quads shifts = {};
  OL_UNROLL
  for (int lane = 4; lane < kRun / 4; ++lane) shifts[lane] = 4;
  return (B)((Quads)repeat_sixteen(bytes) >> shifts & 0x0F0F0F0Fu);
}

// Byte j is -1 if bit j is set, and otherwise 0.
OL_INLINE B bit_masks(uint32_t bits) {
  B places = {}, masks = {};
  OL_UNROLL
  for (int j = 0; j < kRun; ++j) places[j] = j / 8, masks[j] = int8_t(1 << j % 8);
  return ((B)pick_bytes((Bytes)(Quads{} + bits), (Bytes)places) & masks) == masks;
}

OL_INLINE float half_at(const uint8_t *bytes) { return from_half(H{} + load<uint16_t>(bytes))[0]; }

OL_INLINE Small small_of(uint64_t low, uint64_t high) {
  typedef uint64_t Two __attribute__((vector_size(16)));
  return (Small)Two{low, high};
}

// out[0, Count) = factor * small, as signed bytes. It may write up to 16.
template <int Count = 16>
OL_INLINE void scale_small(Small small, float factor, float *out) {
  uint8_t bytes[16];
  store(bytes, small);
  OL_UNROLL
  for (int v = 0; v < Count; v += kLanes) store(out + v, __builtin_convertvector(load_int8(bytes + v), F) * factor);
}

// The low and the high nibble of each byte in turn.
OL_INLINE uint64_t nibbles_in_turn(uint32_t word) {
  uint64_t bits = word;
  bits = (bits | bits << 16) & 0x0000FFFF0000FFFF;
  bits = (bits | bits << 8) & 0x00FF00FF00FF00FF;
  return (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F;
}

// `Span` weights share a scale. If `Zero` is not 0, a minimum is that many times its scale.
template <int Weights, int Size, int Span, int Zero = 0, bool HasMinimums = false, bool Signed = false>
struct BlockShape {
  static constexpr int kWeights = Weights, kSize = Size, kSpan = Span, kScales = Weights / Span, kZero = Zero;
  static constexpr bool kHasMinimums = HasMinimums, kSigned = Signed;
};

// Either may be written for 16 places, whatever the number of scales.
struct BlockScales {
  float scales[16], minimums[16];
};

template <int Codec>
struct Block;

template <>
struct Block<OL_Q4_1> : BlockShape<32, 20, 32, 0, true> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    out.scales[0] = half_at(b), out.minimums[0] = -half_at(b + 2);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) { return halves_apart(b + 4, first); }
};

OL_INLINE B five_bits(const uint8_t *high, int first) {
  return halves_apart(high + 4, first) | (bit_masks(load<uint32_t>(high) >> first) & 16);
}

template <>
struct Block<OL_Q5_0> : BlockShape<32, 22, 32, 16> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) { out.scales[0] = half_at(b); }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) { return five_bits(b + 2, first); }
};

template <>
struct Block<OL_Q5_1> : BlockShape<32, 24, 32, 0, true> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) { Block<OL_Q4_1>::read(b, out); }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) { return five_bits(b + 4, first); }
};

// Each 32 bytes hold `Bits` bits of as many runs of 32 weights as fit.
template <int Bits, int Up = 0>
OL_INLINE B in_layers(const uint8_t *bytes, int first) {
  constexpr int runs = 8 / Bits;
  return field<Bits, Up>(bytes + first / (32 * runs) * 32 + first % 32, first / 32 % runs * Bits);
}

template <>
struct Block<OL_Q2_K> : BlockShape<256, 84, 16, 0, true> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    scale_small(load<Small>(b) & 15, half_at(b + 80), out.scales);
    scale_small(load<Small>(b) >> 4, half_at(b + 82), out.minimums);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) { return in_layers<2>(b + 16, first); }
};

template <>
struct Block<OL_Q3_K> : BlockShape<256, 110, 16, 4> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    const uint64_t low = load<uint64_t>(b + 96), word = load<uint32_t>(b + 104), high = word | word >> 2 << 32;
    const Small small = (small_of(low, low >> 4) & 15) | (small_of(high << 4, high) & 48);
    scale_small(small - 32, half_at(b + 108), out.scales);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) {
    return in_layers<2>(b + 32, first) | in_layers<1, 2>(b, first);
  }
};

template <>
struct Block<OL_Q4_K> : BlockShape<256, 144, 32, 0, true> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    const uint32_t last = load<uint32_t>(b + 12);
    const auto six_bits = [](uint32_t first, uint32_t low) {
      return small_of((first & 0x3F3F3F3F) | uint64_t{(low & 0x0F0F0F0F) | (first >> 2 & 0x30303030)} << 32, 0);
    };
    scale_small<8>(six_bits(load<uint32_t>(b + 4), last), half_at(b), out.scales);
    scale_small<8>(six_bits(load<uint32_t>(b + 8), last >> 4), half_at(b + 2), out.minimums);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) { return in_layers<4>(b + 16, first); }
};

template <>
struct Block<OL_Q5_K> : BlockShape<256, 176, 32, 0, true> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) { Block<OL_Q4_K>::read(b, out); }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) {
    return in_layers<4>(b + 48, first) | in_layers<1, 4>(b + 16, first);
  }
};

template <>
struct Block<OL_Q6_K> : BlockShape<256, 210, 16, 32> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    scale_small(load<Small>(b + 192), half_at(b + 208), out.scales);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *) {
    return field<4>(b + first / 128 * 64 + first % 64, first & 64 ? 4 : 0) | in_layers<2, 4>(b + 128, first);
  }
};

// For the types whose codes are a table's signed entries.
template <int Size, int Span>
using TableShape = BlockShape<256, Size, Span, 0, false, true>;

template <>
struct Block<OL_IQ4_XS> : TableShape<136, 32> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    // The high bits come in twos. Spread to nibbles, they are read as the low ones are.
    uint32_t high = load<uint16_t>(b + 2);
    high = (high | high << 8) & 0x00FF00FF;
    high = (high | high << 4) & 0x0F0F0F0F;
    high = (high | high << 2) & 0x33333333;
    const uint64_t small = nibbles_in_turn(load<uint32_t>(b + 4)) | nibbles_in_turn(high) << 4;
    scale_small<8>(small_of(small, 0) - 32, half_at(b), out.scales);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    const B indices = halves_apart(b + 8 + first / 32 * 16, first);
    return (B)pick_bytes(repeat_sixteen(reinterpret_cast<const uint8_t *>(table)), (Bytes)indices);
  }
};

// The table's entries for the weights from `first` on, negated where `signs` has a bit.
template <class Entries, class Index>
OL_INLINE B on_grid(const int8_t *table, int first, uint32_t signs, Index index) {
  Entries entries = {};
  constexpr int size = sizeof(entries[0]);
  OL_UNROLL
  for (int e = 0; e < kRun / size; ++e) {
    entries[e] = load<std::decay_t<decltype(entries[0])>>(table + size * index(first / size + e));
  }
  const B masks = bit_masks(signs >> first % 32);
  return ((B)entries ^ masks) - masks;
}

// Four bytes of seven signs each get an eighth, which makes the number of negative weights even.
OL_INLINE uint32_t with_parity(uint32_t sevens) {
  uint32_t odd = sevens ^ sevens << 4;
  odd ^= odd << 2;
  odd ^= odd << 1;
  return sevens | (odd & 0x80808080);
}

OL_INLINE uint32_t packed_signs(const uint8_t *bytes) {
  const uint32_t word = load<uint32_t>(bytes);
  return with_parity((word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) | (word << 3 & 0x7F000000));
}

OL_INLINE void odd_scales(uint64_t low, uint64_t high, float factor, BlockScales &out) {
  scale_small(small_of(2 * low, 2 * high) + 1, factor, out.scales);
}

// Each run of 32 has its scale in the high nibble of a byte, and those bytes are `stride` apart.
OL_INLINE uint64_t high_nibbles(const uint8_t *bytes, int stride) {
  uint64_t small = 0;
  OL_UNROLL
  for (int run = 0; run < 8; ++run) small |= uint64_t(bytes[run * stride] >> 4) << 8 * run;
  return small;
}

OL_INLINE void sixteen_odd_scales(const uint8_t *b, int place, BlockScales &out) {
  const uint64_t low = nibbles_in_turn(load<uint32_t>(b + place));
  odd_scales(low, nibbles_in_turn(load<uint32_t>(b + place + 4)), half_at(b) / 8, out);
}

template <>
struct Block<OL_IQ3_S> : TableShape<110, 32> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    odd_scales(nibbles_in_turn(load<uint32_t>(b + 106)), 0, half_at(b), out);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    const auto index = [&](int e) { return b[2 + e] | (b[66 + e / 8] >> e % 8 & 1) << 8; };
    return on_grid<Quads>(table, first, load<uint32_t>(b + 74 + first / 32 * 4), index);
  }
};

template <>
struct Block<OL_IQ3_XXS> : TableShape<98, 32> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    odd_scales(high_nibbles(b + 69, 4), 0, half_at(b) / 4, out);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    return on_grid<Quads>(table, first, packed_signs(b + 66 + first / 32 * 4), [&](int e) { return b[2 + e]; });
  }
};

template <>
struct Block<OL_IQ2_S> : TableShape<82, 16> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) { sixteen_odd_scales(b, 74, out); }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    const auto index = [&](int e) { return b[2 + e] | (b[66 + e / 4] >> e % 4 * 2 & 3) << 8; };
    return on_grid<Octets>(table, first, load<uint32_t>(b + 34 + first / 32 * 4), index);
  }
};

template <>
struct Block<OL_IQ2_XS> : TableShape<74, 16> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) { sixteen_odd_scales(b, 66, out); }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    // Each 16 bits have an index, and above it seven signs.
    uint64_t sevens = load<uint64_t>(b + 2 + first / 32 * 8) >> 9 & 0x007F007F007F007F;
    sevens = (sevens | sevens >> 8) & 0x0000FFFF0000FFFF;
    const auto index = [&](int e) { return load<uint16_t>(b + 2 + 2 * e) & 511; };
    return on_grid<Octets>(table, first, with_parity(uint32_t(sevens | sevens >> 16)), index);
  }
};

template <>
struct Block<OL_IQ2_XXS> : TableShape<66, 32> {
  static OL_INLINE void read(const uint8_t *b, BlockScales &out) {
    odd_scales(high_nibbles(b + 9, 8), 0, half_at(b) / 8, out);
  }
  static OL_INLINE B codes(const uint8_t *b, int first, const int8_t *table) {
    const auto index = [&](int e) { return b[2 + e / 4 * 8 + e % 4]; };
    return on_grid<Octets>(table, first, packed_signs(b + 6 + first / 32 * 8), index);
  }
};

// Calls `body` with the codec's Block.
template <int Codec = OL_Q4_1, class Body>
OL_INLINE void with_block(int codec, Body body) {
  if (codec == Codec) return body(Block<Codec>{});
  if constexpr (Codec + 1 < OL_BLOCKS_END) with_block<Codec + 1>(codec, body);
}

// The block's weights from `range.begin` to `range.end`, at their places in `out`. It may write others too.
template <class T>
OL_INLINE void block_values(const uint8_t *block, const int8_t *table, Range range, float *out) {
  BlockScales own;
  T::read(block, own);
  for (unsigned first = range.begin / kRun * kRun; first < range.end; first += kRun) {
    uint8_t codes[kRun];
    store(codes, T::codes(block, first % T::kWeights, table));
    OL_UNROLL
    for (int v = 0; v < kRun; v += kLanes) {
      const unsigned run = (first + v) / T::kSpan;
      const F levels = __builtin_convertvector(load_int8(codes + v) - T::kZero, F), scale = splat(own.scales[run]);
      // The product is exact, so it does not matter whether the two steps are fused.
      store(out + first + v, T::kHasMinimums ? multiply_add(levels, scale, -splat(own.minimums[run])) : levels * scale);
    }
  }
}

// out = the weights of `columns`, which are at most kBlockColumns and do not cross a multiple of that.
// Each is at its column's remainder.
constexpr int kBlockColumns = 256;

template <class T>
void read_blocks(const OlLayout &layout, const uint8_t *row, Range columns, float *out) {
  const int8_t *table = layout.block_table;
  for (int64_t first = columns.begin / T::kWeights * T::kWeights; first < columns.end; first += T::kWeights) {
    const Range own = {first < columns.begin ? columns.begin - first : 0, lesser(columns.end - first, T::kWeights)};
    block_values<T>(row + first / T::kWeights * T::kSize, table, own, out + first % kBlockColumns);
  }
}

typedef void (*BlockReader)(const OlLayout &, const uint8_t *row, Range columns, float *out);

BlockReader find_block_reader(int codec) {
  BlockReader found = nullptr;
  with_block(codec, [&](auto block) { found = read_blocks<decltype(block)>; });
  return found;
}
