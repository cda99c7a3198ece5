"""Rounding up or down by chance, in proportion to how near a value is to each of its two neighbours.

A quantized weight lies exactly on its grid, and a fine-tune moves it by a small part of a step. Rounding to
the nearest code takes it back. Rounding by chance moves the right share of the weights by a whole step, so
the change is kept on average.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.formats.format import Format
from optlinear.formats.packing import Fields, pack, pack_bits
from optlinear.formats.tables import tables


def _chances(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")


def round_to_int8(rows: Tensor, fmt: Format, generator: torch.Generator) -> Tensor:
    """Pack fp32 `rows` in a server's own 8-bit format, for which the kernels have no encoder."""
    width, size = rows.shape[1], fmt.group_width(rows.shape[1])
    groups = F.pad(rows, (0, -width % size)).unflatten(1, (-1, size))
    peaks = groups.abs().amax(dim=2)
    scales = (peaks if fmt.over_127 else peaks / 127).to(fmt.scale_dtype).float()
    steps = (scales / 127 if fmt.over_127 else scales)[:, :, None]
    codes = ((groups / steps).nan_to_num() + _chances(groups, generator)).floor().clamp(-127, 127)
    return pack(codes.to(torch.int8).view(torch.uint8).flatten(1)[:, :width], scales, fmt)


def round_on_grid(
    rows: Tensor, packed: Tensor, fmt: Format, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Pack fp32 `rows` with the scales and zero points of `packed`, which has no column orders.

    Returns:
        The packed rows, and for each weight the size of the step between the two codes that it lay between.
    """
    width, constants = rows.shape[1], tables(fmt, rows.device)
    fields = Fields.of(packed, fmt, width)

    def spread(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(fmt.group_width(width), dim=1)[:, :width]

    (usable,) = constants.values.isfinite().nonzero(as_tuple=True)
    levels, order = constants.values[usable].sort(stable=True)
    # Small floats have a zero of each sign.
    is_new = F.pad(levels.diff() > 0, (1, 0), value=True)
    levels, codes = levels[is_new], usable[order][is_new]
    scales = spread(fields.full_scales())
    wanted = torch.where(scales == 0, 0, rows / scales)
    if fields.zeros is not None:
        wanted += spread(constants.values[fields.zeros.int()])
    above = torch.bucketize(wanted, levels).clamp(1, len(levels) - 1)
    steps = levels[above] - levels[above - 1]
    goes_down = (levels[above] - wanted) / steps > _chances(rows, generator)
    stream = pack_bits(codes[above - goes_down.int()], fmt.bits)
    return fields._replace(stream=stream).joined(), steps * scales.abs()
