"""Rounding up or down by chance, in proportion to how near a value is to each of its two neighbours.

A quantized weight lies exactly on its grid, and a fine-tune moves it by a small part of a step. Rounding to
the nearest code takes it back. Rounding by chance moves the right share of the weights by a whole step, so
the change is kept on average. Whole steps are noise, so the scales carry what they can of a small change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.formats import blocks
from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.format import FLOAT_DTYPES, Format
from optlinear.formats.packing import Fields, pack, pack_bits, unpack_bits
from optlinear.formats.reference import by_column, in_groups
from optlinear.formats.tables import tables

# The most of a change that the scales carry. With more, a fine-tune measures worse than with whole steps.
_MOST_IN_SCALES = 0.65


def _chances(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")


def round_to_int8(rows: Tensor, fmt: Format, generator: torch.Generator) -> Tensor:
    """Pack fp32 `rows` in a server's own 8-bit format, for which the kernels have no encoder."""
    width, groups = rows.shape[1], in_groups(rows, fmt)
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
    (usable,) = constants.values.isfinite().nonzero(as_tuple=True)
    levels, order = constants.values[usable].sort(stable=True)
    # Small floats have a zero of each sign.
    is_new = F.pad(levels.diff() > 0, (1, 0), value=True)
    levels, codes = levels[is_new], usable[order][is_new]
    scales = by_column(fields.full_scales(), fmt, width)
    wanted = torch.where(scales == 0, 0, rows / scales)
    if fields.zeros is not None:
        wanted += by_column(constants.values[fields.zeros.int()], fmt, width)
    places, steps = _by_chance(wanted, levels, generator)
    stream = pack_bits(codes[places], fmt.bits)
    return fields._replace(stream=stream).joined(), steps * scales.abs()


def add_on_grid(
    change: Tensor, packed: Tensor, fmt: Format, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Add a small fp32 `change` to `packed`, keeping all of it on average. Returns as `round_on_grid`."""
    width, values = change.shape[1], tables(fmt, change.device).values
    fields = Fields.of(packed, fmt, width)
    levels = values[unpack_bits(fields.stream, fmt.bits, width).int()]
    usable = values[values.isfinite()]
    at_top, at_bottom = in_groups(levels == usable.max(), fmt), in_groups(levels == usable.min(), fmt)
    if fields.zeros is not None:
        levels = levels - by_column(values[fields.zeros.int()], fmt, width)
    levels, change = in_groups(levels, fmt), in_groups(change, fmt)
    old_scales = fields.full_scales()
    if fmt.scale_dtype in FLOAT_DTYPES:
        step = (usable.max() - usable.min()) / (len(usable) - 1)
        fields = fields._replace(scales=_scales_towards(change, levels, fields.scales, step))
    scales = fields.full_scales()[:, :, None]
    in_scales = levels * (scales - old_scales[:, :, None])
    # A weight at the end of its range cannot move outwards, so the others move more often.
    is_stuck = torch.where(change * scales > 0, at_top, at_bottom) | (scales == 0)
    free = change.masked_fill(is_stuck, 0)
    missing = (change.square().sum() - (in_scales * change).sum()) / free.square().sum()
    wanted = levels * scales + free * missing.nan_to_num().clamp(0, 2)
    return round_on_grid(wanted.flatten(1)[:, :width], fields.joined(), fmt, generator)


def add_on_blocks(
    change: Tensor, packed: Tensor, name: str, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """As `add_on_grid`, for GGUF's blocks. It gives fp32 values, and not packed rows."""
    parts, kind = blocks.parts_of(packed, name), BLOCK_TYPES[name]
    codes = parts.codes.reshape(change.shape).float()
    scales = parts.scales.repeat_interleave(kind.weights // parts.scales.shape[1], dim=1).view(change.shape)
    if name == "iq4_xs":
        levels = blocks.code_table(name, change.device).float()
    elif kind.is_uniform:
        # Without minimums, the codes lie around zero.
        lowest = 0 if parts.minimums is not None else -(2**kind.bits) // 2
        levels = torch.arange(lowest, lowest + 2**kind.bits, dtype=torch.float32, device="cpu")
    else:
        # Several weights share one index, so none can move alone. No step is small enough.
        return parts.values().view(change.shape) + change, torch.zeros_like(change)
    # A weight at the end of its range cannot move outwards, so the others move more often.
    is_stuck = torch.where(change * scales > 0, codes == levels[-1], codes == levels[0]) | (scales == 0)
    free = change.masked_fill(is_stuck, 0)
    missing = (change.square().sum() / free.square().sum()).nan_to_num().clamp(0, 2)
    wanted = codes + (free * missing / scales).nan_to_num()
    places, steps = _by_chance(wanted, levels, generator)
    return parts.values().view(change.shape) + (levels[places] - codes) * scales, steps * scales.abs()


def _by_chance(wanted: Tensor, levels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """For each value, the place of one of the two rising `levels` around it, and the step between them."""
    above = torch.bucketize(wanted, levels).clamp(1, len(levels) - 1)
    steps = levels[above] - levels[above - 1]
    goes_down = (levels[above] - wanted) / steps > _chances(wanted, generator)
    return above - goes_down.int(), steps


def _scales_towards(change: Tensor, levels: Tensor, scales: Tensor, step: Tensor) -> Tensor:
    """Scales that move each group along its own levels, by as much as carries a share of `change` on average.

    That moves the group's other weights too, which is noise. It grows with the square of the change, and the
    noise of whole steps grows with the change. A row's share is where their sum is least.
    """
    old, size = scales.float(), levels.shape[2]
    of_steps = (change.abs() * old.abs()[:, :, None] * step).sum(dim=(1, 2))
    of_scales = size * change.square().sum(dim=(1, 2))
    share = (of_steps / (2 * of_scales)).clamp(max=_MOST_IN_SCALES)
    shift = share[:, None] * (levels * change).sum(dim=2) / levels.square().mean(dim=2)
    new = (old + shift).to(scales.dtype).float()
    # A target that could hold the old scale must be able to hold the new one.
    for dtype in (torch.bfloat16, torch.float16):
        new = torch.where(old.to(dtype) == old, new.to(dtype).float(), new)
    return torch.where((new - old).abs() < old.abs() / 2, new, old).to(scales.dtype)
