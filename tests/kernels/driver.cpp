// Serves the calls of toolchain.RemoteKernels over stdin and stdout, for builds that Python cannot load.
// Each array gets an allocation of exactly its size, so AddressSanitizer sees any access beyond it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <list>

#include "optlinear.h"

namespace {

// More than one, so that work is split as it is in use.
constexpr int kThreads = 3;

int64_t read_number() {
  int64_t number;
  if (fread(&number, 8, 1, stdin) != 1) abort();
  return number;
}

// toolchain.Memory.
struct Memory {
  const int64_t size = read_number(), is_output = read_number(), pointers = read_number();
  char *const data = static_cast<char *>(malloc(size));
  std::list<Memory> targets;

  Memory() {
    if (size && fread(data, size, 1, stdin) != 1) abort();
    for (int64_t index = 0; index < pointers; ++index) {
      const int64_t offset = read_number();
      memcpy(data + offset, &targets.emplace_back().data, 8);
    }
  }
  ~Memory() { free(data); }

  void write_outputs() const {
    if (is_output && size) fwrite(data, size, 1, stdout);
    for (const Memory &target : targets) target.write_outputs();
  }
};

// A number or a pointer, whichever the function takes.
struct Argument {
  int64_t value;

  operator int64_t() const { return value; }

  template <class T>
  operator T *() const {
    return reinterpret_cast<T *>(value);
  }
};

int64_t call(const Argument *a) {
  switch (a[0].value) {
    case 0: return ol_encode(a[1], kThreads, a[2], a[3], a[4], a[5], a[6]);
    case 1: return ol_decode(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    case 2: return ol_dot_limit(a[1], a[2], a[3]);
    case 3: return ol_multiply(a[1], kThreads, a[2]);
    case 4: return ol_project(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    case 5: return ol_b_gradients(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    case 6: return ol_input_gradient(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    case 7: return ol_a_gradients(a[1], kThreads, a[2], a[3], a[4], a[5], a[6]);
    case 8: return ol_norm(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    case 9: return ol_norm_backward(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    case 10: return ol_rotate(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
    case 11: return ol_gate(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    case 12: return ol_mask(a[1], kThreads, a[2], a[3], a[4], a[5]);
    case 13: return ol_draw(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    case 14: return ol_draw_backward(a[1], kThreads, a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
    case 15: return ol_scale_rows(a[1], kThreads, a[2], a[3], a[4], a[5], a[6]);
    case 16: return ol_row_dots(a[1], kThreads, a[2], a[3], a[4], a[5], a[6]);
    case 17: return ol_swap_ends(a[1], kThreads, a[2], a[3], a[4], a[5], a[6]);
  }
  abort();
}

}  // namespace

int main() {
  for (int next; (next = getchar()) != EOF;) {
    ungetc(next, stdin);
    const Memory arguments;
    const int64_t status = call(reinterpret_cast<const Argument *>(arguments.data));
    fwrite(&status, 8, 1, stdout);
    arguments.write_outputs();
    fflush(stdout);
  }
}
