"""Recording what a block does for one token, and doing that again without its Python.

A tape holds calls of fused steps, of the cache and of attention, and the views and sums between them. Code
that does anything else, or looks at anything that can differ at the next token, spoils the recording.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from optlinear.routes.parts.trials import name_of

_VIEWS = {"view", "reshape", "transpose", "contiguous", "getitem", "chunk", "split", "unsqueeze", "to"}
_OPERATIONS = {*_VIEWS, "add", "sub", "mul", "sigmoid", "cat"}
_FACTS = {"shape", "size", "dim", "ndim", "numel", "stride", "dtype", "device", "is_cpu", "grad_fn"}
_CONSTANTS = (type(None), bool, int, float, str, slice, type(...), torch.dtype)


class _Call(NamedTuple):
    """`read` takes the slots, and gives the arguments. The last of those go by `names`."""

    function: Callable[..., Any]
    read: Callable[[list[Any]], Sequence[Any]]
    names: tuple[str, ...]
    target: int | slice


class Tape(NamedTuple):
    """The slots hold the inputs first, and then constants and results.

    Attributes:
        fixed: The inputs whose shapes, strides and dtypes must be as they were.
    """

    slots: list[Any]
    calls: list[_Call]
    output: int
    fixed: list[int]

    def play(self, inputs: Sequence[object]) -> Any:
        slots = self.slots.copy()
        slots[: len(inputs)] = inputs
        for function, read, names, target in self.calls:
            values = read(slots)
            if names:
                count = len(values) - len(names)
                slots[target] = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
            else:
                slots[target] = function(*values)
        return slots[self.output]


class Recorder(TorchFunctionMode):
    """Inside it a block runs as usual, and is recorded.

    Args:
        constants: Tensors that will be the same objects when the tape is played.
    """

    def __init__(self, inputs: Sequence[object], constants: Iterable[Tensor]) -> None:
        self.is_spoiled = False
        self._slots: list[Any] = [None] * len(inputs)
        self._calls: list[_Call] = []
        self._inputs, self._fixed = len(inputs), set[int]()
        # By `id`. `_held` keeps each object, so that no other gets the same.
        self._places = {id(x): slot for slot, x in enumerate(inputs) if not isinstance(x, _CONSTANTS)}
        self._constants, self._held = {id(x) for x in constants}, [*inputs]
        # The results that steps have made, each by its memory, and the views of those.
        self._fresh: dict[tuple[int, torch.dtype], int] = {}
        self._views: dict[int, int] = {}
        # Results whose shapes may differ from token to token.
        self._varying: set[int] = set()

    def spoil(self) -> None:
        self.is_spoiled = True

    def tape(self, output: object) -> Tape | None:
        slot = self._slot_of(output)
        return None if self.is_spoiled else Tape(self._slots, self._calls, slot, sorted(self._fixed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), name_of(func)
        known = [x for x in tree_leaves((args, kwargs)) if id(x) in self._places or id(x) in self._views]
        if not known or (name == "dropout" and result is args[0]):
            return result
        self._fix(known)
        if name in _FACTS:
            return result
        is_in_place = "out" in kwargs or (name not in _VIEWS and result is args[0])
        if name not in _OPERATIONS or is_in_place or (name in _VIEWS and len(known) > 1):
            self.is_spoiled = True
        elif result is not args[0] and not self._note_views(result):
            self._note(func, args, kwargs, result)
        return result

    def step(self, step: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        """Run and record a fused step. Its results are new, and always of the same layout."""
        with torch._C.DisableTorchFunction():
            results = step(*inputs)
            self._fix(inputs)
            self._note(step, inputs, {}, results)
            self._fresh |= {_memory_of(y): self._places[id(y)] for y in results}
        return results

    def outside(self, steady: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run and record a call that takes any tensors. Its first `steady` results keep their layout."""
        with torch._C.DisableTorchFunction():
            results = function(*args, **kwargs)
            if type(results) is not tuple:
                self.is_spoiled = True
                return results
            self._note(function, args, kwargs, results)
        self._varying |= {id(y) for y in results[steady:] if isinstance(y, Tensor)}
        return results

    def _fix(self, tensors: Iterable[object]) -> None:
        """Note that the code depends on these tensors' layouts."""
        for x in tensors:
            self.is_spoiled |= id(x) in self._varying
            if self._places.get(id(x), self._inputs) < self._inputs:
                self._fixed.add(self._places[id(x)])

    def _note_views(self, result: Any) -> bool:
        """A view of a step's result is made only when a call needs it, and then in one go."""
        views = list(result) if isinstance(result, tuple) else [result]
        roots = [self._fresh.get(_memory_of(view)) for view in views]
        if None in roots:
            return False
        self._views |= {id(view): root for view, root in zip(views, roots, strict=True) if root is not None}
        self._held += views
        return True

    def _note(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
        places = [self._slot_of(value) for value in (*args, *kwargs.values())]
        read = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
        first, is_many = len(self._slots), isinstance(result, tuple | list)
        results = list(result) if is_many else [result]
        self._calls.append(
            _Call(function, read, tuple(kwargs), slice(first, first + len(results)) if is_many else first)
        )
        self._slots += [None] * len(results)
        self._places |= {id(y): slot for slot, y in enumerate(results, first) if isinstance(y, Tensor)}
        self._held += results
        return first

    def _slot_of(self, value: Any) -> int:
        if id(value) in self._places:
            return self._places[id(value)]
        if id(value) in self._views:
            layout = {"size": value.shape, "stride": value.stride(), "storage_offset": value.storage_offset()}
            root = _Slot(self._views[id(value)])
            return self._note(partial(Tensor.as_strided, **layout), [root], {}, value)
        if isinstance(value, _Slot):
            return value.number
        if type(value) in (tuple, list, dict) and len(value):
            return self._note(*_builder(value), {}, None)
        is_empty = type(value) in (tuple, dict) or isinstance(value, torch.Size)
        self.is_spoiled |= not (isinstance(value, _CONSTANTS) or is_empty or id(value) in self._constants)
        self._slots.append(value)
        return len(self._slots) - 1


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number


def _memory_of(x: Tensor) -> tuple[int, torch.dtype]:
    return x.untyped_storage().data_ptr(), x.dtype


def _builder(container: Any) -> tuple[Callable[..., Any], list[Any]]:
    """A function that makes such a container, and its items."""
    kind, keys = type(container), list(container)
    if kind is dict:
        return lambda *values: dict(zip(keys, values, strict=True)), list(container.values())
    return lambda *values: kind(values), keys


recorder: ContextVar[Recorder | None] = ContextVar("optlinear_recorder", default=None)
