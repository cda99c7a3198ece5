"""Noticing that a head's table was written to after a forward pass, whose logits are yet to be computed."""

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.weight.sliced import SlicedWeight


def _state(table: Tensor | SlicedWeight) -> object:
    if isinstance(table, SlicedWeight):
        return [(weight, weight.version, weight.dtype) for _, weight in table.slices]
    return None if table.is_inference() else table._version


def _column_bytes(table: Tensor) -> Tensor:
    return table.view(torch.uint8)[:, : table.element_size()]


class HeadStamp:
    """A table as it was in one forward pass.

    Args:
        keeps_sample: Also keep one value of each row. torch does not count a write through `.data`.
    """

    def __init__(self, table: Tensor | SlicedWeight, keeps_sample: bool) -> None:
        self._table, self._state = table, _state(table)
        self._sample = None
        if keeps_sample and isinstance(table, Tensor) and not table.is_meta:
            self._sample = _column_bytes(table).clone()

    def check_version(self) -> None:
        """Raise if the table has been written to. The host does not wait for a GPU."""
        if _state(self._table) != self._state:
            raise _changed()

    def check_values(self) -> None:
        """`check_version`, and compare the sample too."""
        self.check_version()
        if self._sample is not None and isinstance(self._table, Tensor):
            if not torch.equal(self._sample, _column_bytes(self._table)):
                raise _changed()


def _changed() -> StateError:
    return StateError(
        "The head's weight has been changed since this forward pass, whose logits and their gradient are "
        "computed only when they are needed. Read `output.logits.detach()` or call backward() before "
        "changing the head, or run the model again."
    )
