"""Adapters that one call uses in place of the active ones. Other threads and other models do not see them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from optlinear.basics.scoped import scoped
from optlinear.errors import UnsupportedError
from optlinear.interop.checkpoints import running_checkpoint
from optlinear.interop.transforms import is_in_function

# What to do where a batch's rows cannot be told apart.
ONE_AT_A_TIME = "Give all rows of a call the same adapter."


@dataclass(frozen=True, eq=False)
class CallAdapters:
    """What a call has asked of one model.

    Attributes:
        paths: The path of each of the model's hosts, by its `adapters`, which a shallow copy has too.
        names: Those that the rows have. A name that no adapter has stands for the base.
        has_backward: Whether a backward pass may follow, when the call is over.
    """

    paths: Mapping[nn.ModuleDict, str]
    names: tuple[str, ...]
    has_backward: bool

    def only(self, name: str) -> "CallAdapters":
        return CallAdapters(self.paths, (name,), self.has_backward)


_current: ContextVar[CallAdapters | None] = ContextVar("optlinear_call_adapters", default=None)
# Those of all threads. `torch.compile` cannot read a context variable, but it does watch this list.
running: list[CallAdapters] = []


@contextmanager
def using(chosen: CallAdapters) -> Iterator[None]:
    running.append(chosen)
    try:
        with scoped(_current, chosen):
            yield
    finally:
        running.remove(chosen)


def rows_differ() -> bool:
    chosen = _current.get()
    return chosen is not None and len(chosen.names) > 1


@torch.compiler.disable
def names_for_call(adapters: nn.ModuleDict, otherwise: tuple[str, ...]) -> tuple[str, ...]:
    """Those of one host's `adapters` that some row has asked for."""
    chosen = _current.get()
    if chosen is None or adapters not in chosen.paths:
        return otherwise
    if chosen.has_backward and (running_checkpoint() is not None or is_in_function()):
        raise UnsupportedError(
            f"{chosen.paths[adapters]} is checkpointed, and backward would run it again without "
            "adapter_names=. Make the call under torch.no_grad(), or use set_adapter."
        )
    return tuple(name for name in chosen.names if name in adapters)


@torch.compiler.disable
def require_rows_alike(adapters: nn.ModuleDict) -> None:
    """One host's adapters are about to act on all of an input, so they must be those of all its rows."""
    chosen = _current.get()
    if chosen is not None and len(chosen.names) > 1 and names_for_call(adapters, ()):
        raise UnsupportedError(
            f"adapter_names= cannot choose by row in {chosen.paths[adapters]}, since the model uses that "
            f"weight without calling its module. {ONE_AT_A_TIME}"
        )
