"""Whether calling a module only runs its class's `forward`. Only then may a route skip or split its calls."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from optlinear.interop.checkpoints import is_idle_recorder
from optlinear.interop.own_code import has_global_hooks, runs_own_code
from optlinear.layers.host import WeaklyBound
from optlinear.layers.state import Obstacle

GLOBAL_HOOK = Obstacle("there is a hook on all modules", "Remove it")


class StandIn(WeaklyBound):
    """A `forward` of ours that computes what the class's own does."""


def class_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone else has set a `forward` on this very module. It may be that of another module."""
    forward = module.__dict__.get("forward")
    if isinstance(forward, StandIn):
        owner = forward.module()
        # A shallow copy has the tables and the `forward` of its original.
        return owner is not None and owner.__dict__["_modules"] is not module.__dict__["_modules"]
    if isinstance(forward, MethodType):
        return forward.__self__ is not module or forward.__func__ is not type(module).forward
    return forward is not None


def touched(modules: Iterable[nn.Module]) -> Obstacle | None:
    """The first hook or `forward` that a call of one of these modules would run."""
    # This runs for each block and generated token, so it reads the modules' own tables.
    for module in modules:
        own = module.__dict__
        has_hook = own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
        after = own["_forward_hooks"]
        if has_hook or (after and not all(map(is_idle_recorder, after.values()))):
            return Obstacle(f"its {type(module).__name__} has a hook", "Remove that")
        if "_compiled_call_impl" in own:
            return Obstacle(f"its {type(module).__name__} is compiled")
        if "forward" in own and has_own_forward(module):
            return Obstacle(f"its {type(module).__name__} has a forward of its own", "Remove that")
    return GLOBAL_HOOK if has_global_hooks() else None


def patched(classes: Iterable[type]) -> Obstacle | None:
    """The first of these classes whose code has been replaced."""
    for cls in classes:
        if not runs_own_code(cls):
            return Obstacle(f"the code of {cls.__name__} has been patched", "Leave that patch out")
    return None
