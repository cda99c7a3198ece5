"""What every adapter on a linear layer provides, and what it asks of the weight beneath it."""

from typing import Protocol

import torch
from torch import Tensor, nn


class Base(Protocol):
    """A frozen weight, as far as an adapter needs to know it."""

    def product(self, x: Tensor, wide: Tensor, bias: Tensor | None, exact: bool) -> Tensor: ...

    def input_gradient(self, wide: Tensor, dtype: torch.dtype) -> Tensor: ...


class LinearAdapter(nn.Module):
    """`adapter(x)` is the adapter's own term. `adapter(x, base, bias)` adds the base in the same pass."""

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        """fp32 `(left [out, r], right [r, in])`: merging adds their product to the weight."""
        raise NotImplementedError


def dropout_mask(x: Tensor, probability: float, training: bool) -> Tensor | None:
    """The kept inputs. The caller scales by `1 / (1 - probability)` where that is cheapest."""
    if not training or probability == 0:
        return None
    return torch.rand(x.shape, device=x.device).ge(probability).reshape(-1, x.shape[-1])


def add_product(
    base: Base | None,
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
    base: Base | None,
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
