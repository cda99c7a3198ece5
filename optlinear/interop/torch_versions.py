"""What later versions of torch have, for the earlier ones that optlinear supports too."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@cache
def cpu_features() -> frozenset[str]:
    """The CPU's instructions, by names such as "avx512_bf16". Empty if they cannot be found."""
    if hasattr(torch.cpu, "get_capabilities"):
        return frozenset(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    # Linux has the same names for those that matter here.
    listing = Path("/proc/cpuinfo")
    return frozenset(listing.read_text("ascii", "replace").split() if listing.exists() else ())


def all_gather_single(whole: Tensor, own: Tensor, group: "dist.ProcessGroup", async_op: bool = False) -> Any:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return gather(whole, own, group=group, async_op=async_op)


def run_body(function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """From `__torch_function__`, run a Python function of torch's, so that its own steps are dispatched."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # Such a function begins by asking whether it should hand the call over.
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)(*args, **kwargs)
