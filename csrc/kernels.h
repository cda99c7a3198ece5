// The single-threaded kernels that each instruction set provides to api.cpp.
//
// An isa_*.cpp file defines a few vector primitives, then includes generic/all.h, which writes every
// kernel in terms of them. All of that sits in an unnamed namespace, so that the linker can never hand
// one instruction set's copy of a function to another.
#pragma once

#include <stdint.h>
#include <string.h>

#include "optlinear.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The packed layout is little-endian."
#endif

#define OL_INLINE inline __attribute__((always_inline))
#define OL_PRAGMA(text) _Pragma(#text)
#define OL_UNROLL_BY(count) OL_PRAGMA(GCC unroll count)
#define OL_UNROLL OL_UNROLL_BY(32)

namespace optlinear {

// A tile of decoded weights, sized for the second-level cache.
constexpr int kTileDepth = 256, kTileColumns = 256;
// Tiles start at multiples of this many columns.
constexpr int kTileUnit = 64;
// The tile with a row of padding, and room for 16 rows on their way in.
constexpr int64_t kGemmScratchBytes = 4 * ((kTileDepth + 1) * kTileColumns + 16 * kTileDepth);
// Vector loops may run this many elements past the end of a scratch array.
constexpr int kSlack = 32;

struct Range {
  int64_t begin, end;
};

// out [m, n] = x [m, depth] @ B, where B is the weight or its transpose.
struct Gemm {
  const OlLayout *layout;
  const uint8_t *packed;
  int weight_type;
  bool transposed;
  const uint8_t *x;
  int x_type;
  int64_t depth, n;
  float *out;
};

// out [m, rows] = x [m, width] @ W.T. `prepared` is whatever `prepare_dot` made of x.
struct Dot {
  const OlLayout *layout;
  const uint8_t *packed;
  int64_t rows;
  int weight_type;
  const float *x;
  int64_t m;
  uint8_t *prepared;
  float *out;
};

struct Kernels {
  // Returns whether the row was finite. `scratch` holds 3 * (width + kSlack) floats.
  bool (*encode_row)(const OlLayout &, const uint8_t *source, int source_type, uint8_t *row, float *scratch);
  void (*decode_row)(const OlLayout &, const uint8_t *row, Range columns, int weight_type, void *out,
                     int out_type);
  void (*convert)(const void *source, int source_type, int64_t count, void *out, int out_type);
  int (*dot_limit)(const OlLayout &, int weight_type);
  // Fills at most 4 * m * width bytes.
  void (*prepare_dot)(const Dot &);
  void (*dot)(const Dot &, Range rows);
  // `columns` is at most kTileColumns wide.
  void (*gemm)(const Gemm &, Range x_rows, Range columns, float *scratch);
};

extern const Kernels kPortable, kNeon, kAvx2, kAvx512;

namespace {

constexpr int64_t type_bytes(int type) { return type == OL_F32 ? 4 : 2; }
constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
}  // namespace optlinear
