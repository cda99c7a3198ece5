"""Triton kernels that pack rows: one chooses the scales, and the next the codes.

For E4M3 scales, another comes first and writes the factors that end each row.

They repeat formats/reference.py operation for operation, and must be launched with
`enable_fp_fusion=False`: a fused multiply-add would round differently.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import load_floats, load_scales, load_word, round_bits_to_bf16


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    """Rounds to nearest even, for magnitudes below 2^22."""
    return (values + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order, and put infinity and NaN above everything finite."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def divide(weights: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    return tl.div_rn(weights, tl.broadcast_to(tl.where(divisors == 0, 1.0, divisors), weights.shape))


@triton.jit
def store_word(first: tl.tensor, bits: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> None:
    for byte in tl.static_range(BYTES):
        tl.store(first + byte, (bits >> (8 * byte)).to(tl.uint8), mask=mask)


@triton.jit(do_not_specialize_on_alignment=["packed"])
def factors_kernel(
    source: tl.tensor,
    packed: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    LARGEST: tl.constexpr,
    ROW_FACTOR: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Each program ends one row with its factor, and 1."""
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 4 * WORDS).to(tl.int64)
    peaks = tl.zeros((4 * WORDS,), tl.int32)
    for block in range((width - 1) // (4 * WORDS) + 1):
        column = block * (4 * WORDS) + lane
        peaks = tl.maximum(
            peaks, magnitude_bits(load_floats(source + index * width + column, column < width))
        )
    needed = tl.div_rn(tl.max(peaks).to(tl.float32, bitcast=True), 448.0 * LARGEST)
    power = ((magnitude_bits(needed) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    pair = tl.arange(0, 2)
    factors = tl.where(pair == 0, tl.maximum(power, ROW_FACTOR), 1.0)
    store_word(packed + (index + 1) * row_bytes - 8 + 4 * pair, magnitude_bits(factors), pair < 2, 4)


@triton.jit
def round_scales(scales: tl.tensor, SCALE: tl.constexpr, HALF_SCALES: tl.constexpr) -> tl.tensor:
    """The nearest that can be stored, as fp32."""
    if SCALE == "float8_e8m0fnu":
        bits = tl.maximum((magnitude_bits(scales) + (1 << 22)) & 0x7F800000, 1 << 23)
        scales = bits.to(tl.float32, bitcast=True)
    elif SCALE == "float8_e4m3fn":
        scales = tl.where(scales == 0, 0.0, tl.minimum(tl.maximum(scales, 2.0**-9), 448.0))
        # Floats near this one are as far apart as E4M3 is near the scale, so the sum does the rounding.
        bits = tl.maximum(magnitude_bits(scales) & 0x7F800000, (127 - 6) << 23) + (20 << 23)
        scales = scales + bits.to(tl.float32, bitcast=True) - bits.to(tl.float32, bitcast=True)
    else:
        if SCALE == "bfloat16":
            scales = (round_bits_to_bf16(scales) << 16).to(tl.float32, bitcast=True)
        if HALF_SCALES:
            scales = tl.where(tl.abs(scales) < 2.0**-14, scales + 0.75 - 0.75, scales)
    return scales


@triton.jit
def scale_bits(scales: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """The stored form of rounded scales."""
    if SCALE == "float8_e4m3fn":
        # An E4M3 number over 256 has the same bits in fp16, but for their place.
        return (scales * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) >> 7
    else:
        dropped: tl.constexpr = 23 if SCALE == "float8_e8m0fnu" else 16 if SCALE == "bfloat16" else 0
        return scales.to(tl.uint32, bitcast=True) >> dropped


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["packed", "non_finite"])
def scales_kernel(
    source: tl.tensor,
    packed: tl.tensor,
    ratios: tl.tensor,
    losses: tl.tensor,
    non_finite: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    HALF_CAP: tl.constexpr,
    FULL_CAP: tl.constexpr,
    CANDIDATES: tl.constexpr,
    HALF_BINS: tl.constexpr,
    TOLERANCE: tl.constexpr,
    HALF_SCALES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program writes the scales of `GROUPS` groups, which it reads `COLUMNS` weights at a time."""
    flat = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    across = (width - 1) // GROUP + 1
    index, group = flat // across, flat % across
    first = (source + index * width + group * GROUP)[:, None]
    length = tl.where(index < rows, tl.minimum(width - group * GROUP, GROUP), 0)[:, None]
    lane = tl.arange(0, COLUMNS).to(tl.int64)[None, :]

    peak_bits = tl.zeros((GROUPS,), tl.int32)
    for start in range(0, GROUP, COLUMNS):
        weights = load_floats(first + start + lane, start + lane < length)
        peak_bits = tl.maximum(peak_bits, tl.max(magnitude_bits(weights), axis=1))
    finite = peak_bits < 0x7F800000
    tl.store(non_finite, 1, mask=tl.max(peak_bits) >= 0x7F800000)
    peaks = peak_bits.to(tl.float32, bitcast=True)

    row, candidate = packed + index * row_bytes, tl.arange(0, CANDIDATES)[None, :]
    caps = tl.where(peaks <= 65504.0, HALF_CAP, FULL_CAP)[:, None]
    wanted = peaks[:, None] * tl.load(ratios + candidate)
    scales = tl.minimum(tl.maximum(wanted, -caps), caps)
    if SCALE == "float8_e4m3fn":
        factors = load_word(row + row_bytes - 8, index < rows, 4).to(tl.float32, bitcast=True)[:, None]
        scales = round_scales(divide(scales, factors), SCALE, HALF_SCALES)
        held = scales * factors
    else:
        scales = round_scales(scales, SCALE, HALF_SCALES)
        held = scales

    choice = tl.zeros((GROUPS,), tl.int32)
    if CANDIDATES > 1:
        totals = tl.zeros((GROUPS, CANDIDATES), tl.int64)
        if GROUP_BYTES == 1:
            totals += (tl.abs(held - wanted) > wanted * TOLERANCE).to(tl.int64) << 40
        for start in range(0, GROUP, COLUMNS):
            # One column at a time keeps each sum within a thread, and in 32 bits.
            sums = tl.zeros((GROUPS, CANDIDATES), tl.int32)
            for column in tl.range(start, start + COLUMNS, loop_unroll_factor=4):
                unit = divide(load_floats(first + column, column < length), peaks[:, None])
                bins = tl.where(finite[:, None], round_to_integer(unit * HALF_BINS), 0) + HALF_BINS
                sums += tl.load(losses + bins * CANDIDATES + candidate, column < length, 0)
            totals += sums
        choice = tl.argmin(totals, axis=1, tie_break_left=True)

    bits = tl.sum(tl.where(candidate == choice[:, None], scale_bits(scales, SCALE), 0), axis=1)
    store_word(row + code_bytes + group * GROUP_BYTES, bits, index < rows, GROUP_BYTES)


@triton.jit
def nearest_codes(
    scaled: tl.tensor,
    thresholds: tl.tensor,
    order: tl.tensor,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    FIXED_POINT: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
) -> tl.tensor:
    if KIND == "table":
        fixed = round_to_integer(scaled * FIXED_POINT)
        rank = tl.zeros(scaled.shape, tl.int32)
        # A binary search for the number of thresholds below each value.
        for bit in tl.static_range(BITS - 1, -1, -1):
            rank += tl.where(fixed > tl.load(thresholds + rank + ((1 << bit) - 1)), 1 << bit, 0)
        return tl.load(order + rank).to(tl.int32)
    elif KIND == "integer":
        return round_to_integer(tl.minimum(tl.maximum(scaled, -LARGEST), LARGEST)) & 0xFF
    else:
        bias: tl.constexpr = (1 << (BITS - MANTISSA - 2)) - 1
        dropped: tl.constexpr = 23 - MANTISSA
        magnitude = tl.minimum(tl.abs(scaled), LARGEST)
        bits = magnitude_bits(magnitude)
        rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
        normal = rounded - ((127 - bias) << MANTISSA)
        subnormal = round_to_integer(magnitude * (1 << (bias - 1 + MANTISSA)))
        sign = (scaled.to(tl.int32, bitcast=True) >> 31) & (1 << (BITS - 1))
        return tl.where(bits < ((128 - bias) << 23), subnormal, normal) | sign


@triton.jit(do_not_specialize_on_alignment=["packed"])
def codes_kernel(
    source: tl.tensor,
    packed: tl.tensor,
    thresholds: tl.tensor,
    order: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    FIXED_POINT: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    WORDS: tl.constexpr,
    WORD_CODES: tl.constexpr,
) -> None:
    """Each program writes `WORDS` words of one row. A word is `WORD_CODES` codes, which fill whole bytes."""
    program, across = tl.program_id(0), (width - 1) // (WORD_CODES * WORDS) + 1
    index = (program // across).to(tl.int64)
    word = (program % across * WORDS + tl.arange(0, WORDS))[:, None]
    lane = tl.arange(0, WORD_CODES)[None, :]
    column = WORD_CODES * word + lane
    row, mask = packed + index * row_bytes, column < width
    # A word that lies within one group needs only one scale.
    scaled_at = WORD_CODES * word if GROUP % WORD_CODES == 0 else column
    first, end = row + code_bytes + scaled_at // GROUP * GROUP_BYTES, row + row_bytes + 0 * scaled_at
    scales = load_scales(first, scaled_at < width, end, scaled_at < width, SCALE)
    scaled = divide(load_floats(source + index * width + column, mask), scales)
    codes = nearest_codes(scaled, thresholds, order, KIND, LARGEST, FIXED_POINT, BITS, MANTISSA)
    size: tl.constexpr = WORD_CODES * BITS // 8
    WORD: tl.constexpr = tl.uint32 if size <= 4 else tl.uint64
    words = tl.sum(tl.where(mask, codes, 0).to(WORD) << (lane * BITS).to(WORD), axis=1, keep_dims=True)
    for byte in tl.static_range(size):
        offset = word * size + byte
        tl.store(row + offset, (words >> (8 * byte)).to(tl.uint8), mask=offset < code_bytes)
