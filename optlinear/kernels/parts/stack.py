"""Projections that share an input, with their low-rank terms. This is the form that serves anywhere."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.kernels import ops
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.parts.specs import LoRATerm, Mask, PackedMatrix, StackLayer

MakeMask = Callable[[Mask, int, int, torch.device], Tensor]


class StackGradients(NamedTuple):
    """What `Stack.backward` gives.

    Attributes:
        x: Contiguous, or None if it was not asked for.
        hidden: For `a_gradients`, in any layout.
        b: That of each term's `b`, contiguous and of its dtype.
    """

    x: Tensor | None
    hidden: Tensor
    b: list[Tensor]


class Stack:
    """Layers that all multiply one contiguous `x` `[m, width]`.

    `hidden` is each term's `(x * mask) @ a.T`, `[m, all ranks]`, in a layout and dtype of the form's own. It
    is all that backward needs beside `x`. Weights are used one at a time: in order in forward, and last to
    first in backward, as they are when each layer runs on its own.

    Attributes:
        terms: Those of all the layers, in order.
    """

    def __init__(self, layers: Sequence[StackLayer], make_mask: MakeMask) -> None:
        self.layers, self._make_mask = layers, make_mask
        self.terms = [term for layer in layers for term in layer.terms]
        self.ranks = [len(term.a) for term in self.terms]

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's output `[m, rows]` in the dtype of `x`, and `hidden`.

        A lone layer's output is contiguous. Those of several may be columns of one matrix.
        """
        hidden = self.hidden(x)
        return self.outputs(x, hidden), hidden

    def infer(self, x: Tensor) -> list[Tensor]:
        """The outputs, where no backward will follow."""
        return self.forward(x)[0]

    def hidden(self, x: Tensor) -> Tensor:
        """The first half of `forward`, which uses no weight."""
        wide = _widened(x)
        each = [self._dropped(wide, term) @ term.a.to(wide.dtype).T for term in self.terms]
        return torch.cat(each, 1) if each else wide.new_empty(len(x), 0)

    def outputs(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        """The second half of `forward`."""
        wide, each, outputs = _widened(x), iter(hidden.split(self.ranks, 1) if self.terms else ()), []
        for weight, bias, terms in self.layers:
            y = _product(ops.matmul, wide, weight)
            if bias is not None:
                y += bias
            for term in terms:
                y.addmm_(next(each), term.b.to(y.dtype).T, alpha=term.scale)
            outputs.append(y.to(x.dtype))
        return outputs

    def backward(self, hidden: Tensor, grads: Sequence[Tensor], needs_x: bool) -> StackGradients:
        """From the gradient of each output. Those may be neighbouring columns of one matrix."""
        dtype, grads = grads[0].dtype, [_widened(grad) for grad in grads]
        by_term = [grad for layer, grad in zip(self.layers, grads, strict=True) for _ in layer.terms]
        each = hidden.split(self.ranks, 1) if self.terms else ()
        grad_hidden, grad_b = [], []
        for term, grad, own in zip(self.terms, by_term, each, strict=True):
            grad_hidden.append(ops.scaled_product(grad, term.b.to(grad.dtype), term.scale, grad.dtype))
            grad_b.append(ops.scaled_product(grad.T, own, term.scale, term.b.dtype))
        grad_x = self._input_gradient(grads, grad_hidden).to(dtype) if needs_x else None
        return StackGradients(grad_x, torch.cat(grad_hidden, 1) if self.terms else hidden, grad_b)

    def a_gradients(self, x: Tensor, grad_hidden: Tensor) -> list[Tensor]:
        """That of each term's `a`, contiguous and of its dtype.

        They are apart from `backward`, since the caller may get `x` back only after that.
        """
        wide, each = _widened(x), grad_hidden.split(self.ranks, 1) if self.terms else ()
        return [
            ops.scaled_product(own.T, self._dropped(wide, term), 1.0, term.a.dtype)
            for term, own in zip(self.terms, each, strict=True)
        ]

    def _input_gradient(self, grads: Sequence[Tensor], grad_hidden: Sequence[Tensor]) -> Tensor:
        total = None
        for (weight, _, _), grad in zip(reversed(self.layers), reversed(grads), strict=True):
            own = _product(ops.matmul_backward, grad, weight)
            total = own if total is None else total.add_(own)
        assert total is not None
        for term, own in zip(self.terms, grad_hidden, strict=True):
            if term.mask is None:
                total.addmm_(own, term.a.to(own.dtype))
            else:
                total += self._dropped(own @ term.a.to(own.dtype), term)
        return total

    def _dropped(self, x: Tensor, term: LoRATerm) -> Tensor:
        return x if term.mask is None else x * self._make_mask(term.mask, len(x), x.shape[1], x.device)


def _product(multiply: Callable[..., Tensor], x: Tensor, weight: PackedMatrix) -> Tensor:
    return weight.use(lambda packed: multiply(x, packed, weight.format, weight.width, weight.dtype))


def _widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.device, x.dtype))
