"""Leaving a layer's adapters out of its `.weight`, for the one reader that must not get them."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import nn

from optlinear.basics.scoped import scoped

_bare: ContextVar[nn.Module | None] = ContextVar("optlinear_bare", default=None)


def showing_base(layer: nn.Module) -> AbstractContextManager[None]:
    """For the `forward` of a subclass of `nn.Linear`, to whose result the adapters are added afterwards."""
    return scoped(_bare, layer)


def shows_base(layer: nn.Module) -> bool:
    return _bare.get() is layer
