"""PEFT's `path_initial_model_for_weight_conversion`: saving an adapter less the values that it began with.

A base from which stock PEFT has taken a PiSSA start is trained with that start as plain LoRA. Subtracting the
start gives an adapter for the original weights. A start that optlinear made is subtracted in every save.
"""

from collections.abc import Collection, Mapping

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.stored import AdapterFiles
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.fingerprint import MARKS, SKETCHES
from optlinear.checkpoint.peft_read import build_adapter
from optlinear.errors import ConfigError
from optlinear.selection.candidates import find_candidates

# For each adapter's name, the layers to save in place of the live ones, by their sites' names.
Converted = Mapping[str, Mapping[str, Adapter]]

_OF_THE_BASE = (
    *("formats", MARKS, SKETCHES, names.SOURCE),
    *(names.CALIBRATED_BASE, names.SHARED_BASE, names.NEEDS_BASE_FILES),
)


def converted_layers(model: nn.Module, saved: Collection[str], initial_path: PathLike) -> Converted:
    """Empty if there is nothing to subtract."""
    sites = find_candidates(model)
    live = {name: {s.name: s.adapters[name] for s in sites if name in s.adapters} for name in saved}
    if any(layer.offset_factors() is not None for own in live.values() for layer in own.values()):
        return {}
    stored = build_adapter(StoredAdapter.open(initial_path), model, {}).linear
    initial = {place: layer for place, layer in stored.items() if not layer.is_neutral()}
    converted: dict[str, dict[str, Adapter]] = {}
    for name, own in live.items():
        for place, layer in initial.items():
            less = own[place].less(layer) if place in own else None
            if less is None:
                raise ConfigError(
                    f"The adapter in {initial_path} cannot be the start of {name!r}: on {place} the two must "
                    "be LoRA of one rank and alpha, and not on fused experts. Give "
                    "path_initial_model_for_weight_conversion the adapter as it was before training."
                )
            converted.setdefault(name, {})[place] = less
    return converted


def forget_base(files: AdapterFiles) -> None:
    """The files are for the original weights, of which the model knows nothing."""
    files.config |= {"base_model_name_or_path": None, "revision": None}
    for entry in _OF_THE_BASE:
        files.notes.pop(entry, None)
