// Small helpers on vectors and codecs.

template <class T>
OL_INLINE T load(const void *address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
OL_INLINE void store(void *address, T value) {
  memcpy(address, &value, sizeof value);
}

template <class To, class From>
OL_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Subtracting zero keeps the sign of -0, which adding it would not.
OL_INLINE F splat(float value) { return value - F{}; }

OL_INLINE U lane_numbers() {
  U lanes = {};
  OL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

OL_INLINE I greater(I a, I b) { return a > b ? a : b; }

OL_INLINE I magnitude_bits(F value) { return (I)value & 0x7FFFFFFF; }

// Rounds to nearest even, for magnitudes below 2^22. Unlike a cast, it is defined for every input.
OL_INLINE U round_to_integer(F value) { return (U)(value + 12582912.0f) - 0x4B400000u; }

// exp(x) = power + rest, where `power` is a power of two. For magnitudes up to 87.
struct Exponential {
  F power, rest;

  OL_INLINE explicit Exponential(F x) {
    const U n = round_to_integer(x * 1.44269504f);
    const F whole = __builtin_convertvector((I)n, F);
    const F reduced = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    F series = splat(1.0f / 5040);
    constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f};
    for (const float coefficient : kTerms) series = multiply_add(series, reduced, splat(coefficient));
    power = (F)((n + 127) << 23);
    rest = series * reduced * power;
  }
};

OL_INLINE float sum_lanes(F value) {
  OL_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    OL_UNROLL
    for (int lane = 0; lane < half; ++lane) value[lane] += value[lane + half];
  }
  return value[0];
}

// The low 16 bits of a NaN must be zero. Others could carry into the sign, or leave an infinity.
template <class Bits>
OL_INLINE Bits round_bits_to_bf16(Bits bits) {
  return (bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u;
}

// Gives every NaN the payload that rounding to bf16 keeps. Arithmetic passes that payload on.
OL_INLINE F with_plain_nans(F value) { return value == value ? value : splat(__builtin_nanf("")); }

// For values whose NaNs are plain or come from bf16. Decoding has no time to look at each weight.
template <int Type>
OL_INLINE F round_plain_through(F value) {
  if constexpr (Type == OL_BF16) return (F)round_bits_to_bf16((U)value);
  if constexpr (Type == OL_F16) return from_half(to_half(value));
  return value;
}

template <int Type>
OL_INLINE F round_through(F value) {
  return round_plain_through<Type>(Type == OL_BF16 ? with_plain_nans(value) : value);
}

OL_INLINE F round_through(F value, int type) {
  return type == OL_BF16  ? round_through<OL_BF16>(value)
         : type == OL_F16 ? round_through<OL_F16>(value)
                          : value;
}

constexpr bool is_dense(int codec) { return codec <= OL_F16; }

constexpr bool is_table(int codec) { return codec == OL_TABLE3 || codec == OL_TABLE4; }

constexpr int code_bits(int codec) {
  constexpr int bits[] = {32, 16, 16, 3, 4, 8, 8, 8, 6, 12};
  return bits[codec];
}

constexpr int exponent_bits(int codec) { return codec == OL_E5M2 ? 5 : codec == OL_E3M2 ? 3 : 4; }

constexpr int exponent_bias(int codec) { return (1 << (exponent_bits(codec) - 1)) - 1; }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls `body` with the lesser of `count` and `Most` as a compile-time constant. `count` is at least 1.
template <int Most, class Body>
OL_INLINE void with_count(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Calls `body` with the codec as a compile-time constant.
template <class Body>
OL_INLINE void with_codec(int codec, Body body) {
  switch (codec) {
    case OL_F32: return body(Constant<OL_F32>{});
    case OL_BF16: return body(Constant<OL_BF16>{});
    case OL_F16: return body(Constant<OL_F16>{});
    case OL_TABLE3: return body(Constant<OL_TABLE3>{});
    case OL_TABLE4: return body(Constant<OL_TABLE4>{});
    case OL_INT8: return body(Constant<OL_INT8>{});
    case OL_E4M3: return body(Constant<OL_E4M3>{});
    case OL_E5M2: return body(Constant<OL_E5M2>{});
    case OL_E3M2: return body(Constant<OL_E3M2>{});
    case OL_E4M7: return body(Constant<OL_E4M7>{});
  }
}
