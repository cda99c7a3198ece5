// The C interface of norms, rotary embeddings, gates and masks.
#include "runtime.h"

using namespace optlinear;

namespace {

// Row `i` of a matrix that may be absent.
Row row_of(const void *data, int64_t type, int64_t stride = 0, int64_t i = 0) {
  const Row first = {static_cast<uint8_t *>(const_cast<void *>(data)), int(type)};
  return data ? first.after(i * stride) : first;
}

}  // namespace

int ol_norm(int isa, int threads, const OlNorm *norm, int64_t m, const void *x, int64_t x_stride,
            const void *weight, const void *bias, void *out) {
  const bool has_weights =
      exists_or_is_absent(weight, norm->weight_type) && exists_or_is_absent(bias, norm->bias_type);
  Pass pass(isa, threads, m, exist(x, out) && has_weights);
  pass.each_row(norm->width, [&](int64_t i) {
    pass.kernels->parts.norm(*norm, row_of(x, norm->type, x_stride, i), row_of(weight, norm->weight_type),
                             row_of(bias, norm->bias_type), row_of(out, norm->type, norm->width, i));
  });
  return pass.status;
}

int ol_norm_backward(int isa, int threads, const OlNorm *norm, int64_t m, const void *x, int64_t x_stride,
                     const void *weight, const void *grad, int64_t grad_stride, void *out) {
  Pass pass(isa, threads, m, exist(x, grad, out) && exists_or_is_absent(weight, norm->weight_type));
  pass.each_row(norm->width, [&](int64_t i) {
    pass.kernels->parts.norm_backward(*norm, row_of(x, norm->type, x_stride, i),
                                      row_of(weight, norm->weight_type), row_of(grad, norm->type, grad_stride, i),
                                      row_of(out, norm->type, norm->width, i));
  });
  return pass.status;
}

int ol_rotate(int isa, int threads, const OlRotation *turn, const void *cos, const void *sin, const void *x,
              int64_t heads, int64_t batch_stride, int64_t token_stride, int64_t head_stride, void *out) {
  Pass pass(isa, threads, turn->batch * turn->tokens, exist(cos, sin, x, out));
  pass.each_row(heads * turn->width, [&](int64_t i) {
    const int64_t angle = i % turn->angle_rows;
    const Row own = row_of(x, turn->type, batch_stride, i / turn->tokens).after(i % turn->tokens * token_stride);
    pass.kernels->parts.rotate(*turn, row_of(cos, turn->angle_type, turn->angle_columns, angle),
                               row_of(sin, turn->angle_type, turn->angle_columns, angle), own, heads, head_stride,
                               row_of(out, turn->out_type, heads * turn->width, i));
  });
  return pass.status;
}

int ol_gate(int isa, int threads, const OlGate *gate, int64_t m, const void *gates, const void *ups,
            const void *grad, void *grad_gates, void *grad_ups, void *out) {
  const bool has_outputs = grad ? grad_gates && (grad_ups || !ups) : exist(out);
  Pass pass(isa, threads, m, exist(gates) && has_outputs);
  pass.each_row(gate->width, [&](int64_t i) {
    const auto row = [&](const void *data, int which) { return row_of(data, gate->type, gate->strides[which], i); };
    pass.kernels->parts.gate(
        *gate, {row(gates, 0), row(ups, 1), row(grad, 2), row(grad_gates, 3), row(grad_ups, 4), row(out, 5)});
  });
  return pass.status;
}

int ol_mask(int isa, int threads, const OlMask *mask, int64_t m, int64_t width, uint8_t *out) {
  Pass pass(isa, threads, m, exist(out));
  pass.each_row(width, [&](int64_t i) { pass.kernels->parts.mask(*mask, i, width, out + i * width); });
  return pass.status;
}
