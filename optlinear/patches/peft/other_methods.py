"""The methods of stock PEFT that take every weight for a parameter: made to work, or refused."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from optlinear.errors import UnsupportedError
from optlinear.foreign import rewriting_start
from optlinear.interop import peft_targets
from optlinear.layers.sites import frozen_weights, packed_sites
from optlinear.patches.patch import Function, given_arguments
from optlinear.selection.candidates import outline
from optlinear.selection.names import ancestors, last_segment

if TYPE_CHECKING:
    from peft import PeftConfig

# By `peft_type`, why a method cannot go on a packed layer.
_NEED_DENSE = {
    "GLORA": "takes no subclass of nn.Linear",
    "LN_TUNING": "trains a copy of the layer's parameters",
    "PACA": "writes into the weight",
}


def _why_dense(config: "PeftConfig") -> str | None:
    setting = "kasa_config" if getattr(config, "kasa_config", None) else rewriting_start(vars(config))
    return _NEED_DENSE.get(config.peft_type) if setting is None else f"with {setting} writes into the weight"


def refuse_packed_targets(model: nn.Module, config: "PeftConfig") -> None:
    """Refuse a method that needs its targets dense, before PEFT has changed the model."""
    why = _why_dense(config)
    if why is None:
        return
    model_config = getattr(model, "config", None)
    wanted = config.target_modules or peft_targets.default_targets(config.peft_type, model_config)
    fields = vars(config) | {"target_modules": wanted}
    targets = peft_targets.select(config.peft_type, fields, outline(model), model_config).modules
    for site in packed_sites(model):
        covering = [path for path in (*ancestors(site.path), site.path) if path in targets]
        if covering:
            raise UnsupportedError(
                f"PEFT's {type(config).__name__} {why}, and {site.name} is packed. Keep it dense with Init's "
                f"skip_modules=[{last_segment(covering[0])!r}], or give Init a LoraConfig. That may have "
                "the start 'pissa' or 'olora'."
            )


def lending_a_parameter(stock: Function) -> Function:
    """LLaMA-Adapter takes its device from the attention's first parameter, and a packed one may have none."""

    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        attention = given_arguments(stock, self, *args, **kwargs)["model"]
        weights = frozen_weights(attention)
        if not weights:
            return stock(self, *args, **kwargs)
        attention.device_marker = nn.Parameter(torch.empty(0, device=weights[0].device), requires_grad=False)
        try:
            return stock(self, *args, **kwargs)
        finally:
            del attention.device_marker

    return __init__


def sharing_the_base(stock: Function) -> Function:
    """For `layer_replication`, whose repeated blocks share all that is frozen."""

    def clone_module(module: nn.Module, share_weights: bool = False) -> nn.Module:
        weights = frozen_weights(module) if share_weights else []
        if not weights:
            return stock(module, share_weights)
        return copy.deepcopy(module, {id(shared): shared for shared in (*weights, *module.parameters())})

    return clone_module
