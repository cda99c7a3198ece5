"""A frozen head's logits, and the loss's gradient for them. Neither is computed unless someone reads it.

The graph is the stock one: head, scaling, loss. The loss has worked out the hidden states' gradient in
advance, and the head's backward uses that only if what reaches it has come through the scaling untouched.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear import kernels
from optlinear.formats import Format, dense_format
from optlinear.kernels.cpu import CpuBackend
from optlinear.routes.deferred import Contents, Deferred
from optlinear.routes.head_stamp import HeadStamp
from optlinear.weight.derivatives import plain_backward
from optlinear.weight.matmul import widen
from optlinear.weight.sliced import SlicedWeight

_aten = torch.ops.aten
# What models do between head and loss, and the operation that is each one's backward.
_BACKWARD = {
    _aten.mul: _aten.mul,
    _aten.div: _aten.div,
    _aten.tanh: _aten.tanh_backward,
    _aten._to_copy: _aten._to_copy,
}

# An operation, and its arguments after the logits.
Operation = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _as_packed(weight: Tensor) -> tuple[Tensor, Format, int, torch.dtype]:
    return weight.view(torch.uint8), dense_format(weight.dtype), weight.shape[1], weight.dtype


@dataclass(eq=False)
class Head:
    """A frozen `[vocabulary, width]` table, in which `ids` are replaced by trainable rows.

    Attributes:
        stamp: The table as it was in the forward pass, for a head that is used after that.
    """

    weight: Tensor | SlicedWeight
    bias: Tensor | None
    ids: Tensor | None
    exact: bool
    stamp: HeadStamp | None = None

    def check_version(self) -> None:
        if self.stamp is not None:
            self.stamp.check_version()

    def check_values(self) -> None:
        if self.stamp is not None:
            self.stamp.check_values()

    @property
    def is_fetched(self) -> bool:
        """Whether each product gathers or reads the whole table again."""
        return isinstance(self.weight, SlicedWeight) and not self.weight.is_whole

    def _backend(self, x: Tensor, dtype: torch.dtype) -> CpuBackend | None:
        """The C++ kernels, if they are the fastest for this table and hidden states of `dtype`."""
        if isinstance(self.weight, Tensor) and self.weight.dtype == dtype == torch.bfloat16:
            return kernels.fusing_backend(x, self.weight, self.bias)
        return None

    def _through_table(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(self.weight, SlicedWeight):
            return self.weight.input_gradient(wide, wide.dtype)
        backend = self._backend(wide, dtype)
        if backend:
            return backend.multiply([(wide.to(dtype), self.weight, 1.0)], wide.dtype)
        return kernels.matmul_backward(wide, *_as_packed(self.weight))

    def logits(self, hidden: Tensor, rows: Tensor | None) -> Tensor:
        wide = widen(hidden)
        if isinstance(self.weight, SlicedWeight):
            out = self.weight.product(hidden, wide, self.bias, self.exact).to(hidden.dtype)
        elif hidden.dtype == self.weight.dtype and (self.exact or wide.dtype == hidden.dtype):
            out = F.linear(hidden, self.weight, self.bias)
        elif backend := self._backend(hidden, hidden.dtype):
            out = backend.multiply([(hidden, self.weight.T, 1.0)], hidden.dtype, self.bias)
        else:
            out = kernels.matmul(wide, *_as_packed(self.weight))
            out = (out if self.bias is None else out.add_(self.bias)).to(hidden.dtype)
        if rows is not None and self.ids is not None:
            bias = None if self.bias is None else self.bias[self.ids].to(wide.dtype)
            out[:, self.ids] = F.linear(wide, rows.to(wide.dtype), bias).to(out.dtype)
        return out

    def gradients(
        self, grad: Tensor, hidden: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `hidden` and `rows`, in the dtype in which this device multiplies fastest."""
        wide, dtype = widen(grad), grad.dtype if hidden is None else hidden.dtype
        if rows is None or hidden is None or self.ids is None:
            return self._through_table(wide, dtype), None
        own = wide[:, self.ids]
        through_table = self._through_table(wide.index_fill(1, self.ids, 0), dtype)
        return through_table.addmm_(own, rows.to(wide.dtype)), own.T @ hidden.to(wide.dtype)


def apply_operations(logits: Tensor, operations: tuple[Operation, ...]) -> Tensor:
    for func, args, kwargs in operations:
        logits = func(logits, *args, **kwargs)
    return logits


def _is_simple(func: Any, kwargs: dict[str, Any], device: torch.device) -> bool:
    """False for a copy that is more than a cast to another float, and for a division that rounds."""
    if func.overloadpacket is not _aten._to_copy:
        return all(value is None for value in kwargs.values())
    is_cast = kwargs.get("dtype") is not None and kwargs["dtype"].is_floating_point
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    return is_cast and keeps_layout and kwargs.get("device") in (None, device)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute logits later: apply `operations` to `head.logits(hidden, rows)`.

    The tensors are detached.
    """

    head: Head
    hidden: Tensor
    rows: Tensor | None
    operations: tuple[Operation, ...] = ()

    def compute(self) -> Tensor:
        self.head.check_values()
        return apply_operations(self.head.logits(self.hidden, self.rows), self.operations)


class LazyLogits(Deferred):
    """Logits that are not computed yet. Scaling, soft-capping, casting or cloning them keeps them lazy."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe, shape: tuple[int, ...], dtype: torch.dtype) -> "LazyLogits":
        logits = cls(Contents(recipe.compute), shape, dtype, recipe.hidden.device)
        logits.recipe = recipe
        return logits

    def defer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Deferred | None:
        if func is _aten.clone.default:
            # DDP clones every output when it looks for unused parameters, as it does under Trainer.
            return self.of(self.recipe, self.shape, self.dtype)
        if func.overloadpacket not in _BACKWARD or not _is_simple(func, kwargs, self.device):
            return None
        if not all(isinstance(arg, int | float) for arg in args):
            return None
        old = self.recipe
        recipe = Recipe(old.head, old.hidden, old.rows, (*old.operations, (func, args, kwargs)))
        return self.of(recipe, self.shape, kwargs.get("dtype") or self.dtype)


@dataclass(frozen=True)
class Prepared:
    """The gradients that the chunked loss has worked out in advance.

    Attributes:
        at_inputs: Gives the gradients of the head's `hidden` and `rows`.
        at_logits: Gives, whole, that of the logits after so many of the recipe's operations.
    """

    recipe: Recipe
    at_inputs: Callable[[], tuple[Tensor, Tensor | None]]
    at_logits: Callable[[int], Tensor]


class LazyGradient(Deferred):
    """The loss's gradient for the logits after `depth` operations. It stays lazy through their backward."""

    prepared: Prepared
    depth: int

    @classmethod
    def of(cls, prepared: Prepared, depth: int, shape: tuple[int, ...], dtype: torch.dtype) -> "LazyGradient":
        contents = Contents(partial(prepared.at_logits, depth))
        grad = cls(contents, shape, dtype, prepared.recipe.hidden.device)
        grad.prepared, grad.depth = prepared, depth
        return grad

    def defer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Deferred | None:
        recipe = self.prepared.recipe
        done = recipe.operations[: self.depth]
        if not done or func.overloadpacket is not _BACKWARD[done[-1][0].overloadpacket]:
            return None
        if func.overloadpacket is _aten.tanh_backward:
            result = args[0].recipe if isinstance(args[0], LazyLogits) and args[0].is_pending else None
            undoes = result is not None and result.head is recipe.head and result.operations == done
        else:
            undoes = all(isinstance(arg, Number) for arg in args) and args == done[-1][1]
        if not undoes or not _is_simple(func, kwargs, self.device):
            return None
        return self.of(self.prepared, self.depth - 1, self.shape, kwargs.get("dtype") or self.dtype)


class Project(torch.autograd.Function):
    """The head: `hidden @ head.T`, with the given `shape`. With `lazy` it is computed only when read."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, rows: Tensor | None, head: Head, shape: tuple[int, ...], lazy: bool
    ) -> Tensor:
        ctx.head, ctx.width = head, shape[-1]
        ctx.save_for_backward(None if rows is None else hidden, rows)
        if lazy:
            # A copy, because the caller may write to the hidden states before reading the logits.
            recipe = Recipe(head, hidden.detach().clone(), None if rows is None else rows.detach())
            return LazyLogits.of(recipe, shape, hidden.dtype)
        # Detached, so that the result is no view and the model may write to it.
        return head.logits(hidden, rows).view(shape).detach()

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        untouched = isinstance(grad, LazyGradient) and grad.is_pending and grad.depth == 0
        if untouched and grad.prepared.recipe.head is ctx.head:  # type: ignore[attr-defined]
            grads = grad.prepared.at_inputs()  # type: ignore[attr-defined]
        else:
            ctx.head.check_version()
            grads = ctx.head.gradients(grad.reshape(-1, ctx.width), *ctx.saved_tensors)
        return *grads, None, None, None
