// Serves the calls of toolchain.RemoteKernels over stdin and stdout, for builds that Python cannot load.
// Each array gets an allocation of exactly its size, so AddressSanitizer sees any access beyond it.
#include <stdio.h>
#include <stdlib.h>

#include "optlinear.h"

namespace {

// More than one, so that work is split as it is in use.
constexpr int kThreads = 3;

struct Array {
  void *data;

  Array() {
    int64_t size;
    if (fread(&size, 8, 1, stdin) != 1) abort();
    data = malloc(size);
    if (size && fread(data, size, 1, stdin) != 1) abort();
  }
  ~Array() { free(data); }

  template <class T>
  operator T *() const {
    return static_cast<T *>(data);
  }
};

}  // namespace

int main() {
  int64_t header[8];
  while (fread(header, sizeof header, 1, stdin) == 1) {
    const int64_t function = header[0], isa = header[1], size = header[2], *n = header + 3;
    const Array fields, values, ratios, thresholds, losses, order, column_groups, packed, given;
    OlLayout *layout = fields;
    layout->values = values;
    layout->ratios = ratios;
    layout->thresholds = thresholds;
    layout->losses = losses;
    layout->order = order;
    if (layout->orders) layout->column_groups = column_groups;
    void *out = malloc(size);
    int64_t status = OL_BAD_ARGUMENT;
    if (function == 0)
      status = ol_encode(isa, kThreads, layout, static_cast<uint8_t *>(out), n[0], given, n[1]);
    if (function == 1) status = ol_decode(isa, kThreads, layout, packed, n[0], n[1], n[2], n[3], out, n[4]);
    if (function == 2) status = ol_dot_limit(isa, layout, n[1]);
    if (function == 3) status = ol_dot(isa, kThreads, layout, packed, n[0], n[1], given, n[2], n[3], out);
    if (function == 4) {
      status = ol_gemm(isa, kThreads, layout, packed, n[0], n[1], given, n[2], n[3],
                       static_cast<float *>(out), n[4]);
    }
    fwrite(&status, 8, 1, stdout);
    if (size) fwrite(out, size, 1, stdout);
    fflush(stdout);
    free(out);
  }
}
