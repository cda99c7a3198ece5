"""Blocks that the user removed, repeated or reordered after the load."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from optlinear.errors import CheckpointError
from optlinear.interop.engines import wrapped_module
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import ModelState, find_marks, find_state, marks_of


class BlockPlace(NamedTuple):
    """One place in a list of blocks.

    Attributes:
        origin: The block's number in the checkpoint, or None if the user made it.
        first_place: The first place that holds this very module. A copy is another module.
        cache_index: Its `layer_idx`, by which attention finds its part of the cache.
    """

    origin: int | None
    first_place: int
    cache_index: int | None


# The lists that are no longer as the checkpoint has them, by path.
Arrangement = Mapping[str, Sequence[BlockPlace]]


def number_blocks(model: nn.Module, state: ModelState, paths: Iterable[str]) -> None:
    """Give each block of these lists its number, which its copies keep."""
    modules = plain_modules(model)
    for path in paths:
        state.base.block_counts[path] = len(modules[path])
        for number, block in enumerate(modules[path]):
            marks_of(block).origin = number


def _numbered_parts(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if type(vars(module).get("layer_idx")) is int]


def arrangement_of(model: nn.Module) -> Arrangement:
    state = find_state(model)
    if state is None:
        return {}
    found, modules = {}, plain_modules(model)
    for path, count in state.base.block_counts.items():
        if not isinstance(modules.get(path), nn.ModuleList | nn.Sequential):
            continue
        blocks = [wrapped_module(block) or block for block in modules[path]]
        places = []
        for block in blocks:
            marks, numbered = find_marks(block), _numbered_parts(block)
            cache_index = vars(numbered[0])["layer_idx"] if numbered else None
            places.append(BlockPlace(marks.origin if marks else None, blocks.index(block), cache_index))
        origins = [place.origin for place in places]
        # With as many blocks as before, one that has no number is taken for a wrapper around the original.
        if len(origins) != count or any(origin not in (None, i) for i, origin in enumerate(origins)):
            found[path] = places
    return found


def describe_arrangement(arrangement: Arrangement) -> str:
    lists = (f"blocks {[block.origin for block in blocks]} of {path}" for path, blocks in arrangement.items())
    return " and ".join(lists) or "the checkpoint's blocks"


def original_key(key: str, arrangement: Arrangement) -> str:
    """The key that a tensor of the rearranged model has in the checkpoint."""
    for path, blocks in arrangement.items():
        place, _, rest = key.removeprefix(f"{path}.").partition(".")
        if key.startswith(f"{path}.") and place.isdigit() and int(place) < len(blocks):
            return f"{path}.{blocks[int(place)].origin}.{rest}"
    return key


def rearrange(model: nn.Module, arrangement: Arrangement) -> None:
    """Do to a model that was just loaded what its user did. Copies share the frozen weights."""
    modules = plain_modules(model)
    for path, places in arrangement.items():
        originals = modules.get(path)
        count = len(originals) if isinstance(originals, nn.ModuleList) else 0
        if not all(place.origin in range(count) for place in places) or originals is None:
            raise CheckpointError(
                f"The adapter was trained with {describe_arrangement(arrangement)}, and the checkpoint does "
                "not have them all. Load the base inside Init, build the same blocks, and call load_adapter."
            )
        blocks: list[nn.Module] = []
        for position, place in enumerate(places):
            block = blocks[place.first_place] if place.first_place < position else originals[place.origin]
            if place.first_place == position and block in blocks:
                block = copy.deepcopy(block, {id(weight): weight for weight in frozen_weights(block)})
            for part in _numbered_parts(block) if place.cache_index is not None else ():
                vars(part)["layer_idx"] = place.cache_index
            blocks.append(block)
        del originals[:]
        originals.extend(blocks)
