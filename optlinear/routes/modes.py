"""Recomputing a module in the mode of its forward pass, even if `eval()` has been called since."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


class Modes:
    """Which of these modules are in training mode now."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self._modes = [(part, part.training) for part in parts]

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = [(part, mode) for part, mode in self._modes if part.training != mode]
        for part, mode in changed:
            part.training = mode
        try:
            yield
        finally:
            for part, mode in changed:
                part.training = not mode
