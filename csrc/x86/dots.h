// Which of the dot kernels a layout gets on x86.

#include "groups.h"
// Each of these needs the ones above it.
#include "integer_dot.h"
#include "ordered_dot.h"
#include "block_dot.h"

bool suits_block_dot(const OlLayout &layout, int weight_type) {
  return is_blocks(layout.codec) && weight_type != OL_F32;
}

int x86_dot_limit(const OlLayout &layout, int weight_type) {
  if (suits_block_dot(layout, weight_type)) return kIntegerDotRows;
  if (suits_integers(layout, weight_type) || suits_panels(layout, weight_type)) return kIntegerDotRows;
  return dot_limit(layout, weight_type);
}

void prepare_x86_dot(const Dot &job) {
  if (suits_block_dot(job.layout, job.weight_type)) {
    with_block(job.layout.codec, [&](auto block) { prepare_block_dot<decltype(block)>(job); });
  } else if (suits_integers(job.layout, job.weight_type)) {
    with_walk(job.layout, [&](auto walk) { prepare_integer_dot<decltype(walk)>(job); });
  } else if (suits_panels(job.layout, job.weight_type)) {
    (job.layout.codec == OL_INT8 ? prepare_ordered_dot<8> : prepare_ordered_dot<4>)(job);
  }
}

template <bool Vnni>
void choose_dot(const Dot &job, Range rows, float *sums) {
  if (suits_integers(job.layout, job.weight_type)) {
    with_walk(job.layout, [&](auto walk) { integer_dot<decltype(walk), Vnni>(job, rows, sums); });
  } else if (suits_panels(job.layout, job.weight_type)) {
    (job.layout.codec == OL_INT8 ? ordered_dot<8, Vnni> : ordered_dot<4, Vnni>)(job, rows, sums);
  } else {
    dot(job, rows, sums);
  }
}

void x86_dot(const Dot &job, Range rows, float *sums) {
  if (suits_block_dot(job.layout, job.weight_type)) {
    return with_block(job.layout.codec, [&](auto block) { block_dot<decltype(block)>(job, rows, sums); });
  }
  (has_vnni() ? choose_dot<true> : choose_dot<false>)(job, rows, sums);
}
