"""A block's `forward` in `generate` on a CPU. After its first lone token, it plays the tape of that."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optlinear.basics.scoped import scoped
from optlinear.interop.attention import WatchedCache, cache_among
from optlinear.interop.own_code import has_global_hooks
from optlinear.interop.reach import is_library_code, reach_of
from optlinear.routes.parts.generation import generation_of
from optlinear.routes.parts.inputs import is_recorded
from optlinear.routes.parts.layers import base_of
from optlinear.routes.parts.snapshots import Snapshot
from optlinear.routes.parts.steps import layout_of
from optlinear.routes.parts.tapes import Recorder, Tape, recorder
from optlinear.routes.untouched import class_forward, touched

_SCALARS = (type(None), bool, int, float, str)


class _Replay(NamedTuple):
    """A tape, or None if the block cannot have one, and the calls for which that holds."""

    tape: Tape | None
    kind: object
    layouts: list[object]
    snapshot: Snapshot


def block_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    generation = None if torch.compiler.is_compiling() else generation_of(block)
    x = args[0] if args else None
    if generation is None or type(x) is not Tensor or x.shape[1:-1] != (1,) or not x.is_cpu:
        return type(block).forward(block, *args, **kwargs)
    if is_recorded() or has_global_hooks():
        return class_forward(block, *args, **kwargs)
    inputs = _leaves(args, kwargs)
    kinds = [value if isinstance(value, _SCALARS) else type(value) for value in inputs]
    kind = tuple(kwargs), kinds, torch._C._is_any_autocast_enabled()
    replay = generation.replays.get(block)
    if not isinstance(replay, _Replay) or replay.kind != kind:
        output, generation.replays[block] = _record(block, args, kwargs, kind)
        return output
    tape = replay.tape
    if tape is None:
        return class_forward(block, *args, **kwargs)
    if replay.snapshot.is_current() and _layouts(tape, inputs) == replay.layouts:
        return tape.play(inputs)
    # Its parts choose again in this step, and the next is recorded.
    del generation.replays[block]
    return class_forward(block, *args, **kwargs)


def _leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, with each tuple's length and items in its place."""
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        leaves += (len(value), *value) if type(value) is tuple else (value,)
    return leaves


def _layouts(tape: Tape, inputs: Sequence[Any]) -> list[object]:
    return [layout_of(inputs[slot]) for slot in tape.fixed]


def _record(block: nn.Module, args: Any, kwargs: dict[str, Any], kind: object) -> tuple[Any, _Replay]:
    inputs, name = _leaves(args, kwargs), cache_among(kwargs)
    snapshot = Snapshot(block)
    objects = [value for value in inputs if not isinstance(value, _SCALARS)]
    are_apart = len(set(map(id, objects))) == len(objects)
    others = [value for value in objects if type(value) is not Tensor]
    # Any other object could be read or filled with no trace.
    if name is None or len(others) != 1 or not are_apart or not _is_plain_block(block):
        return class_forward(block, *args, **kwargs), _Replay(None, kind, [], snapshot)
    own = Recorder(inputs, snapshot.tensors)
    cache = WatchedCache(kwargs[name], partial(own.outside, 0), own.spoil)
    with scoped(recorder, own), own:
        output = class_forward(block, *args, **kwargs | {name: cache})
    tape = own.tape(output) if snapshot.is_current() else None
    return output, _Replay(tape, kind, [] if tape is None else _layouts(tape, inputs), snapshot)


def _is_plain_block(block: nn.Module) -> bool:
    """Whether a tape would skip no hook, and only the libraries' code. A fused layer has been looked at."""
    modules = [block]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None and not base_of(child)]
    if touched(list(block.modules())[1:]) is not None:
        return False
    reaches = map(reach_of, {*map(type, modules)})
    return all(reach.patch is None and is_library_code(reach.entry) for reach in reaches)
