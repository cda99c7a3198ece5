// What the functions of the C interface share: scratch memory, threads and checks.
#pragma once

#include <stdlib.h>

#include "kernels.h"

namespace optlinear {

// Null unless this build has the instruction set, and this CPU can run it.
const Kernels *find_kernels(int isa);

// Works out `count` products that do not depend on each other, waking the threads once.
int multiply(const Kernels &kernels, int threads, const OlProduct *products, int64_t count);

namespace {

// Memory aligned to a cache line. `data` is null if there was none.
struct Buffer {
  void *data = nullptr;

  explicit Buffer(int64_t bytes) {
    if (posix_memalign(&data, 64, bytes > 0 ? bytes : 1) != 0) data = nullptr;
  }
  Buffer(const Buffer &) = delete;
  ~Buffer() { free(data); }

  float *floats() const { return static_cast<float *>(data); }
  uint16_t *halves() const { return static_cast<uint16_t *>(data); }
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

// Part `index` of `whole`, cut into `parts` whose sizes are multiples of `unit`, but for the last.
inline Range share(Range whole, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(whole.size(), unit), each = units / parts, extra = units % parts;
  const int64_t begin = whole.begin + (index * each + lesser(index, extra)) * unit;
  return {begin, lesser(whole.end, begin + (each + (index < extra)) * unit)};
}

constexpr bool is_float_type(int64_t type) { return type >= OL_F32 && type <= OL_F16; }

// A tensor whose storage was freed keeps its shape, and gives a null pointer.
template <class... Pointers>
bool exist(Pointers... pointers) {
  return (... && (pointers != nullptr));
}

constexpr bool exists_or_is_absent(const void *data, int64_t type) { return data || type == OL_ABSENT; }

// One call's kernels, threads and rows. After a step has failed, the others do nothing.
struct Pass {
  const Kernels *kernels;
  int threads;
  int64_t m;
  int status;

  Pass(int isa, int threads, int64_t m, bool is_valid)
      : kernels(find_kernels(isa)),
        threads(threads),
        m(m),
        status(kernels && threads > 0 && m > 0 && is_valid ? OL_OK : OL_BAD_ARGUMENT) {}

  template <class... Pointers>
  void need_memory(Pointers... pointers) {
    if (!status && !exist(pointers...)) status = OL_NO_MEMORY;
  }

  void run(const OlProduct *products, int64_t count) {
    if (!status && count) status = multiply(*kernels, threads, products, count);
  }

  // Runs `step` on each row, which has about `width` values.
  template <class Step>
  void each_row(int64_t width, Step step) {
    const int64_t count = status ? 0 : lesser(m, ceil_div(m * width, 1 << 14));
    run_tasks(threads, count, [&](int64_t index) {
      const Range rows = share({0, m}, 1, count, index);
      for (int64_t i = rows.begin; i < rows.end; ++i) step(i);
      return OL_OK;
    });
  }
};

}  // namespace
}  // namespace optlinear
