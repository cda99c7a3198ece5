"""The constants that drive an encoder. Every kernel reads these, so all choose the same codes.

A group's scale is its largest magnitude times a ratio. Formats of more than 4 bits have one ratio.
The tables try `CANDIDATES` signed ratios, at the cost of one table row per weight: the weight
falls in one of 255 bins, and `losses[bin]` holds its error under every candidate. The losses are
integers, so their sum does not depend on the order of addition.

A scale of one byte is too coarse to follow a ratio. Its candidates are a fine, positive series, of which
only those count that come within `TOLERANCE` of a number that the byte can hold.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import E4M3, E8M0, Format
from optlinear.formats.once import one_for_all
from optlinear.formats.packing import code_values

# csrc/optlinear.h has the same three numbers.
CANDIDATES = 32
HALF_BINS = 127
TOLERANCE = 0.0135
# fp32's nearest to 1/127.
OVER_127 = 0.007874015718698502

# 32 losses must add up within 16 bits.
_LARGEST_LOSS = 2047
# For each squared unit of error, by the table's size.
_LOSS_UNITS = {8: 15_000, 16: 60_000}
# A candidate maps the group's largest weight to 1 / stretch of the table's range. The first of equal
# candidates wins.
_STRETCHES = (1.0, 0.98, 1.02, 0.96, 1.04, 0.94, 1.06, 0.92, 1.08, 0.9, 1.11, 0.87, 1.15, 1.22, 1.32, 1.42)
# Neighbours are less than twice the tolerance apart, and the series spans more than a factor of two.
_FINE_STRETCHES = tuple(0.76 * 1.0263**step for step in range(CANDIDATES))


@dataclass(frozen=True)
class Tables:
    """One format's constants on one device. Only a table fills the last four.

    Attributes:
        values: The value of each code.
        ratios: Candidate scales for a group whose largest magnitude is 1.
        largest: The greatest magnitude of a code.
        half_cap: The greatest scale that decodes finitely in fp16, for groups that fp16 can hold.
        full_cap: The same for bf16, for all other groups.
        fixed_point: A scaled weight is rounded to this many steps a unit, and compared in 16-bit integers.
        losses: int16 `[2 * HALF_BINS + 1, CANDIDATES]`.
        thresholds: int16, the midpoints of the sorted values in fixed point.
        order: int16, the code of each sorted value.
    """

    values: Tensor
    ratios: Tensor
    largest: float
    half_cap: float
    full_cap: float
    fixed_point: float
    losses: Tensor
    thresholds: Tensor
    order: Tensor


def tables(fmt: Format, device: torch.device) -> Tables:
    """The cached constants of a quantized format. Callers must not write to them."""
    return _tables(fmt.name, fmt.scale_dtype, device)


@one_for_all
def _tables(name: str, scale_dtype: torch.dtype, device: torch.device) -> Tables:
    book = CODEBOOKS[name]
    values = code_values(Format(name, 1, scale_dtype))
    fixed_point = 2.0 ** min(11, 14 - math.ceil(math.log2(book.largest)))
    if book.kind == "table":
        signed = [sign * stretch for stretch in _STRETCHES for sign in (1, -1)]
        stretches = _FINE_STRETCHES if scale_dtype.itemsize == 1 else signed
        ratios = values.new_tensor([stretch / book.largest for stretch in stretches])
        levels, order = values.sort(stable=True)
        thresholds = ((levels[:-1] + levels[1:]) * (fixed_point / 2)).floor()
        losses = _losses(levels, ratios)
    else:
        ratios = values.new_tensor([1 / book.largest])
        losses = thresholds = order = values.new_empty(0)
    return Tables(
        values=values.to(device),
        ratios=ratios.to(device),
        largest=book.largest,
        half_cap=_scale_cap(book.largest, torch.float16, scale_dtype),
        full_cap=_scale_cap(book.largest, torch.bfloat16, scale_dtype),
        fixed_point=fixed_point,
        losses=losses.to(device, torch.int16),
        thresholds=thresholds.to(device, torch.int16),
        order=order.to(device, torch.int16),
    )


def _losses(levels: Tensor, ratios: Tensor) -> Tensor:
    weights = torch.arange(-HALF_BINS, HALF_BINS + 1, dtype=torch.float64, device="cpu")[:, None] / HALF_BINS
    errors = (weights[:, :, None] - ratios.double()[:, None] * levels.double()).abs().amin(dim=2)
    return (errors * errors * _LOSS_UNITS[len(levels)]).round().clamp(max=_LARGEST_LOSS)


def _scale_cap(largest: float, dtype: torch.dtype, scale_dtype: torch.dtype) -> float:
    limit = torch.finfo(dtype).max
    if scale_dtype in (E8M0, E4M3):
        # A number that the byte can hold, so that rounding a capped scale keeps it within the cap.
        steps = 1 if scale_dtype == E8M0 else 8
        unit = 2.0 ** math.floor(math.log2(limit / largest)) / steps
        return limit / largest // unit * unit
    cap = torch.tensor(limit / largest, dtype=scale_dtype, device="cpu")
    if cap.item() * largest > limit:
        cap = cap.nextafter(torch.zeros_like(cap))
    return cap.item()
