// The C interface of the CPU kernels. optlinear/kernels/library.py mirrors it for ctypes.
//
// Matrices are contiguous and row-major. Nothing needs more alignment than its element type has, and
// packed rows need none. The caller checks sizes: these functions trust them.
#pragma once

#include <stdint.h>

#define OL_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// Raise this with any change to this file, so that a stale build is refused.
enum { OL_ABI = 4 };

// tables.py and packing.py in optlinear/formats have the same four numbers.
enum { OL_CANDIDATES = 32, OL_HALF_BINS = 127 };
#define OL_TOLERANCE 0.0135f
#define OL_ROW_FACTOR 0x1p-7f

enum { OL_PORTABLE, OL_NEON, OL_AVX2, OL_AVX512 };

// How an element is stored. The first three are also the types of inputs, outputs and scales.
enum { OL_F32, OL_BF16, OL_F16, OL_TABLE3, OL_TABLE4, OL_INT8, OL_E4M3, OL_E5M2, OL_E3M2, OL_E4M7, OL_CODECS };

// A scale can also be OL_E4M3, or this power of two.
enum { OL_E8M0 = OL_CODECS };

enum { OL_OK, OL_NON_FINITE, OL_NO_MEMORY, OL_BAD_ARGUMENT };

// A packed row: `code_bytes` of codes, then `group_bytes` for each `group` columns, which are a scale and
// perhaps a zero point's code. With E4M3 scales it ends in two floats, to multiply and to divide them by.
// With `column_groups` [orders, width] it ends in an int32, the row of that table which gives each column's
// group. An int8 weight is multiplied by `unit` last. A dense row has no scales, and its `group` is its width.
// formats/tables.py describes the fields from `values` on. The values of a 3-bit table are given twice over.
typedef struct {
  int32_t codec, scale_type, zero_point, half_scales;
  int64_t width, group, code_bytes, group_bytes, row_bytes, orders;
  const int16_t *column_groups;
  const float *values, *ratios;
  const int16_t *thresholds;
  const uint16_t *losses;
  const int16_t *order;
  float largest, half_cap, full_cap, fixed_point, unit;
} OlLayout;

OL_EXPORT int ol_abi(void);

// Whether this build has OpenMP. Without it, `threads` is ignored.
OL_EXPORT int ol_threaded(void);

// Whether this build has the instruction set, and this CPU can run it.
OL_EXPORT int ol_supports(int isa);

// packed [rows, row_bytes] = source [rows, width].
OL_EXPORT int ol_encode(int isa, int threads, const OlLayout *layout, uint8_t *packed, int64_t rows,
                        const void *source, int source_type);

// out [rows, columns] = columns [first, first + columns) of W, rounded through `weight_type`.
// `out_type` is `weight_type` or OL_F32.
OL_EXPORT int ol_decode(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows,
                        int weight_type, int64_t first, int64_t columns, void *out, int out_type);

// The most rows of x for which ol_dot is faster than ol_gemm. Zero means that ol_dot refuses the layout.
OL_EXPORT int ol_dot_limit(int isa, const OlLayout *layout, int weight_type);

// out [m, rows] = x [m, width] @ W.T, both of `x_type`, decoding in registers. W is not rounded.
OL_EXPORT int ol_dot(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows,
                     int weight_type, const void *x, int x_type, int64_t m, void *out);

// out [m, rows] = x [m, width] @ W.T if `transposed`, else out [m, width] = x [m, rows] @ W.
// W is decoded a tile at a time, and rounded through `weight_type`.
OL_EXPORT int ol_gemm(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows,
                      int weight_type, const void *x, int x_type, int64_t m, float *out, int transposed);

#ifdef __cplusplus
}
#endif
