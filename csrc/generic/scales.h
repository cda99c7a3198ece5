// What follows the codes of a packed row: scales, zero points and the row's tail.

// Through fp16, whose conversion keeps subnormals whatever the CPU has been told to flush.
OL_INLINE float half_to_float(uint16_t bits) { return from_half(H{} + bits)[0]; }

OL_INLINE float read_scale(const OlLayout &layout, const uint8_t *row, int64_t group) {
  const uint8_t *scale = row + layout.code_bytes + group * layout.group_bytes;
  if (layout.scale_type == OL_BF16) return bit_cast<float>(uint32_t{load<uint16_t>(scale)} << 16);
  if (layout.scale_type == OL_F32) return load<float>(scale);
  if (layout.scale_type == OL_F16) return half_to_float(load<uint16_t>(scale));
  if (layout.scale_type == OL_E8M0) return bit_cast<float>(*scale ? uint32_t{*scale} << 23 : 1u << 22);
  const float small = half_to_float(uint16_t((*scale & 0x80) << 8 | (*scale & 0x7F) << 7)) * 256.0f;
  const uint8_t *factors = row + layout.row_bytes - 8;
  return small * load<float>(factors) / load<float>(factors + 4);
}

// The value of a group's zero point, in a layout that has them.
OL_INLINE float read_zero(const OlLayout &layout, const uint8_t *row, int64_t group) {
  const int code = row[layout.code_bytes + (group + 1) * layout.group_bytes - 1];
  return layout.values[layout.codec == OL_TABLE4 ? code & 15 : code];
}

// The group of each column of the row, in a layout that has column orders.
OL_INLINE const int16_t *read_order(const OlLayout &layout, const uint8_t *row) {
  const int64_t number = load<uint32_t>(row + layout.row_bytes - 4);
  return layout.column_groups + lesser(number, layout.orders - 1) * layout.width;
}
