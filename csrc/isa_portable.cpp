// The primitives of generic/all.h for any CPU, in the compiler's own vector types.
#include "kernels.h"

namespace optlinear {
namespace {

constexpr int kLanes = 4, kStripVectors = 2;
typedef float F __attribute__((vector_size(16)));
typedef int32_t I __attribute__((vector_size(16)));
typedef uint32_t U __attribute__((vector_size(16)));
typedef uint16_t H __attribute__((vector_size(8)));

constexpr int kRun = 16;
typedef uint8_t Bytes __attribute__((vector_size(16)));

OL_INLINE Bytes repeat_sixteen(const uint8_t *bytes) {
  Bytes all;
  memcpy(&all, bytes, sizeof all);
  return all;
}

OL_INLINE Bytes pick_bytes(Bytes table, Bytes index) {
  Bytes picked = {};
  for (int j = 0; j < kRun; ++j) picked[j] = table[index[j]];
  return picked;
}

OL_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }

OL_INLINE U widen(H values) { return __builtin_convertvector(values, U); }

OL_INLINE H narrow(U values) { return __builtin_convertvector(values, H); }

// The difference of the fp32 and fp16 exponent biases, in the place of an fp32 exponent.
constexpr uint32_t kRebias = (127 - 15) << 23;

OL_INLINE F from_half(H values) {
  const U bits = widen(values), magnitude = bits & 0x7FFFu;
  const U subnormal = (U)(__builtin_convertvector((I)magnitude, F) * 0x1p-24f);
  const U normal = (magnitude << 13) + kRebias;
  const U unsigned_bits = (I)magnitude < 0x400    ? subnormal
                          : (I)magnitude < 0x7C00 ? normal
                                                  : normal + kRebias;
  return (F)(unsigned_bits | (bits & 0x8000u) << 16);
}

OL_INLINE H to_half(F values) {
  const U bits = (U)values & 0x7FFFFFFFu;
  // Floats just above a half are 2^-24 apart, as fp16 subnormals are, so the addition does the rounding.
  const U subnormal = (U)((F)bits + 0.5f) - 0x3F000000u;
  const U normal = (bits - kRebias + 0xFFFu + ((bits >> 13) & 1u)) >> 13;
  const U too_large = (I)bits > 0x7F800000 ? U{} + 0x7E00u : U{} + 0x7C00u;
  const U magnitude = (I)bits < 0x38800000 ? subnormal : (I)bits < 0x47800000 ? normal : too_large;
  return narrow(magnitude | ((U)values >> 16 & 0x8000u));
}

OL_INLINE I load_int8(const uint8_t *codes) {
  return I{int8_t(codes[0]), int8_t(codes[1]), int8_t(codes[2]), int8_t(codes[3])};
}

template <int Bits>
OL_INLINE H load_high(const uint8_t *codes) {
  uint64_t word = 0;
  OL_UNROLL
  for (int i = 0; i < Bits / 2; ++i) word |= uint64_t{codes[i]} << (8 * i);
  H result = {};
  OL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = uint16_t(word >> (lane * Bits) << (16 - Bits));
  return result;
}

OL_INLINE U load_nibbles(const uint8_t *codes) {
  const uint32_t first = codes[0], second = codes[1];
  return U{first, first >> 4, second, second >> 4};
}

OL_INLINE F lookup(const F *table, U index) {
  float entries[kLanes];
  OL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    memcpy(entries + lane, reinterpret_cast<const uint8_t *>(table) + 4 * (index[lane] & 15), 4);
  }
  return F{entries[0], entries[1], entries[2], entries[3]};
}

OL_INLINE int32_t largest(I values) {
  int32_t best = values[0];
  OL_UNROLL
  for (int lane = 1; lane < kLanes; ++lane) best = values[lane] > best ? values[lane] : best;
  return best;
}

OL_INLINE void transpose(F *rows) {
  const F a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  OL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = F{a[lane], b[lane], c[lane], d[lane]};
}

#include "generic/all.h"

}  // namespace

const Kernels kPortable = {encode_row, decode_row,  read_floats, write_sums,
                           dot_limit,  prepare_dot, dot,         gemm, kGaussian, kParts};

}  // namespace optlinear
