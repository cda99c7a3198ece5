"""Telling whether code is still as its own module wrote it, or has been patched.

A faster route may stand in for code, or call it in another way, only while it is.
"""

import sys
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch.nn.functional as F
from packaging.version import Version
from torch import nn
from torch.nn.modules import module as torch_modules

# Their wrappers pass a call on, and do not change what it computes.
_WRAPPING_PACKAGES = ("optlinear", "transformers", "kernels", "torch")
_MARKING_VERSION = "0.19.1"


def home_of(function: object) -> str:
    """The module that has its code. `functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _wrapped(function: Any) -> object:
    """The function inside a wrapper, or None."""
    if not isinstance(function, nn.Module):
        return getattr(function, "__wrapped__", None)
    # `kernels` makes a module of a function, whose `forward` has it in its closure.
    inside = (cell.cell_contents for cell in getattr(function.forward, "__closure__", None) or ())
    return next((value for value in inside if isinstance(value, FunctionType)), None)


def innermost(function: object) -> object:
    """The function beneath all its wrappers."""
    inner = _wrapped(function)
    return function if inner is None else innermost(inner)


def is_written_in(function: object, home: str) -> bool:
    """Whether the function's code is in the module of this name, and nobody else has wrapped it."""
    inner = _wrapped(function)
    if inner is None:
        return home_of(function) == home
    wrapper = home_of(function.forward if isinstance(function, nn.Module) else function)
    is_trusted = wrapper == home or wrapper.partition(".")[0] in _WRAPPING_PACKAGES
    return is_trusted and is_written_in(inner, home)


def runs_own_code(cls: type) -> bool:
    """Whether a call of such a module runs the `forward` that its class, or a base class, came with."""
    return _runs_own_code(cls, cls.__call__, getattr(cls, "forward", None))


@lru_cache(maxsize=1024)
def _runs_own_code(cls: type, *methods: object) -> bool:
    """`methods` are what a patch would change."""
    for name in ("__call__", "forward"):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if owner is None:
            return False
        method = vars(owner)[name]
        # A class that `kernels` makes of a function claims that function's module.
        if not is_written_in(method, owner.__module__) and not home_of(method).startswith("kernels."):
            return False
    return True


def is_linear_patched() -> bool:
    """ZeRO-3 leaves its own `F.linear` in the process. That gives the same values, so it does not count."""
    is_zero3s = home_of(F.linear).startswith("deepspeed.runtime.zero.")
    return not (isinstance(F.linear, BuiltinFunctionType) or is_zero3s)


def has_global_hooks() -> bool:
    return bool(torch_modules._has_any_global_hook())


def unmark_hub_kernel(module: nn.Module) -> bool:
    """Whether the module's own `forward` may be a kernel from the hub. The mark that says so is removed."""
    # Older versions of `kernels` leave no mark by which to tell their `forward` from one that the user set.
    version = getattr(sys.modules.get("kernels"), "__version__", _MARKING_VERSION)
    mark = vars(module).pop("_kernel_repo", None)
    return mark is not None or Version(version) < Version(_MARKING_VERSION)
