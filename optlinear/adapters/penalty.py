"""A term that a probabilistic adapter adds to the loss, such as PVeRA's KL."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.interop.transforms import is_in_function
from optlinear.weight.passes import in_backward
from optlinear.weight.tiles import in_replayed_tile


class Call(NamedTuple):
    """The mean of the term over the tokens of one call of a layer."""

    value: Tensor
    tokens: int


@dataclass(eq=False)
class Debt:
    """Holds the gradient of a layer's penalty until reentrant checkpointing runs that layer again.

    An autograd node may hold this. It must not hold the `Penalty`, whose value holds that node in turn.

    Attributes:
        calls: How many calls of the layer have yet to collect it.
        source: Stands for the forward pass that it belongs to.
    """

    per_token: Tensor | None = None
    calls: int = 0
    source: object = None

    def add(self, per_token: Tensor, calls: int, source: object) -> None:
        if self.per_token is not None and self.source is not source:
            raise StateError(
                "The KL of two forward passes cannot go into one backward pass under reentrant "
                "checkpointing. Use use_reentrant=False."
            )
        self.per_token = per_token if self.per_token is None else self.per_token + per_token
        self.calls, self.source = calls, source


class _Owed(torch.autograd.Function):
    """Returns zero. In backward it passes the stored gradient `owed` to `value`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, owed: Tensor) -> Tensor:
        # Not `save_for_backward`: a tile that is run again skips this node, and must save the same tensors as
        # before.
        ctx.owed = owed
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.owed, None


class Penalty:
    """One layer's penalty. The training loss gains `weight` times its value.

    Attributes:
        calls: Those of the last forward pass. A layer that is shared has several.
        opener: While a pass runs, the `id` of the module that it began with.
        is_tracked: False if that pass was run with gradients off, so that none is expected.
        anchor: Under reentrant checkpointing, a scalar that depends on that pass's output.
    """

    def __init__(self, weight: float) -> None:
        self.weight, self.debt = weight, Debt()
        self.calls: tuple[Call, ...] = ()
        self.opener: int | None = None
        self.is_tracked = False
        self.anchor: weakref.ref[Tensor] | None = None

    def is_replayed(self) -> bool:
        """Whether checkpointing is running the layer a second time."""
        return self.debt.per_token is not None if torch.compiler.is_compiling() else in_backward()

    def begin(self, opener: int | None) -> None:
        self.calls, self.opener, self.anchor, self.debt.per_token = (), opener, None, None
        self.is_tracked = torch.is_grad_enabled() or is_in_function()

    def record(self, output: Tensor, call: Call) -> Tensor:
        """Note a call of the layer. The layer must return the result in place of its `output`."""
        debt = self.debt
        if not self.is_replayed():
            if self.opener is None:
                self.begin(None)
            self.calls = (*self.calls, call)
        elif debt.per_token is not None and not in_replayed_tile():
            output = output + _Owed.apply(call.value, debt.per_token.to(output.device) * call.tokens)
            debt.calls -= 1
            debt.per_token = debt.per_token if debt.calls else None
        return output

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Penalty, (self.weight,)


def dropped(weight: float) -> StateError:
    return StateError(
        f"kl_weight={weight}, but the KL is not part of this loss. It is added to the model's own loss and "
        "to SFTTrainer's. To any other loss add `weight * pvera_kl(model)` yourself, or set kl_weight=0."
    )
