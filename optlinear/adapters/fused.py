"""Parts of an autograd node that computes the base's product and a low-rank term together."""

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import native_product


def dropout_mask(x: Tensor, probability: float, training: bool) -> Tensor | None:
    """A mask of the inputs that dropout keeps. The caller scales by `1 / (1 - probability)`."""
    if not training or probability == 0:
        return None
    return torch.rand(x.shape, device=x.device).ge(probability).reshape(-1, x.shape[-1])


def add_product(
    base: FrozenWeight | None,
    x: Tensor,
    wide: Tensor,
    bias: Tensor | None,
    exact: bool,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
) -> Tensor:
    """`base(x) + scale * a @ b`, accumulated in place and rounded once."""
    y = (a * scale) @ b if base is None else base.product(x, wide, bias, exact).addmm_(a, b, alpha=scale)
    return y.to(x.dtype)


def input_gradient(
    base: FrozenWeight | None,
    grad: Tensor | None,
    grad_hidden: Tensor,
    down: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of `x`, in `dtype`, through the base and through `hidden = (x * mask) @ down.T`."""
    if base is not None and grad is not None and mask is None:
        return base.input_gradient(grad, dtype).addmm_(grad_hidden, down).to(dtype)
    own = grad_hidden @ down
    if mask is not None:
        own.mul_(mask)
    return (own if base is None or grad is None else own.add_(base.input_gradient(grad, dtype))).to(dtype)


def native_input_gradient(
    backend: CpuBackend,
    base: FrozenWeight | None,
    grad: Tensor,
    grad_hidden: Tensor,
    down: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """`input_gradient` by the C++ kernels."""
    if mask is None:
        return native_product(backend, grad, base, [(grad_hidden, down, 1.0)], backward=True)
    own = backend.multiply([(grad_hidden, down, 1.0)], torch.float32).mul_(mask)
    return own.to(grad.dtype) if base is None else native_product(backend, grad, base, [], own, backward=True)
