"""Running a module on each adapter's rows in turn. A packed layer multiplies by its base only once."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from optlinear.basics.scoped import scoped
from optlinear.errors import UnsupportedError
from optlinear.layers.call_adapters import ONE_AT_A_TIME, CallAdapters, using
from optlinear.layers.linear import OptimizedLinear
from optlinear.model.mixed.places import SplitPoint
from optlinear.model.mixed.rows import RowGroups
from optlinear.routes.untouched import class_forward

BASE = "__base__"


@dataclass(frozen=True)
class MixedBatch:
    """One call's rows, and what a module's input must look like for them to be found in it.

    Attributes:
        lengths: The sizes that the batch's dimension may have. Beams multiply it.
        token_counts: The sizes that an input may have once its tokens are flattened. None if they change
            from step to step.
        has_even_media: Whether each row has as many images, or as much sound, as any other.
    """

    chosen: CallAdapters
    groups: RowGroups
    places: Mapping[nn.Module, SplitPoint]
    lengths: frozenset[int]
    token_counts: frozenset[int] | None
    has_even_media: bool

    def shows_rows(self, place: SplitPoint, x: Tensor) -> bool:
        if not x.dim() or place.is_position_table:
            return False
        is_flat = x.dim() <= (2 if x.is_floating_point() else 1)
        if place.sees_media:
            return self.has_even_media and len(x) in self.lengths and not is_flat
        if len(x) in self.lengths or not is_flat:
            return len(x) in self.lengths
        return len(x) % self.groups.count == 0 if self.token_counts is None else len(x) in self.token_counts


_batch: ContextVar[MixedBatch | None] = ContextVar("optlinear_mixed_batch", default=None)


def _lost(place: SplitPoint, why: str) -> UnsupportedError:
    advice = ONE_AT_A_TIME
    if place.sees_media:
        advice += " Adapters that were made with finetune_vision_layers=False can be mixed."
    return UnsupportedError(f"adapter_names= cannot choose by row in {place.path}: {why}. {advice}")


def _add_terms(batch: MixedBatch, layer: OptimizedLinear, x: Tensor) -> Tensor:
    with using(batch.chosen.only(BASE)):
        y, bias = class_forward(layer, x), layer.bias
    groups, parts = batch.groups, []
    for name, own_x, own_y in zip(groups.names, groups.split(x), groups.split(y), strict=True):
        has_term = name in layer.adapters
        parts.append(layer.adapters[name](own_x, layer.base, bias, own_y) if has_term else own_y)
    return groups.join(parts)


def _in_turns(
    batch: MixedBatch, place: SplitPoint, forward: Callable[..., Any], call: object, length: int
) -> Any:
    """`call` has the arguments and the keywords. Each tensor in it must have `length` entries."""
    groups, (given, layout) = batch.groups, tree_flatten(call)
    columns: list[list[Any]] = []
    for value in given:
        if isinstance(value, Tensor) and value.shape[:1] == (length,):
            columns.append(groups.split(value))
        elif isinstance(value, int | float | str | None):
            columns.append([value] * len(groups.names))
        else:
            raise _lost(place, f"it is given a {type(value).__name__} that cannot be split by row")
    outputs = []
    for name, *values in zip(groups.names, *columns, strict=True):
        args, kwargs = tree_unflatten(values, layout)
        with using(batch.chosen.only(name)):
            results, shape = tree_flatten(forward(*args, **kwargs))
        outputs.append(results)
    joined = []
    for parts in zip(*outputs, strict=True):
        if parts[0] is not None and not (isinstance(parts[0], Tensor) and groups.can_join(parts)):
            raise _lost(place, "it returns something that has no part for each row")
        joined.append(None if parts[0] is None else groups.join(parts))
    return tree_unflatten(joined, shape)


class _Splitter:
    """A module's `forward` while any thread runs a mixed batch. For other calls it is the one from before.

    Since it is a `forward` of the module's own, no route skips it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.before, self.users = module, vars(module).get("forward"), 0

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, batch = self.module, _batch.get()
        forward = self.before or partial(class_forward, module)
        if batch is None or module not in batch.places:
            return forward(*args, **kwargs)
        place = batch.places[module]
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if x is None or not batch.shows_rows(place, x):
            shape = "" if x is None else f", of shape {tuple(x.shape)},"
            raise _lost(place, f"its input{shape} does not show what belongs to each row")
        with scoped(_batch, None):
            if isinstance(module, OptimizedLinear) and self.before is None and not module.added_children():
                return _add_terms(batch, module, x)
            return _in_turns(batch, place, forward, (args, kwargs), len(x))


_lock = threading.Lock()


def _hold(module: nn.Module) -> _Splitter:
    splitter = vars(module).get("forward")
    if not isinstance(splitter, _Splitter):
        splitter = vars(module)["forward"] = _Splitter(module)
    splitter.users += 1
    return splitter


def _release(splitter: _Splitter) -> None:
    splitter.users -= 1
    own = vars(splitter.module)
    if splitter.users or own.get("forward") is not splitter:
        return
    if splitter.before is None:
        del own["forward"]
    else:
        own["forward"] = splitter.before


@contextmanager
def splitting(batch: MixedBatch | None) -> Iterator[None]:
    """Inside the block this thread's calls are split. With None they are not, whatever holds outside."""
    held = []
    try:
        with _lock:
            for module in () if batch is None else batch.places:
                held.append(_hold(module))
        with scoped(_batch, batch):
            yield
    finally:
        with _lock:
            for splitter in held:
                _release(splitter)


def current_batch() -> MixedBatch | None:
    return _batch.get()
