// x @ W.T for a few rows of x: weights are decoded in registers and never stored.

// The loop takes this many weights at a time, all from one group.
constexpr int kDotBlock = 32;
// Hardware prefetchers stop at each page, and restart too slowly for a loop this short.
constexpr int kPrefetchBytes = 2048;

OL_INLINE void prefetch(const void *address, int64_t offset) {
  // Integer arithmetic, since the address may lie past the end of the matrix.
  __builtin_prefetch(reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(address) + offset));
}

// The part of a dot product from `column` on, for columns that do not fill a block.
float dot_tail(const OlLayout &layout, const uint8_t *row, const float *x, int64_t column) {
  float total = 0;
  for (; column < layout.width; column += kLanes) {
    const int64_t count = lesser(kLanes, layout.width - column);
    const F weights = gather(layout, row, column, count);
    for (int64_t lane = 0; lane < count; ++lane) total += weights[lane] * x[column + lane];
  }
  return total;
}

// One row of weights against `M` rows of x.
template <int Codec, int M>
void dot_row(const OlLayout &layout, const uint8_t *row, const float *x, float *out, int64_t out_stride) {
  constexpr int chains = M == 1 ? lesser(4, kDotBlock / kLanes) : 2, bits = code_bits(Codec);
  const int64_t width = layout.width, end = width - width % kDotBlock;
  const uint8_t *codes = row;
  F sums[M][chains] = {};
  Reader<Codec, OL_F32> reader;
  for (int64_t group = 0, column = 0; column < end; ++group) {
    reader.start_group(layout, row, group);
    for (const int64_t stop = lesser(end, column + layout.group); column < stop; column += kDotBlock) {
      prefetch(codes, kPrefetchBytes);
      if constexpr (bits == 32) prefetch(codes, kPrefetchBytes + 64);
      OL_UNROLL
      for (int v = 0; v < kDotBlock / kLanes; ++v) {
        const F weights = reader.reduced(codes + v * kLanes * bits / 8);
        OL_UNROLL
        for (int i = 0; i < M; ++i) {
          F &sum = sums[i][v % chains];
          sum = multiply_add(weights, load<F>(x + i * width + column + v * kLanes), sum);
        }
      }
      codes += kDotBlock * bits / 8;
    }
  }
  OL_UNROLL
  for (int i = 0; i < M; ++i) {
    OL_UNROLL
    for (int chain = 1; chain < chains; ++chain) sums[i][0] += sums[i][chain];
    out[i * out_stride] = sum_lanes(sums[i][0]) * half_factor(Codec);
  }
  for (int i = 0; i < M && end < width; ++i) out[i * out_stride] += dot_tail(layout, row, x + i * width, end);
}

int dot_limit(const OlLayout &layout, int) {
  return layout.group % kDotBlock == 0 || layout.group == layout.width ? 8 : 0;
}

[[maybe_unused]] void prepare_dot(const Dot &) {}

void dot(const Dot &job, Range rows) {
  const OlLayout &layout = *job.layout;
  with_codec(layout.codec, [&](auto constant) {
    constexpr int Codec = decltype(constant)::value;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      for (int64_t i = 0; i < job.m;) {
        const int64_t left = job.m - i, taken = left >= 4 ? 4 : left >= 2 ? 2 : 1;
        const auto kernel = taken == 4   ? dot_row<Codec, 4>
                            : taken == 2 ? dot_row<Codec, 2>
                                         : dot_row<Codec, 1>;
        kernel(layout, job.packed + r * layout.row_bytes, job.x + i * layout.width,
               job.out + i * job.rows + r, job.rows);
        i += taken;
      }
    }
  });
}
