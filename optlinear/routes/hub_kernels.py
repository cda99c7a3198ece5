"""Keeping the kernels that transformers takes from the hub away from packed layers.

Such a kernel replaces a module's `forward`, and may hand the weights of the layers inside to native code.
Those layers have no dense weight, and their adapters would be left out. Other modules keep their kernels.
"""

import sys
from types import MethodType

import torch
from packaging.version import Version
from torch import nn

from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook
from optlinear.log import warn
from optlinear.selection.structure import caller_of

_MARKING_VERSION = "0.19.1"


def _is_at_risk(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name") and any(
        isinstance(inner, FrozenHost) and inner.base is not None for inner in module.modules()
    )


@torch.compiler.disable
def _take_back(module: nn.Module) -> None:
    # Older versions of `kernels` leave no mark by which to tell their `forward` from one that the user set.
    version = getattr(sys.modules.get("kernels"), "__version__", _MARKING_VERSION)
    if vars(module).pop("_kernel_repo", None) is not None or Version(version) < Version(_MARKING_VERSION):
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
