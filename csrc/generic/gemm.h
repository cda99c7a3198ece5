// fp32 matmul against a packed weight, which is decoded one cache-sized tile at a time.
//
// A BLAS would copy a decoded panel again, into the order that its inner loop reads. Here the tile is
// written in that order to begin with: strips of kStrip columns, each [depth, kStrip]. Each output is
// summed in the same order however the work is split, so the thread count does not change results.

constexpr int kStrip = kStripVectors * kLanes, kBlockRows = 6;
// The extra row keeps strips from starting in the same cache set.
constexpr int kStripFloats = (kTileDepth + 1) * kStrip;
static_assert(kTileUnit % kStrip == 0);

// out [Rows, kStrip] (+)= x [Rows, depth] @ strip, with every sum in a register.
template <int Rows>
void multiply_block(const float *x, const float *strip, int64_t depth, float *out, int64_t stride, bool add) {
  F sums[Rows][kStripVectors] = {};
  OL_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OL_UNROLL
    for (int line = 0; line < 4 * kStrip; line += 64) prefetch(out + i * stride, line);
  }
  OL_UNROLL_BY(4)
  for (int64_t k = 0; k < depth; ++k) {
    F weights[kStripVectors];
    OL_UNROLL
    for (int v = 0; v < kStripVectors; ++v) weights[v] = load<F>(strip + k * kStrip + v * kLanes);
    OL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const F input = splat(x[i * kTileDepth + k]);
      OL_UNROLL
      for (int v = 0; v < kStripVectors; ++v) sums[i][v] = multiply_add(input, weights[v], sums[i][v]);
    }
  }
  OL_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OL_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      float *target = out + i * stride + v * kLanes;
      store(target, add ? sums[i][v] + load<F>(target) : sums[i][v]);
    }
  }
}

constexpr decltype(&multiply_block<1>) kBlockKernels[kBlockRows] = {multiply_block<1>, multiply_block<2>,
                                                                    multiply_block<3>, multiply_block<4>,
                                                                    multiply_block<5>, multiply_block<6>};

// Decodes part of a weight row, and asks for the same part of a later row, too far off for hardware to guess.
OL_INLINE void stage_row(const Gemm &job, Decoder decoder, int64_t index, Range columns, float *staged) {
  const OlLayout &layout = *job.layout;
  const uint8_t *row = job.packed + index * layout.row_bytes;
  const int64_t ahead = 8 * layout.row_bytes, bits = code_bits(layout.codec);
  for (int64_t byte = columns.begin * bits / 8; byte < columns.end * bits / 8 + 63; byte += 64) {
    prefetch(row, ahead + byte);
  }
  prefetch(row, ahead + layout.code_bytes + columns.begin / layout.group * layout.group_bytes);
  decoder(layout, row, columns, reinterpret_cast<uint8_t *>(staged));
}

// The tile is W[depths, columns].
void fill_tile(const Gemm &job, Decoder decoder, Range depths, Range columns, float *staged, float *tile) {
  const int64_t count = columns.end - columns.begin, strips = ceil_div(count, kStrip);
  memset(staged + count, 0, 4 * (strips * kStrip - count));
  for (int64_t k = depths.begin; k < depths.end; ++k, tile += kStrip) {
    stage_row(job, decoder, k, columns, staged);
    for (int64_t strip = 0; strip < strips; ++strip) {
      OL_UNROLL
      for (int v = 0; v < kStrip; v += kLanes) {
        store(tile + strip * kStripFloats + v, load<F>(staged + strip * kStrip + v));
      }
    }
  }
}

// The tile is W[columns, depths].T.
void fill_tile_transposed(const Gemm &job, Decoder decoder, Range depths, Range columns, float *staged,
                          float *tile) {
  const int64_t count = columns.end - columns.begin;
  for (int64_t j = 0; j < ceil_div(count, kStrip) * kStrip; j += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (j + lane < count)
        stage_row(job, decoder, columns.begin + j + lane, depths, staged + lane * kTileDepth);
      else memset(staged + lane * kTileDepth, 0, 4 * kTileDepth);
    }
    float *target = tile + j / kStrip * kStripFloats + j % kStrip;
    for (int64_t k = 0; k < depths.end - depths.begin; k += kLanes) {
      F block[kLanes];
      OL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) block[lane] = load<F>(staged + lane * kTileDepth + k);
      transpose(block);
      OL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) store(target + (k + lane) * kStrip, block[lane]);
    }
  }
}

// As multiply_block, for a last strip of which only `count` columns exist.
void multiply_edge(int64_t rows, int64_t count, const float *x, const float *strip, int64_t depth, float *out,
                   int64_t stride, bool add) {
  float block[kBlockRows * kStrip];
  kBlockKernels[rows - 1](x, strip, depth, block, kStrip, false);
  for (int64_t i = 0; i < rows; ++i, out += stride) {
    for (int64_t j = 0; j < count; ++j) out[j] = add ? block[i * kStrip + j] + out[j] : block[i * kStrip + j];
  }
}

void gemm(const Gemm &job, Range x_rows, Range columns, float *scratch) {
  float *tile = scratch, *staged = scratch + (kTileDepth + 1) * kTileColumns;
  const OlLayout x_layout = dense_layout(job.x_type, job.depth);
  const Decoder decoder = find_decoder(job.layout->codec, job.weight_type, OL_F32);
  const Decoder x_decoder = find_decoder(job.x_type, OL_F32, OL_F32);
  const int64_t x_size = type_bytes(job.x_type);
  for (int64_t k = 0; k < job.depth; k += kTileDepth) {
    const int64_t depth = lesser(kTileDepth, job.depth - k);
    const Range depths = {k, k + depth};
    (job.transposed ? fill_tile_transposed : fill_tile)(job, decoder, depths, columns, staged, tile);
    for (int64_t i = x_rows.begin; i < x_rows.end; i += kBlockRows) {
      const int64_t rows = lesser(kBlockRows, x_rows.end - i);
      const uint8_t *x = job.x + i * x_layout.row_bytes;
      for (int64_t r = 0; r < rows; ++r) {
        x_decoder(x_layout, x + r * x_layout.row_bytes, depths,
                  reinterpret_cast<uint8_t *>(staged + r * kTileDepth));
      }
      const float *strip = tile;
      for (int64_t j = columns.begin, turn = 0; j < columns.end; j += kStrip, strip += kStripFloats, ++turn) {
        // Each turn fetches its share of the next block of x.
        constexpr int64_t turns = kTileColumns / kStrip;
        for (int64_t r = 0; r < kBlockRows; ++r) {
          for (int64_t byte = 64 * turn; byte < depth * x_size; byte += 64 * turns) {
            prefetch(x, (kBlockRows + r) * x_layout.row_bytes + k * x_size + byte);
          }
        }
        float *out = job.out + i * job.n + j;
        if (j + kStrip <= columns.end) kBlockKernels[rows - 1](staged, strip, depth, out, job.n, k > 0);
        else multiply_edge(rows, columns.end - j, staged, strip, depth, out, job.n, k > 0);
      }
    }
  }
}
