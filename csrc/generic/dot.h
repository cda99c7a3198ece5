// x @ W.T for a few rows of x: weights are decoded in registers and never stored.

// The loop takes this many weights at a time, all from one group. A 4-bit group may be half as long.
constexpr int kDotBlock = 32;
// More rows of x than this go to tiles.
constexpr int kDotRows = 8;
// Hardware prefetchers stop at each page, and restart too slowly for a loop this short.
constexpr int kPrefetchBytes = 2048;

// The nearest cache that a prefetch fills.
constexpr int kFirstLevel = 3, kSecondLevel = 2;

template <int Level = kFirstLevel>
OL_INLINE void prefetch(const void *address, int64_t offset) {
  // Integer arithmetic, since the address may lie past the end of the matrix.
  __builtin_prefetch(reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(address) + offset), 0, Level);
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

// One row of weights against `M` rows of x. `LessZero` is for E4M3 with zero points.
template <int Codec, int Block, bool LessZero, int M>
void dot_row(const OlLayout &layout, const uint8_t *row, const float *x, float *out) {
  constexpr int chains = lesser(M == 1 ? 4 : 2, Block / kLanes), bits = code_bits(Codec);
  const int64_t width = layout.width, end = width - width % Block;
  const uint8_t *codes = row;
  F sums[M][chains] = {};
  Reader<Codec, OL_F32> reader{layout};
  for (int64_t group = 0, column = 0; column < end; ++group) {
    reader.start_group(row, group);
    for (const int64_t stop = lesser(end, column + layout.group); column < stop; column += Block) {
      prefetch(codes, kPrefetchBytes);
      if constexpr (bits == 32) prefetch(codes, kPrefetchBytes + 64);
      OL_UNROLL
      for (int v = 0; v < Block / kLanes; ++v) {
        const uint8_t *own = codes + v * kLanes * bits / 8;
        const F weights =
            LessZero ? reader.reduced_less_zero(own) : reader.reduced(own, first_bit(Codec, v * kLanes));
        OL_UNROLL
        for (int i = 0; i < M; ++i) {
          F &sum = sums[i][v % chains];
          sum = multiply_add(weights, load<F>(x + i * width + column + v * kLanes), sum);
        }
      }
      codes += Block * bits / 8;
    }
  }
  OL_UNROLL
  for (int i = 0; i < M; ++i) {
    OL_UNROLL
    for (int chain = 1; chain < chains; ++chain) sums[i][0] += sums[i][chain];
    out[i * kSumsStride] = sum_lanes(sums[i][0]) * half_factor(Codec);
  }
  for (int i = 0; i < M && end < width; ++i)
    out[i * kSumsStride] += dot_tail(layout, row, x + i * width, end);
}

template <int Codec, int Block, bool LessZero = false>
void dot_rows(const Dot &job, Range rows, float *sums) {
  const OlLayout &layout = job.layout;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    for (int64_t i = 0; i < job.m;) {
      const int64_t left = job.m - i, taken = left >= 4 ? 4 : left >= 2 ? 2 : 1;
      const auto kernel = taken == 4   ? dot_row<Codec, Block, LessZero, 4>
                          : taken == 2 ? dot_row<Codec, Block, LessZero, 2>
                                       : dot_row<Codec, Block, LessZero, 1>;
      kernel(layout, job.packed + r * layout.row_bytes, job.x + i * layout.width,
             sums + i * kSumsStride + (r - rows.begin));
      i += taken;
    }
  }
}

// For GGUF's blocks, which pass through a few cache lines of floats.
void dot_blocks(const Dot &job, Range rows, float *sums) {
  const OlLayout &layout = job.layout;
  const BlockReader read = find_block_reader(layout.codec);
  float values[kBlockColumns];
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    F totals[kDotRows][2] = {};
    for (int64_t first = 0; first < layout.width; first += kBlockColumns) {
      const int64_t count = lesser(kBlockColumns, layout.width - first);
      read(layout, job.packed + r * layout.row_bytes, {first, first + count}, values);
      for (int64_t i = 0; i < job.m; ++i) {
        const float *x = job.x + i * layout.width + first;
        F even = totals[i][0], odd = totals[i][1];
        for (int64_t k = 0; k < count; k += 2 * kLanes) {
          even = multiply_add(load<F>(values + k), load<F>(x + k), even);
          odd = multiply_add(load<F>(values + k + kLanes), load<F>(x + k + kLanes), odd);
        }
        totals[i][0] = even, totals[i][1] = odd;
      }
    }
    for (int64_t i = 0; i < job.m; ++i) {
      sums[i * kSumsStride + (r - rows.begin)] = sum_lanes(totals[i][0] + totals[i][1]);
    }
  }
}

// The weights that the loop can take at a time, or zero if it cannot run.
int dot_block(const OlLayout &layout) {
  if (layout.column_groups) return 0;
  if (layout.group % kDotBlock == 0 || layout.group == layout.width) return kDotBlock;
  return layout.codec == OL_TABLE4 && layout.group % (kDotBlock / 2) == 0 ? kDotBlock / 2 : 0;
}

int dot_limit(const OlLayout &layout, int) { return dot_block(layout) ? kDotRows : 0; }

[[maybe_unused]] void prepare_dot(const Dot &) {}

void dot(const Dot &job, Range rows, float *sums) {
  if (is_blocks(job.layout.codec)) return dot_blocks(job, rows, sums);
  if (dot_block(job.layout) < kDotBlock) return dot_rows<OL_TABLE4, kDotBlock / 2>(job, rows, sums);
  if (job.layout.codec == OL_E4M3 && job.layout.zero_point) {
    return dot_rows<OL_E4M3, kDotBlock, true>(job, rows, sums);
  }
  with_codec(job.layout.codec,
             [&](auto constant) { dot_rows<decltype(constant)::value, kDotBlock>(job, rows, sums); });
}
