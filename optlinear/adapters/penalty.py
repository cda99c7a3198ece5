"""A term that a probabilistic adapter adds to the loss, such as PVeRA's KL."""

import weakref
from dataclasses import dataclass

from torch import Tensor

from optlinear.errors import StateError


@dataclass(eq=False)
class Debt:
    """A penalty's gradient, which waits here until reentrant checkpointing runs the layer again.

    An autograd node may hold this. It must not hold the `Penalty`, whose value holds that node in turn.
    """

    weight: float
    owed: Tensor | None = None
    owed_by: int = 0

    def collect(self, direct: Tensor | None, training: bool) -> Tensor | None:
        """For the layer's backward: the penalty's whole gradient, given the part that autograd brought."""
        owed, self.owed = self.owed, None
        if direct is None and owed is None and training and self.weight > 0:
            raise StateError(
                f"kl_weight={self.weight}, but the KL is not part of this loss. It is added to the "
                "model's own loss and to SFTTrainer's. To any other loss add `weight * pvera_kl(model)` "
                "yourself, or set kl_weight=0."
            )
        return owed if direct is None else direct if owed is None else direct + owed


class Penalty:
    """One layer's term, of which `weight` times is added to the training loss.

    Attributes:
        value: The term in the last forward pass.
        anchor: Under reentrant checkpointing, a scalar that depends on that pass's output.
    """

    def __init__(self, weight: float) -> None:
        self.weight, self.debt = weight, Debt(weight)
        self.value: Tensor | None = None
        self.anchor: weakref.ref[Tensor] | None = None

    def forget(self) -> None:
        self.value = self.anchor = self.debt.owed = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Penalty, (self.weight,)
