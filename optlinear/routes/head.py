"""The `forward` of a frozen head: lazy logits in training, and the C++ kernels in `generate`."""

import torch
from torch import Tensor, nn

from optlinear import kernels
from optlinear.interop.transforms import may_be_transformed
from optlinear.layers.overlays import Overlaid
from optlinear.layers.packed_table import table_of
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import marks_of
from optlinear.routes.decisions import decide
from optlinear.routes.head_obstacles import HeadCall, code_obstacle, weight_obstacle
from optlinear.routes.head_stamp import HeadStamp
from optlinear.routes.logits import (
    Head,
    Project,
)
from optlinear.routes.parts.generation import generation_of
from optlinear.routes.parts.inputs import is_cast
from optlinear.routes.table import LAZY_LOGITS
from optlinear.weight.derivatives import apply_node
from optlinear.weight.matmul import native_backend

# On a CPU where torch's own matmul is the faster one for many rows, the kernels take no more than these.
_FEW_ROWS = 8


def head_forward(head: nn.Module, input: Tensor) -> Tensor:
    """It is torch's own unless the head is frozen and training."""
    stock = type(head).forward
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or may_be_transformed():
        return stock(head, input)
    if generation_of(head) is not None:
        logits = _in_kernels(head, input)
        if logits is not None:
            return logits
    is_recorded = torch.is_grad_enabled() and input.requires_grad
    # In training mode a pass without gradients, such as DPO's reference, takes the same kernel, so that it
    # rounds alike.
    if not is_recorded and not (head.training and native_backend(input, None, False)):
        return stock(head, input)
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    loss_follows = marks_of(head).loss_follows
    if is_recorded and decide(LAZY_LOGITS, head, HeadCall(loss_follows is not None)).is_taken:
        return _project(head, input, dtype, loss_follows)
    if weight_obstacle(head) is not None:
        return stock(head, input)
    # Whole logits still gain from our backward if the table is packed, or if torch's is slow in this dtype.
    if table_of(peek_parameters(head)["weight"]) is None:
        gains = kernels.compute_dtype(input.device, dtype) != dtype
    else:
        gains = is_recorded
    return _project(head, input, dtype, None) if gains else stock(head, input)


def _project(module: nn.Module, input: Tensor, dtype: torch.dtype, loss_follows: str | None) -> Tensor:
    """The logits, which are lazy if a loss follows."""
    weight = peek_parameters(module)["weight"]
    bias: Tensor | None = module._parameters["bias"]
    active_rows = module.active_rows() if isinstance(module, Overlaid) else None
    ids, rows = active_rows or (None, None)
    table = table_of(weight)
    matrix = weight.detach() if table is None else table
    if table is None and loss_follows == "copy":
        matrix = weight.detach().clone()
    if bias is not None:
        bias = bias.detach().clone() if loss_follows else bias.detach()
    stamp = HeadStamp(matrix, keeps_sample=loss_follows == "share")
    head = Head(matrix, bias, ids, exact=not module.training, stamp=stamp)
    with torch.autocast(input.device.type, enabled=False):
        hidden = input.to(dtype).reshape(-1, input.shape[-1])
        return apply_node(Project, hidden, rows, head, (*input.shape[:-1], len(weight)), bool(loss_follows))


def _in_kernels(head: nn.Module, input: Tensor) -> Tensor | None:
    """The logits of a quantized bf16 model inside `generate`, if the C++ kernels are the fastest way."""
    if (
        type(head) is not nn.Linear
        or is_cast(input)
        or not input.dtype == head.weight.dtype == torch.bfloat16
    ):
        return None
    backend, rows = kernels.cpp_backend(input, head.weight, head.bias), input.reshape(-1, input.shape[-1])
    if backend is None or (len(rows) > _FEW_ROWS and not backend.fuses) or code_obstacle(head):
        return None
    return backend.multiply([(rows, head.weight.T, 1.0)], input.dtype, head.bias).view(*input.shape[:-1], -1)
