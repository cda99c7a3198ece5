"""Which calls the fused parts can take."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from optlinear.formats import FLOAT_DTYPES
from optlinear.interop.transforms import may_be_transformed
from optlinear.kernels.ops import PLAIN, is_traced
from optlinear.kernels.parts.choice import has_kernels
from optlinear.layers.state import Obstacle
from optlinear.routes.decisions import CallObstacle
from optlinear.routes.untouched import has_own_forward

_NO_KERNELS = Obstacle("optlinear's kernels are not in use on its device", "`optlinear env` says why")
_OWN_FORWARD = Obstacle("it has a forward of its own", "Remove that")
_ODD_INPUT = CallObstacle("it is given something other than one plain tensor of floats")
_RECORDED = CallObstacle("its operations are being traced, counted or transformed")


# Stands for the arguments of a call that has no such tensor.
NO_INPUT = torch.empty(0, device="meta")


def is_plain(x: Any) -> TypeGuard[Tensor]:
    return type(x) in PLAIN and x.dtype in FLOAT_DTYPES and x.numel() > 0 and x.dim() > 0


def kind_of(x: Tensor) -> tuple[object, ...]:
    """All about an input on which the choice of a route depends. Its number of tokens may change."""
    shape = x.shape
    return type(x), x.dtype, x.device, len(shape), shape[-1:], 0 in shape, torch._C._is_any_autocast_enabled()


def is_cast(x: Tensor) -> bool:
    """Whether autocast would give a layer another dtype."""
    device = x.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype


def is_recorded() -> bool:
    """Whether something must see each of torch's operations, or would lose a tangent in a kernel."""
    return is_traced() or may_be_transformed()


def call_obstacle(x: Tensor) -> Obstacle | None:
    if not is_plain(x):
        return _ODD_INPUT
    if is_recorded():
        return _RECORDED
    return None if has_kernels(x.device) else _NO_KERNELS


def standing_obstacle(module: nn.Module, device: torch.device | None) -> Obstacle | None:
    """What any call would show, for a module that has had none."""
    if has_own_forward(module):
        return _OWN_FORWARD
    return None if device is None or device.type == "meta" or has_kernels(device) else _NO_KERNELS
