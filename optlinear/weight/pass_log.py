"""What a checkpointed block has settled in its forward pass, so that its recomputation does the same."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from torch import nn

from optlinear.basics.scoped import scoped
from optlinear.config import ActivationConfig
from optlinear.interop.checkpoints import running_checkpoint

_Answer = TypeVar("_Answer")


class PassLog:
    """What was decided during one call of a checkpointed block.

    Its recomputation must save the same tensors, though hooks may have come or gone since.

    Attributes:
        config: How the block is tiled, or None if it is not.
    """

    def __init__(self, config: ActivationConfig | None) -> None:
        self.config = config
        self._answers: defaultdict[Hashable, list[Any]] = defaultdict(list)
        self._asked: Counter[Hashable] = Counter()

    def running(self, is_repeat: bool) -> AbstractContextManager[None]:
        """The block runs inside this: for the first time, or again."""
        self.rewind()
        if not is_repeat:
            self._answers.clear()
        return scoped(_log, self)

    def rewind(self) -> None:
        self._asked.clear()

    def answer(self, key: Hashable, find: Callable[[], _Answer]) -> _Answer:
        # A block may call one module several times.
        number, known = self._asked[key], self._answers[key]
        self._asked[key] += 1
        if number == len(known):
            known.append(find())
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


def recall(key: Hashable, find: Callable[[], _Answer]) -> _Answer:
    """`find()`, or in a recomputation what that gave in the forward pass."""
    log = _log.get() or _log_of_own_checkpoint()
    return find() if log is None else log.answer(key, find)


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
