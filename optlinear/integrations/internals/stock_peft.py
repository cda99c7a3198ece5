"""Models and layers that PEFT itself has adapted, and PEFT's own rules for matching targets."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from optlinear.log import logger

# The config fields, beside the targets themselves, that narrow what is matched.
MATCHING_FIELDS = ("exclude_modules", "layers_to_transform", "layers_pattern")


def has_stock_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def stock_configs(model: nn.Module) -> dict[str, Any]:
    """The config of each of PEFT's adapters on the model, by name."""
    peft = sys.modules.get("peft")
    if peft is None:
        return {}
    layers = (peft.tuners.tuners_utils.BaseTunerLayer, peft.PeftModel)
    has_peft = any(isinstance(module, layers) for module in model.modules())
    return dict(getattr(model, "peft_config", {})) if has_peft else {}


def inner_model(model: Any) -> Any:
    """The model inside a `PeftModel`, or `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def merged_by_peft(model: Any) -> nn.Module:
    """A `PeftModel` merged in place and unwrapped, or any other model as it is."""
    return (
        model.merge_and_unload()
        if has_stock_adapters(model) and hasattr(model, "merge_and_unload")
        else model
    )


def is_adapted_layer(module: nn.Module) -> bool:
    return hasattr(module, "get_base_layer")


def inside_wrappers(module: Any) -> tuple[nn.Module, list[nn.Module]]:
    """The original layer inside PEFT's wrappers, and the copies of it that `modules_to_save` trains."""
    copies = []
    if hasattr(module, "original_module"):
        copies = list(module._modules.get("modules_to_save", {}).values())
        module = module.original_module
    return module.get_base_layer() if is_adapted_layer(module) else module, copies


def matched_modules(fields: Mapping[str, Any], paths: Iterable[str]) -> set[str]:
    """Those of `paths` that PEFT adapts for a config with these fields."""
    from peft.tuners.tuners_utils import check_target_module_exists

    config = SimpleNamespace(
        **{name: fields.get(name) or () for name in ("target_modules", "target_parameters")},
        **{name: fields.get(name) for name in (*MATCHING_FIELDS, "modules_to_save")},
    )
    return {path for path in paths if check_target_module_exists(config, path)}


def get_lora_layer_modules() -> tuple[tuple[type, str, str], ...]:
    """`(class, module name, class name)` for each of PEFT's LoRA linear classes that can be imported."""
    import peft.tuners.lora as package

    found = []
    for entry in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        try:
            module = importlib.import_module(entry.name)
        except ImportError as error:
            logger.debug("%s needs a library that is not installed: %s", entry.name, error)
            continue
        for name, value in inspect.getmembers(module, inspect.isclass):
            if "Linear" in name and value.__module__ == entry.name and issubclass(value, package.LoraLayer):
                found.append((value, entry.name, name))
    return tuple(found)
