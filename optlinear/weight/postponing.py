"""Leaving out the last matmul when a checkpoint is recomputed.

torch stops recomputing as soon as the last tensor that backward needs has been saved. An autograd function
saves only after its `forward`, so one that is being recomputed returns an empty output from there. The
product is made afterwards, which in the last layer never comes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optlinear.interop.checkpoints import has_saving_hooks, is_selective
from optlinear.weight.passes import in_backward
from optlinear.weight.tiles import in_replayed_tile


def may_be_last(ctx: Any, x: Tensor) -> bool:
    """Whether recomputation may end with what this call of an autograd function saves."""
    if torch.compiler.is_compiling() or not in_backward():
        return False
    return type(x) is Tensor and any(ctx.needs_input_grad) and has_saving_hooks() and not is_selective()


def postpone(ctx: Any, x: Tensor, width: int, product: Callable[[], Tensor]) -> Tensor:
    """What `forward` returns in place of `product()`, whose rows are those of `x`, `width` wide."""
    ctx.postponed = product
    return x.new_empty_strided((*x.shape[:-1], width), (0,) * x.dim())


def complete(outputs: Tensor | tuple[Tensor, ...]) -> None:
    """Give the first of an autograd function's `outputs` its values, if they were postponed."""
    y: Any = outputs[0] if isinstance(outputs, tuple) else outputs
    if (product := getattr(y.grad_fn, "postponed", None)) is not None:
        del y.grad_fn.postponed
        with torch.no_grad():
            y.data = product()


class Experience:
    """Remembers whether a layer's output was needed when it was last recomputed, in a tile or not."""

    def __init__(self) -> None:
        self._needed: set[bool] = set()

    def was_needed(self) -> bool:
        return in_replayed_tile() in self._needed

    def note_need(self) -> None:
        self._needed.add(in_replayed_tile())
