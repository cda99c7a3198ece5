// The C interface for choosing an instruction set, encoding and decoding.
#include "runtime.h"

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

}  // namespace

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

namespace {

// Runs `task` on ranges of rows. `grain` weights are the least work that is worth waking a thread for.
template <class Task>
int run_rows(int threads, int64_t rows, int64_t row_weights, int64_t grain, Task task) {
  const int64_t parts = lesser(lesser(rows, 4 * int64_t{threads}), 1 + rows * row_weights / grain);
  return run_tasks(threads, parts, [&](int64_t index) { return task(share({0, rows}, 1, parts, index)); });
}

bool is_valid(const Kernels *kernels, int threads, const OlLayout *layout, int64_t rows, int type) {
  const bool is_known = (layout->codec >= OL_F32 && layout->codec < OL_CODECS) || is_blocks(layout->codec);
  return kernels && threads > 0 && rows >= 0 && is_float_type(type) && is_known && layout->group > 0 && layout->group <= layout->width;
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
  if (!is_valid(kernels, threads, layout, rows, source_type) || !exist(packed, source) ||
      is_blocks(layout->codec))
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
