// The C interface: chooses an instruction set, owns scratch memory, and splits work among threads.
#include <stdlib.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace optlinear {
namespace {

#if defined(__x86_64__)
bool has_avx2() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
#if defined(OL_EMULATE_AVX512)
  return true;
#else
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
}
#endif

const Kernels *find_kernels(int isa) {
#if defined(__x86_64__)
  // Asked once: a hypervisor traps CPUID, at the cost of a small matmul.
  static const bool avx2 = has_avx2(), avx512 = avx2 && has_avx512();
  if (isa == OL_AVX2 && avx2) return &kAvx2;
  if (isa == OL_AVX512 && avx512) return &kAvx512;
#elif defined(__aarch64__)
  if (isa == OL_NEON) return &kNeon;
#endif
  return isa == OL_PORTABLE ? &kPortable : nullptr;
}

// Memory aligned to a cache line. `data` is null if there was none.
struct Buffer {
  void *data = nullptr;

  explicit Buffer(int64_t bytes) {
    if (posix_memalign(&data, 64, bytes > 0 ? bytes : 1) != 0) data = nullptr;
  }
  Buffer(const Buffer &) = delete;
  ~Buffer() { free(data); }

  float *floats() const { return static_cast<float *>(data); }
};

// Runs `task` on each index below `count`, and returns the worst status. Tasks are claimed as threads
// come free, so one busy core does not hold up the rest.
template <class Task>
int run_tasks([[maybe_unused]] int threads, int64_t count, Task task) {
  int worst = OL_OK;
  // The team is all of torch's threads or none: OpenMP would shrink the shared pool to fit a smaller one.
#if defined(_OPENMP)
#pragma omp parallel for schedule(dynamic) num_threads(threads) \
    reduction(max                                               \
              : worst) if (threads > 1 && count > 1)
#endif
  for (int64_t index = 0; index < count; ++index) {
    const int status = task(index);
    worst = status > worst ? status : worst;
  }
  return worst;
}

// Part `index` of `total` items, cut into `parts` that start at multiples of `unit`.
Range share(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(total, unit), each = units / parts, extra = units % parts;
  const int64_t first = index * each + lesser(index, extra);
  return {first * unit, lesser(total, (first + each + (index < extra)) * unit)};
}

// Runs `task` on ranges of rows. `grain` weights are the least work that is worth waking a thread for.
template <class Task>
int run_rows(int threads, int64_t rows, int64_t row_weights, int64_t grain, Task task) {
  const int64_t parts = lesser(lesser(rows, 4 * int64_t{threads}), 1 + rows * row_weights / grain);
  return run_tasks(threads, parts, [&](int64_t index) { return task(share(rows, 1, parts, index)); });
}

bool is_float_type(int type) { return type >= OL_F32 && type <= OL_F16; }

// A tensor whose storage was freed keeps its shape, and gives a null pointer.
template <class... Pointers>
bool exist(Pointers... pointers) {
  return (... && (pointers != nullptr));
}

bool is_valid(const Kernels *kernels, int threads, const OlLayout *layout, int64_t rows, int type) {
  return kernels && threads > 0 && rows >= 0 && is_float_type(type) && layout->codec >= OL_F32 &&
         layout->codec < OL_CODECS && layout->group > 0 && layout->group <= layout->width;
}

}  // namespace
}  // namespace optlinear

using namespace optlinear;

int ol_abi(void) { return OL_ABI; }

int ol_threaded(void) {
#if defined(_OPENMP)
  return 1;
#else
  return 0;
#endif
}

int ol_supports(int isa) { return find_kernels(isa) != nullptr; }

int ol_encode(int isa, int threads, const OlLayout *layout, uint8_t *packed, int64_t rows, const void *source,
              int source_type) {
  const Kernels *kernels = find_kernels(isa);
  if (!is_valid(kernels, threads, layout, rows, source_type) || !exist(packed, source))
    return OL_BAD_ARGUMENT;
  const int64_t source_bytes = layout->width * type_bytes(source_type);
  return run_rows(threads, rows, layout->width, 1 << 14, [&](Range range) -> int {
    const Buffer scratch(12 * (layout->width + kSlack));
    if (!scratch.data) return OL_NO_MEMORY;
    for (int64_t r = range.begin; r < range.end; ++r) {
      const uint8_t *weights = static_cast<const uint8_t *>(source) + r * source_bytes;
      if (!kernels->encode_row(*layout, weights, source_type, packed + r * layout->row_bytes,
                               scratch.floats())) {
        return OL_NON_FINITE;
      }
    }
    return OL_OK;
  });
}

int ol_decode(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows,
              int weight_type, int64_t first, int64_t columns, void *out, int out_type) {
  const Kernels *kernels = find_kernels(isa);
  if (!is_valid(kernels, threads, layout, rows, weight_type) || !exist(packed, out) || first < 0 ||
      columns < 0 || first + columns > layout->width || (out_type != weight_type && out_type != OL_F32)) {
    return OL_BAD_ARGUMENT;
  }
  return run_rows(threads, rows, columns, 1 << 16, [&](Range range) -> int {
    for (int64_t r = range.begin; r < range.end; ++r) {
      uint8_t *target = static_cast<uint8_t *>(out) + r * columns * type_bytes(out_type);
      kernels->decode_row(*layout, packed + r * layout->row_bytes, {first, first + columns}, weight_type,
                          target, out_type);
    }
    return OL_OK;
  });
}

int ol_dot_limit(int isa, const OlLayout *layout, int weight_type) {
  const Kernels *kernels = find_kernels(isa);
  return is_valid(kernels, 1, layout, 0, weight_type) ? kernels->dot_limit(*layout, weight_type) : 0;
}

int ol_dot(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows, int weight_type,
           const void *x, int x_type, int64_t m, void *out) {
  const Kernels *kernels = find_kernels(isa);
  if (!is_valid(kernels, threads, layout, rows, x_type) || !exist(packed, x, out) || m < 1 ||
      m > ol_dot_limit(isa, layout, weight_type)) {
    return OL_BAD_ARGUMENT;
  }
  const int64_t inputs = ceil_div(m * layout->width, 16) * 16, outputs = x_type == OL_F32 ? 0 : m * rows;
  const Buffer scratch(4 * (2 * inputs + outputs));
  if (!scratch.data) return OL_NO_MEMORY;
  float *floats = scratch.floats(),
        *sums = x_type == OL_F32 ? static_cast<float *>(out) : floats + 2 * inputs;
  const Dot job = {layout, packed, rows, weight_type, floats, m, reinterpret_cast<uint8_t *>(floats + inputs),
                   sums};
  kernels->convert(x, x_type, m * layout->width, floats, OL_F32);
  kernels->prepare_dot(job);
  run_rows(threads, rows, m * layout->width, 1 << 17, [&](Range range) -> int {
    kernels->dot(job, range);
    return OL_OK;
  });
  if (outputs) kernels->convert(sums, OL_F32, outputs, out, x_type);
  return OL_OK;
}

int ol_gemm(int isa, int threads, const OlLayout *layout, const uint8_t *packed, int64_t rows,
            int weight_type, const void *x, int x_type, int64_t m, float *out, int transposed) {
  const Kernels *kernels = find_kernels(isa);
  if (!is_valid(kernels, threads, layout, rows, weight_type) || !exist(packed, x, out) ||
      !is_float_type(x_type) || m < 1 || rows < 1) {
    return OL_BAD_ARGUMENT;
  }
  const int64_t depth = transposed ? layout->width : rows, n = transposed ? rows : layout->width;
  const Gemm job = {layout, packed, weight_type, transposed != 0, static_cast<const uint8_t *>(x), x_type,
                    depth,  n,      out};
  if (depth * n < (1 << 18) / m) threads = 1;
  // Threads take columns first, because each part of x's rows decodes its tiles again.
  const int64_t column_parts =
      lesser(ceil_div(ceil_div(n, kTileColumns), threads) * threads, ceil_div(n, kTileUnit));
  const int64_t row_parts = lesser(ceil_div(threads, column_parts), ceil_div(m, 48));
  return run_tasks(threads, column_parts * row_parts, [&](int64_t index) -> int {
    // Kept for the life of the thread, so that its pages are touched once.
    thread_local const Buffer scratch(kGemmScratchBytes);
    if (!scratch.data) return OL_NO_MEMORY;
    kernels->gemm(job, share(m, 6, row_parts, index % row_parts),
                  share(n, kTileUnit, column_parts, index / row_parts), scratch.floats());
    return OL_OK;
  });
}
