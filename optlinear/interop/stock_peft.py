"""Models and layers that PEFT itself has adapted."""

import importlib
import inspect
import pkgutil
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from optlinear.errors import UnsupportedError
from optlinear.interop.engines import Shell
from optlinear.log import logger


def is_injected(module: nn.Module) -> bool:
    """Whether PEFT has put its own layers into this model."""
    return isinstance(vars(module).get("peft_config"), dict)


def _is_peft_wrapper(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return (
        peft is not None
        and isinstance(module, peft.PeftModel | peft.PeftMixedModel)
        and not isinstance(module, Shell)
    )


def has_stock_adapters(model: nn.Module) -> bool:
    return any(is_injected(module) or _is_peft_wrapper(module) for module in model.modules())


def stock_configs(model: nn.Module) -> dict[str, Any]:
    """The config of each of PEFT's adapters on the model, by name."""
    return dict(model.peft_config) if is_injected(model) or _is_peft_wrapper(model) else {}  # type: ignore[arg-type]


def inner_model(model: Any) -> Any:
    """The model inside a `PeftModel`, or `model` itself."""
    return model.get_base_model() if _is_peft_wrapper(model) and hasattr(model, "get_base_model") else model


def merged_by_peft(model: Any) -> nn.Module:
    """`model` with PEFT's adapters merged in place and unwrapped, or as it is if it has none."""
    if _is_peft_wrapper(model):
        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise UnsupportedError(
                "A learned prompt cannot be merged into weights. Merge model.get_base_model(), and put the "
                "prompt on the result with PEFT."
            )
        return model.merge_and_unload()
    if not is_injected(model):
        return model
    from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING

    # transformers injects PEFT's layers and keeps no tuner, but only a tuner can take them out again.
    tuner = object.__new__(PEFT_TYPE_TO_TUNER_MAPPING[next(iter(model.peft_config.values())).peft_type])
    nn.Module.__init__(tuner)
    tuner.model, tuner.peft_config, tuner.active_adapter = model, model.peft_config, list(model.peft_config)
    vars(model).pop("_hf_peft_config_loaded", None)
    return tuner.merge_and_unload()


def is_adapted_layer(module: nn.Module) -> bool:
    return hasattr(module, "get_base_layer")


class PlainLoRA(NamedTuple):
    """One of PEFT's layers, which adds `scale * dropout(x) @ a.T @ b.T` to its base for each term.

    Attributes:
        terms: Each has `a`, `b`, the scale, the share of inputs that is dropped now, and its dropout.
        modules: Those that a call of the layer runs, beside the base.
    """

    base: nn.Module
    terms: list[tuple[Tensor, Tensor, float, float, nn.Module]]
    modules: list[nn.Module]


def plain_lora(layer: Any) -> PlainLoRA | None:
    """None unless it is PEFT's LoRA for a linear layer, with no variant and no bias."""
    if type(layer) is not getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None):
        return None
    children = layer._modules
    found = PlainLoRA(children["base_layer"], [], [layer])
    if layer.disable_adapters or layer.merged:
        # With both, its call would undo the merge.
        return None if layer.disable_adapters and layer.merged else found
    for name in layer.active_adapters:
        if name not in children["lora_A"]:
            continue
        a, b, dropout = (children[kind][name] for kind in ("lora_A", "lora_B", "lora_dropout"))
        if name in layer.lora_variant or not (_is_bare_linear(a) and _is_bare_linear(b)):
            return None
        probability = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        scale = layer.scaling[name]
        if type(dropout) not in (nn.Dropout, nn.Identity) or probability == 1 or isinstance(scale, Tensor):
            return None
        found.terms.append((a.weight, b.weight, scale, probability, dropout))
        found.modules.extend((a, b, dropout))
    return found


def _is_bare_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and module.bias is None


def inside_adapters(module: Any) -> Any:
    """The layer that PEFT has adapted, or else the module itself."""
    return module.get_base_layer() if is_adapted_layer(module) else module


def inside_wrappers(module: Any) -> tuple[nn.Module, list[nn.Module]]:
    """The original layer inside PEFT's wrappers, and the copies of it that `modules_to_save` trains."""
    copies = []
    if hasattr(module, "original_module"):
        copies = list(module._modules.get("modules_to_save", {}).values())
        module = module.original_module
    return inside_adapters(module), copies


def get_lora_layer_modules() -> tuple[tuple[type, str, str], ...]:
    """List stock PEFT's LoRA classes for linear layers, for code that patches or looks for them.

    Returns:
        `(class, module name, class name)` for each such class whose library is installed.

    Examples:
        >>> "Linear" in [name for _, _, name in optlinear.get_lora_layer_modules()]
        True
    """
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
