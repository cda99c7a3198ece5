"""Encode and decode in plain torch, on any device. The C++ and Triton kernels match these bit for bit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.formats.codebooks import CODEBOOKS, Codebook
from optlinear.formats.format import Format
from optlinear.formats.packing import as_bytes, from_bytes, pack_bits, unpack
from optlinear.formats.tables import FIXED_POINT, HALF_BINS, Tables, tables

# Beyond this many weights in a group, a sum of losses can be too large for fp32 to hold exactly.
_EXACT_FP32_GROUP = 8192


def encode(rows: Tensor, fmt: Format) -> Tensor:
    """Packs finite `rows` `[n, width]` into `[n, row_bytes]`."""
    if fmt.is_dense:
        return as_bytes(rows.to(fmt.scale_dtype))
    count, width = rows.shape
    size, groups = fmt.group_width(width), fmt.groups(width)
    # Zero is exact under every scale, so padding a short group does not change its choice.
    grouped = F.pad(rows.float(), (0, groups * size - width)).reshape(count * groups, size)
    constants = tables(fmt, rows.device)
    scales = _choose_scales(grouped, constants).to(fmt.scale_dtype)
    codes = _nearest_codes(_divide(grouped, scales.float()), CODEBOOKS[fmt.name], constants)
    codes = codes.view(count, groups * size)[:, :width]
    return torch.cat([pack_bits(codes, fmt.bits), as_bytes(scales.view(count, groups))], dim=1)


def decode(packed: Tensor, fmt: Format, width: int, dtype: torch.dtype) -> Tensor:
    """`fp32(values[code]) * fp32(scale)`, rounded once to `dtype`: `[n, width]`."""
    if fmt.is_dense:
        return from_bytes(packed, fmt.scale_dtype).to(dtype)
    codes, scales = unpack(packed, fmt, width)
    spread = scales.float().repeat_interleave(fmt.group_width(width), dim=1)[:, :width]
    return (tables(fmt, packed.device).values[codes.int()] * spread).to(dtype)


def _divide(grouped: Tensor, divisors: Tensor) -> Tensor:
    return grouped / torch.where(divisors == 0, 1.0, divisors)[:, None]


def _choose_scales(grouped: Tensor, constants: Tables) -> Tensor:
    peaks = grouped.abs().amax(dim=1)
    ratios = constants.ratios
    if len(ratios) > 1:
        bins = (_divide(grouped, peaks) * HALF_BINS).round().long() + HALF_BINS
        exact = torch.float32 if grouped.shape[1] <= _EXACT_FP32_GROUP else torch.float64
        ratios = ratios[F.embedding_bag(bins, constants.losses.to(exact), mode="sum").argmin(dim=1)]
    fits_half = peaks <= torch.finfo(torch.float16).max
    caps = torch.full_like(peaks, constants.full_cap).masked_fill(fits_half, constants.half_cap)
    return (peaks * ratios).clamp(-caps, caps)


def _nearest_codes(scaled: Tensor, book: Codebook, constants: Tables) -> Tensor:
    if book.kind == "table":
        return constants.order[torch.bucketize((scaled * FIXED_POINT).round(), constants.thresholds.float())]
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
