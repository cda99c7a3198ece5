"""PEFT's functions that look for its own layers in a model, and would find none of our adapters."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from optlinear.adapters.lora import LoRA
from optlinear.basics.checks import check_number
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.interop.engines import Shell, unwrap
from optlinear.layers.host import named_adapters
from optlinear.layers.merge import require_unmerged, resolve_names
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import frozen_weights
from optlinear.model import manage
from optlinear.model.adapter_loading import load_stored
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function
from optlinear.patches.peft import status
from optlinear.patches.peft.answers import Answers, Names, open_adapter
from optlinear.patches.peft.recognition import passes_as_plain

if TYPE_CHECKING:
    from peft.peft_model import TunerLayerStatus, TunerModelStatus


def _has_only_ours(model: nn.Module) -> bool:
    # PEFT calls some of these functions while it puts its own adapter on top.
    return ownership(model).adapters == "ours" and not passes_as_plain(unwrap(model))


ONLY_OURS = Gate("A model with our adapters", _has_only_ours, "model")


def instead(function: Function) -> Callable[[Function], Function]:
    return lambda stock: function


def _parts(model: nn.Module, names: Names) -> list[nn.Module]:
    chosen = resolve_names(model, names)
    return [part for _, _, name, part in named_adapters(model, nn.Module) if name in chosen]


def set_adapter(
    model: nn.Module, adapter_name: Names, inference_mode: bool = False, layer_cls: object = None
) -> None:
    Answers(unwrap(model)).set_adapter(adapter_name, inference_mode)


def delete_adapter(model: nn.Module, adapter_name: str, prefix: str, layer_cls: object = None) -> list[str]:
    answers = Answers(unwrap(model))
    answers.delete_adapter(adapter_name)
    return answers.active_adapters()


def set_requires_grad(model: nn.Module, adapter_names: Names, requires_grad: bool = True) -> None:
    Answers(unwrap(model)).set_requires_grad(adapter_names, requires_grad)


def set_training(model: nn.Module, adapter_names: Names, training: bool = True) -> None:
    for part in _parts(model, adapter_names):
        part.train(training)


def cast_adapter_dtype(model: nn.Module, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
    for part in _parts(model, adapter_name) if autocast_adapter_dtype else ():
        part.float()


def rescale_adapter_scale(model: nn.Module, multiplier: float) -> Iterator[None]:
    """PEFT's own decorator makes a context manager of this."""
    check_number("multiplier", multiplier)
    require_unmerged(model, "rescale the adapters")
    scales = {lora: lora.scale for _, _, _, lora in named_adapters(model, LoRA)}
    if not scales:
        raise ConfigError(
            "rescale_adapter_scale changes the scale of LoRA, and the model has no such adapter."
        )
    try:
        for lora, scale in scales.items():
            lora.scale = scale * multiplier
        yield
    finally:
        for lora, scale in scales.items():
            lora.scale = scale


def hotswap_adapter(
    model: nn.Module, model_name_or_path: str, adapter_name: str, torch_device: object = None, **options: Any
) -> None:
    model = manage.ready_for(model, adapter_name)
    resolve_names(model, adapter_name)
    trains = any(p.requires_grad for part in _parts(model, adapter_name) for p in part.parameters())
    stored = open_adapter(model_name_or_path, options)
    with manage.keeping_modes(model):
        load_stored(model, stored, adapter_name)
    Answers(model).set_requires_grad(adapter_name, trains)


def get_layer_status(model: nn.Module) -> list["TunerLayerStatus"]:
    return status.layer_status(unwrap(model), "model." if isinstance(model, Shell) else "")


def get_model_status(stock: Function) -> Function:
    def get(model: nn.Module) -> "TunerModelStatus":
        answers = Answers(unwrap(model))
        trained, total = answers.get_nb_trainable_parameters()
        methods = {name: str(c.peft_type).rpartition(".")[2] for name, c in answers.peft_config.items()}
        return dataclasses.replace(
            stock(answers.model),
            adapter_model_type=f"{next(iter(methods.values())).capitalize()}Model",
            peft_types=methods,
            trainable_params=trained,
            total_params=total,
        )

    return get


def cast_mixed_precision_params(stock: Function) -> Function:
    def cast(model: nn.Module, dtype: torch.dtype) -> None:
        for weight in frozen_weights(model):
            weight.follow(lambda like: like.to(dtype))
        stock(model, dtype)

    return cast


def refused(advice: str) -> Callable[[Function], Function]:
    def wrap(stock: Function) -> Function:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise UnsupportedError(f"PEFT's {stock.__name__} cannot work on this model. {advice}")

        return refuse

    return wrap
