"""Recognising the function that applies a rotary embedding, and standing in for it."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.interop.own_code import innermost, is_written_in
from optlinear.interop.reach import Reach, globals_read, is_library_code, reach_of
from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Pairing, Rotation, Step
from optlinear.layers.state import Obstacle
from optlinear.routes.parts import nodes, trials
from optlinear.routes.parts.inputs import is_plain
from optlinear.routes.parts.steps import layout_of
from optlinear.routes.parts.tapes import recorder

_ODD_CALL = Obstacle("its rotary embedding is given other tensors than heads and their angles")
# A sample's sizes all differ, so that a wrong axis shows.
_BATCH, _TOKENS, _HEADS = 2, 3, (5, 7)
_OPTION_TYPES = {int, bool, type(None)}
# Each length of prompt has a step of its own.
_MOST_STEPS = 16


class _Match(NamedTuple):
    """`dtype` is that of the results. Without `is_tuple` there is one, and it comes alone."""

    spec: Rotation
    heads_first: bool
    dtype: torch.dtype
    is_tuple: bool


def rotary_names(reach: Reach) -> dict[str, int]:
    """The globals in a `forward` that take one or two tensors, `cos` and `sin`, each with that number."""
    found = {}
    for name in () if reach.entry is None else globals_read(reach.entry):
        function = innermost(reach.entry.__globals__.get(name))  # type: ignore[union-attr]
        parameters = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
        for count in (1, 2):
            if parameters[count : count + 2] == ["cos", "sin"]:
                found[name] = count
    return found


class Rotary:
    """Stands in for such a function, wherever its calls have matched a variant.

    Attributes:
        patch: An obstacle that was there when this was made.
    """

    def __init__(self, name: str, function: Callable[..., Any], count: int, home: str) -> None:
        self._function, self._count = function, count
        self._matches: dict[tuple[object, ...], _Match | Obstacle] = {}
        self._steps: dict[object, tuple[Step, bool]] = {}
        is_own = is_written_in(function, home) or is_library_code(function)
        self.reach = reach_of(function) if is_own else None
        patch = name if self.reach is None else self.reach.patch
        self.patch = None if patch is None else trials.patch_of(patch)

    def failure(self) -> Obstacle | None:
        """Why it has been of no use, if it has been called and has never matched."""
        found = list(self._matches.values())
        return found[0] if found and all(isinstance(own, Obstacle) for own in found) else None  # type: ignore[return-value]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        count = self._count
        given, rest = args[: count + 2], args[count + 2 :]
        own = recorder.get()
        with torch._C.DisableTorchFunction():
            known = None if torch.is_grad_enabled() else self._step_for(given, rest, kwargs)
        if known is not None:
            step, is_tuple = known
            results = step(*given) if own is None else own.step(step, *given)
            return tuple(results) if is_tuple else results[0]
        if own is not None:
            own.spoil()
        found = self._fitted(given, rest, kwargs)
        if found is None:
            return self._function(*args, **kwargs)
        match, tensors = found
        results = nodes.rotate(tensors, given[count], given[count + 1], match.spec, match.dtype)
        if match.heads_first:
            results = [y.transpose(1, 2) for y in results]
        return tuple(results) if match.is_tuple else results[0]

    def _fitted(
        self, given: Sequence[Any], rest: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[_Match, Sequence[Tensor]] | None:
        """The variant, and the tensors as `[batch, tokens, heads, width]`, if the kernels can take them."""
        tensors, angles = given[: self._count], given[self._count :]
        match = self._match(tensors, angles, rest, kwargs)
        if match is None:
            return None
        if match.heads_first:
            tensors = [x.transpose(1, 2) for x in tensors]
        return (match, tensors) if _fit(tensors, angles[0]) else None

    def _step_for(
        self, given: Sequence[Any], rest: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Step, bool] | None:
        """With whether the function gives a tuple."""
        key = _key_of(given, rest, kwargs)
        known = self._steps.get(key)
        found = self._fitted(given, rest, kwargs) if key and known is None and given[0].is_cpu else None
        if found is None:
            return known
        (match, tensors), (cos, sin) = found, given[self._count :]
        if not (cos.is_contiguous() and sin.is_contiguous() and all(x.stride(3) == 1 for x in tensors)):
            return None
        step = parts_for(cos.device).rotation_step(tensors, cos, match.spec, match.dtype, match.heads_first)
        if step is None:
            return None
        if len(self._steps) >= _MOST_STEPS:
            self._steps = {}
        self._steps[key] = step, match.is_tuple
        return step, match.is_tuple

    def _match(
        self, tensors: Sequence[Any], angles: Sequence[Any], rest: Sequence[Any], kwargs: dict[str, Any]
    ) -> _Match | None:
        options = (*rest, *kwargs.values())
        if not _are_heads(tensors, angles) or not _OPTION_TYPES.issuperset(map(type, options)):
            self._matches[()] = _ODD_CALL
            return None
        x, cos = tensors[0], angles[0]
        key = x.shape[3], x.dtype, cos.shape[2], cos.dtype, *options, *kwargs
        match = self._matches.get(key)
        if match is None:
            match = self._matches[key] = trials.tried(partial(self._trial, x, cos, rest, kwargs))
        return None if isinstance(match, Obstacle) else match

    def _trial(self, x: Tensor, like: Tensor, rest: Sequence[Any], kwargs: dict[str, Any]) -> _Match:
        generator = torch.Generator().manual_seed(0)
        tensors = [trials.normal(generator, _BATCH, _TOKENS, n, x.shape[3]) for n in _HEADS[: self._count]]
        cos, sin = trials.normal(generator, 2, _BATCH, _TOKENS, like.shape[2])

        def run(heads_first: bool, dtype: torch.dtype, angle_dtype: torch.dtype) -> tuple[list[Tensor], bool]:
            turn = partial(torch.transpose, dim0=1, dim1=1 + heads_first)
            given = [*(turn(own.to(dtype)) for own in tensors), cos.to(angle_dtype), sin.to(angle_dtype)]
            # It must read the width of a head, so sizes cannot be forbidden.
            with trials.PlainArithmetic(reads_sizes=True):
                y = self._function(*given, *rest, **kwargs)
            if any(own._version for own in given):
                raise trials.NoMatch
            return [turn(own) for own in (y if type(y) is tuple else [y])], type(y) is tuple

        try:
            heads_first, (results, is_tuple) = True, run(True, torch.float32, torch.float32)
        except RuntimeError:
            heads_first, (results, is_tuple) = False, run(False, torch.float32, torch.float32)
        spec = _find_variant(tensors, cos, sin, results)
        (dtype,) = {y.dtype for y in run(heads_first, x.dtype, like.dtype)[0]}
        return _Match(spec, heads_first, dtype, is_tuple)


def _key_of(tensors: Sequence[Any], rest: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Equal for calls that one step serves. None if the arguments are of other kinds."""
    options = (*rest, *kwargs.values())
    if {*map(type, tensors)} != {Tensor} or not _OPTION_TYPES.issuperset(map(type, options)):
        return None
    return *map(layout_of, tensors), *options, *kwargs, torch.get_num_threads()


def _are_heads(tensors: Sequence[Any], angles: Sequence[Any]) -> bool:
    if len(angles) != 2 or not all(map(is_plain, (*tensors, *angles))):
        return False
    x, other, (cos, sin) = tensors[0], tensors[-1], angles
    if x.dim() != 4 or other.dim() != 4 or cos.dim() != 3 or cos.requires_grad or sin.requires_grad:
        return False
    are_alike = x.dtype == other.dtype and cos.dtype == sin.dtype and cos.shape == sin.shape
    return are_alike and x.device == other.device == cos.device == sin.device


def _fit(tensors: Sequence[Tensor], cos: Tensor) -> bool:
    """For tensors `[batch, tokens, heads, width]`."""
    shape, other, angles = tensors[0].shape, tensors[-1].shape, cos.shape
    are_alike = shape[0] == other[0] and shape[1] == other[1] and shape[3] == other[3]
    return are_alike and angles[1] == shape[1] and angles[0] in (1, shape[0])


def _find_variant(tensors: Sequence[Tensor], cos: Tensor, sin: Tensor, results: Sequence[Tensor]) -> Rotation:
    width, columns = tensors[0].shape[3], cos.shape[2]
    for pairs in (columns // 2, columns):
        places = Pairing(1, pairs), Pairing(2, 1)
        tables = [*places, Pairing(1, 0)] if 2 * pairs <= columns else [Pairing(1, 0)]
        for layout in itertools.product(places, places, tables) if 0 < 2 * pairs <= width else ():
            spec = Rotation(pairs, *layout)
            expected = Parts().rotate(tensors, cos, sin, spec, torch.float32, False)
            if len(results) == len(expected) and all(map(trials.agrees, results, expected)):
                return spec
    raise trials.NoMatch
