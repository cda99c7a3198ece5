"""What a call of `generate` keeps from step to step, so that a token costs few lines of Python."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from optlinear.basics.scoped import scoped
from optlinear.layers.call_adapters import rows_differ
from optlinear.layers.linear import OptimizedLinear
from optlinear.routes.parts.snapshots import Snapshot


class Generation:
    """The `forward` that was chosen for each module, and for which kind of call.

    Attributes:
        replays: What each block has recorded.
    """

    def __init__(self, modules: frozenset[nn.Module]) -> None:
        self.modules = modules
        self.replays: dict[nn.Module, object] = {}
        self._chosen: dict[nn.Module, tuple[object, Snapshot, Callable[..., Any]]] = {}

    def recall(self, module: nn.Module, kind: object) -> Callable[..., Any] | None:
        chosen = self._chosen.get(module)
        if chosen is None or chosen[0] != kind or not chosen[1].is_current():
            return None
        return chosen[2]

    def keep(self, module: nn.Module, kind: object, forward: Callable[..., Any]) -> Callable[..., Any]:
        self._chosen[module] = kind, Snapshot(module), forward
        return forward


_generation: ContextVar[Generation | None] = ContextVar("optlinear_generation", default=None)


def generation_of(module: nn.Module) -> Generation | None:
    """None unless this is a step of `generate`, on a quantized model that has this module."""
    generation = _generation.get()
    if generation is None or module not in generation.modules or torch.is_grad_enabled():
        return None
    return generation


@contextmanager
def generating(model: nn.Module) -> Iterator[None]:
    modules = frozenset(model.modules())
    bases = (module.base for module in modules if isinstance(module, OptimizedLinear))
    is_quantized = any(base is not None and not base.format.is_dense for base in bases)
    with scoped(_generation, Generation(modules) if is_quantized and not rows_differ() else None):
        yield


def apart_from_generation() -> AbstractContextManager[None]:
    """For a call with other adapters, as a logits processor may make. It cannot use what was kept."""
    return scoped(_generation, None)
