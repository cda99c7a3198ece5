"""Attention in fp32 while training on a CPU without hardware bf16, where its backward is 20 times faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optlinear import kernels


class WideAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or not args or not args[0].is_cpu:
            return func(*args, **kwargs)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else args[0].dtype
        wide = kernels.compute_dtype(args[0].device, dtype)
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.to(wide) if t.is_floating_point() else t, (args, kwargs)
        )
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs).to(dtype)


def needs_wide_attention(device: torch.device) -> bool:
    return device.type == "cpu" and kernels.compute_dtype(device, torch.bfloat16) != torch.bfloat16


def attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of an attention module. In eval mode it is the model's own."""
    if not module.training or torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    with WideAttention():
        return type(module).forward(module, *args, **kwargs)
