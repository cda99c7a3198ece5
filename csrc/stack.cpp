// Layers that share an input. Products that do not depend on each other wake the threads once.
#include "runtime.h"

using namespace optlinear;

namespace {

OlMatrix dense(const void *data, int64_t type, int64_t stride, bool transposed) {
  return {static_cast<const uint8_t *>(data), nullptr, type, stride * type_bytes(type), transposed, 0};
}

OlMatrix packed(const OlStack &stack, const OlLinear &layer, bool transposed) {
  return {layer.packed, layer.layout, stack.type, layer.layout->row_bytes, transposed, 0};
}

OlTerm term_of(OlMatrix left, OlMatrix right, int64_t depth, double scale = 1) {
  return {left, right, depth, scale, {}, OL_UNMASKED};
}

OlTerm masked(OlTerm term, const OlLowRank &adapter, int side) {
  term.mask = adapter.mask;
  term.masked = adapter.mask.threshold ? side : int(OL_UNMASKED);
  return term;
}

// Products that are run together.
struct Batch {
  OlProduct products[2 * OL_ADAPTERS];
  int64_t count = 0;

  OlProduct &add(void *out, int64_t type, int64_t m, int64_t n) {
    return products[count++] = {static_cast<uint8_t *>(out), type, m, n, nullptr, 0, 0, 0, {}, {}};
  }

  void run(Pass &pass) {
    pass.run(products, count);
    count = 0;
  }
};

void add_term(OlProduct &product, const OlTerm &term) { product.terms[product.term_count++] = term; }

// Calls `visit(adapter, rank, before)`, where `before` is the sum of the earlier adapters' ranks.
template <class Visit>
void each_adapter(const OlStack &stack, Visit visit) {
  int64_t before = 0;
  for (int64_t t = 0; t < stack.adapter_count; ++t) {
    visit(stack.adapters[t], stack.adapters[t].rank, before);
    before += stack.adapters[t].rank;
  }
}

bool is_valid(const OlStack &stack) {
  return stack.layer_count > 0 && stack.layer_count <= OL_LAYERS && stack.adapter_count <= OL_ADAPTERS;
}

}  // namespace

int ol_project(int isa, int threads, const OlStack *stack, int64_t m, const void *x, float *hidden,
               int64_t has_hidden, void *out0, void *out1, void *out2) {
  const int64_t width = stack->width;
  int64_t ranks = 0;
  each_adapter(*stack, [&](const OlLowRank &, int64_t rank, int64_t) { ranks += rank; });
  const Buffer own(hidden ? 0 : 4 * m * ranks);
  if (!hidden) hidden = own.floats();
  Pass pass(isa, threads, m, is_valid(*stack) && exist(x));
  pass.need_memory(hidden);
  if (pass.status) return pass.status;
  const OlMatrix input = dense(x, stack->type, width, false);
  Batch batch;
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t before) {
    if (has_hidden) return;
    const OlTerm term = term_of(input, dense(adapter.a, adapter.type, width, true), width);
    add_term(batch.add(hidden + m * before, OL_F32, m, rank), masked(term, adapter, OL_MASKED_LEFT));
  });
  batch.run(pass);
  void *const outs[OL_LAYERS] = {out0, out1, out2};
  for (int64_t l = 0; l < stack->layer_count; ++l) {
    if (!outs[l]) continue;
    const OlLinear &layer = stack->layers[l];
    OlProduct &product = batch.add(outs[l], stack->type, m, layer.rows);
    if (!exists_or_is_absent(layer.bias, layer.bias_type)) return OL_BAD_ARGUMENT;
    if (layer.bias) product.addend = dense(layer.bias, layer.bias_type, 0, false);
    add_term(product, term_of(input, packed(*stack, layer, true), width));
    each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t before) {
      if (adapter.layer != l) return;
      const OlMatrix left = dense(hidden + m * before, OL_F32, rank, false);
      add_term(product, term_of(left, dense(adapter.b, adapter.type, rank, true), rank, adapter.scale));
    });
  }
  batch.run(pass);
  return pass.status;
}

int ol_b_gradients(int isa, int threads, const OlStack *stack, int64_t m, const float *hidden,
                   const void *grad0, const void *grad1, const void *grad2, float *grad_hidden, float *grad_b) {
  int64_t floats = 0;
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t) {
    floats += rank * stack->layers[adapter.layer].rows;
  });
  // The kernels read a transposed left side slowly, so each gradient is made as [rank, rows] and then turned.
  const Buffer turned(4 * floats);
  Pass pass(isa, threads, m, is_valid(*stack) && exist(hidden, grad_hidden, grad_b));
  pass.need_memory(turned.data);
  if (pass.status) return pass.status;
  const void *const grads[OL_LAYERS] = {grad0, grad1, grad2};
  Batch batch;
  float *next = turned.floats();
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t before) {
    const OlLinear &layer = stack->layers[adapter.layer];
    const OlMatrix grad = dense(grads[adapter.layer], stack->type, layer.grad_stride, false);
    add_term(batch.add(grad_hidden + m * before, OL_F32, m, rank),
             term_of(grad, dense(adapter.b, adapter.type, rank, false), layer.rows, adapter.scale));
    add_term(batch.add(next, OL_F32, rank, layer.rows),
             term_of(dense(hidden + m * before, OL_F32, rank, true), grad, m, adapter.scale));
    next += rank * layer.rows;
  });
  batch.run(pass);
  int64_t done = 0;
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t) {
    const int64_t rows = stack->layers[adapter.layer].rows;
    if (!pass.status) pass.status = ol_swap_ends(isa, 1, rank, 1, rows, turned.floats() + done, grad_b + done);
    done += rank * rows;
  });
  return pass.status;
}

int ol_input_gradient(int isa, int threads, const OlStack *stack, int64_t m, const float *grad_hidden,
                      const void *grad0, const void *grad1, const void *grad2, void *grad_x) {
  Pass pass(isa, threads, m, is_valid(*stack));
  if (pass.status) return pass.status;
  const void *const grads[OL_LAYERS] = {grad0, grad1, grad2};
  Batch batch;
  OlProduct &product = batch.add(grad_x, stack->type, m, stack->width);
  for (int64_t l = 0; l < stack->layer_count; ++l) {
    if (!grads[l]) continue;
    const OlLinear &layer = stack->layers[l];
    const OlMatrix grad = dense(grads[l], stack->type, layer.grad_stride, false);
    add_term(product, term_of(grad, packed(*stack, layer, false), layer.rows));
  }
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t before) {
    if (!grads[adapter.layer]) return;
    const OlMatrix left = dense(grad_hidden + m * before, OL_F32, rank, false);
    const OlTerm term = term_of(left, dense(adapter.a, adapter.type, stack->width, false), rank);
    add_term(product, masked(term, adapter, OL_MASKED_RESULT));
  });
  batch.run(pass);
  return pass.status;
}

int ol_a_gradients(int isa, int threads, const OlStack *stack, int64_t m, const void *x,
                   const float *grad_hidden, float *grad_a) {
  Pass pass(isa, threads, m, is_valid(*stack) && exist(grad_hidden, grad_a));
  if (pass.status) return pass.status;
  const int64_t width = stack->width;
  Batch batch;
  each_adapter(*stack, [&](const OlLowRank &adapter, int64_t rank, int64_t before) {
    const OlMatrix left = dense(grad_hidden + m * before, OL_F32, rank, true);
    const OlTerm term = term_of(left, dense(x, stack->type, width, false), m);
    add_term(batch.add(grad_a + before * width, OL_F32, rank, width), masked(term, adapter, OL_MASKED_RIGHT));
  });
  batch.run(pass);
  return pass.status;
}
