"""fp32 for a few of torch's functions while training on a CPU where the backward of bf16 is emulated."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optlinear import kernels
from optlinear.interop.architectures import is_router, is_transformers_model
from optlinear.interop.attention import attends, attention_implementation
from optlinear.layers.state import Obstacle, marks_of
from optlinear.routes.untouched import has_own_forward
from optlinear.training.hand_over import device_of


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


def widened_in_training(module: nn.Module, function: Callable[..., Tensor]) -> AbstractContextManager[object]:
    return Widened(function) if module.training and marks_of(module).is_widened else nullcontext()


def widened_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of an attention or a router. In eval mode it is the class's own."""
    return widened_call(type(module).forward, module, *args, **kwargs)


def widened_call(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(module, *args, **kwargs)
    function = F.scaled_dot_product_attention if attends(module) else F.linear
    with widened_in_training(module, function):
        return forward(module, *args, **kwargs)


def needs_widening(model: nn.Module) -> bool:
    device = device_of(model)
    if device is None or device.type != "cpu":
        return False
    return kernels.compute_dtype(device, torch.bfloat16) != torch.bfloat16


def widened_parts(model: nn.Module) -> list[nn.Module]:
    """The attention modules and routers of a transformers model, on a CPU that needs it."""
    if not needs_widening(model) or not any(map(is_transformers_model, model.modules())):
        return []
    return [part for part in model.modules() if attends(part) or is_router(part)]


def obstacle(part: nn.Module, call: None) -> Obstacle | None:
    """No call is asked about: the `forward` goes on wherever it can, and then depends on the mode alone."""
    if has_own_forward(part):
        return Obstacle("it has a forward of its own", "Remove that")
    if attends(part) and attention_implementation(part) == "eager":
        return Obstacle("only torch's own attention is widened", 'Use attn_implementation="sdpa"')
    return None
