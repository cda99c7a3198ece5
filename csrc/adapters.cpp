// The steps of adapters that are not products.
#include "runtime.h"

using namespace optlinear;

namespace {

bool is_valid(int64_t rank) { return rank > 0 && rank % OL_RANK_UNIT == 0; }

Draw token_of(const float *hidden, const float *gains, const float *eps, int64_t rank, int64_t i) {
  return {hidden + 2 * i * rank, gains, eps ? eps + i * rank : nullptr, rank};
}

}  // namespace

int ol_draw(int isa, int threads, int64_t m, int64_t rank, const float *hidden, const float *gains,
            const float *eps, uint8_t *z, float *kl_parts) {
  Pass pass(isa, threads, m, is_valid(rank) && exist(hidden, gains));
  pass.each_row(2 * rank, [&](int64_t i) {
    const float kl = pass.kernels->gaussian.draw(token_of(hidden, gains, eps, rank, i), z + 2 * i * rank);
    kl_parts[i] = kl / float(m * rank);
  });
  return pass.status;
}

int ol_draw_backward(int isa, int threads, int64_t m, int64_t rank, const float *hidden, const float *gains,
                     const float *eps, const float *grad_z, const float *scalars, uint8_t *grad_hidden,
                     float *grad_gains) {
  Pass pass(isa, threads, ceil_div(m, OL_TOKEN_RUN), is_valid(rank) && exist(hidden, gains, grad_z));
  pass.each_row(2 * rank * OL_TOKEN_RUN, [&](int64_t run) {
    float *sums = grad_gains + 2 * run * rank;
    memset(sums, 0, 8 * rank);
    for (int64_t i = run * OL_TOKEN_RUN; i < lesser(m, (run + 1) * OL_TOKEN_RUN); ++i) {
      pass.kernels->gaussian.draw_backward(token_of(hidden, gains, eps, rank, i), grad_z + i * rank,
                                           scalars[0] / float(m * rank), scalars[1],
                                           grad_hidden + 4 * i * rank, sums);
    }
  });
  return pass.status;
}

int ol_scale_rows(int isa, int threads, int64_t rows, int64_t rank, const uint8_t *matrix, const float *gains,
                  uint8_t *out) {
  Pass pass(isa, threads, rows, is_valid(rank) && exist(matrix, gains));
  pass.each_row(rank, [&](int64_t i) {
    pass.kernels->gaussian.scale_row(matrix + 2 * i * rank, gains[i], rank, out + 2 * i * rank);
  });
  return pass.status;
}

int ol_row_dots(int isa, int threads, int64_t rows, int64_t rank, const uint8_t *matrix, const float *other,
                float *out) {
  Pass pass(isa, threads, rows, is_valid(rank) && exist(matrix, other));
  pass.each_row(rank, [&](int64_t i) {
    out[i] = pass.kernels->gaussian.row_dot(matrix + 2 * i * rank, other + i * rank, rank);
  });
  return pass.status;
}

int ol_swap_ends(int isa, int threads, int64_t first, int64_t middle, int64_t last, const float *source,
                 float *out) {
  // A square of this many values is whole cache lines on both sides.
  constexpr int64_t kSide = 16;
  Pass pass(isa, threads, ceil_div(first, kSide) * middle, last > 0 && exist(source));
  pass.each_row(kSide * last, [&](int64_t strip) {
    const int64_t j = strip % middle, start = strip / middle * kSide, height = lesser(kSide, first - start);
    for (int64_t k = 0; k < last; k += kSide) {
      const int64_t width = lesser(kSide, last - k);
      // Rows that lie a power of two apart would push each other out of the cache.
      float square[kSide][kSide];
      for (int64_t a = 0; a < height; ++a) {
        for (int64_t b = 0; b < width; ++b) square[b][a] = source[((start + a) * middle + j) * last + k + b];
      }
      for (int64_t b = 0; b < width; ++b)
        memcpy(out + ((k + b) * middle + j) * first + start, square[b], 4 * height);
    }
  });
  return pass.status;
}
