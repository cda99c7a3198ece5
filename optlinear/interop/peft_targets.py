"""PEFT's own rules for which modules and parameters a config selects."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

# The config fields that narrow what the targets match.
_NARROWING = ("exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save")
# PEFT adds these to `modules_to_save` for a task, whether or not the model has them.
TASK_HEAD_NAMES = ("classifier", "score", "qa_outputs")


class Outline(NamedTuple):
    """What PEFT looks at in one module of the plain model. It leaves the head out of "all-linear"."""

    is_linear: bool
    parameters: Sequence[str]


class Selected(NamedTuple):
    """Names in the model, and the patterns with which PEFT gives fused experts a higher rank."""

    modules: set[str]
    parameters: set[str]
    patterns: dict[str, dict[str, float]]


def _config(fields: Mapping[str, Any]) -> Any:
    def as_given(value: object) -> object:
        return list(value) if isinstance(value, tuple) else value

    return SimpleNamespace(
        **{name: as_given(fields.get(name) or []) for name in ("target_modules", "target_parameters")},
        **{name: None if fields.get(name) in ((), []) else as_given(fields.get(name)) for name in _NARROWING},
    )


def _matching(config: Any, paths: Iterable[str]) -> set[str]:
    from peft.tuners.tuners_utils import check_target_module_exists

    return {path for path in paths if path and check_target_module_exists(config, path)}


def matched_modules(fields: Mapping[str, Any], paths: Iterable[str]) -> set[str]:
    """Those of `paths` that PEFT adapts for a config with these fields."""
    return _matching(_config(fields), paths)


def matched_parameters(targets: Iterable[str], keys: Iterable[str]) -> set[str]:
    ends = tuple(f".{target}" for target in targets)
    return {key for key in keys if f".{key}".endswith(ends)}


def _stand_in(outline: Mapping[str, Outline], model_config: object) -> nn.Module:
    """A meta model with the plain model's names, for PEFT to inspect. It cannot see packed weights."""
    modules: dict[str, nn.Module] = {}
    for path, entry in outline.items():
        modules[path] = module = object.__new__(nn.Linear if entry.is_linear else nn.Module)
        nn.Module.__init__(module)
        module._parameters |= {name: nn.Parameter(torch.empty(0, device="meta")) for name in entry.parameters}
        if path:
            parent, _, name = path.rpartition(".")
            modules[parent]._modules[name] = module
    vars(modules[""])["config"] = model_config
    return modules[""]


def default_targets(peft_type: str, model_config: object) -> list[str] | str | None:
    """What PEFT adapts in a model of this type when `target_modules` is None."""
    from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING

    known = getattr(PEFT_TYPE_TO_TUNER_MAPPING.get(peft_type), "target_module_mapping", {})
    return known.get(getattr(model_config, "model_type", None))


def select(
    peft_type: str, fields: Mapping[str, Any], outline: Mapping[str, Outline], model_config: object
) -> Selected:
    """What PEFT would adapt, after it has turned the old names of experts into their fused parameters.

    Raises:
        ValueError: PEFT refuses these targets.
    """
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config = _config(fields)
    config.peft_type, config.task_type = peft_type, None
    config.r, config.lora_alpha = fields.get("r"), fields.get("lora_alpha")
    config.rank_pattern, config.alpha_pattern = {}, {}
    convert_peft_config_for_transformers(config, _stand_in(outline, model_config), None)
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        config.target_modules = {path for path, entry in outline.items() if entry.is_linear}
    keys = (f"{path}.{name}" for path, entry in outline.items() for name in entry.parameters)
    patterns = {name: value for name in ("rank_pattern", "alpha_pattern") if (value := getattr(config, name))}
    return Selected(_matching(config, outline), matched_parameters(config.target_parameters, keys), patterns)
