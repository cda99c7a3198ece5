// The forward of a decoder block, but for its attention.
//
// Values are rounded to bf16 wherever the model's own code rounds them.
#include "block.h"

namespace optlinear {
namespace {

// Normalizes each head of one token if there is a norm, and rotates its first half against its second.
void place(const OlNorm &norm, const uint16_t *raw, int64_t width, int64_t head_width, const uint16_t *cos,
           const uint16_t *sin, uint16_t *out) {
  for (int64_t start = 0, half = head_width / 2; start < width; start += head_width) {
    uint16_t *head = out + start;
    if (norm.weight) normalize(norm, raw + start, head_width, head);
    for (int64_t j = 0; j < half; ++j) {
      const uint16_t first = head[j], second = head[half + j];
      head[j] = plus(times(first, cos[j]), times(second ^ 0x8000, sin[j]));
      head[half + j] = plus(times(second, cos[half + j]), times(first, sin[half + j]));
    }
  }
}

// The adapters' hidden values, one layer's after another's, for layers with the same input.
template <int Count>
void find_hidden(Pass &pass, const OlLinear *const (&layers)[Count], const uint16_t *x, float *hidden) {
  OlProduct products[Count];
  int64_t count = 0;
  for (const OlLinear *layer : layers) {
    if (!layer->rank) continue;
    const int64_t width = layer->layout->width;
    const OlTerm term = {dense(x, OL_BF16, width, false), dense(layer->down, OL_F32, width, true), width, 1};
    products[count++] = product_of(hidden, OL_F32, pass.m, layer->rank, term);
    hidden += pass.m * layer->rank;
  }
  pass.run(products, count);
}

template <int Count>
void find_outputs(Pass &pass, const OlLinear *const (&layers)[Count], const uint16_t *x, const float *hidden,
                  uint16_t *const (&outs)[Count]) {
  OlProduct products[Count];
  for (int l = 0; l < Count; ++l) {
    const OlLinear &layer = *layers[l];
    const int64_t width = layer.layout->width, rank = layer.rank;
    const OlTerm term = {dense(x, OL_BF16, width, false), packed(layer, true), width, 1};
    OlProduct &product = products[l] = product_of(outs[l], OL_BF16, pass.m, layer.rows, term);
    product.addend = dense(layer.bias, layer.bias_type, 0, false);
    if (!rank) continue;
    product.terms[product.term_count++] = {dense(hidden, OL_F32, rank, false),
                                           dense(layer.up, OL_F32, rank, true), rank, layer.scale};
    hidden += pass.m * rank;
  }
  pass.run(products, Count);
}

template <int Count>
void project(Pass &pass, const OlLinear *const (&layers)[Count], const uint16_t *x, float *hidden,
             uint16_t *const (&outs)[Count]) {
  find_hidden(pass, layers, x, hidden);
  find_outputs(pass, layers, x, hidden, outs);
}

// The MLP's last layer: its hidden values unless they are known, and the block's output if that is wanted.
int end_block(Pass &pass, const OlBlock &block, const KeptAfter &kept, bool has_hidden, uint16_t *out) {
  const int64_t width = block.down.rows, inner = block.gate.rows;
  const Buffer active(2 * pass.m * inner);
  pass.need_memory(active.data);
  pass.each_row(inner, [&](int64_t i) {
    activate(block, kept.gates + i * inner, kept.ups + i * inner, active.halves() + i * inner);
  });
  if (!has_hidden) find_hidden(pass, {&block.down}, active.halves(), kept.down_hidden);
  if (!out) return pass.status;
  find_outputs(pass, {&block.down}, active.halves(), kept.down_hidden, {out});
  pass.each_row(width, [&](int64_t i) {
    for (int64_t j = i * width; j < (i + 1) * width; ++j) out[j] = plus(kept.middle[j], out[j]);
  });
  return pass.status;
}

}  // namespace
}  // namespace optlinear

using namespace optlinear;

int ol_before_attention(int isa, int threads, const OlBlock *block, int64_t m, void *memory,
                        const uint16_t *x, const uint16_t *cos, const uint16_t *sin, uint16_t *queries,
                        uint16_t *keys, uint16_t *values) {
  Pass pass(isa, threads, m, exist(x, cos, sin, block->input_norm.weight));
  const int64_t width = block->output.rows, head = block->head_width;
  const int64_t query_width = block->query.rows, key_width = block->key.rows;
  const KeptBefore kept(*block, m, memory);
  const Buffer normed(2 * m * width);
  pass.need_memory(kept.hidden, normed.data);
  uint16_t *raw_queries = kept.query_count ? kept.queries : queries;
  uint16_t *raw_keys = kept.key_count ? kept.keys : keys;
  pass.each_row(width, [&](int64_t i) {
    normalize(block->input_norm, x + i * width, width, normed.halves() + i * width);
  });
  project(pass, {&block->query, &block->key, &block->value}, normed.halves(), kept.hidden,
          {raw_queries, raw_keys, values});
  pass.each_row(query_width, [&](int64_t i) {
    place(block->query_norm, raw_queries + i * query_width, query_width, head, cos + i * head, sin + i * head,
          queries + i * query_width);
    place(block->key_norm, raw_keys + i * key_width, key_width, head, cos + i * head, sin + i * head,
          keys + i * key_width);
  });
  return pass.status;
}

int ol_after_attention(int isa, int threads, const OlBlock *block, int64_t m, void *memory, const uint16_t *x,
                       const uint16_t *attended, uint16_t *out) {
  Pass pass(isa, threads, m, exist(x, block->mlp_norm.weight, block->activation));
  const int64_t width = block->output.rows;
  const KeptAfter kept(*block, m, memory);
  const Buffer normed(2 * m * width);
  pass.need_memory(kept.output_hidden, normed.data);
  project(pass, {&block->output}, attended, kept.output_hidden, {kept.middle});
  pass.each_row(width, [&](int64_t i) {
    uint16_t *middle = kept.middle + i * width;
    for (int64_t j = 0; j < width; ++j) middle[j] = plus(x[i * width + j], middle[j]);
    normalize(block->mlp_norm, middle, width, normed.halves() + i * width);
  });
  project(pass, {&block->gate, &block->up}, normed.halves(), kept.mlp_hidden, {kept.gates, kept.ups});
  return end_block(pass, *block, kept, false, out);
}

int ol_finish_block(int isa, int threads, const OlBlock *block, int64_t m, void *memory, uint16_t *out) {
  Pass pass(isa, threads, m, exist(memory, out, block->activation));
  return end_block(pass, *block, KeptAfter(*block, m, memory), true, out);
}
