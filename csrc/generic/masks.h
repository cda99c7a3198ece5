// Dropout's masks. kernels/parts/reference.py gives the same.

// Chris Wellons's public-domain hash `lowbias32`.
template <class Bits>
OL_INLINE Bits mixed(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

// The mask of one token.
struct MaskRow {
  const uint32_t key;
  const int32_t threshold;

  OL_INLINE MaskRow(const OlMask &mask, int64_t token)
      : key(mixed(mixed(uint32_t(mask.seed + mask.first_token + token)) ^ uint32_t(mask.seed >> 32))),
        threshold(int32_t(mask.threshold)) {}

  // 1 for each of the kLanes columns from `column` on that is kept, and 0 for the others.
  OL_INLINE F operator()(int64_t column) const {
    const U bits = mixed((lane_numbers() + uint32_t(column)) * 0x9E3779B9u ^ key);
    return (I)(bits >> 8) >= threshold ? splat(1) : F{};
  }
};

// For scratch memory, which holds these columns of the token.
OL_INLINE void apply_mask(const OlMask &mask, int64_t token, Range columns, float *values) {
  const MaskRow kept(mask, token);
  for (int64_t j = 0; j < columns.size(); j += kLanes) {
    store(values + j, load<F>(values + j) * kept(columns.begin + j));
  }
}

void mask_row(const OlMask &mask, int64_t token, int64_t width, uint8_t *out) {
  const MaskRow kept(mask, token);
  for (int64_t j = 0; j < width; j += kLanes) {
    const F ones = kept(j);
    for (int64_t lane = 0; lane < lesser(kLanes, width - j); ++lane) out[j + lane] = ones[lane] != 0;
  }
}
