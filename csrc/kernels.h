// The single-threaded kernels that each instruction set provides to the C interface.
//
// An isa_*.cpp file defines a few vector primitives, then includes generic/all.h, which writes every
// kernel in terms of them. All of that sits in an unnamed namespace, so that the linker can never hand
// one instruction set's copy of a function to another.
#pragma once

#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "optlinear.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The packed layout is little-endian."
#endif

#define OL_INLINE inline __attribute__((always_inline))
#define OL_NOINLINE __attribute__((noinline))
#define OL_PRAGMA(text) _Pragma(#text)
#define OL_UNROLL_BY(count) OL_PRAGMA(GCC unroll count)
#define OL_UNROLL OL_UNROLL_BY(32)

namespace optlinear {

// A tile of decoded weights, sized for the second-level cache. One of floats is given half the columns.
constexpr int kTileDepth = 256, kTileColumns = 512;
// Tiles start at multiples of this many columns.
constexpr int kTileUnit = 32;
// The distance between rows of sums. The padding keeps them out of each other's cache sets.
constexpr int kSumsStride = kTileColumns + 16;
// The tile with a row of padding, room for 16 rows on their way in, and for 6 rows of a masked result.
constexpr int64_t kGemmScratchBytes = 4 * ((kTileDepth + 1) * kTileColumns + 16 * kTileDepth + 6 * kSumsStride);
// Vector loops may run this many elements past the end of a scratch array.
constexpr int kSlack = 32;

struct Range {
  int64_t begin, end;

  OL_INLINE int64_t size() const { return end - begin; }
};

// Some rows, and at most kTileColumns columns, of one term. They are written to `sums`, or added to them.
struct Gemm {
  const OlTerm &term;
  // That of `term.right`, even if it is dense.
  const OlLayout &layout;
  Range rows, columns;
  float *sums;
  bool add;
};

// x [m, width] @ W.T. `prepared` is whatever `prepare_dot` made of x.
struct Dot {
  const OlLayout &layout;
  const uint8_t *packed;
  int weight_type;
  const float *x;
  int64_t m;
  uint8_t *prepared;
};

// One token of ol_draw. `eps` may be null.
struct Draw {
  const float *hidden, *gains, *eps;
  int64_t rank;
};

// Bytes hold bf16 values.
struct GaussianKernels {
  // Returns the sum of the KL.
  float (*draw)(const Draw &, uint8_t *z);
  // `grad_kl` is that of the sum. It adds to `grad_gains`.
  void (*draw_backward)(const Draw &, const float *grad_z, float grad_kl, float kept, uint8_t *grad_hidden,
                        float *grad_gains);
  void (*scale_row)(const uint8_t *row, float gain, int64_t rank, uint8_t *out);
  float (*row_dot)(const uint8_t *row, const float *other, int64_t rank);
};

// A row of floats of any type. It is absent if `data` is null.
struct Row {
  uint8_t *data;
  int type;

  OL_INLINE Row after(int64_t count) const { return {data + count * (type == OL_F32 ? 4 : 2), type}; }
};

// One token of ol_gate.
struct GateRows {
  Row gates, ups, grad, grad_gates, grad_ups, out;
};

// Each works on one token.
struct PartKernels {
  void (*norm)(const OlNorm &, Row x, Row weight, Row bias, Row out);
  void (*norm_backward)(const OlNorm &, Row x, Row weight, Row grad, Row out);
  void (*rotate)(const OlRotation &, Row cos, Row sin, Row x, int64_t heads, int64_t head_stride, Row out);
  void (*gate)(const OlGate &, const GateRows &);
  void (*mask)(const OlMask &, int64_t token, int64_t width, uint8_t *out);
};

struct Kernels {
  // Returns whether the row was finite. `scratch` holds 3 * (width + kSlack) floats.
  bool (*encode_row)(const OlLayout &, const uint8_t *source, int source_type, uint8_t *row, float *scratch);
  void (*decode_row)(const OlLayout &, const uint8_t *row, Range columns, int weight_type, void *out,
                     int out_type);
  void (*read_floats)(const uint8_t *source, int type, int64_t count, float *out);
  // out = sums + addend, where the addend may be null.
  void (*write_sums)(const float *sums, const uint8_t *addend, int addend_type, int64_t count, uint8_t *out,
                     int out_type);
  int (*dot_limit)(const OlLayout &, int weight_type);
  // It and `dot` use at most prepared_bytes.
  void (*prepare_dot)(const Dot &);
  // Writes the products with at most kTileColumns rows of W.
  void (*dot)(const Dot &, Range rows, float *sums);
  void (*gemm)(const Gemm &, float *scratch);
  GaussianKernels gaussian;
  PartKernels parts;
};

extern const Kernels kPortable, kNeon, kAvx2, kAvx512;

namespace {

constexpr int64_t type_bytes(int type) { return type == OL_F32 ? 4 : 2; }
constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr bool is_blocks(int codec) { return codec >= OL_Q4_1 && codec < OL_BLOCKS_END; }

constexpr OlLayout dense_layout(int type, int64_t width, int64_t row_bytes) {
  OlLayout layout = {};
  layout.codec = type;
  layout.width = layout.group = width;
  layout.code_bytes = layout.row_bytes = row_bytes;
  return layout;
}

// The size of `Dot::prepared`. Column orders add, for each group, two values for each of 32 rows of
// weights, a sum for each row of x, and an offset.
constexpr int64_t prepared_bytes(const OlLayout &layout, int64_t m) {
  const int64_t groups = layout.column_groups ? ceil_div(layout.width, layout.group) + kSlack : 0;
  return 4 * ((m + 1) * (layout.width + 8 * kSlack) + (2 * 32 + m + 1) * groups);
}

constexpr bool is_all_bf16(const OlTerm &term) {
  return term.left.type == OL_BF16 && term.right.type == OL_BF16 && !term.masked;
}

}  // namespace
}  // namespace optlinear
