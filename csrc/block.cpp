// All of a decoder block but its attention, for the few tokens of a step of generation.
//
// Values are rounded to bf16 wherever the model's own code rounds them.
#include <math.h>

#include "runtime.h"

namespace optlinear {
namespace {

OL_INLINE float widened(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

OL_INLINE uint16_t rounded(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return uint16_t((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

OL_INLINE uint16_t times(uint16_t a, uint16_t b) { return rounded(widened(a) * widened(b)); }

OL_INLINE uint16_t plus(uint16_t a, uint16_t b) { return rounded(widened(a) + widened(b)); }

void normalize(const OlNorm &norm, const uint16_t *x, int64_t rows, int64_t width, uint16_t *out) {
  for (int64_t i = 0; i < rows; ++i, x += width, out += width) {
    // Separate sums, which the compiler can keep in vectors.
    float parts[16] = {}, total = 0;
    int64_t j = 0;
    for (; j + 16 <= width; j += 16) {
      for (int lane = 0; lane < 16; ++lane) parts[lane] += widened(x[j + lane]) * widened(x[j + lane]);
    }
    for (; j < width; ++j) total += widened(x[j]) * widened(x[j]);
    for (const float part : parts) total += part;
    const float factor = 1 / sqrtf(total / float(width) + float(norm.epsilon));
    for (j = 0; j < width; ++j) out[j] = times(norm.weight[j], rounded(widened(x[j]) * factor));
  }
}

// Normalizes each head of x [m, width] if there is a norm, and rotates its first half against its second.
void place(const OlNorm &norm, uint16_t *x, int64_t m, int64_t width, int64_t head_width, const uint16_t *cos,
           const uint16_t *sin) {
  if (norm.weight) normalize(norm, x, m * width / head_width, head_width, x);
  for (int64_t i = 0, half = head_width / 2; i < m; ++i, cos += head_width, sin += head_width) {
    for (uint16_t *head = x + i * width; head < x + (i + 1) * width; head += head_width) {
      for (int64_t j = 0; j < half; ++j) {
        const uint16_t first = head[j], second = head[half + j];
        head[j] = plus(times(first, cos[j]), times(second ^ 0x8000, sin[j]));
        head[half + j] = plus(times(second, cos[half + j]), times(first, sin[half + j]));
      }
    }
  }
}

OlMatrix dense(const void *data, int64_t type, int64_t width, bool transposed) {
  return {static_cast<const uint8_t *>(data), nullptr, type, width * type_bytes(type), transposed, 0};
}

OlProduct product_of(void *out, int64_t type, int64_t m, int64_t n, const OlTerm &term) {
  return {static_cast<uint8_t *>(out), type, m, n, nullptr, 0, 0, 1, {}, {term, {}}};
}

// Runs `Count` layers on the same input.
template <int Count>
int project(const Kernels &kernels, int threads, const OlLinear *const (&layers)[Count], const uint16_t *x,
            int64_t m, uint16_t *const (&outs)[Count]) {
  int64_t ranks = 0, adapted = 0;
  for (const OlLinear *layer : layers) ranks += layer->rank;
  const Buffer scratch(4 * m * ranks);
  if (!scratch.data) return OL_NO_MEMORY;
  float *hidden = scratch.floats();
  OlProduct downs[Count], products[Count];
  for (int l = 0; l < Count; ++l) {
    const OlLinear &layer = *layers[l];
    const int64_t width = layer.layout->width;
    const OlMatrix input = dense(x, OL_BF16, width, false);
    const OlMatrix weight = {layer.packed, layer.layout, OL_BF16, layer.layout->row_bytes, true, 0};
    products[l] = product_of(outs[l], OL_BF16, m, layer.rows, {input, weight, width, 1});
    products[l].addend = dense(layer.bias, layer.bias_type, 0, false);
    if (!layer.rank) continue;
    downs[adapted++] =
        product_of(hidden, OL_F32, m, layer.rank, {input, dense(layer.down, OL_F32, width, true), width, 1});
    products[l].terms[products[l].term_count++] = {dense(hidden, OL_F32, layer.rank, false),
                                                   dense(layer.up, OL_F32, layer.rank, true), layer.rank,
                                                   layer.scale};
    hidden += m * layer.rank;
  }
  if (const int status = adapted ? multiply(kernels, threads, downs, adapted) : OL_OK) return status;
  return multiply(kernels, threads, products, Count);
}

}  // namespace
}  // namespace optlinear

using namespace optlinear;

int ol_before_attention(int isa, int threads, const OlBlock *block, int64_t m, const uint16_t *x,
                        const uint16_t *cos, const uint16_t *sin, uint16_t *queries, uint16_t *keys,
                        uint16_t *values) {
  const Kernels *kernels = find_kernels(isa);
  if (!kernels || threads < 1 || m < 1 || !exist(x, cos, sin, block->input_norm.weight))
    return OL_BAD_ARGUMENT;
  const int64_t width = block->query.layout->width;
  const Buffer scratch(2 * m * width);
  if (!scratch.data) return OL_NO_MEMORY;
  uint16_t *normed = static_cast<uint16_t *>(scratch.data);
  normalize(block->input_norm, x, m, width, normed);
  if (const int status = project(*kernels, threads, {&block->query, &block->key, &block->value}, normed, m,
                                 {queries, keys, values})) {
    return status;
  }
  place(block->query_norm, queries, m, block->query.rows, block->head_width, cos, sin);
  place(block->key_norm, keys, m, block->key.rows, block->head_width, cos, sin);
  return OL_OK;
}

int ol_after_attention(int isa, int threads, const OlBlock *block, int64_t m, const uint16_t *x,
                       const uint16_t *attended, uint16_t *out) {
  const Kernels *kernels = find_kernels(isa);
  if (!kernels || threads < 1 || m < 1 || !exist(x, block->mlp_norm.weight, block->activation))
    return OL_BAD_ARGUMENT;
  const int64_t width = block->output.rows, narrow = m * width, wide = m * block->gate.rows;
  const Buffer scratch(2 * (narrow + 2 * wide));
  if (!scratch.data) return OL_NO_MEMORY;
  uint16_t *spare = static_cast<uint16_t *>(scratch.data), *gates = spare + narrow, *ups = gates + wide;
  if (const int status = project(*kernels, threads, {&block->output}, attended, m, {out})) return status;
  for (int64_t j = 0; j < narrow; ++j) out[j] = plus(x[j], out[j]);
  normalize(block->mlp_norm, out, m, width, spare);
  if (const int status = project(*kernels, threads, {&block->gate, &block->up}, spare, m, {gates, ups}))
    return status;
  for (int64_t j = 0; j < wide; ++j) gates[j] = block->activation[gates[j]];
  for (int64_t j = 0; j < wide; ++j) gates[j] = times(gates[j], ups[j]);
  if (const int status = project(*kernels, threads, {&block->down}, gates, m, {spare})) return status;
  for (int64_t j = 0; j < narrow; ++j) out[j] = plus(out[j], spare[j]);
  return OL_OK;
}
