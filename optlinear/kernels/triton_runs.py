"""Reading packed rows a run at a time. A run is 32 neighbouring weights, and one thread decodes all of it.

So a thread loads whole words, and pays for addresses and scales once a run. Tensors here are
`[rows, runs]`, and what belongs to one run is a tuple of them, which keeps it in that thread's registers.
Nothing is masked: callers give rows and runs that exist. `CODING` is a `Coding`.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import from_half_bits, round_bits_to_bf16, scale_of
from optlinear.kernels.triton_ptx import lane_table, permute, round_pair, shuffle


@triton.jit
def load_each(first: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One `DTYPE` at each pointer, as uint32.

    Loads are flat, so that neighbouring threads get neighbouring runs. Given two dimensions, some versions
    of Triton would give them different rows.
    """
    flat = tl.reshape(first, (first.numel,)).to(tl.pointer_type(DTYPE))
    return tl.reshape(tl.load(flat).to(tl.uint32), first.shape)


@triton.jit
def load_four(first: tl.tensor) -> tl.tuple:
    """Four words at each pointer, which is a multiple of 16, in one load."""
    flat = tl.multiple_of(tl.reshape(first, (first.numel,)), 16).to(tl.pointer_type(tl.uint32))
    four = tl.load(flat[:, None] + tl.arange(0, 4))
    even, odd = tl.split(tl.reshape(four, (first.shape[0], first.shape[1], 2, 2)))
    word_0, word_2 = tl.split(even)
    word_1, word_3 = tl.split(odd)
    return word_0, word_1, word_2, word_3


@triton.jit
def load_words(first: tl.tensor, COUNT: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """`COUNT` words from the bytes at `first`, in the widest loads that `ALIGNMENT` allows."""
    first = first.to(tl.pointer_type(tl.uint8))
    words: tl.tuple = ()
    if ALIGNMENT < 4:
        # The aligned words around them are loaded. The last of those holds a byte of the row's scales.
        excess = first.to(tl.uint64, bitcast=True).to(tl.int32) & 3
        selector = (0x3210 + 0x1111 * excess).to(tl.uint32)
        before = load_each(first - excess, tl.uint32)
        for index in tl.static_range(1, COUNT + 1):
            after = load_each(first - excess + 4 * index, tl.uint32)
            words += (permute(before, after, selector),)
            before = after
    elif ALIGNMENT == 16 and COUNT % 4 == 0:
        for index in tl.static_range(0, COUNT, 4):
            words += load_four(first + 4 * index)
    else:
        for index in tl.static_range(COUNT):
            words += (load_each(first + 4 * index, tl.uint32),)
    return words


@triton.jit
def load_field(first: tl.tensor, BYTES: tl.constexpr, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    """A number of 1, 2 or 4 bytes, as uint32."""
    if IS_ALIGNED and BYTES == 4:
        return load_each(first, tl.uint32)
    elif IS_ALIGNED and BYTES == 2:
        return load_each(first, tl.uint16)
    else:
        bits = load_each(first, tl.uint8)
        for byte in tl.static_range(1, BYTES):
            bits |= load_each(first + byte, tl.uint8) << (8 * byte)
        return bits


@triton.jit
def bits_from(words: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """A word that starts with `COUNT` bits of the stream `words`, from bit `FIRST`. Its rest is undefined."""
    bits = words[FIRST // 32] >> (FIRST % 32)
    if FIRST % 32 + COUNT > 32:
        bits |= words[FIRST // 32 + 1] << (32 - FIRST % 32)
    return bits


@triton.jit
def code_table(values: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """What `value_of` looks codes up in. Only a table format needs it."""
    if CODING.kind == "table":
        return lane_table(values, 1 << CODING.bits)
    else:
        return values


@triton.jit
def value_of(code: tl.tensor, table: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """The fp32 value of the code in the low bits of `code`."""
    if CODING.kind == "table":
        return shuffle(table, code)
    elif CODING.kind == "integer":
        # As the low bits of 2^23, which is quicker than a conversion.
        return ((code & 0xFF) ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    else:
        # The sign, exponent and mantissa move to their places in fp32. A product then corrects the bias.
        exponent_bits: tl.constexpr = CODING.bits - 1 - CODING.mantissa_bits
        kept: tl.constexpr = ((1 << (CODING.bits - 1)) - 1) << (23 - CODING.mantissa_bits)
        placed = (code << (32 - CODING.bits)).to(tl.int32, bitcast=True) >> (8 - exponent_bits)
        value = (placed & (kept - 2**31)).to(tl.float32, bitcast=True)
        value *= 2.0 ** (128 - (1 << (exponent_bits - 1)))
        if CODING.has_nan:
            # The highest codes are NaN. In E5M2 the first of them is infinity, which fp16 rounds it to.
            beyond = value.to(tl.float16).to(tl.float32) if exponent_bits == 5 else value
            is_nan = tl.abs(value) > (65536.0 if exponent_bits == 5 else 448.0)
            value = tl.where(is_nan, float("nan"), beyond)
        return value


@triton.jit
def open_runs(
    row: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
    row_bytes: tl.tensor,
    orders: tl.tensor,
    CODING: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """The codes of these runs, and the group of each of their spans.

    A span is `CODING.span` neighbours that share a group.

    Args:
        row: Pointers to the rows, `[rows, 1]`.
        run: The runs' numbers, `[1, runs]`, out of the `runs` that a row has.
    """
    words = load_words(row + run * (4 * CODING.bits), CODING.bits, CODING.alignment)
    groups: tl.tuple = ()
    if orders is None:
        for span in tl.static_range(32 // CODING.span):
            groups += ((run * (32 // CODING.span) + span) // (CODING.group // CODING.span),)
    else:
        number = load_field(row + row_bytes - 4, 4, CODING.alignment >= 4).to(tl.int64)
        pairs = load_words(orders + (number * runs + run) * 32, 16, 16)
        for pair in tl.static_range(16):
            groups += (pairs[pair] & 0xFFFF, pairs[pair] >> 16)
    return words, groups


@triton.jit
def load_group(
    row: tl.tensor,
    group: tl.tensor,
    runs: tl.tensor,
    row_bytes: tl.tensor,
    table: tl.tensor,
    CODING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A group's scale, and the value of its zero point if it has one."""
    first = row + runs * (4 * CODING.bits) + group * (CODING.scale_bytes + CODING.zero_point)
    is_aligned: tl.constexpr = CODING.alignment >= CODING.scale_bytes and not CODING.zero_point
    SCALE: tl.constexpr = CODING.scale
    scale = scale_of(load_field(first, CODING.scale_bytes, is_aligned), SCALE)
    if SCALE == "float8_e4m3fn":
        times = load_field(row + row_bytes - 8, 4, CODING.alignment >= 4).to(tl.float32, bitcast=True)
        over = load_field(row + row_bytes - 4, 4, CODING.alignment >= 4).to(tl.float32, bitcast=True)
        scale = tl.div_rn(scale * times, tl.broadcast_to(over, scale.shape))
    if CODING.zero_point:
        return scale, value_of(load_field(first + CODING.scale_bytes, 1, True), table, CODING)
    else:
        return scale, scale


@triton.jit
def unscaled_weight(
    words: tl.tuple, INDEX: tl.constexpr, zero: tl.tensor, table: tl.tensor, CODING: tl.constexpr
) -> tl.tensor:
    """Weight `INDEX` of each run in fp32, before its scale is applied."""
    value = value_of(bits_from(words, INDEX * CODING.bits, CODING.bits), table, CODING)
    if CODING.zero_point:
        value -= zero
        # The difference is rounded to the scale's dtype. That changes no integer.
        if CODING.kind == "float" and CODING.scale == "bfloat16":
            value = (round_bits_to_bf16(value) << 16).to(tl.float32, bitcast=True)
        elif CODING.kind == "float" and CODING.scale == "float16":
            value = value.to(tl.float16).to(tl.float32)
    return value


@triton.jit
def widen_half(word: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One of the two 16-bit floats in `word`, in fp32."""
    if tl.float16 == DTYPE:
        return from_half_bits(word >> (16 * HALF))
    else:
        return ((word >> (16 * HALF)) << 16).to(tl.float32, bitcast=True)


@triton.jit
def scaled_table(
    scale: tl.tensor, zero: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """What each code decodes to in one group: the low bytes, and the high bytes, four to a word."""
    entries: tl.tuple = ()
    for code in tl.static_range(1 << CODING.bits):
        entry = tl.full(scale.shape, CODING.table_bits[code], tl.uint32).to(tl.float32, bitcast=True)
        if CODING.zero_point:
            entry -= zero
        entries += (entry * scale,)
    lows: tl.tuple = ()
    highs: tl.tuple = ()
    for code in tl.static_range(0, 1 << CODING.bits, 4):
        front = round_pair(entries[code], entries[code + 1], DTYPE)
        back = round_pair(entries[code + 2], entries[code + 3], DTYPE)
        lows += (permute(front, back, 0x6420),)
        highs += (permute(front, back, 0x7531),)
    return lows, highs


@triton.jit
def look_up_bytes(table: tl.tuple, places: tl.tensor, halves: tl.tensor) -> tl.tensor:
    """Four bytes of a table of 8 or 16. `permute` reaches only 8, so `halves` picks from two results."""
    found = permute(table[0], table[1], places)
    if len(table) == 4:
        found = permute(found, permute(table[2], table[3], places), halves)
    return found


@triton.jit
def look_up_eight(codes: tl.tensor, lows: tl.tuple, highs: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """The 16-bit values of the first eight `codes`, two to a word."""
    if BITS == 3:
        # Each code moves to a nibble of its own.
        codes = (codes & 0xFFF) | ((codes << 4) & 0x0FFF0000)
        codes = (codes & 0x003F003F) | ((codes << 2) & 0x3F003F00)
        codes = (codes & 0x07070707) | ((codes << 1) & 0x70707070)
    places = codes & 0x77777777
    halves = ((codes >> 1) & 0x44444444) | 0x32103210
    pairs: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        low = look_up_bytes(lows, places >> shift, halves >> shift)
        high = look_up_bytes(highs, places >> shift, halves >> shift)
        pairs += (permute(low, high, 0x5140), permute(low, high, 0x7362))
    return pairs


@triton.jit
def join_four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def decode_runs(
    row: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
    row_bytes: tl.tensor,
    table: tl.tensor,
    orders: tl.tensor,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights as the 16-bit `DTYPE`, with the reference's bits: `[rows, runs * 16]` words of two."""
    words, groups = open_runs(row, run, runs, row_bytes, orders, CODING)
    pairs: tl.tuple = ()
    if CODING.kind == "table" and orders is None:
        # Scaling and rounding the table is less work than doing so for each weight.
        for span in tl.static_range(len(groups)):
            scale, zero = load_group(row, groups[span], runs, row_bytes, table, CODING)
            lows, highs = scaled_table(scale, zero, CODING, DTYPE)
            for index in tl.static_range(span * CODING.span, (span + 1) * CODING.span, 8):
                codes = bits_from(words, index * CODING.bits, 8 * CODING.bits)
                pairs += look_up_eight(codes, lows, highs, CODING.bits)
    else:
        weights: tl.tuple = ()
        for span in tl.static_range(len(groups)):
            scale, zero = load_group(row, groups[span], runs, row_bytes, table, CODING)
            for index in tl.static_range(span * CODING.span, (span + 1) * CODING.span):
                weight = unscaled_weight(words, index, zero, table, CODING) * scale
                weights += (weight if CODING.unit == 1 else weight * CODING.unit,)
        for index in tl.static_range(0, 32, 2):
            pairs += (round_pair(weights[index], weights[index + 1], DTYPE),)
    joined = join_four(
        join_four(pairs[0], pairs[4], pairs[8], pairs[12]),
        join_four(pairs[1], pairs[5], pairs[9], pairs[13]),
        join_four(pairs[2], pairs[6], pairs[10], pairs[14]),
        join_four(pairs[3], pairs[7], pairs[11], pairs[15]),
    )
    return tl.reshape(joined, (row.shape[0], run.shape[1] * 16))
