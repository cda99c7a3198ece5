"""Triton kernels that pack rows: one chooses the scales, and the next the codes.

They repeat formats/reference.py operation for operation, and must be launched with
`enable_fp_fusion=False`: a fused multiply-add would round differently.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import load_floats, load_scales, round_bits_to_bf16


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


@triton.jit(do_not_specialize=["rows"])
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
    SCALE_BYTES: tl.constexpr,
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

    choice = tl.zeros((GROUPS,), tl.int32)
    if CANDIDATES > 1:
        totals = tl.zeros((GROUPS, CANDIDATES), tl.int64)
        for start in range(0, GROUP, COLUMNS):
            weights = load_floats(first + start + lane, start + lane < length)
            bins = round_to_integer(divide(weights, peaks[:, None]) * HALF_BINS)
            offsets = (tl.where(finite[:, None], bins, 0) + HALF_BINS) * CANDIDATES
            each = tl.load(losses + offsets[:, :, None] + tl.arange(0, CANDIDATES)[None, None, :])
            totals += tl.sum(each.to(tl.int32), axis=1)
        choice = tl.argmin(totals, axis=1, tie_break_left=True)

    caps = tl.where(peaks <= 65504.0, HALF_CAP, FULL_CAP)
    scales = tl.minimum(tl.maximum(peaks * tl.load(ratios + choice), -caps), caps)
    bits = round_bits_to_bf16(scales) if SCALE_BYTES == 2 else scales.to(tl.uint32, bitcast=True)
    target = packed + index * row_bytes + code_bytes + group * SCALE_BYTES
    for byte in tl.static_range(SCALE_BYTES):
        tl.store(target + byte, (bits >> (8 * byte)).to(tl.uint8), mask=index < rows)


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
        for i in tl.static_range(15):
            rank += (fixed > tl.load(thresholds + i)).to(tl.int32)
        return tl.load(order + rank)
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


@triton.jit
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
    SCALE_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Each program writes `WORDS` words of one row. A word is four codes, which fill whole bytes."""
    program = tl.program_id(0).to(tl.int64)
    across = (width - 1) // (4 * WORDS) + 1
    index = program // across
    word = (program % across * WORDS + tl.arange(0, WORDS))[:, None]
    lane = tl.arange(0, 4).to(tl.int64)[None, :]
    column = 4 * word + lane
    row, mask = packed + index * row_bytes, column < width
    scales = load_scales(row + code_bytes, column // GROUP, mask, SCALE_BYTES)
    scaled = divide(load_floats(source + index * width + column, mask), scales)
    codes = nearest_codes(scaled, thresholds, order, KIND, LARGEST, FIXED_POINT, BITS, MANTISSA)
    words = tl.sum(tl.where(mask, codes, 0).to(tl.int64) << (lane * BITS), axis=1)[:, None]
    byte = tl.arange(0, 8).to(tl.int64)[None, :]
    offset = word * (BITS // 2) + byte
    tl.store(
        row + offset, (words >> (8 * byte)).to(tl.uint8), mask=(byte < BITS // 2) & (offset < code_bytes)
    )
