"""The steps of `gaussian.py` in the C++ kernels, for fp32 hidden values and a bf16 `up`."""

import torch
from torch import Tensor

from optlinear.kernels import library, ops
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.gaussian_reference import Draw, DrawGradients


def backend_for(up: Tensor | None, *floats: Tensor | None) -> CpuBackend | None:
    """The kernels, if they can read these tensors where they are."""
    if up is None or up.dtype != torch.bfloat16 or up.shape[1] % library.RANK_UNIT or not up.is_contiguous():
        return None
    if any(t is not None and not (t.dtype == torch.float32 and t.is_contiguous()) for t in floats):
        return None
    return ops.cpp_backend(up, *floats)


def scaled_rows(backend: CpuBackend, up: Tensor, row_gains: Tensor) -> Tensor:
    backend.run("ol_scale_rows", *up.shape, up, row_gains, out := torch.empty_like(up))
    return out


def draw(
    backend: CpuBackend, hidden: Tensor, gains: Tensor, eps: Tensor | None, up: Tensor, row_gains: Tensor
) -> Draw:
    tokens, rank = len(hidden), up.shape[1]
    z, parts = up.new_empty(tokens, rank), hidden.new_empty(tokens)
    backend.run("ol_draw", tokens, rank, hidden, gains, eps, z, parts)
    return Draw(z, parts, gains.clone(), scaled_rows(backend, up, row_gains))


def gradients(
    backend: CpuBackend,
    hidden: Tensor,
    gains: Tensor,
    eps: Tensor | None,
    up: Tensor,
    grad_z: Tensor,
    grad_kl: Tensor | None,
    grad_up: Tensor | None,
    kept: float,
) -> DrawGradients:
    tokens, rank, grad_rows = len(hidden), up.shape[1], None
    scalars = hidden.new_tensor([0.0 if grad_kl is None else grad_kl.item(), kept])
    grad_hidden, runs = (
        up.new_empty(hidden.shape),
        hidden.new_empty(-(-tokens // library.TOKEN_RUN), 2 * rank),
    )
    backend.run("ol_draw_backward", tokens, rank, hidden, gains, eps, grad_z, scalars, grad_hidden, runs)
    if grad_up is not None:
        backend.run("ol_row_dots", *up.shape, up, grad_up, grad_rows := hidden.new_empty(len(up)))
    return DrawGradients(grad_hidden, runs.sum(0), grad_rows)
