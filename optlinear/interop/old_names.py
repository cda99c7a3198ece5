"""Where a tensor of an older checkpoint is in today's model, by transformers' own conversions."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedModel


# Quantizers take fused experts apart into linear layers, in one of these two ways.
_ONE_EXPERT = (
    re.compile(r"(?P<path>.*experts)\.(?P<name>\w+_proj)s\.(?P<expert>\d+)\.weight"),
    re.compile(r"(?P<path>.*experts)\.(?P<expert>\d+)\.(?P<name>\w+_proj)\.weight"),
)
_HALVES = ("gate_proj", "up_proj")


class Place(NamedTuple):
    """A tensor's present key.

    Attributes:
        parts: How many old tensors are now stacked along the rows of each matrix, of which it is number
            `part`. None if it was only renamed, and 0 if it was rearranged in some other way.
    """

    key: str
    expert: int = 0
    part: int = 0
    parts: int | None = None


def locator(model: "PreTrainedModel", keys: Collection[str]) -> Callable[[str], Place | None]:
    """A function from an old key to its place among the model's `keys`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    present = dict.fromkeys(keys, True)

    def locate(old: str) -> Place | None:
        key, pattern = loading.rename_source_key(old, renamings, converters, model.base_model_prefix, present)
        if key not in present:
            return _among_fused_experts(key, present)
        if pattern is None:
            return Place(key)
        converter = by_pattern[pattern]
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        stacks = steps[:1] == [(loading.MergeModulelist, 0)]
        if steps[stacks:] not in ([], [(loading.Concatenate, int(stacks))]):
            return Place(key, parts=0)
        expert = int(re.findall(r"(?<=\.)\d+(?=\.)", old)[-1]) if stacks else 0
        return Place(key, expert, converter.source_patterns.index(pattern), len(converter.source_patterns))

    return locate


def published_paths(model: "PreTrainedModel", prefix: str) -> Callable[[str], str]:
    """A function from a module's path to the one in the model's checkpoint, whose keys have this prefix."""
    from transformers import core_model_loading as loading

    used = getattr(model, "_weight_conversions", None) or ()
    undone = [t.reverse_transform() for t in reversed(used) if isinstance(t, loading.WeightRenaming)]

    def publish(path: str) -> str:
        key, _ = loading.rename_source_key(f"{path}.weight", undone, [])
        return prefix + key.removesuffix(".weight").removeprefix(prefix)

    return publish


def peft_renames(model: "PreTrainedModel") -> bool:
    """Whether PEFT applies transformers' renamings to an adapter that it loads into this model."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    return get_checkpoint_conversion_mapping(model.config.model_type) is not None


def _among_fused_experts(old: str, present: Collection[str]) -> Place | None:
    match = next(filter(None, (pattern.fullmatch(old) for pattern in _ONE_EXPERT)), None)
    if match is None:
        return None
    path, name, expert = match["path"], match["name"], int(match["expert"])
    if f"{path}.{name}" in present:
        return Place(f"{path}.{name}", expert, 0, 1)
    if name in _HALVES and f"{path}.gate_up_proj" in present:
        return Place(f"{path}.gate_up_proj", expert, _HALVES.index(name), len(_HALVES))
    return None
