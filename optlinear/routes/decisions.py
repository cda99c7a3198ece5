"""Asking whether a module takes a route: once in a forward pass, with the same answer in recomputation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from torch import nn

from optlinear.layers.state import Obstacle, find_marks, marks_of
from optlinear.weight.pass_log import recall

Call = TypeVar("Call")


class CallObstacle(Obstacle):
    """One that lies in a call, such as its number of tokens, and cannot be seen in the module."""


@dataclass(frozen=True, eq=False)
class Route(Generic[Call]):
    """A cheaper way to what a module computes.

    Attributes:
        when: The work that it serves.
        candidates: The modules of a model that it is for.
        obstacle: The first reason against it, or None. Without a call, it looks at the module alone.
    """

    name: str
    when: str
    candidates: Callable[[nn.Module], Iterable[nn.Module]]
    obstacle: Callable[[nn.Module, Call | None], Obstacle | None]


class Verdict(NamedTuple):
    obstacle: Obstacle | None

    @property
    def is_taken(self) -> bool:
        return self.obstacle is None


def decide(route: Route[Call], module: nn.Module, call: Call) -> Verdict:
    """Whether this call takes the route. It must not be asked under `torch.compile`, where none is taken."""
    return recall((route.name, id(module)), partial(_decide_now, route, module, call))


def _decide_now(route: Route[Call], module: nn.Module, call: Call) -> Verdict:
    obstacle = route.obstacle(module, call)
    # An obstacle in the module is not kept, since `report` sees for itself whether it is still there.
    marks_of(module).call_obstacles[route.name] = obstacle if isinstance(obstacle, CallObstacle) else None
    return Verdict(obstacle)


def expected(route: Route[Call], module: nn.Module) -> Verdict:
    """The verdict on the module as it is now, for a call like its last one."""
    marks = find_marks(module)
    last = None if marks is None else marks.call_obstacles.get(route.name)
    return Verdict(route.obstacle(module, None) or last)
