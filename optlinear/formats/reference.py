"""Encode and decode in plain torch, on any device. The C++ and Triton kernels match these bit for bit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.formats import blocks
from optlinear.formats.codebooks import CODEBOOKS, Codebook
from optlinear.formats.format import E4M3, E8M0, Format
from optlinear.formats.packing import (
    LARGEST_E4M3,
    Fields,
    as_bytes,
    from_bytes,
    pack_bits,
    row_factors,
    unpack_bits,
)
from optlinear.formats.tables import HALF_BINS, OVER_127, TOLERANCE, Tables, tables

# Beyond this many weights in a group, a sum of losses can be too large for fp32 to hold exactly.
_EXACT_FP32_GROUP = 8192
_LEAST_E4M3 = 2.0**-9


def in_groups(rows: Tensor, fmt: Format) -> Tensor:
    """`[n, width]` as `[n, groups, size]`. A short last group is padded with zeros."""
    count, width = rows.shape
    size, groups = fmt.group_width(width), fmt.groups(width)
    return F.pad(rows, (0, groups * size - width)).reshape(count, groups, size)


def by_column(by_group: Tensor, fmt: Format, width: int) -> Tensor:
    """Each group's value for each of its columns, `[n, width]`, where the groups are runs of columns."""
    return by_group.repeat_interleave(fmt.group_width(width), dim=1)[:, :width]


def encode(rows: Tensor, fmt: Format) -> Tensor:
    """Packs finite `rows` `[n, width]` into `[n, row_bytes]`."""
    if fmt.is_dense:
        return as_bytes(rows.to(fmt.scale_dtype))
    width, grouped = rows.shape[1], in_groups(rows.float(), fmt)
    constants = tables(fmt, rows.device)
    fields = choose_scales(grouped, width, fmt, factors_for(rows, fmt))
    codes = _nearest_codes(_divide(grouped, fields.full_scales()), CODEBOOKS[fmt.name], constants)
    return fields._replace(stream=pack_bits(codes.flatten(1)[:, :width], fmt.bits)).joined()


def decode(packed: Tensor, fmt: Format, width: int, dtype: torch.dtype) -> Tensor:
    """`fp32(values[code] - values[zero point]) * fp32(scale)`, rounded once to `dtype`: `[n, width]`."""
    if fmt.is_dense:
        return from_bytes(packed, fmt.scale_dtype).to(dtype)
    if fmt.is_blocks:
        return blocks.parts_of(packed, fmt.name).values().view(len(packed), width).to(dtype)
    fields, table = Fields.of(packed, fmt, width), tables(fmt, packed.device).values

    def spread(by_group: Tensor) -> Tensor:
        if fmt.orders is None or fields.order is None:
            return by_column(by_group, fmt, width)
        return by_group.gather(1, fmt.orders.on(packed.device)[fields.order[:, 0]].long())

    values = table[unpack_bits(fields.stream, fmt.bits, width).int()]
    if fields.zeros is not None:
        # Integers come through unchanged. compressed-tensors rounds an FP8 difference in this way.
        values = (values - spread(table[fields.zeros.int()])).to(fmt.scale_dtype).float()
    values = values * spread(fields.full_scales())
    return (values * OVER_127 if fmt.over_127 else values).to(dtype)


def _divide(grouped: Tensor, divisors: Tensor) -> Tensor:
    return grouped / torch.where(divisors == 0, 1.0, divisors)[..., None]


def factors_for(rows: Tensor, fmt: Format) -> Tensor | None:
    """The `factors` of these rows, if the format has any."""
    return row_factors(rows, LARGEST_E4M3 * CODEBOOKS[fmt.name].largest) if fmt.scale_dtype == E4M3 else None


def choose_scales(
    grouped: Tensor, width: int, fmt: Format, factors: Tensor | None, importance: Tensor | None = None
) -> Fields:
    """Fields with no codes yet, for fp32 `grouped` `[n, groups, size]`, which is padded with zeros.

    Args:
        importance: `[size]`, at most 1. The search weighs each place's error by it.
    """
    constants = tables(fmt, grouped.device)
    peaks = grouped.abs().amax(dim=2, keepdim=True)
    fits_half = peaks <= torch.finfo(torch.float16).max
    caps = torch.full_like(peaks, constants.full_cap).masked_fill(fits_half, constants.half_cap)
    wanted = peaks * constants.ratios
    units = 1.0 if factors is None else factors[:, :1, None]
    scales = _round_scales(wanted.clamp(-caps, caps) / units, fmt)
    if len(constants.ratios) > 1:
        losses = _losses(_divide(grouped, peaks[:, :, 0]), width, constants, importance)
        if fmt.scale_dtype.itemsize == 1:
            is_far = (scales * units - wanted).abs() > wanted * TOLERANCE
            losses = losses.double() + is_far * 2.0**40
        scales = scales.gather(2, losses.argmin(dim=2, keepdim=True))
    return Fields(grouped[:, :0].flatten(1), scales[:, :, 0].to(fmt.scale_dtype), factors=factors)


def _losses(unit_weights: Tensor, width: int, constants: Tables, importance: Tensor | None) -> Tensor:
    """Each group's loss under each candidate. The padding of a short group adds none."""
    count, groups, size = unit_weights.shape
    table = F.pad(constants.losses, (0, 0, 0, 1))
    bins = (unit_weights * HALF_BINS).round().long() + HALF_BINS
    bins.view(count, groups * size)[:, width:] = len(table) - 1
    exact = torch.float32 if size <= _EXACT_FP32_GROUP else torch.float64
    weights = None if importance is None else importance.to(exact).repeat(count * groups, 1)
    losses = F.embedding_bag(
        bins.view(count * groups, size), table.to(exact), mode="sum", per_sample_weights=weights
    )
    return losses.view(count, groups, table.shape[1])


def _round_scales(scales: Tensor, fmt: Format) -> Tensor:
    """The nearest that can be stored, as fp32."""
    if fmt.scale_dtype == E8M0:
        bits = (scales.view(torch.int32) + (1 << 22)) & 0x7F800000
        return bits.clamp(min=1 << 23).view(torch.float32)
    if fmt.scale_dtype == E4M3:
        return torch.where(scales == 0, 0, scales.clamp(_LEAST_E4M3, LARGEST_E4M3)).to(E4M3).float()
    scales = scales.to(fmt.scale_dtype).float()
    if CODEBOOKS[fmt.name].half_scales:
        # Below 2^-14, fp16 holds the multiples of 2^-24. So do floats near 0.75: the sum does the rounding.
        return torch.where(scales.abs() < 2.0**-14, scales + 0.75 - 0.75, scales)
    return scales


def _nearest_codes(scaled: Tensor, book: Codebook, constants: Tables) -> Tensor:
    if book.kind == "table":
        fixed = (scaled * constants.fixed_point).round()
        return constants.order[torch.bucketize(fixed, constants.thresholds.float())]
    scaled = scaled.clamp(-constants.largest, constants.largest)
    if book.kind == "integer":
        return scaled.round().int() & 0xFF
    bias, mantissa = 2 ** (book.exponent_bits - 1) - 1, book.mantissa_bits
    magnitude, dropped = scaled.abs(), 23 - mantissa
    bits = magnitude.view(torch.int32)
    rounded = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((127 - bias) << mantissa)
    subnormal = (magnitude.clamp(max=1) * 2.0 ** (bias - 1 + mantissa)).round().int()
    codes = torch.where(magnitude < 2.0 ** (1 - bias), subnormal, normal)
    return codes | (scaled.signbit().int() << (book.bits - 1))
