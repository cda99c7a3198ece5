"""fp32 for a few of torch's functions while training on a CPU where the backward of bf16 is emulated."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optlinear import kernels


class Widened(TorchFunctionMode):
    """Inside it, `function` works in the fastest dtype, and its result is rounded as it would have been."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self.function or not args or not args[0].is_cpu:
            return func(*args, **kwargs)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else args[0].dtype
        wide = kernels.compute_dtype(args[0].device, dtype)
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.to(wide) if t.is_floating_point() else t, (args, kwargs)
        )
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs).to(dtype)


def needs_widening(device: torch.device) -> bool:
    return device.type == "cpu" and kernels.compute_dtype(device, torch.bfloat16) != torch.bfloat16


def widened_forward(function: Callable[..., Tensor], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`, with `function` widened unless it is in eval mode."""
    if not module.training or torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    with Widened(function):
        return type(module).forward(module, *args, **kwargs)


def router_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return widened_forward(F.linear, module, *args, **kwargs)


def attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return widened_forward(F.scaled_dot_product_attention, module, *args, **kwargs)
