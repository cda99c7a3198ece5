"""A frozen head's logits that are computed only if someone reads them."""

from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from optlinear import kernels
from optlinear.formats import dense_format
from optlinear.weight.matmul import plain_backward, widen

_aten = torch.ops.aten
# What models do between head and loss: scale, soft-cap and cast.
_ELEMENTWISE = {
    *(_aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Tensor, _aten.div.Scalar),
    *(_aten.tanh.default, _aten._to_copy.default),
}

Step = tuple[Any, tuple[Any, ...], dict[str, Any]]


@dataclass
class Head:
    """A frozen `[vocabulary, width]` table, in which `ids` are replaced by trainable rows."""

    weight: Tensor
    bias: Tensor | None
    ids: Tensor | None
    exact: bool

    def _packed(self) -> tuple[Any, ...]:
        weight = self.weight
        return weight.view(torch.uint8), dense_format(weight.dtype), weight.shape[1], weight.dtype

    def logits(self, hidden: Tensor, rows: Tensor | None) -> Tensor:
        wide = widen(hidden)
        if hidden.dtype == self.weight.dtype and (self.exact or wide.dtype == hidden.dtype):
            out = F.linear(hidden, self.weight, self.bias)
        else:
            out = kernels.matmul(wide, *self._packed())
            out = (out if self.bias is None else out.add_(self.bias)).to(hidden.dtype)
        if rows is not None and self.ids is not None:
            bias = None if self.bias is None else self.bias[self.ids].to(wide.dtype)
            out[:, self.ids] = F.linear(wide, rows.to(wide.dtype), bias).to(out.dtype)
        return out

    def gradients(
        self, grad: Tensor, hidden: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Of `hidden` and `rows`, in the fastest dtype."""
        wide = widen(grad)
        if rows is None or hidden is None or self.ids is None:
            return kernels.matmul_backward(wide, *self._packed()), None
        own = wide[:, self.ids]
        through_table = kernels.matmul_backward(wide.index_fill(1, self.ids, 0), *self._packed())
        return through_table.addmm_(own, rows.to(wide.dtype)), own.T @ hidden.to(wide.dtype)


@dataclass
class Recipe:
    """`hidden` and `rows` keep their autograd history, so a loss can start from them."""

    head: Head
    hidden: Tensor
    rows: Tensor | None
    steps: tuple[Step, ...] = ()
    value: Tensor | None = None

    def finish(self, logits: Tensor) -> Tensor:
        for func, args, kwargs in self.steps:
            logits = func(logits, *args, **kwargs)
        return logits


class LazyLogits(Tensor):
    """Autograd sees an ordinary tensor. Beneath autograd, the first operation that is not elementwise
    computes the values, which are then kept."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["LazyLogits"], recipe: Recipe, shape: Any, dtype: torch.dtype) -> "LazyLogits":
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=recipe.hidden.device)
        lazy.recipe = recipe
        return lazy

    def __init__(self, *args: Any) -> None:
        pass

    def values(self) -> Tensor:  # type: ignore[override]
        recipe = self.recipe
        if recipe.value is None:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                recipe.value = recipe.finish(recipe.head.logits(recipe.hidden, recipe.rows)).view(self.shape)
        return recipe.value

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values())

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.values().clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls):
            recipe = first.recipe
            if func in (_aten.detach.default, _aten.alias.default):
                return cls(recipe, first.shape, first.dtype)
            dtype = kwargs.get("dtype") or first.dtype
            stays = kwargs.get("device") in (None, first.device) and dtype.is_floating_point
            if func in _ELEMENTWISE and recipe.value is None and stays:
                if all(isinstance(arg, Number) for arg in args[1:]):
                    steps = (*recipe.steps, (func, args[1:], kwargs))
                    return cls(Recipe(recipe.head, recipe.hidden, recipe.rows, steps), first.shape, dtype)
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs))
        return func(*args, **kwargs)


class Project(torch.autograd.Function):
    """`hidden @ head.T` as `shape`; with `lazy`, not yet."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor | None, head: Head, shape: Any, lazy: bool) -> Tensor:
        ctx.head, ctx.width = head, shape[-1]
        ctx.save_for_backward(None if rows is None else hidden, rows)
        if lazy:
            return LazyLogits(Recipe(head, hidden, rows), shape, hidden.dtype)
        # Detached, so that the result is no view and the model may write to it.
        return head.logits(hidden, rows).view(shape).detach()

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_rows = ctx.head.gradients(grad.reshape(-1, ctx.width), *ctx.saved_tensors)
        return grad_hidden, grad_rows, None, None, None
