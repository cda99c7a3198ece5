"""A module that owns frozen layers, such as an attention. Its own code runs, and finds fused parts inside.

So the cache, the masks and all that is particular to a model stay the model's. Nothing is patched: the code
runs as a copy with other globals, on a shallow copy of the module whose layers are fused.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from optlinear.interop.attention import FUNCTION_TABLE, Attend, WrappedTable, has_hub_function
from optlinear.interop.own_code import runs_own_code
from optlinear.interop.reach import Reach, is_library_code, reach_of, with_globals
from optlinear.layers.state import Obstacle
from optlinear.routes.attending import attend_well
from optlinear.routes.parts import trials
from optlinear.routes.parts.gates import LayerUse, recording_twin
from optlinear.routes.parts.inputs import call_obstacle, standing_obstacle
from optlinear.routes.parts.layers import bases_of
from optlinear.routes.parts.rotations import Rotary, rotary_names
from optlinear.routes.parts.sharing import ORIGINAL, Groups
from optlinear.routes.parts.tapes import recorder
from optlinear.routes.twins import sample_like

_TRIAL_SIZES = (2, 3)

_HUB_KERNEL = Obstacle("its rotary embedding is a kernel from the hub")
_NO_COPY = Obstacle("its forward has a wrapper that optlinear cannot see through")
_USERS_CODE = Obstacle("the module that calls it is not written in transformers")


class OwnerCode:
    """The copies of one class's `forward`.

    Attributes:
        plain: With the attention function wrapped. None if no copy can be made.
        rotating: With the rotary embeddings fused as well.
    """

    def __init__(self, cls: Any, reach: Reach) -> None:
        self.reach, self._forward = reach, cls.forward
        self._globals = {} if reach.entry is None else reach.entry.__globals__
        self.patch = None if runs_own_code(cls) else trials.patch_of(cls.__name__)
        self.is_library_code = is_library_code(cls.forward)
        self.has_table = FUNCTION_TABLE in reach.names and FUNCTION_TABLE in self._globals
        home, names = self._globals.get("__name__", ""), rotary_names(reach)
        self.rotaries = {
            name: Rotary(name, self._globals[name], count, home) for name, count in names.items()
        }
        self.plain = self.copy(_on_original)
        self.rotating = self.copy(_on_original, self.rotaries)

    def copy(
        self, wrap: Callable[[Attend], Attend], more: Mapping[str, object] | None = None
    ) -> Callable[..., Any] | None:
        table = {FUNCTION_TABLE: WrappedTable(self._globals[FUNCTION_TABLE], wrap)} if self.has_table else {}
        return with_globals(self._forward, {**table, **(more or {})})

    def is_current(self, cls: type) -> bool:
        reaches = (rotary.reach for rotary in self.rotaries.values())
        return self.reach is reach_of(cls) and all(reach is None or reach.is_current() for reach in reaches)


_codes: dict[type, OwnerCode] = {}


def code_of(module: nn.Module) -> OwnerCode:
    cls = type(module)
    code = _codes.get(cls)
    if code is None or not code.is_current(cls):
        code = _codes[cls] = OwnerCode(cls, reach_of(cls))
    return code


def _on_original(attend: Attend) -> Attend:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        original, own = vars(module).get(ORIGINAL, module), recorder.get()
        if own is None or not is_library_code(attend):
            return attend_well(attend, original, *args, **kwargs)
        return own.outside(1, partial(_attend_steadily, attend, original), *args, **kwargs)

    return call


def _attend_steadily(attend: Attend, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """For a tape, which needs the same layout at each token."""
    attended, *rest = attend_well(attend, module, *args, **kwargs)
    return attended.contiguous(), *rest


def _obstacle(module: nn.Module, code: OwnerCode, x: Tensor | None) -> Obstacle | None:
    if x is not None:
        return call_obstacle(x) or code.patch
    devices = (base.device for base in bases_of(module))
    return standing_obstacle(module, next(devices, None)) or code.patch


def sharing_obstacle(module: nn.Module, x: Tensor | None) -> Obstacle | None:
    """Why its code must run on the module itself. A user's may tell a module from its copy."""
    code = code_of(module)
    return _obstacle(module, code, x) or (None if code.is_library_code else _USERS_CODE)


def rotation_obstacle(module: nn.Module, x: Tensor | None) -> Obstacle | None:
    code = code_of(module)
    found = _obstacle(module, code, x) or (_NO_COPY if code.rotating is None else None)
    for rotary in code.rotaries.values():
        # A call that has matched nothing runs the function itself, so only `report` needs to know of it.
        found = found or rotary.patch or (rotary.failure() if x is None else None)
    return found or (_HUB_KERNEL if has_hub_function(module) else None)


# Which layers share an input


class _Attending(Exception):
    """Ends a trial that has come as far as the attention itself."""


def _stop(*args: object, **kwargs: object) -> NoReturn:
    raise _Attending


def _made_up(value: object, leading: torch.Size, generator: torch.Generator) -> object:
    """A small argument like this one. A mask or a cache becomes None."""
    if isinstance(value, Tensor):
        dims = len(leading)
        # Another sequence, such as an encoder's output, may have any length.
        has_tokens = value.dim() == dims + 1 or (value.dim() == dims and value.shape[-1] == leading[-1])
        shape = *_TRIAL_SIZES[-dims:], *value.shape[dims:]
        return sample_like(value, shape, generator) if has_tokens else None
    if type(value) is tuple:
        return tuple(_made_up(item, leading, generator) for item in value)
    if isinstance(value, Mapping):
        return {}
    return value if isinstance(value, int | float | str) else None


def _strided_ones(x: Tensor, width: int) -> Tensor:
    """A fused layer's output may be some columns of a wider matrix, so the code must be able to take that."""
    return x.new_ones(*x.shape[:-1], width + 8)[..., :width]


def _trial(module: nn.Module, x: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Groups:
    uses = list[LayerUse]()
    twin = recording_twin(module, _strided_ones, uses)
    forward = code_of(module).copy(lambda _: _stop) or type(twin).forward
    small = partial(_made_up, leading=x.shape[:-1][:2], generator=torch.Generator().manual_seed(0))
    with suppress(_Attending), trials.NoChance():
        forward(twin, *map(small, args), **{name: small(value) for name, value in kwargs.items()})
    # Only neighbours, so that dropout's seeds are drawn, and shards gathered, in the model's own order.
    runs = itertools.groupby(uses, lambda use: (id(use.x), use.version))
    groups, names = [tuple(use.name for use in run) for _, run in runs], [use.name for use in uses]
    return tuple(group for group in groups if all(names.count(name) == 1 for name in group))


_findings = trials.Findings[Groups]()


def groups_of(module: nn.Module, x: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Groups:
    """The layers that get the same tensor, in the order of their calls. A wrong guess only wastes work."""
    given = [isinstance(value, Tensor) for value in (*args, *kwargs.values())]
    facts = [type(module).forward, x.dim(), *module._modules, *kwargs, *given]
    if _findings.obstacle(module, facts, partial(_trial, module, x, args, kwargs)) is not None:
        return ()
    return _findings.match(module)
