// Dense rows of any float type to fp32, and back.

OL_INLINE F load_floats(const uint8_t *source, int type) {
  return type == OL_BF16  ? load_values<OL_BF16>(source)
         : type == OL_F32 ? load_values<OL_F32>(source)
                          : load_values<OL_F16>(source);
}

OL_INLINE void store_floats(uint8_t *out, int type, F values) {
  if (type == OL_BF16) store_rounded<OL_BF16>(out, round_through<OL_BF16>(values));
  else if (type == OL_F32) store_rounded<OL_F32>(out, values);
  else store_rounded<OL_F16>(out, values);
}

// Fewer than kLanes values, followed by zeros.
F load_last_floats(const uint8_t *source, int type, int64_t count) {
  uint8_t bytes[sizeof(F)] = {};
  memcpy(bytes, source, count * type_bytes(type));
  return load_floats(bytes, type);
}

void read_floats(const uint8_t *source, int type, int64_t count, float *out) {
  const int64_t size = type_bytes(type), end = count - count % kLanes;
  for (int64_t j = 0; j < end; j += kLanes) store(out + j, load_floats(source + j * size, type));
  if (end == count) return;
  const F last = load_last_floats(source + end * size, type, count - end);
  memcpy(out + end, &last, 4 * (count - end));
}

void write_sums(const float *sums, const uint8_t *addend, int addend_type, int64_t count, uint8_t *out,
                int out_type) {
  const int64_t addend_size = type_bytes(addend_type), size = type_bytes(out_type),
                end = count - count % kLanes;
  int64_t j = 0;
  // The usual case, without the choices.
  for (; j < end && !addend && out_type == OL_BF16; j += kLanes)
    store_floats(out + 2 * j, OL_BF16, load<F>(sums + j));
  for (; j < end; j += kLanes) {
    const F sum = load<F>(sums + j);
    store_floats(out + j * size, out_type,
                 addend ? sum + load_floats(addend + j * addend_size, addend_type) : sum);
  }
  if (end == count) return;
  F last = load_last_floats(reinterpret_cast<const uint8_t *>(sums + end), OL_F32, count - end);
  if (addend) last += load_last_floats(addend + end * addend_size, addend_type, count - end);
  uint8_t bytes[sizeof(F)];
  store_floats(bytes, out_type, last);
  memcpy(out + end * size, bytes, (count - end) * size);
}
