// The C interface of the CPU kernels. optlinear/kernels/library.py mirrors it for ctypes.
//
// Matrices are contiguous and row-major, unless they are an OlMatrix. Nothing needs more alignment than its
// element type has, and packed rows need none. The caller checks sizes: these functions trust them.
#pragma once

#include <stdint.h>

#define OL_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// Raise this with any change to this file, so that a stale build is refused.
enum { OL_ABI = 5 };

// tables.py and packing.py in optlinear/formats have the same four numbers.
enum { OL_CANDIDATES = 32, OL_HALF_BINS = 127 };
#define OL_TOLERANCE 0.0135f
#define OL_ROW_FACTOR 0x1p-7f

enum { OL_PORTABLE, OL_NEON, OL_AVX2, OL_AVX512 };

// How an element is stored. The first three are also the types of inputs, outputs and scales.
enum {
  OL_F32,
  OL_BF16,
  OL_F16,
  OL_TABLE3,
  OL_TABLE4,
  OL_INT8,
  OL_E4M3,
  OL_E5M2,
  OL_E3M2,
  OL_E4M7,
  OL_CODECS
};

// A scale can also be OL_E4M3, or this power of two.
enum { OL_E8M0 = OL_CODECS };

enum { OL_OK, OL_NON_FINITE, OL_NO_MEMORY, OL_BAD_ARGUMENT };

// A packed row: `code_bytes` of codes, then `group_bytes` for each `group` columns, which are a scale and
// perhaps a zero point's code. With E4M3 scales it ends in two floats, to multiply and to divide them by.
// With `column_groups` [orders, width] it ends in an int32, the row of that table which gives each column's
// group. An int8 weight is multiplied by `unit` last. A dense row has no scales, and its `group` is its
// width. formats/tables.py describes the fields from `values` on. The values of a 3-bit table are given twice
// over.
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

// One side of a product. The stored rows are `stride` bytes apart, and are its columns if it is `transposed`.
// With a `layout` they are packed, and `type` is what their weights are rounded to.
typedef struct {
  const uint8_t *data;
  const OlLayout *layout;
  int64_t type, stride, transposed, expert_stride;
} OlMatrix;

// scale * left [m, depth] @ right [depth, n]. Only `right` can be packed.
typedef struct {
  OlMatrix left, right;
  int64_t depth;
  double scale;
} OlTerm;

enum { OL_TERMS = 6 };

// out [m, n] = addend + the terms, summed in fp32. The addend may be absent, and a stride of 0 makes it a
// bias.
//
// With `offsets` [experts + 1], expert e has the rows from offsets[e] to offsets[e + 1], and each `right` is
// moved by e * expert_stride bytes. Later rows get only the addend. With `splits_depth` the offsets divide
// the depth of the one term instead, and `out` is [experts, m, n].
typedef struct {
  uint8_t *out;
  int64_t out_type, m, n;
  const int64_t *offsets;
  int64_t experts, splits_depth, term_count;
  OlMatrix addend;
  OlTerm terms[OL_TERMS];
} OlProduct;

// y = x @ W.T + bias + scale * (x @ down.T) @ up.T, with fp32 down [rank, width] and up [rows, rank].
// The rank may be 0, and the bias null.
typedef struct {
  const OlLayout *layout;
  const uint8_t *packed, *bias, *down, *up;
  int64_t rows, bias_type, rank;
  double scale;
} OlLinear;

// y = weight * x / sqrt(mean(x * x) + epsilon). With a null weight, y = x.
typedef struct {
  const uint16_t *weight;
  double epsilon;
} OlNorm;

// A decoder block like Llama's, in bf16. `activation` gives the MLP's function of each of the 65,536 values,
// and `slopes` its derivative.
typedef struct {
  OlLinear query, key, value, output, gate, up, down;
  OlNorm input_norm, query_norm, key_norm, mlp_norm;
  const uint16_t *activation;
  const float *slopes;
  int64_t head_width;
} OlBlock;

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

// The most rows of x for which x @ W.T decodes W in registers, where it is not rounded. It may be zero.
OL_EXPORT int ol_dot_limit(int isa, const OlLayout *layout, int weight_type);

OL_EXPORT int ol_multiply(int isa, int threads, const OlProduct *product);

// In the functions below, `kept` is what a half of the block keeps for its backward, and may be null if there
// is none. It starts with each adapter's fp32 hidden values [m, rank]. Then come, in bf16, the inputs of the
// heads' norms; or after attention the input of the MLP's norm, and the outputs of its gate and up.

// The queries, keys and values of x [m, width]. The first two are rotated by cos and sin [m, head_width].
OL_EXPORT int ol_before_attention(int isa, int threads, const OlBlock *block, int64_t m, void *kept,
                                  const uint16_t *x, const uint16_t *cos, const uint16_t *sin,
                                  uint16_t *queries, uint16_t *keys, uint16_t *values);

// The block's output [m, width], from its input and what attention made of the three above. If `out` is null
// it only fills `kept`, from which ol_finish_block can give the output.
OL_EXPORT int ol_after_attention(int isa, int threads, const OlBlock *block, int64_t m, void *kept,
                                 const uint16_t *x, const uint16_t *attended, uint16_t *out);

OL_EXPORT int ol_finish_block(int isa, int threads, const OlBlock *block, int64_t m, void *kept,
                              uint16_t *out);

// `grad_factors` gets the gradients of down and then up, for each of the half's adapters in turn. Here
// `grad_x` may be null.
OL_EXPORT int ol_before_attention_backward(int isa, int threads, const OlBlock *block, int64_t m, void *kept,
                                           const uint16_t *x, const uint16_t *cos, const uint16_t *sin,
                                           const uint16_t *grad_queries, const uint16_t *grad_keys,
                                           const uint16_t *grad_values, uint16_t *grad_x,
                                           float *grad_factors);

OL_EXPORT int ol_after_attention_backward(int isa, int threads, const OlBlock *block, int64_t m, void *kept,
                                          const uint16_t *attended, const uint16_t *grad, uint16_t *grad_x,
                                          uint16_t *grad_attended, float *grad_factors);

// The steps of kernels/gaussian.py. Bytes hold bf16 values, and the rank is a multiple of OL_RANK_UNIT.
enum { OL_RANK_UNIT = 16, OL_TOKEN_RUN = 32 };

// z [m, rank] from hidden [m, 2 * rank], and each token's part of the mean KL. `eps` may be null.
OL_EXPORT int ol_draw(int isa, int threads, int64_t m, int64_t rank, const float *hidden, const float *gains,
                      const float *eps, uint8_t *z, float *kl_parts);

// `scalars` are the gradient of the mean KL, and the share of the input that dropout kept. `grad_gains` gets
// a row for each OL_TOKEN_RUN tokens, so their sum does not depend on the threads.
OL_EXPORT int ol_draw_backward(int isa, int threads, int64_t m, int64_t rank, const float *hidden,
                               const float *gains, const float *eps, const float *grad_z,
                               const float *scalars, uint8_t *grad_hidden, float *grad_gains);

// out [rows, rank] = each row of the matrix times its gain.
OL_EXPORT int ol_scale_rows(int isa, int threads, int64_t rows, int64_t rank, const uint8_t *matrix,
                            const float *gains, uint8_t *out);

// out [rows] = the dot of each row of the matrix with the same row of `other`.
OL_EXPORT int ol_row_dots(int isa, int threads, int64_t rows, int64_t rank, const uint8_t *matrix,
                          const float *other, float *out);

// out[k, j, i] = source[i, j, k], where source is [first, middle, last].
OL_EXPORT int ol_swap_ends(int isa, int threads, int64_t first, int64_t middle, int64_t last,
                           const float *source, float *out);

#ifdef __cplusplus
}
#endif
