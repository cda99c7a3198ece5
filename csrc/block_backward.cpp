// The backward of block.cpp. The norms' outputs and the activation are worked out again.
#include "block.h"

namespace optlinear {
namespace {

// Turns the gradient of a norm's output into that of its input `x`.
OL_INLINE void normalize_backward(const OlNorm &norm, const uint16_t *x, int64_t width, uint16_t *grad) {
  const auto weighted = [&](int64_t j) { return widened(grad[j]) * widened(norm.weight[j]); };
  const float factor = norm_factor(norm, x, width);
  const float along = mean(width, [&](int64_t j) { return weighted(j) * (widened(x[j]) * factor); });
  for (int64_t j = 0; j < width; ++j)
    grad[j] = rounded((weighted(j) - widened(x[j]) * factor * along) * factor);
}

void place_backward(const OlNorm &norm, const uint16_t *raw, int64_t width, int64_t head_width,
                    const uint16_t *cos, const uint16_t *sin, const uint16_t *grad, uint16_t *out) {
  for (int64_t start = 0, half = head_width / 2; start < width; start += head_width) {
    for (int64_t j = 0; j < half; ++j) {
      const float first = widened(grad[start + j]), second = widened(grad[start + half + j]);
      out[start + j] = rounded(first * widened(cos[j]) + second * widened(sin[half + j]));
      out[start + half + j] = rounded(second * widened(cos[half + j]) - first * widened(sin[j]));
    }
    if (norm.weight) normalize_backward(norm, raw + start, head_width, out + start);
  }
}

// `grad_gates` holds the gradient of the activation's product, and then that of the gates.
OL_INLINE void activate_backward(const OlBlock &block, const uint16_t *gates, const uint16_t *ups,
                                 uint16_t *grad_gates, uint16_t *grad_ups) {
  constexpr int64_t kRun = 256;
  const uint16_t *table = block.activation;
  const float *slope_table = block.slopes;
  for (int64_t start = 0, width = block.gate.rows; start < width; start += kRun) {
    // The lookups have a loop of their own, so that the compiler can keep the rest in vectors.
    uint16_t values[kRun];
    float slopes[kRun];
    const int64_t count = lesser(kRun, width - start);
    for (int64_t j = 0; j < count; ++j)
      values[j] = table[gates[start + j]], slopes[j] = slope_table[gates[start + j]];
    for (int64_t j = 0; j < count; ++j) {
      const uint16_t grad = grad_gates[start + j];
      grad_ups[start + j] = times(grad, values[j]);
      grad_gates[start + j] = rounded(widened(grad) * widened(ups[start + j]) * slopes[j]);
    }
  }
}

int64_t factor_count(const OlLinear &layer) { return layer.rank * (layer.layout->width + layer.rows); }

// For layers with the same input `x`: its gradient unless `grad_x` is null, and each one's down's and up's.
template <int Count>
void project_backward(Pass &pass, const OlLinear *const (&layers)[Count], const uint16_t *x,
                      const float *hidden, const uint16_t *const (&grads)[Count], uint16_t *grad_x,
                      float *grad_factors) {
  static_assert(2 * Count <= OL_TERMS);
  const int64_t m = pass.m, width = layers[0]->layout->width;
  int64_t floats = 0, adapted = 0;
  for (const OlLinear *layer : layers) floats += layer->rank * (m + layer->rows);
  const Buffer scratch(4 * floats);
  pass.need_memory(scratch.data);
  if (pass.status) return;
  // The second products need the results of the first.
  OlProduct first[2 * Count], second[1 + Count];
  OlProduct &input = second[0] = product_of(grad_x, OL_BF16, m, width, {});
  input.term_count = 0;
  float *spare = scratch.floats(), *grad_ups[Count];
  for (int l = 0; l < Count; ++l) {
    const OlLinear &layer = *layers[l];
    const int64_t rank = layer.rank, rows = layer.rows;
    const OlMatrix grad = dense(grads[l], OL_BF16, rows, false);
    input.terms[input.term_count++] = {grad, packed(layer, false), rows, 1};
    if (!rank) continue;
    // The kernels read a transposed left side slowly, so up's gradient is made as [rank, rows] and turned.
    float *grad_hidden = spare, *turned = spare + m * rank;
    first[2 * adapted] = product_of(grad_hidden, OL_F32, m, rank,
                                    {grad, dense(layer.up, OL_F32, rank, false), rows, layer.scale});
    first[2 * adapted + 1] =
        product_of(turned, OL_F32, rank, rows, {dense(hidden, OL_F32, rank, true), grad, m, layer.scale});
    second[1 + adapted] =
        product_of(grad_factors, OL_F32, rank, width,
                   {dense(grad_hidden, OL_F32, rank, true), dense(x, OL_BF16, width, false), m, 1});
    input.terms[input.term_count++] = {dense(grad_hidden, OL_F32, rank, false),
                                       dense(layer.down, OL_F32, width, false), rank, 1};
    grad_ups[adapted++] = grad_factors + rank * width;
    spare += rank * (m + rows), hidden += m * rank, grad_factors += factor_count(layer);
  }
  pass.run(first, 2 * adapted);
  for (int64_t l = 0; l < adapted && !pass.status; ++l) {
    const OlProduct &made = first[2 * l + 1];
    const float *turned = reinterpret_cast<const float *>(made.out);
    for (int64_t row = 0; row < made.n; ++row) {
      for (int64_t k = 0; k < made.m; ++k) grad_ups[l][row * made.m + k] = turned[k * made.n + row];
    }
  }
  pass.run(second + !grad_x, adapted + !!grad_x);
}

}  // namespace
}  // namespace optlinear

using namespace optlinear;

int ol_before_attention_backward(int isa, int threads, const OlBlock *block, int64_t m, void *memory,
                                 const uint16_t *x, const uint16_t *cos, const uint16_t *sin,
                                 const uint16_t *grad_queries, const uint16_t *grad_keys,
                                 const uint16_t *grad_values, uint16_t *grad_x, float *grad_factors) {
  Pass pass(isa, threads, m, exist(x, cos, sin, grad_queries, grad_keys, block->input_norm.weight));
  const int64_t width = block->output.rows, head = block->head_width;
  const int64_t query_width = block->query.rows, key_width = block->key.rows;
  const KeptBefore kept(*block, m, memory);
  const Buffer normed(2 * m * width), queries(2 * m * query_width), keys(2 * m * key_width);
  pass.need_memory(normed.data, queries.data, keys.data);
  pass.each_row(width + query_width, [&](int64_t i) {
    normalize(block->input_norm, x + i * width, width, normed.halves() + i * width);
    const int64_t query = i * query_width, key = i * key_width;
    place_backward(block->query_norm, kept.query_count ? kept.queries + query : nullptr, query_width, head,
                   cos + i * head, sin + i * head, grad_queries + query, queries.halves() + query);
    place_backward(block->key_norm, kept.key_count ? kept.keys + key : nullptr, key_width, head,
                   cos + i * head, sin + i * head, grad_keys + key, keys.halves() + key);
  });
  project_backward(pass, {&block->query, &block->key, &block->value}, normed.halves(), kept.hidden,
                   {queries.halves(), keys.halves(), grad_values}, grad_x, grad_factors);
  if (!grad_x) return pass.status;
  pass.each_row(width, [&](int64_t i) {
    normalize_backward(block->input_norm, x + i * width, width, grad_x + i * width);
  });
  return pass.status;
}

int ol_after_attention_backward(int isa, int threads, const OlBlock *block, int64_t m, void *memory,
                                const uint16_t *attended, const uint16_t *grad, uint16_t *grad_x,
                                uint16_t *grad_attended, float *grad_factors) {
  Pass pass(isa, threads, m,
            exist(memory, grad, grad_x, block->mlp_norm.weight, block->activation, block->slopes));
  const int64_t width = block->output.rows, inner = block->gate.rows;
  const KeptAfter kept(*block, m, memory);
  const Buffer normed(2 * m * width), first(2 * m * inner), second(2 * m * inner);
  pass.need_memory(normed.data, first.data, second.data);
  uint16_t *active = first.halves(), *grad_gates = second.halves(), *grad_ups = active;
  float *mlp_factors = grad_factors + factor_count(block->output);
  float *down_factors = mlp_factors + factor_count(block->gate) + factor_count(block->up);
  pass.each_row(inner, [&](int64_t i) {
    activate(*block, kept.gates + i * inner, kept.ups + i * inner, active + i * inner);
  });
  project_backward(pass, {&block->down}, active, kept.down_hidden, {grad}, grad_gates, down_factors);
  pass.each_row(inner, [&](int64_t i) {
    const int64_t at = i * inner;
    activate_backward(*block, kept.gates + at, kept.ups + at, grad_gates + at, grad_ups + at);
    normalize(block->mlp_norm, kept.middle + i * width, width, normed.halves() + i * width);
  });
  project_backward(pass, {&block->gate, &block->up}, normed.halves(), kept.mlp_hidden, {grad_gates, grad_ups},
                   grad_x, mlp_factors);
  pass.each_row(width, [&](int64_t i) {
    normalize_backward(block->mlp_norm, kept.middle + i * width, width, grad_x + i * width);
    for (int64_t j = i * width; j < (i + 1) * width; ++j) grad_x[j] = plus(grad[j], grad_x[j]);
  });
  project_backward(pass, {&block->output}, attended, kept.output_hidden, {grad_x}, grad_attended,
                   grad_factors);
  return pass.status;
}
