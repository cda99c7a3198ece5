"""`device_map="auto"` in one process: dividing a model's blocks among the GPUs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from optlinear.basics.sizes import format_size
from optlinear.config import Spread
from optlinear.errors import ConfigError
from optlinear.interop.architectures import tied_keys
from optlinear.selection.structure import block_of, find_blocks, stacks_of

# The share of a GPU's free memory that weights may take before the next GPU is used. A step needs the rest.
_ROOM_FOR_WEIGHTS = 0.75


def choose_devices(
    model: nn.Module, sizes: Mapping[str, int], spread: Spread, home: torch.device
) -> dict[str, torch.device]:
    """The device of each block that does not stay at `home`. `sizes` has the bytes under each dotted name."""
    blocks = find_blocks(model)
    movable = _movable(model, blocks)
    needs: Counter[str] = Counter()
    for name, size in sizes.items():
        block = block_of(name, blocks)
        needs[block if block in movable else ""] += size  # type: ignore[index]
    devices = [home, *(device for device in spread.devices if device != home)]
    limits = [spread.limit(device) for device in devices]
    rooms = [n if spread.max_memory else round(_ROOM_FOR_WEIGHTS * n) for n in limits]
    if spread.strategy in ("auto", "sequential") and needs.total() <= rooms[0]:
        return {}
    if spread.strategy != "sequential":
        is_low = spread.strategy == "balanced_low_0" and len(devices) > 1
        rooms = _balanced(needs, movable, [0, *limits[1:]] if is_low else limits, limits)
    for attempt in (rooms, limits):
        places = _fill(needs, movable, attempt, limits[0])
        if places is not None:
            return {block: devices[place] for block, place in places.items() if place}
    have = ", ".join(
        f"{format_size(limit)} on {device}" for device, limit in zip(devices, limits, strict=True)
    )
    raise ConfigError(
        f"The model needs {format_size(needs.total())}, and its blocks do not fit in {have}. Use a smaller "
        "format, or keep part of the base in host memory with offload=True and offload_ratio."
    )


def _movable(model: nn.Module, blocks: dict[str, nn.Module]) -> list[str]:
    """The blocks that may go on another device.

    A stack's first block stays with its input, and a block that shares a tensor with another place stays too.
    """
    owners: dict[object, set[str | None]] = defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].add(block_of(name, blocks))
    for target, source in tied_keys(model).items():
        owners[source] |= {block_of(target, blocks), block_of(source, blocks)}
    fixed = {block for users in owners.values() if len(users) > 1 for block in users}
    return [block for stack in stacks_of(blocks) for block in stack[1:] if block not in fixed]


def _balanced(needs: Counter[str], movable: Sequence[str], shares: list[int], limits: list[int]) -> list[int]:
    """The smallest capacity for each device, in proportion to `shares`, with which all blocks fit."""
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        fits = _fill(needs, movable, [int(middle * share) for share in shares], limits[0]) is not None
        low, high = (low, middle) if fits else (middle, high)
    return [int(high * share) for share in shares]


def _fill(
    needs: Counter[str], movable: Sequence[str], rooms: list[int], most_at_home: int
) -> dict[str, int] | None:
    """Assign blocks to devices, filling each in turn. None if they do not fit."""
    places, place, used = {}, 0, needs[""]
    for block in movable:
        while used + needs[block] > rooms[place]:
            place, used = place + 1, 0
            if place == len(rooms):
                return None
        places[block], used = place, used + needs[block]
    return places if needs[""] <= most_at_home else None
