"""Leaving a layer's adapters out of its `.weight`, for the one reader that must not get them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

_bare: ContextVar[nn.Module | None] = ContextVar("optlinear_bare", default=None)


@contextmanager
def showing_base(layer: nn.Module) -> Iterator[None]:
    """For the `forward` of a subclass of `nn.Linear`, to whose result the adapters are added afterwards."""
    token = _bare.set(layer)
    try:
        yield
    finally:
        _bare.reset(token)


def shows_base(layer: nn.Module) -> bool:
    return _bare.get() is layer
