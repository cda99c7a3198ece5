"""Asking whether a module takes a route: once in a forward pass, with the same answer in recomputation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, ref

from torch import nn

from optlinear.basics.scoped import scoped
from optlinear.config import ActivationConfig
from optlinear.interop.checkpoints import running_checkpoint
from optlinear.layers.state import Obstacle, find_marks, marks_of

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


class PassLog:
    """What was decided during one call of a checkpointed block.

    Its recomputation must save the same tensors, though hooks may have come or gone since.

    Attributes:
        config: How the block is tiled, or None if it is not.
    """

    def __init__(self, config: ActivationConfig | None) -> None:
        self.config = config
        self._verdicts: defaultdict[tuple[str, int], list[Verdict]] = defaultdict(list)
        self._asked: Counter[tuple[str, int]] = Counter()

    def running(self, is_repeat: bool) -> AbstractContextManager[None]:
        """The block runs inside this: for the first time, or again."""
        self.rewind()
        if not is_repeat:
            self._verdicts.clear()
        return scoped(_log, self)

    def rewind(self) -> None:
        self._asked.clear()

    def verdict(self, route: Route[Call], module: nn.Module, call: Call) -> Verdict:
        # A block may call one module several times.
        key = route.name, id(module)
        number, known = self._asked[key], self._verdicts[key]
        self._asked[key] += 1
        if number == len(known):
            known.append(_decide_now(route, module, call))
        return known[number]


_log: ContextVar[PassLog | None] = ContextVar("optlinear_pass_log", default=None)


def current_log() -> PassLog | None:
    return _log.get()


# For a checkpoint that the user's own code has made: its log, and the run that last asked.
_own_checkpoints: WeakKeyDictionary[object, tuple[PassLog, ref[object]]] = WeakKeyDictionary()


def _log_of_own_checkpoint() -> PassLog | None:
    running = running_checkpoint()
    if running is None:
        return None
    checkpoint, run = running
    log, last_run = _own_checkpoints.get(checkpoint) or (PassLog(None), None)
    if last_run is None or last_run() is not run:
        log.rewind()
        _own_checkpoints[checkpoint] = log, ref(run)
    return log


def decide(route: Route[Call], module: nn.Module, call: Call) -> Verdict:
    """Whether this call takes the route. It must not be asked under `torch.compile`, where none is taken."""
    log = _log.get() or _log_of_own_checkpoint()
    return _decide_now(route, module, call) if log is None else log.verdict(route, module, call)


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


class Modes:
    """Which of these modules are in training mode now, for a recomputation after `eval()`."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self._modes = [(part, part.training) for part in parts]

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = [(part, mode) for part, mode in self._modes if part.training != mode]
        for part, mode in changed:
            part.training = mode
        try:
            yield
        finally:
            for part, mode in changed:
                part.training = not mode
