// Products: splits them among threads, and sends each term to the fused dot or to tiles.
#include "runtime.h"

namespace optlinear {
namespace {

// The most rows of sums that a thread holds. Each run of that many decodes the weights again.
constexpr int64_t kSumsRows = 1024;
// Fewer multiplications than this are not worth waking a thread for.
constexpr int64_t kGrain = 1 << 14;

// Kept for the life of a thread, so that its pages are touched once.
struct Scratch {
  const Buffer tile{kGemmScratchBytes}, sums{4 * kSumsRows * kSumsStride};

  Scratch() {
    // Lanes past a matrix's edge are multiplied too, and stray subnormals there would be slow.
    if (tile.data) memset(tile.data, 0, kGemmScratchBytes);
  }
};

OlLayout right_layout(const OlProduct &product, const OlTerm &term) {
  const OlMatrix &right = term.right;
  if (right.layout) return *right.layout;
  return dense_layout(right.type, right.transposed ? term.depth : product.n, right.stride);
}

// Whether the first term decodes in registers, for `m` rows.
bool takes_dot(const Kernels &kernels, const OlProduct &product, int64_t m) {
  const OlTerm &term = product.terms[0];
  if (!product.term_count || term.left.transposed || !term.right.transposed || term.scale != 1) return false;
  if (term.masked) return false;
  // The dot runs along the depth, which an adapter's rank is too short for.
  return (term.right.layout || term.depth >= 64) &&
         m <= kernels.dot_limit(right_layout(product, term), term.right.type);
}

// Works out `rows` and `columns` of a product, whatever its offsets.
int multiply_part(const Kernels &kernels, const OlProduct &product, Range rows, Range columns, bool by_dot) {
  thread_local const Scratch scratch;
  const OlTerm &first = product.terms[0];
  const int64_t m = rows.size(), floats = by_dot ? ceil_div(m * first.depth, 16) * 16 : 0;
  OlLayout layouts[OL_TERMS] = {};
  for (int64_t t = 0; t < product.term_count; ++t) layouts[t] = right_layout(product, product.terms[t]);
  const Buffer inputs(by_dot ? 4 * floats + prepared_bytes(layouts[0], m) : 0);
  if (!exist(scratch.tile.data, scratch.sums.data, inputs.data)) return OL_NO_MEMORY;
  const Dot dot = {layouts[0], first.right.data, int(first.right.type), inputs.floats(), m,
                   reinterpret_cast<uint8_t *>(inputs.floats() + floats)};
  for (int64_t i = 0; i < m && by_dot; ++i) {
    kernels.read_floats(first.left.data + (rows.begin + i) * first.left.stride, first.left.type, first.depth,
                        inputs.floats() + i * first.depth);
  }
  if (by_dot) kernels.prepare_dot(dot);

  const OlMatrix &addend = product.addend;
  float *sums = scratch.sums.floats();
  const int64_t widest = by_dot || is_all_bf16(first) ? kTileColumns : kTileColumns / 2;
  const int64_t across = ceil_div(columns.size(), widest), down = ceil_div(m, kSumsRows);
  for (int64_t piece = 0; piece < across * down; ++piece) {
    const Range own_rows = share(rows, 1, down, piece / across);
    const Range own = share(columns, kTileUnit, across, piece % across);
    if (by_dot) kernels.dot(dot, own, sums);
    for (int64_t t = by_dot; t < product.term_count; ++t) {
      kernels.gemm({product.terms[t], layouts[t], own_rows, own, sums, t > 0}, scratch.tile.floats());
    }
    for (int64_t i = own_rows.begin; i < own_rows.end; ++i) {
      float *row = sums + (i - own_rows.begin) * kSumsStride;
      if (!product.term_count) memset(row, 0, 4 * own.size());
      kernels.write_sums(
          row, addend.data ? addend.data + i * addend.stride + own.begin * type_bytes(addend.type) : nullptr,
          addend.type, own.size(), product.out + (i * product.n + own.begin) * type_bytes(product.out_type),
          product.out_type);
    }
  }
  return OL_OK;
}

// As many as cost nothing extra, so that one busy core holds up less. Each task of a dot prepares its input.
int64_t task_count(const Kernels &kernels, int threads, const OlProduct &product) {
  if (!takes_dot(kernels, product, product.m)) return threads * ceil_div(product.n, kTileColumns * threads);
  return threads * lesser(4, 1 + product.n / (4 * kTileColumns * threads));
}

// Task `index` of `count`. Threads take columns first, because each part of the rows decodes its tiles again.
int multiply_share(const Kernels &kernels, const OlProduct &product, int64_t count, int64_t index) {
  const bool by_dot = takes_dot(kernels, product, product.m);
  // With few columns, the work is in reading the left side.
  const int64_t unit = by_dot && product.term_count == 1 ? 2 : kTileUnit;
  const int64_t most = ceil_div(product.n, product.m > product.n ? 4 * unit : unit);
  const int64_t across = lesser(count, most), down = lesser(count / across, ceil_div(product.m, 24));
  if (index >= across * down) return OL_OK;
  return multiply_part(kernels, product, share({0, product.m}, 12, down, index / across),
                       share({0, product.n}, unit, across, index % across), by_dot);
}

// Some columns of one expert's part. The expert after the last stands for the rows that have none.
int multiply_expert(const Kernels &kernels, OlProduct product, int64_t expert, Range columns) {
  const bool is_real = expert < product.experts;
  const Range own = {product.offsets[expert], is_real ? product.offsets[expert + 1] : product.m};
  if (product.splits_depth) {
    OlTerm &term = product.terms[0];
    term.left.data += own.begin * term.left.stride;
    term.right.data += own.begin * term.right.stride;
    term.depth = own.size();
    product.term_count = own.size() > 0;
    product.out += expert * product.m * product.n * type_bytes(product.out_type);
    return multiply_part(kernels, product, {0, product.m}, columns, false);
  }
  if (!own.size()) return OL_OK;
  if (!is_real) product.term_count = 0;
  for (int64_t t = 0; t < product.term_count; ++t) {
    product.terms[t].right.data += expert * product.terms[t].right.expert_stride;
  }
  return multiply_part(kernels, product, own, columns, takes_dot(kernels, product, own.size()));
}

int multiply_experts(const Kernels &kernels, int threads, const OlProduct &product) {
  int64_t busy = 0;
  for (int64_t e = 0; e < product.experts; ++e) busy += product.offsets[e + 1] > product.offsets[e];
  // With few experts at work, each is shared out too.
  const int64_t across = lesser(ceil_div(4 * threads, busy ? busy : 1), ceil_div(product.n, 4 * kTileUnit));
  return run_tasks(threads, (product.experts + !product.splits_depth) * across, [&](int64_t index) {
    return multiply_expert(kernels, product, index / across,
                           share({0, product.n}, kTileUnit, across, index % across));
  });
}

bool is_valid(const OlProduct &product) {
  bool valid = product.out && is_float_type(product.out_type) && product.m > 0 && product.n > 0 &&
               is_float_type(product.addend.type) && product.term_count >= 1 &&
               product.term_count <= OL_TERMS;
  for (int64_t t = 0; valid && t < product.term_count; ++t) {
    const OlTerm &term = product.terms[t];
    valid = exist(term.left.data, term.right.data) && is_float_type(term.left.type) &&
            is_float_type(term.right.type) && term.depth > 0 && !term.left.layout;
  }
  if (!valid || !product.offsets) return valid;
  const OlTerm &first = product.terms[0];
  if (product.splits_depth && (product.term_count > 1 || !first.left.transposed || first.right.transposed))
    return false;
  for (int64_t e = 0; e < product.experts; ++e) valid &= product.offsets[e] <= product.offsets[e + 1];
  return valid && product.offsets[0] == 0 &&
         product.offsets[product.experts] <= (product.splits_depth ? first.depth : product.m);
}

}  // namespace

int multiply(const Kernels &kernels, int threads, const OlProduct *products, int64_t count) {
  int64_t work = 0;
  for (int64_t p = 0; p < count; ++p) {
    if (!is_valid(products[p])) return OL_BAD_ARGUMENT;
    work += products[p].m * products[p].n * products[p].terms[0].depth;
  }
  if (work < kGrain) threads = 1;
  if (count == 1 && products->offsets) return multiply_experts(kernels, threads, *products);
  int64_t tasks = 0;
  for (int64_t p = 0; p < count; ++p) tasks += task_count(kernels, threads, products[p]);
  return run_tasks(threads, tasks, [&](int64_t index) {
    for (const OlProduct *product = products;; ++product) {
      const int64_t own = task_count(kernels, threads, *product);
      if (index < own) return multiply_share(kernels, *product, own, index);
      index -= own;
    }
  });
}

}  // namespace optlinear

int ol_multiply(int isa, int threads, const OlProduct *product) {
  const optlinear::Kernels *kernels = optlinear::find_kernels(isa);
  return kernels && threads > 0 ? optlinear::multiply(*kernels, threads, product, 1) : OL_BAD_ARGUMENT;
}
