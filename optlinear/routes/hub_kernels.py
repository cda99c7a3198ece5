"""Keeping the kernels that transformers takes from the hub away from packed layers.

Such a kernel replaces a module's `forward`, and may hand the weights of the layers inside to native code.
Those layers have no dense weight, and their adapters would be left out. Other modules keep their kernels.
"""

from types import MethodType

import torch
from torch import nn

from optlinear.interop.own_code import unmark_hub_kernel
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook
from optlinear.log import warn
from optlinear.selection.structure import caller_of


def _is_at_risk(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name") and any(
        isinstance(inner, FrozenHost) and inner.base is not None for inner in module.modules()
    )


@torch.compiler.disable
def _take_back(module: nn.Module) -> None:
    if unmark_hub_kernel(module):
        del module.forward
        warn(
            f"{type(module).__name__} runs without its kernel from the hub, which could bypass the packed "
            "layers inside it. To use the kernel, put that module in skip_modules."
        )


def _restore_forwards(caller: nn.Module, args: object) -> None:
    for module in caller.modules():
        forward = module.__dict__.get("forward")
        if isinstance(forward, MethodType) and forward.__func__ is not type(module).forward:
            if _is_at_risk(module):
                _take_back(module)


def guard_against_kernels(model: nn.Module) -> None:
    """Check before each call of the model, because `train()` and `eval()` install the kernels again."""
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if (
            path
            and _is_at_risk(module)
            and not has_hook(caller := caller_of(path, modules), _restore_forwards)
        ):
            caller.register_forward_pre_hook(_restore_forwards)
