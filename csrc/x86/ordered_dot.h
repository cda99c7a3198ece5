// x @ W.T for int4 and int8 with column orders, in 16-bit integers.
//
// Neighbouring columns have different scales, but neighbouring rows have their groups in the same columns.
// So a panel of rows is transposed, and each lane works on one row. A column's scales are then one load,
// however many groups there are. Zero points are treated as in integer_dot.h.

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
static_assert(kPanelRows <= 32, "prepared_bytes has room for no more");

// 32 inputs. Each eight, an octet, are in the four pairs that unpacking their codes yields.
struct InputRun {
  uint16_t pairs[4][4][2];
  float step;
};

// The column within its octet of each half of a pair. The halves are 16 bits apart in the codes.
template <int Bits>
constexpr int paired_column(int pair, int half) {
  return Bits == 4 ? pair + 4 * half : pair / 2 * 4 + pair % 2 + 2 * half;
}

// One value for each row of the panel.
template <class Vector>
struct ByRow {
  Vector vectors[kPanelVectors];
};

// `places` counts in these bytes, the most that an address can multiply an index by.
constexpr int kPlaceBytes = 8, kGroupPlaces = sizeof(ByRow<I>) / kPlaceBytes;

bool suits_panels(const OlLayout &layout, int weight_type) {
  return layout.column_groups && weight_type != OL_F32 && group_count(layout) * kGroupPlaces <= UINT16_MAX;
}

// The parts of `Dot::prepared`.
struct OrderedMemory {
  // Padded to whole vectors of groups, and of codes.
  const int64_t groups, columns;
  // The panel's scales as integers, each in both halves of its lane: [groups].
  ByRow<I> *const integers;
  // The panel's scales [kPanelRows, groups], and the offsets of one of its rows.
  float *const scales, *const offsets;
  // The column order that the next two are for, or null.
  const int16_t **const order;
  // The sum of the inputs of each group: [row of x, groups].
  float *const group_sums;
  // Where in `integers` each column's group is.
  uint16_t *const places;
  // [column, row of x]
  InputRun *const inputs;

  explicit OrderedMemory(const Dot &job)
      : groups(ceil_div(group_count(job.layout), kLanes) * kLanes),
        columns(ceil_div(job.layout.width, 8 * kLanes) * 8 * kLanes),
        integers(reinterpret_cast<ByRow<I> *>(job.prepared)),
        scales(reinterpret_cast<float *>(integers + groups)),
        offsets(scales + kPanelRows * groups),
        order(reinterpret_cast<const int16_t **>(offsets + groups)),
        group_sums(reinterpret_cast<float *>(order + 1)),
        places(reinterpret_cast<uint16_t *>(group_sums + job.m * groups)),
        inputs(reinterpret_cast<InputRun *>(places + columns)) {}
};

template <int Bits>
OL_INLINE void fill_run(const float *x, InputRun *run) {
  // A lane sums all 32 products, so the integers' magnitudes may add up to eight times kIntegerRange at most.
  // The margin is for rounding. A NaN or an infinity reaches the result through the step.
  F eighths = {};
  for (int j = 0; j < 32; j += kLanes) eighths += (F)magnitude_bits(load<F>(x + j)) * (1 / 7.99f);
  const int32_t peak = peak_bits(x, 32), eighth = bit_cast<int32_t>(add_lanes(eighths));
  const float reach = bit_cast<float>(peak > eighth ? peak : eighth);
  uint16_t integers[32];
  round_run(x, reach, integers);
  run->step = reach * (1 / kIntegerRange / kIntegerRange);
  OL_UNROLL
  for (int j = 0; j < 32; ++j) {
    const int octet = j / 8, pair = j / 2 % 4, half = j % 2;
    run->pairs[octet][pair][half] = integers[8 * octet + paired_column<Bits>(pair, half)];
  }
}

template <int Bits>
void prepare_ordered_dot(const Dot &job) {
  const OrderedMemory memory(job);
  const int64_t width = job.layout.width;
  *memory.order = nullptr;
  memset(memory.places, 0, 2 * memory.columns);
  for (int64_t i = 0; i < job.m; ++i) {
    const float *x = job.x + i * width;
    for (int64_t column = 0; column < memory.columns; column += 32) {
      InputRun *run = memory.inputs + column / 32 * job.m + i;
      if (column + 32 <= width) {
        fill_run<Bits>(x + column, run);
        continue;
      }
      float padded[32] = {};
      if (column < width) memcpy(padded, x + column, 4 * (width - column));
      fill_run<Bits>(padded, run);
    }
  }
}

// Fills `places` and `group_sums`, unless they are for this order already.
void use_order(const Dot &job, const OrderedMemory &memory, const int16_t *order) {
  if (*memory.order == order) return;
  *memory.order = order;
  const int64_t width = job.layout.width;
  for (int64_t column = 0; column < width; ++column) memory.places[column] = order[column] * kGroupPlaces;
  memset(memory.group_sums, 0, 4 * job.m * memory.groups);
  for (int64_t i = 0; i < job.m && job.layout.zero_point; ++i) {
    float *sums = memory.group_sums + i * memory.groups;
    for (int64_t column = 0; column < width; ++column) sums[order[column]] += job.x[i * width + column];
  }
}

struct Panel {
  // A short panel repeats its last row.
  const uint8_t *rows[kPanelRows];
  // Nothing is read from here on.
  const uint8_t *end;
};

// A vector of each row's codes from `byte` on, with a row in each lane. Past the codes they hold anything.
OL_NOINLINE void transpose_codes(const Panel &panel, int64_t byte, ByRow<F> *words) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const uint8_t *const *rows = panel.rows + v * kLanes;
    F codes[kLanes];
    if (panel.end - rows[kLanes - 1] >= byte + int64_t{sizeof(F)}) {
      OL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) codes[lane] = load<F>(rows[lane] + byte);
    } else {
      uint8_t copies[kLanes][sizeof(F)];
      const uint8_t *safe[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        safe[lane] = readable(rows[lane] + byte, panel.end, copies[lane]);
      }
      OL_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) codes[lane] = load<F>(safe[lane]);
    }
    transpose(codes);
    OL_UNROLL
    for (int w = 0; w < kLanes; ++w) words[w].vectors[v] = codes[w];
  }
}

// The values of two of an octet's codes, each in the top bits of one half of the lane.
template <int Bits>
OL_INLINE I unpack_pair(const ByRow<F> *words, int v, int pair) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(I))));
  constexpr int kCodes = 16 / Bits;
  const int place = pair % kCodes;
  // A 4-bit code is its value plus 8.
  const Halves codes = (Halves)((U)words[pair / kCodes].vectors[v] ^ (Bits == 4 ? 0x88888888u : 0u));
  const U raised = (U)(codes << Bits * (kCodes - 1 - place));
  return (I)(place ? raised & (Bits == 4 ? 0xF000F000u : 0xFF00FF00u) : raised);
}

// Adds eight columns, which are `octet` of each of the `M` runs, to `totals`.
template <int Bits, int M, bool Vnni>
OL_INLINE void add_octet(const ByRow<F> *words, const uint8_t *integers, const uint16_t *places,
                         const InputRun *inputs, int octet, ByRow<I> *totals) {
  OL_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const uint8_t *low = integers + kPlaceBytes * size_t{places[paired_column<Bits>(pair, 0)]};
    const uint8_t *high = integers + kPlaceBytes * size_t{places[paired_column<Bits>(pair, 1)]};
    I weights[kPanelVectors];
    OL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const I scales = join_halves(load<I>(low + v * sizeof(I)), load<I>(high + v * sizeof(I)));
      weights[v] = multiply_fractions(unpack_pair<Bits>(words, v, pair), scales);
    }
    OL_UNROLL
    for (int i = 0; i < M; ++i) {
      const I values = I{} + load<int32_t>(inputs[i].pairs[octet][pair]);
      OL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        totals[i].vectors[v] = add_pairs<Vnni>(totals[i].vectors[v], weights[v], values);
      }
    }
  }
}

// `sums` [M] = the panel's codes times `memory.integers`, against `M` rows of x from `first` on.
template <int Bits, int M, bool Vnni>
OL_NOINLINE void sum_panel(const Dot &job, const OrderedMemory &memory, const Panel &panel, int64_t first,
                           ByRow<F> *sums) {
  constexpr int kOctetWords = Bits / 4, kOctetBytes = kOctetWords * sizeof(ByRow<F>);
  const int64_t m = job.m, code_bytes = job.layout.code_bytes;
  const uint8_t *integers = reinterpret_cast<const uint8_t *>(memory.integers), *start = panel.rows[0];
  const uint16_t *places = memory.places;
  const InputRun *inputs = memory.inputs + first;
  // The next panel is fetched in the order of its addresses, from where stage_panel left off.
  int64_t ahead = kPanelRows * (2 * job.layout.row_bytes - code_bytes);
  memset(sums, 0, M * sizeof *sums);
  for (int64_t byte = 0; byte < code_bytes; byte += sizeof(F)) {
    ByRow<F> words[kLanes];
    transpose_codes(panel, byte, words);
    const uint8_t *const *row = panel.rows;
    for (const ByRow<F> *word = words; word < words + kLanes; inputs += m) {
      ByRow<I> totals[M] = {};
      OL_UNROLL_BY(1)
      for (int octet = 0; octet < 4; ++octet, word += kOctetWords, places += 8, ahead += kOctetBytes) {
        OL_UNROLL
        for (int line = 0; line < kOctetBytes; line += 64) prefetch<kSecondLevel>(start, ahead + line);
        // The rows take turns to fetch what is transposed next. They are too many for the hardware to follow.
        OL_UNROLL
        for (int turn = 0; turn < kPanelVectors * kOctetWords; ++turn) {
          prefetch(*row++, byte + 2 * sizeof(F) - 1);
        }
        add_octet<Bits, M, Vnni>(word, integers, places, inputs, octet, totals);
      }
      OL_UNROLL
      for (int i = 0; i < M; ++i) {
        OL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const F total = __builtin_convertvector(totals[i].vectors[v], F);
          sums[i].vectors[v] = multiply_add(total, splat(inputs[i].step), sums[i].vectors[v]);
        }
      }
    }
  }
}

// Rounds to integers the scales within 2^octaves of each row's `peak`, and gives the others zero. Returns
// the greatest of those below. Peaks are the bits of magnitudes. kIntegerRange stands for `unit`.
OL_NOINLINE I round_band(const OrderedMemory &memory, int v, I peak, int octaves, F *unit) {
  const int64_t groups = memory.groups;
  const float *rows = memory.scales + v * kLanes * groups;
  ByRow<I> *integers = memory.integers;
  const I floor = peak - (octaves << 23);
  const I low_half_twice = (I)((lane_numbers() & 3u) * 0x04040404u + 0x01000100u);
  // The inverse of a subnormal could overflow.
  *unit = (F)greater(peak, I{} + (1 << 23));
  const F inverse = 1 / *unit;
  I next = {};
  for (int64_t first = 0; first < groups; first += kLanes) {
    F scales[kLanes];
    OL_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) scales[lane] = load<F>(rows + lane * groups + first);
    transpose(scales);
    OL_UNROLL
    for (int g = 0; g < kLanes; ++g) {
      const I size = magnitude_bits(scales[g]);
      // Adding this leaves the nearest integer in the low bits.
      const I rounded = (I)multiply_add(scales[g] * inverse, splat(kIntegerRange), splat(12582912.0f));
      const I reached = size > floor ? shuffle_bytes(rounded, low_half_twice) : I{};
      integers[first + g].vectors[v] = size > peak ? I{} : reached;
      next = greater(next, size > floor ? I{} : size);
    }
  }
  return next;
}

// Fills `memory.scales` and finds each row's peak. `results` [m] start as what the zero points add.
void stage_panel(const Dot &job, const OrderedMemory &memory, const Panel &panel, ByRow<I> *peaks,
                 ByRow<F> *results) {
  const OlLayout &layout = job.layout;
  const GroupStager stage = find_stager(layout);
  const int64_t count = group_count(layout), scale_bytes = layout.row_bytes - layout.code_bytes;
  const int64_t next_panel = kPanelRows * layout.row_bytes;
  for (int r = 0; r < kPanelRows; ++r) {
    // The memory is kept busy with as much of the next panel as these scales take up.
    for (int64_t byte = 0; byte < scale_bytes; byte += 64) {
      prefetch<kSecondLevel>(panel.rows[0], next_panel + r * scale_bytes + byte);
      prefetch(panel.rows[r], layout.row_bytes + layout.code_bytes + byte);
    }
    float *scales = memory.scales + r * memory.groups;
    stage(layout, panel.rows[r], panel.end, count, scales, memory.offsets);
    peaks->vectors[r / kLanes][r % kLanes] = peak_bits(scales, memory.groups);
    for (int64_t i = 0; i < job.m; ++i) {
      const float *sums = memory.group_sums + i * memory.groups;
      const F taken = layout.zero_point ? sum_offsets(memory.offsets, sums, count) : F{};
      results[i].vectors[r / kLanes][r % kLanes] = -add_lanes(taken);
    }
  }
}

// `results` [m] = the panel against x, as if all its rows had the order in use.
template <int Bits, bool Vnni>
void multiply_panel(const Dot &job, const OrderedMemory &memory, const Panel &panel, ByRow<F> *results) {
  // A weight errs by 2^-14 of the largest in its pass. Scales so much smaller that this would be worse than
  // rounding to the weight's type wait for another pass, which few panels need.
  const int octaves = job.weight_type == OL_BF16 ? 6 : 3;
  ByRow<I> peaks;
  stage_panel(job, memory, panel, &peaks, results);
  for (bool has_more = true; has_more;) {
    F units[kPanelVectors];
    has_more = false;
    for (int v = 0; v < kPanelVectors; ++v) {
      peaks.vectors[v] = round_band(memory, v, peaks.vectors[v], octaves, units + v);
      has_more |= largest(peaks.vectors[v]) > 0;
    }
    ByRow<F> sums[kIntegerDotRows];
    for (int64_t i = 0; i < job.m; i += kInputRows) {
      with_count<kInputRows>(job.m - i, [&](auto count) {
        sum_panel<Bits, decltype(count)::value, Vnni>(job, memory, panel, i, sums + i);
      });
    }
    for (int64_t i = 0; i < job.m; ++i) {
      for (int v = 0; v < kPanelVectors; ++v) {
        results[i].vectors[v] += sums[i].vectors[v] * units[v] * float(1 << (Bits - 1));
      }
    }
  }
}

template <int Bits, bool Vnni>
void ordered_dot(const Dot &job, Range wanted, float *sums) {
  const OlLayout &layout = job.layout;
  const OrderedMemory memory(job);
  for (int64_t first = wanted.begin; first < wanted.end; first += kPanelRows, sums += kPanelRows) {
    const int64_t count = lesser(kPanelRows, wanted.end - first);
    Panel panel;
    panel.end = job.packed + wanted.end * layout.row_bytes;
    // Null once a row is done.
    const int16_t *orders[kPanelRows];
    for (int64_t r = 0; r < kPanelRows; ++r) {
      panel.rows[r] = job.packed + (first + lesser(r, count - 1)) * layout.row_bytes;
      orders[r] = read_order(layout, panel.rows[r]);
    }
    // Where fused layers meet, a panel has several orders. It is multiplied once for each.
    for (int64_t leader = 0; leader < count; ++leader) {
      const int16_t *order = orders[leader];
      if (!order) continue;
      use_order(job, memory, order);
      ByRow<F> results[kIntegerDotRows];
      multiply_panel<Bits, Vnni>(job, memory, panel, results);
      for (int64_t r = leader; r < count; ++r) {
        if (orders[r] != order) continue;
        orders[r] = nullptr;
        for (int64_t i = 0; i < job.m; ++i) {
          sums[i * kSumsStride + r] = results[i].vectors[r / kLanes][r % kLanes] * layout.unit;
        }
      }
    }
  }
}
