// fp32 matmul against a packed or dense matrix, which is decoded one cache-sized tile at a time.
//
// A BLAS would copy a decoded panel again, into the order that its inner loop reads. Here the tile is
// written in that order to begin with: strips of kStrip columns, each [depth, kStrip]. Each output is
// summed in the same order however the work is split, so the thread count does not change results.

constexpr int kStrip = kStripVectors * kLanes, kBlockRows = 6;
// The extra row keeps strips from starting in the same cache set.
constexpr int kStripFloats = (kTileDepth + 1) * kStrip;
static_assert(kTileUnit % (2 * kLanes) == 0 && kTileColumns % kStrip == 0);

// Nearly equal depths, since a shallow last tile would cost as much to set up as a full one.
constexpr int64_t tile_depth(int64_t depth) { return ceil_div(depth, 64 * ceil_div(depth, kTileDepth)) * 64; }

template <int Rows, int Vectors>
OL_INLINE void prefetch_sums(const float *sums) {
  OL_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OL_UNROLL
    for (int line = 0; line < 4 * Vectors * kLanes; line += 64) prefetch(sums + i * kSumsStride, line);
  }
}

// out [Rows, Vectors * kLanes] (+)= scale * x [Rows, depth] @ strip, with every sum in a register.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_block(const float *x, const float *strip, int64_t depth, float scale,
                                              float *out, bool add) {
  F sums[Rows][Vectors] = {};
  prefetch_sums<Rows, Vectors>(out);
  OL_UNROLL_BY(4)
  for (int64_t k = 0; k < depth; ++k) {
    F weights[Vectors];
    OL_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = load<F>(strip + k * kStrip + v * kLanes);
    OL_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const F input = splat(x[i * kTileDepth + k]);
      OL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] = multiply_add(input, weights[v], sums[i][v]);
    }
  }
  OL_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float *target = out + i * kSumsStride + v * kLanes;
      store(target, multiply_add(sums[i][v], splat(scale), add ? load<F>(target) : F{}));
    }
  }
}

// Decodes part of a weight row, and asks for the same part of a later row, too far off for hardware to guess.
OL_INLINE void stage_row(const Gemm &job, Decoder decoder, int64_t index, Range columns, void *staged) {
  const OlLayout &layout = job.layout;
  const uint8_t *row = job.term.right.data + index * layout.row_bytes;
  const int64_t ahead = 8 * layout.row_bytes;
  if (is_blocks(layout.codec)) {
    const auto byte_of = [&](uint32_t column) { return column / uint32_t(layout.group) * layout.group_bytes; };
    const int64_t end = byte_of(columns.end - 1) + layout.group_bytes;
    for (int64_t byte = byte_of(columns.begin); byte < end + 63; byte += 64) prefetch(row, ahead + byte);
    return decoder(layout, row, columns, static_cast<uint8_t *>(staged));
  }
  const int64_t bits = code_bits(layout.codec);
  for (int64_t byte = columns.begin * bits / 8; byte < columns.end * bits / 8 + 63; byte += 64) {
    prefetch(row, ahead + byte);
  }
  if (layout.codec == OL_BF16 && decoder == decode_span<OL_BF16, OL_BF16, OL_BF16>) {
    memcpy(staged, row + 2 * columns.begin, 2 * columns.size());
    return;
  }
  prefetch(row,
           ahead + layout.code_bytes + uint32_t(columns.begin) / uint32_t(layout.group) * layout.group_bytes);
  decoder(layout, row, columns, static_cast<uint8_t *>(staged));
}

// Writes `count` columns of kLanes rows, `stride` bytes apart, as rows of a strip.
OL_INLINE void transpose_into(const void *rows, int64_t stride, int64_t count, void *strip) {
  for (int64_t k = 0; k < count; k += kLanes) {
    F block[kLanes];
    OL_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      block[lane] = load<F>(static_cast<const uint8_t *>(rows) + lane * stride + 4 * k);
    }
    transpose(block);
    OL_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      store(static_cast<float *>(strip) + (k + lane) * kStrip, block[lane]);
  }
}

// The tile is W[depths, columns].
void fill_tile(const Gemm &job, Decoder decoder, Range depths, float *staged, float *tile) {
  const int64_t count = job.columns.size();
  store(staged + count, F{});
  for (int64_t k = depths.begin; k < depths.end; ++k, tile += kStrip) {
    stage_row(job, decoder, k, job.columns, staged);
    if (job.term.masked == OL_MASKED_RIGHT) apply_mask(job.term.mask, k, job.columns, staged);
    for (int64_t j = 0; j < count; j += kLanes) {
      store(tile + j / kStrip * kStripFloats + j % kStrip, load<F>(staged + j));
    }
  }
}

// The tile is W[columns, depths].T.
void fill_tile_transposed(const Gemm &job, Decoder decoder, Range depths, float *staged, float *tile) {
  const OlMatrix &right = job.term.right;
  const int64_t count = job.columns.size(), stride = job.layout.row_bytes;
  const bool is_decoded = job.layout.codec == OL_F32 && right.type == OL_F32 && depths.size() % kLanes == 0;
  for (int64_t j = 0; j < count; j += kLanes) {
    float *target = tile + j / kStrip * kStripFloats + j % kStrip;
    if (is_decoded && j + kLanes <= count) {
      const uint8_t *rows = right.data + (job.columns.begin + j) * stride + 4 * depths.begin;
      transpose_into(rows, stride, depths.size(), target);
      continue;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (j + lane < count)
        stage_row(job, decoder, job.columns.begin + j + lane, depths, staged + lane * kTileDepth);
      else memset(staged + lane * kTileDepth, 0, 4 * kTileDepth);
    }
    transpose_into(staged, 4 * kTileDepth, depths.size(), target);
  }
}

// Copies left[rows, depths], as it is, to rows that are kTileDepth elements apart. It asks for the next rows.
template <class Element>
void copy_left(const OlMatrix &left, Range rows, Range depths, uint8_t *out) {
  constexpr int64_t size = sizeof(Element);
  for (int64_t k = depths.begin; k < depths.end && left.transposed; ++k) {
    const uint8_t *column = left.data + k * left.stride;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      store(out + ((i - rows.begin) * kTileDepth + k - depths.begin) * size,
            load<Element>(column + i * size));
    }
  }
  for (int64_t i = rows.begin; i < rows.end && !left.transposed; ++i, out += kTileDepth * size) {
    const uint8_t *row = left.data + i * left.stride + depths.begin * size;
    memcpy(out, row, depths.size() * size);
    for (int64_t byte = 0; byte < depths.size() * size; byte += 64)
      prefetch(row, rows.size() * left.stride + byte);
  }
}

// As copy_left, but as floats.
void stage_left(const OlMatrix &left, Range rows, Range depths, float *staged) {
  if (left.type == OL_F32) return copy_left<float>(left, rows, depths, reinterpret_cast<uint8_t *>(staged));
  uint8_t *halves = reinterpret_cast<uint8_t *>(staged + kBlockRows * kTileDepth);
  copy_left<uint16_t>(left, rows, depths, halves);
  for (int64_t i = 0; i < rows.size(); ++i) {
    read_floats(halves + 2 * i * kTileDepth, left.type, depths.size(), staged + i * kTileDepth);
  }
}

// sums (+)= the masked `results`, for some rows of a term.
void add_masked(const Gemm &job, Range rows, const float *results, float *sums, bool add) {
  for (int64_t i = rows.begin; i < rows.end; ++i, results += kSumsStride, sums += kSumsStride) {
    const MaskRow kept(job.term.mask, i);
    for (int64_t j = 0; j < job.columns.size(); j += kLanes) {
      const F before = add ? load<F>(sums + j) : F{};
      store(sums + j, multiply_add(load<F>(results + j), kept(job.columns.begin + j), before));
    }
  }
}

void gemm(const Gemm &job, float *scratch) {
  const OlTerm &term = job.term;
  float *tile = scratch, *staged = tile + (kTileDepth + 1) * kTileColumns, *results = staged + 16 * kTileDepth;
  const Decoder decoder = find_decoder(job.layout.codec, term.right.type, OL_F32);
  const bool masks_result = term.masked == OL_MASKED_RESULT;
  for (int64_t k = 0, step = tile_depth(term.depth); k < term.depth; k += step) {
    const Range depths = {k, lesser(k + step, term.depth)};
    const bool add = job.add || k > 0;
    (term.right.transposed ? fill_tile_transposed : fill_tile)(job, decoder, depths, staged, tile);
    for (int64_t i = job.rows.begin; i < job.rows.end; i += kBlockRows) {
      const Range rows = {i, lesser(i + kBlockRows, job.rows.end)};
      float *sums = job.sums + (i - job.rows.begin) * kSumsStride;
      stage_left(term.left, rows, depths, staged);
      for (int64_t row = i; row < rows.end && term.masked == OL_MASKED_LEFT; ++row) {
        apply_mask(term.mask, row, depths, staged + (row - i) * kTileDepth);
      }
      for (int64_t j = 0; j < job.columns.size(); j += kStrip) {
        with_count<kBlockRows>(rows.size(), [&](auto height) {
          with_count<kStripVectors>(ceil_div(job.columns.size() - j, kLanes), [&](auto vectors) {
            multiply_block<decltype(height)::value, decltype(vectors)::value>(
                staged, tile + j / kStrip * kStripFloats, depths.size(), float(term.scale),
                (masks_result ? results : sums) + j, add && !masks_result);
          });
        });
      }
      if (masks_result) add_masked(job, rows, results, sums, add);
    }
  }
}
