// The primitives of generic/all.h for 64-bit Arm, where NEON is always present.
#include "kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>

namespace optlinear {
namespace {

constexpr int kLanes = 4, kStripVectors = 4;
typedef float F __attribute__((vector_size(16)));
typedef int32_t I __attribute__((vector_size(16)));
typedef uint32_t U __attribute__((vector_size(16)));
typedef uint16_t H __attribute__((vector_size(8)));

// In two loads at most: copying an odd size would go through the stack.
template <int Bytes>
OL_INLINE uint8x8_t load_bytes(const uint8_t *bytes) {
  constexpr int head_bytes = Bytes >= 4 ? 4 : 2;
  uint32_t head = 0;
  uint16_t tail = 0;
  memcpy(&head, bytes, head_bytes);
  memcpy(&tail, bytes + head_bytes, Bytes - head_bytes);
  return vcreate_u8(head | uint64_t{tail} << (8 * head_bytes));
}

constexpr int kRun = 16;
typedef uint8x16_t Bytes;

OL_INLINE Bytes repeat_sixteen(const uint8_t *bytes) { return vld1q_u8(bytes); }

OL_INLINE Bytes pick_bytes(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }

OL_INLINE F multiply_add(F a, F b, F c) {
  return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

OL_INLINE U widen(H values) { return (U)vmovl_u16((uint16x4_t)values); }

OL_INLINE H narrow(U values) { return (H)vmovn_u32((uint32x4_t)values); }

OL_INLINE F from_half(H values) { return (F)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)values)); }

OL_INLINE H to_half(F values) { return (H)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)); }

OL_INLINE I load_int8(const uint8_t *codes) {
  return (I)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_bytes<4>(codes)))));
}

// Each lane takes the two bytes that hold its code, and shifts the code to the top.
template <int Bits>
OL_INLINE H load_high(const uint8_t *codes) {
  const uint8x8_t bytes = load_bytes<Bits / 2>(codes);
  if constexpr (Bits == 6) return (H)vtbl1_u8(bytes, uint8x8_t{0, 1, 0, 1, 1, 2, 1, 2}) << H{10, 4, 6, 0};
  if constexpr (Bits == 12) return (H)vtbl1_u8(bytes, uint8x8_t{0, 1, 1, 2, 3, 4, 4, 5}) << H{4, 0, 4, 0};
  return (H)vzip1_u8(bytes, bytes);
}

OL_INLINE U load_nibbles(const uint8_t *codes) {
  uint16_t word;
  memcpy(&word, codes, 2);
  return (U{} + uint32_t{word}) >> U{0, 4, 8, 12};
}

OL_INLINE F lookup(const F *table, U index) {
  const uint8x16x4_t bytes = {
      {(uint8x16_t)table[0], (uint8x16_t)table[1], (uint8x16_t)table[2], (uint8x16_t)table[3]}};
  return (F)vqtbl4q_u8(bytes, (uint8x16_t)((index & 15u) * 0x04040404u + 0x03020100u));
}

OL_INLINE int32_t largest(I values) { return vmaxvq_s32((int32x4_t)values); }

// Interleaving the first half of the rows with the second, twice, transposes them.
OL_INLINE void transpose(F *rows) {
  OL_UNROLL
  for (int round = 0; round < 2; ++round) {
    const float32x4x2_t front = vzipq_f32((float32x4_t)rows[0], (float32x4_t)rows[2]);
    const float32x4x2_t back = vzipq_f32((float32x4_t)rows[1], (float32x4_t)rows[3]);
    rows[0] = (F)front.val[0];
    rows[1] = (F)front.val[1];
    rows[2] = (F)back.val[0];
    rows[3] = (F)back.val[1];
  }
}

#include "generic/all.h"

}  // namespace

const Kernels kNeon = {encode_row,  decode_row, read_floats, write_sums, dot_limit,
                       prepare_dot, dot,        gemm,        kGaussian, kParts};

}  // namespace optlinear

#endif
