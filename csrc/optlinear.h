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
enum { OL_ABI = 7 };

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

// GGUF's blocks, in the order of formats/block_types.py. They are codecs too, and cannot be encoded.
enum {
  OL_Q4_1 = OL_E8M0 + 1,
  OL_Q5_0,
  OL_Q5_1,
  OL_Q2_K,
  OL_Q3_K,
  OL_Q4_K,
  OL_Q5_K,
  OL_Q6_K,
  OL_IQ4_XS,
  OL_IQ3_S,
  OL_IQ3_XXS,
  OL_IQ2_S,
  OL_IQ2_XS,
  OL_IQ2_XXS,
  OL_BLOCKS_END
};

// The type of a weight or a bias that is left out. A null pointer alone may be a tensor that has been freed.
enum { OL_ABSENT = -1 };

enum { OL_OK, OL_NON_FINITE, OL_NO_MEMORY, OL_BAD_ARGUMENT };

// A packed row: `code_bytes` of codes, then `group_bytes` for each `group` columns, which are a scale and
// perhaps a zero point's code. With E4M3 scales it ends in two floats, to multiply and to divide them by.
// With `column_groups` [orders, width] it ends in an int32, the row of that table which gives each column's
// group. An int8 weight is multiplied by `unit` last. A dense row has no scales, and its `group` is its
// width. formats/tables.py describes the fields from `values` on. The values of a 3-bit table are given twice
// over.
//
// A row of GGUF's blocks has no `code_bytes`. Each group is a block, whose indices choose from `block_table`.
typedef struct {
  int32_t codec, scale_type, zero_point, half_scales;
  int64_t width, group, code_bytes, group_bytes, row_bytes, orders;
  const int16_t *column_groups;
  const int8_t *block_table;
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

// Which inputs dropout keeps, by their token and column. A threshold of 0 keeps all.
typedef struct {
  int64_t seed, threshold, first_token;
} OlMask;

enum { OL_UNMASKED, OL_MASKED_LEFT, OL_MASKED_RIGHT, OL_MASKED_RESULT };

// scale * left [m, depth] @ right [depth, n]. Only `right` can be packed. A side that is `masked` is not
// transposed.
typedef struct {
  OlMatrix left, right;
  int64_t depth;
  double scale;
  OlMask mask;
  int64_t masked;
} OlTerm;

enum { OL_LAYERS = 3, OL_ADAPTERS = 6, OL_TERMS = OL_LAYERS + OL_ADAPTERS };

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

// The parts of a block. kernels/parts/specs.py has their formulas. Their strides count elements.

// x @ W.T + bias. The bias may be absent. The rows of a layer that a call leaves out may be null.
typedef struct {
  const OlLayout *layout;
  const uint8_t *packed, *bias;
  int64_t rows, bias_type, grad_stride;
} OlLinear;

// Adds scale * (x * mask) @ a.T @ b.T to a layer, with a [rank, width] and b [rows, rank].
typedef struct {
  const uint8_t *a, *b;
  int64_t layer, type, rank;
  double scale;
  OlMask mask;
} OlLowRank;

// Layers that share the input x [m, width]. `type` is that of x, the weights and the outputs.
typedef struct {
  int64_t type, width, layer_count, adapter_count;
  OlLinear layers[OL_LAYERS];
  OlLowRank adapters[OL_ADAPTERS];
} OlStack;

typedef struct {
  int64_t type, weight_type, bias_type, width, centers;
  double epsilon, offset;
} OlNorm;

// A step of 2 goes with a gap of 1.
typedef struct {
  int64_t step, gap;
} OlPairing;

// For x [batch, tokens, heads, width]. cos and sin have a row for each token, or for those of one sequence.
typedef struct {
  int64_t type, angle_type, out_type, batch, tokens, width, angle_rows, angle_columns, backward, pairs;
  OlPairing reads, writes, angles;
} OlRotation;

enum { OL_SILU, OL_GELU, OL_GELU_TANH, OL_RELU, OL_RELU_SQUARED, OL_ACTIVATIONS };

// `strides` are those of ol_gate's six matrices.
typedef struct {
  int64_t type, width, activation;
  double slope, limit, shift;
  int64_t strides[6];
} OlGate;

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

// `hidden` is each adapter's (x * mask) @ a.T in turn, as fp32 [m, rank]. This works it out, unless it
// `has_hidden`, and then each layer's output that is not null. If `hidden` is null it is not kept.
OL_EXPORT int ol_project(int isa, int threads, const OlStack *stack, int64_t m, const void *x, float *hidden,
                         int64_t has_hidden, void *out0, void *out1, void *out2);

// The gradients of `hidden`, and of each adapter's b in turn, from those of the outputs.
OL_EXPORT int ol_b_gradients(int isa, int threads, const OlStack *stack, int64_t m, const float *hidden,
                             const void *grad0, const void *grad1, const void *grad2, float *grad_hidden,
                             float *grad_b);

// The gradient of x through each layer whose own is not null, and through that layer's adapters.
OL_EXPORT int ol_input_gradient(int isa, int threads, const OlStack *stack, int64_t m,
                                const float *grad_hidden, const void *grad0, const void *grad1,
                                const void *grad2, void *grad_x);

OL_EXPORT int ol_a_gradients(int isa, int threads, const OlStack *stack, int64_t m, const void *x,
                             const float *grad_hidden, float *grad_a);

// The weight and the bias may be absent.
OL_EXPORT int ol_norm(int isa, int threads, const OlNorm *norm, int64_t m, const void *x, int64_t x_stride,
                      const void *weight, const void *bias, void *out);

OL_EXPORT int ol_norm_backward(int isa, int threads, const OlNorm *norm, int64_t m, const void *x,
                               int64_t x_stride, const void *weight, const void *grad, int64_t grad_stride,
                               void *out);

OL_EXPORT int ol_rotate(int isa, int threads, const OlRotation *rotation, const void *cos, const void *sin,
                        const void *x, int64_t heads, int64_t batch_stride, int64_t token_stride,
                        int64_t head_stride, void *out);

// `ups` may be null. Given `grad`, it also writes the two gradients, and `out` may be null or `grad` itself.
OL_EXPORT int ol_gate(int isa, int threads, const OlGate *gate, int64_t m, const void *gates, const void *ups,
                      const void *grad, void *grad_gates, void *grad_ups, void *out);

// out [m, width] = 1 where an input is kept, and 0 elsewhere.
OL_EXPORT int ol_mask(int isa, int threads, const OlMask *mask, int64_t m, int64_t width, uint8_t *out);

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
