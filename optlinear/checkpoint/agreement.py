"""Whether a stored adapter has the settings that a script asks for."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.mirror import Mirror
from optlinear.checkpoint.peft_read import BuiltAdapter
from optlinear.config import AdapterConfig
from optlinear.layers.host import named_adapters
from optlinear.layers.overlays import Copy
from optlinear.layers.parameters import OwnBias
from optlinear.selection.candidates import adapted_sites

# Settings that each layer works out for itself, by the attribute in which it keeps the result.
_BY_LAYER = {
    "r": ("r", "lora_r", "rank_pattern"),
    "alpha": ("lora_alpha", "alpha_pattern"),
}
_SELECTING = ("target_", "exclude_modules", "layers_", "finetune_")
# These say where the base is kept, or how a new adapter starts.
_NOT_STORED = (
    *("base_weight_sharding", "offload", "offload_ratio", "offload_dir", "delay_lora_init"),
    *("init", "init_weights", "eva_config", "inference_mode"),
    *("trainable_token_indices", "ensure_weight_tying"),
)


def _live_adapters(model: nn.Module, name: str) -> dict[str, Adapter]:
    return {site.name: site.adapters[name] for site in adapted_sites(model, name)}


def _layer_difference(
    live: Mapping[str, Adapter], built: BuiltAdapter, attribute: str, word: str
) -> str | None:
    for layer in (layer for layer in live if layer in built.linear):
        then, now = getattr(built.linear[layer], attribute, None), getattr(live[layer], attribute, None)
        if then is not None and now is not None and not math.isclose(then, now):
            return f"has {word} {then:g} on {layer}, and this script has {now:g}"
    return None


def _method_difference(live: Mapping[str, Adapter], built: BuiltAdapter) -> str | None:
    kinds = [
        {type(a).__name__ for a in own.values() if not isinstance(a, Mirror)} for own in (built.linear, live)
    ]
    if all(kinds) and kinds[0] != kinds[1]:
        return f"is {' and '.join(sorted(kinds[0]))}, and this script has {' and '.join(sorted(kinds[1]))}"
    return None


def resume_difference(model: nn.Module, name: str, built: BuiltAdapter) -> str | None:
    """How the stored adapter's method, rank or alpha differs from the live one's. It completes a sentence."""
    live = _live_adapters(model, name)
    return (
        _method_difference(live, built)
        or _layer_difference(live, built, "r", "the rank")
        or _layer_difference(live, built, "alpha", "lora_alpha")
        or _layer_difference(live, built, "scale", "the scale")
    )


def config_difference(
    model: nn.Module, name: str, wanted: AdapterConfig, stored: AdapterConfig, built: BuiltAdapter
) -> str | None:
    """As `resume_difference`, for the fields set in `wanted`, from which the live adapter was made."""
    live, given = _live_adapters(model, name), wanted.given_fields()
    if type(wanted) is not type(stored):
        return f"has a {type(stored).__name__}, and this script has a {type(wanted).__name__}"
    for attribute, fields in _BY_LAYER.items():
        if given & {*fields} and (found := _layer_difference(live, built, attribute, fields[0])):
            return found
    if any(field.startswith(_SELECTING) for field in given) and (found := _only_one(built.linear, live)):
        return found
    if "modules_to_save" in given:
        copies = [path for path, _, own, copy in named_adapters(model, Copy) if own == name and copy.group]
        stored_copies = [path for path, copy in built.overlays.items() if getattr(copy, "group", None)]
        found = _only_one(stored_copies, copies)
        if found:
            return found
    if "bias" in given:
        biases = [
            path.rpartition(".")[0] for path, _, own, _ in named_adapters(model, OwnBias) if own == name
        ]
        found = _only_one([f"{path}.bias" for path in built.biases], [f"{path}.bias" for path in biases])
        if found:
            return found
    settled = {
        *_NOT_STORED,
        "modules_to_save",
        "bias",
        *(field for own in _BY_LAYER.values() for field in own),
    }
    for field in (field.name for field in dataclasses.fields(wanted)):
        then, now = getattr(stored, field), getattr(wanted, field)
        if field in given and field not in settled and not field.startswith(_SELECTING) and then != now:
            return f"has {field}={then!r}, and this script has {now!r}"
    return None


def _only_one(stored: Collection[str], live: Collection[str]) -> str | None:
    extra = sorted({*stored} - {*live})
    if extra:
        return f"trains {extra[0]}, and this script does not"
    missing = sorted({*live} - {*stored})
    if missing:
        return f"does not train {missing[0]}, and this script does"
    return None
