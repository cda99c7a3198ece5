// One token of a norm, a rotary embedding or a gate. Each works in fp32, and rounds once.

// kLanes values of the row from `j` on. Beyond `width` they are zero.
OL_INLINE F read(Row row, int64_t j, int64_t width) {
  const uint8_t *source = row.data + j * type_bytes(row.type);
  return j + kLanes <= width ? load_floats(source, row.type) : load_last_floats(source, row.type, width - j);
}

void write_last(uint8_t *out, int type, int64_t count, F values) {
  uint8_t bytes[sizeof(F)];
  store_floats(bytes, type, values);
  memcpy(out, bytes, count * type_bytes(type));
}

OL_INLINE void write(Row row, int64_t j, int64_t width, F values) {
  uint8_t *out = row.data + j * type_bytes(row.type);
  if (j + kLanes <= width) store_floats(out, row.type, values);
  else write_last(out, row.type, width - j, values);
}

// The mean of `term(j)` over the row.
template <class Term>
OL_INLINE float mean(int64_t width, Term term) {
  F total = {};
  int64_t j = 0;
  for (; j + kLanes <= width; j += kLanes) total += term(j);
  if (j < width) total += (I)lane_numbers() < int32_t(width - j) ? term(j) : F{};
  return sum_lanes(total) / float(width);
}

// A row at unit size.
struct Normalized {
  const Row x;
  const int64_t width;
  float center = 0, factor = 1;

  OL_INLINE Normalized(const OlNorm &norm, Row x) : x(x), width(norm.width) {
    if (norm.centers) center = mean(width, *this);
    const float variance = mean(width, [&](int64_t j) { return (*this)(j) * (*this)(j); });
    factor = 1 / __builtin_sqrtf(variance + float(norm.epsilon));
  }

  OL_INLINE F operator()(int64_t j) const { return (read(x, j, width) - center) * factor; }
};

OL_INLINE F gain(const OlNorm &norm, Row weight, int64_t j) {
  return weight.data ? read(weight, j, norm.width) + float(norm.offset) : splat(1);
}

void norm_row(const OlNorm &shared, Row x, Row weight, Row bias, Row out) {
  // A copy, because the compiler must assume that stores through `out` change the original.
  const OlNorm norm = shared;
  const Normalized unit(norm, x);
  for (int64_t j = 0; j < norm.width; j += kLanes) {
    const F scaled = unit(j) * gain(norm, weight, j);
    write(out, j, norm.width, bias.data ? scaled + read(bias, j, norm.width) : scaled);
  }
}

void norm_row_backward(const OlNorm &shared, Row x, Row weight, Row grad, Row out) {
  const OlNorm norm = shared;
  const Normalized unit(norm, x);
  const auto weighted = [&](int64_t j) { return read(grad, j, norm.width) * gain(norm, weight, j); };
  const float along = mean(norm.width, [&](int64_t j) { return weighted(j) * unit(j); });
  const float center = norm.centers ? mean(norm.width, weighted) : 0;
  for (int64_t j = 0; j < norm.width; j += kLanes) {
    write(out, j, norm.width, (weighted(j) - unit(j) * along - center) * unit.factor);
  }
}

// One column of kLanes pairs, from pair `j` on. `gap` is 0 for their first column.
OL_INLINE F read_pairs(Row row, int64_t step, int64_t gap, int64_t j, int64_t pairs) {
  if (step == 1) return read(row, gap + j, gap + pairs);
  float values[2 * kLanes];
  store(values, read(row, 2 * j, 2 * pairs));
  store(values + kLanes, 2 * j + kLanes < 2 * pairs ? read(row, 2 * j + kLanes, 2 * pairs) : F{});
  F picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = values[2 * lane + gap];
  return picked;
}

OL_INLINE void write_pairs(Row row, OlPairing pairing, int64_t j, int64_t pairs, F first, F second) {
  if (pairing.step == 1) {
    write(row, j, pairs, first);
    write(row, pairing.gap + j, pairing.gap + pairs, second);
    return;
  }
  float values[2 * kLanes];
  for (int lane = 0; lane < kLanes; ++lane) values[2 * lane] = first[lane], values[2 * lane + 1] = second[lane];
  write(row, 2 * j, 2 * pairs, load<F>(values));
  if (2 * j + kLanes < 2 * pairs) write(row, 2 * j + kLanes, 2 * pairs, load<F>(values + kLanes));
}

void rotate_heads(const OlRotation &shared, Row cos, Row sin, Row x, int64_t heads, int64_t head_stride,
                  Row out) {
  const OlRotation turn = shared;
  const OlPairing reads = turn.backward ? turn.writes : turn.reads;
  const OlPairing writes = turn.backward ? turn.reads : turn.writes;
  const int64_t pairs = turn.pairs;
  for (int64_t j = 0; j < pairs; j += kLanes) {
    const auto angle = [&](Row table, bool is_second) {
      return read_pairs(table, turn.angles.step, is_second * turn.angles.gap, j, pairs);
    };
    const F cos1 = angle(cos, false), cos2 = angle(cos, true);
    const F sin1 = turn.backward ? -angle(sin, true) : angle(sin, false);
    const F sin2 = turn.backward ? -angle(sin, false) : angle(sin, true);
    for (int64_t head = 0; head < heads; ++head) {
      const Row own = x.after(head * head_stride);
      const F a = read_pairs(own, reads.step, 0, j, pairs), b = read_pairs(own, reads.step, reads.gap, j, pairs);
      write_pairs(out.after(head * turn.width), writes, j, pairs, a * cos1 - b * sin1, b * cos2 + a * sin2);
    }
  }
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t j = 2 * pairs; j < turn.width; j += kLanes) {
      write(out.after(head * turn.width), j, turn.width, read(x.after(head * head_stride), j, turn.width));
    }
  }
}

// exp(x) for x <= 0. It is zero where the result would be subnormal.
OL_INLINE F exp_of_negative(F x) {
  const Exponential split(x < -87.0f ? splat(-87) : x);
  return x < -87.0f ? F{} : split.power + split.rest;
}

// A function's value and its derivative.
struct Curve {
  F value, slope;
};

OL_INLINE Curve sigmoid(F x) {
  const F small = exp_of_negative(-(F)magnitude_bits(x)), upper = 1 / (1 + small), lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

// The normal distribution's share below x, by formula 7.1.26 of Abramowitz and Stegun. It errs by 1e-7.
OL_INLINE Curve normal_share(F x) {
  const F bell = exp_of_negative(x * x * -0.5f), t = 1 / (1 + (F)magnitude_bits(x) * 0.231641888f);
  F series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  for (const float coefficient : kTerms) series = series * t + coefficient;
  const F tail = series * t * bell * 0.5f;
  return {x < 0 ? tail : 1 - tail, bell * 0.398942280f};
}

template <int Activation>
OL_INLINE Curve activate(F x, float slope) {
  Curve share;
  if constexpr (Activation == OL_SILU) {
    share = sigmoid(x * slope);
    share.slope *= slope;
  } else if constexpr (Activation == OL_GELU) {
    share = normal_share(x);
  } else if constexpr (Activation == OL_GELU_TANH) {
    // (1 + tanh(u)) / 2 is sigmoid(2 * u).
    constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;
    share = sigmoid(x * (kLinear + kCubic * x * x));
    share.slope *= kLinear + 3 * kCubic * x * x;
  } else {
    // In this order a NaN stays one.
    const F positive = x <= 0 ? F{} : x;
    if constexpr (Activation == OL_RELU) return {positive, x <= 0 ? F{} : splat(1)};
    return {positive * positive, 2 * positive};
  }
  return {x * share.value, share.value + x * share.slope};
}

template <int Activation, bool Backward>
void gate_span(const OlGate &gate, const GateRows &shared) {
  const GateRows rows = shared;
  const int64_t width = gate.width;
  const float slope = float(gate.slope), shift = float(gate.shift);
  const F limit = splat(float(gate.limit));
  for (int64_t j = 0; j < width; j += kLanes) {
    const F gates = read(rows.gates, j, width), ups = rows.ups.data ? read(rows.ups, j, width) : F{};
    const Curve curve = activate<Activation>(gates > limit ? limit : gates, slope);
    const F factor = rows.ups.data ? (ups > limit ? limit : ups < -limit ? -limit : ups) + shift : splat(1);
    if constexpr (Backward) {
      const F grad = read(rows.grad, j, width);
      write(rows.grad_gates, j, width, gates > limit ? F{} : grad * factor * curve.slope);
      if (rows.ups.data) write(rows.grad_ups, j, width, (F)magnitude_bits(ups) > limit ? F{} : grad * curve.value);
    }
    if (rows.out.data) write(rows.out, j, width, curve.value * factor);
  }
}

void gate_row(const OlGate &gate, const GateRows &rows) {
  with_count<OL_ACTIVATIONS>(gate.activation + 1, [&](auto count) {
    constexpr int Activation = decltype(count)::value - 1;
    (rows.grad.data ? gate_span<Activation, true> : gate_span<Activation, false>)(gate, rows);
  });
}

constexpr PartKernels kParts = {norm_row, norm_row_backward, rotate_heads, gate_row, mask_row};
