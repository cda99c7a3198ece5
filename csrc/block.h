// What a decoder block's forward and backward share.
#pragma once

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

// Every value here is made from bf16 ones and the slopes, so a NaN has no low bits that could carry.
OL_INLINE uint16_t rounded(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return uint16_t((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

OL_INLINE uint16_t times(uint16_t a, uint16_t b) { return rounded(widened(a) * widened(b)); }

OL_INLINE uint16_t plus(uint16_t a, uint16_t b) { return rounded(widened(a) + widened(b)); }

// The mean of `term(j)`, in separate sums that the compiler can keep in vectors.
template <class Term>
OL_INLINE float mean(int64_t count, Term term) {
  float parts[16] = {}, total = 0;
  int64_t j = 0;
  for (; j + 16 <= count; j += 16) {
    for (int lane = 0; lane < 16; ++lane) parts[lane] += term(j + lane);
  }
  for (; j < count; ++j) total += term(j);
  for (const float part : parts) total += part;
  return total / float(count);
}

OL_INLINE float norm_factor(const OlNorm &norm, const uint16_t *x, int64_t width) {
  return 1 /
         sqrtf(mean(width, [&](int64_t j) { return widened(x[j]) * widened(x[j]); }) + float(norm.epsilon));
}

OL_INLINE void normalize(const OlNorm &norm, const uint16_t *x, int64_t width, uint16_t *out) {
  const float factor = norm_factor(norm, x, width);
  for (int64_t j = 0; j < width; ++j) out[j] = times(norm.weight[j], rounded(widened(x[j]) * factor));
}

// out = activation(gates) * ups.
OL_INLINE void activate(const OlBlock &block, const uint16_t *gates, const uint16_t *ups, uint16_t *out) {
  const uint16_t *table = block.activation;
  for (int64_t j = 0, count = block.gate.rows; j < count; ++j) out[j] = table[gates[j]];
  for (int64_t j = 0, count = block.gate.rows; j < count; ++j) out[j] = times(out[j], ups[j]);
}

inline OlMatrix dense(const void *data, int64_t type, int64_t width, bool transposed) {
  return {static_cast<const uint8_t *>(data), nullptr, type, width * type_bytes(type), transposed, 0};
}

inline OlMatrix packed(const OlLinear &layer, bool transposed) {
  return {layer.packed, layer.layout, OL_BF16, layer.layout->row_bytes, transposed, 0};
}

inline OlProduct product_of(void *out, int64_t type, int64_t m, int64_t n, const OlTerm &term) {
  return {static_cast<uint8_t *>(out), type, m, n, nullptr, 0, 0, 1, {}, {term}};
}

// The two layouts of `kept` that optlinear.h describes. Without memory from the caller, each has its own.
struct KeptBefore {
  const int64_t floats, query_count, key_count;
  const Buffer own;
  float *const hidden;
  uint16_t *const queries, *const keys;

  KeptBefore(const OlBlock &block, int64_t m, void *given)
      : floats(m * (block.query.rank + block.key.rank + block.value.rank)),
        query_count(block.query_norm.weight ? m * block.query.rows : 0),
        key_count(block.key_norm.weight ? m * block.key.rows : 0),
        own(given ? 0 : 4 * floats + 2 * (query_count + key_count)),
        hidden(static_cast<float *>(given ? given : own.data)),
        queries(reinterpret_cast<uint16_t *>(hidden + floats)),
        keys(queries + query_count) {}
};

struct KeptAfter {
  const int64_t floats;
  const Buffer own;
  float *const output_hidden, *const mlp_hidden, *const down_hidden;
  uint16_t *const middle, *const gates, *const ups;

  KeptAfter(const OlBlock &block, int64_t m, void *given)
      : floats(m * (block.output.rank + block.gate.rank + block.up.rank + block.down.rank)),
        own(given ? 0 : 4 * floats + 2 * m * (block.output.rows + 2 * block.gate.rows)),
        output_hidden(static_cast<float *>(given ? given : own.data)),
        mlp_hidden(output_hidden + m * block.output.rank),
        down_hidden(output_hidden + floats - m * block.down.rank),
        middle(reinterpret_cast<uint16_t *>(output_hidden + floats)),
        gates(middle + m * block.output.rows),
        ups(gates + m * block.gate.rows) {}
};

}  // namespace
}  // namespace optlinear
