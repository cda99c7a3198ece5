"""An adapter's PEFT config and state dict, as `peft_config` and `get_peft_model_state_dict` return them."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.peft_keys import without_prefix
from optlinear.checkpoint.saving import given_values
from optlinear.checkpoint.writers.peft_adapter import export_adapter
from optlinear.interop.engines import whole, without_values
from optlinear.layers.host import named_adapters
from optlinear.layers.merge import resolve_names
from optlinear.layers.state import ShownConfig, state_of
from optlinear.model.adapter_loading import load_stored
from optlinear.model.manage import keeping_modes

if TYPE_CHECKING:
    from peft import PeftConfig


def _config_object(fields: Mapping[str, Any]) -> "PeftConfig":
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig

    known = PEFT_TYPE_TO_CONFIG_MAPPING.get(fields["peft_type"])
    if known is not None:
        return known(**fields)
    # A method that was registered with optlinear alone.
    config = PeftConfig()
    vars(config).update(fields)
    return config


def peft_configs(model: nn.Module) -> dict[str, "PeftConfig"]:
    """PEFT's config for each adapter: what a save would write. An unchanged adapter gives the same object."""
    state, parts = state_of(model), defaultdict(list)
    for _, _, name, adapter in named_adapters(model, nn.Module):
        parts[name].append(adapter)
    for name, adapters in parts.items():
        ids, shown = tuple(map(id, adapters)), state.run.shown_configs.get(name)
        if shown is None or shown.adapter_ids != ids:
            config = _config_object(export_adapter(model, name, without_values).config)
            config.inference_mode = not any(p.requires_grad for a in adapters for p in a.parameters())
            state.run.shown_configs[name] = ShownConfig(config, ids, copy.deepcopy(vars(config)))
    return {name: state.run.shown_configs[name].config for name in parts}


def config_fields(config: "PeftConfig | Mapping[str, Any]") -> dict[str, Any]:
    """A PEFT config, or a dict, as `adapter_config.json` would hold it."""

    def as_json(value: object) -> object:
        if isinstance(value, set):
            return sorted(value)
        return value.value if isinstance(value, Enum) else value

    fields = config if isinstance(config, Mapping) else dataclasses.asdict(config)
    return {name: as_json(value) for name, value in fields.items()}


def adapter_state(
    model: nn.Module, name: str, state_dict: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The tensors under their keys in PEFT's file. Their values are the live ones, or `state_dict`'s."""
    resolve_names(model, [name])
    value = whole if state_dict is None else given_values(inner_state(state_dict), model)
    return export_adapter(model, name, value).tensors


def set_adapter_state(model: nn.Module, name: str, tensors: Mapping[str, Tensor]) -> None:
    """The inverse of `adapter_state`. Nothing but the values changes."""
    resolve_names(model, [name])
    files = export_adapter(model, name, without_values)
    with keeping_modes(model):
        load_stored(model, StoredAdapter(files.config, tensors, files.notes), name)


def inner_state(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a `PeftModel`, under the names of the model inside it."""
    return {without_prefix(key): value for key, value in state_dict.items()}
