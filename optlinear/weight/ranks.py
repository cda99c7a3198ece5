"""Agreement between ranks.

It runs over the process group's key-value store, not over collectives: a rank that has failed or is
absent can then be named, and the group stays usable afterwards.
"""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from optlinear.basics.scoped import scoped
from optlinear.errors import ConfigError, DistributedError
from optlinear.interop.engines import groups_meeting_in
from optlinear.weight.attempts import Attempt
from optlinear.weight.devices import has_own_memory
from optlinear.weight.digests import digest

SAVE_SECONDS = 30.0
_WAIT_SECONDS = 600.0
# As long as torch waits for a process group to start.
_START_SECONDS = 1800.0
_WORK_SECONDS = 24 * 3600.0
_LONGEST_PULSE = 5.0

_rounds: WeakKeyDictionary["dist.ProcessGroup | None", Counter[str]] = WeakKeyDictionary()
_attempts: WeakKeyDictionary["dist.ProcessGroup | None", Attempt] = WeakKeyDictionary()
_alone: ContextVar[bool] = ContextVar("optlinear_alone", default=False)
_task: ContextVar["Task | None"] = ContextVar("optlinear_task", default=None)


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_started() else 0


def world_size() -> int:
    """The size of the process group, or of the launch if the group has not started."""
    return dist.get_world_size() if is_started() else int(os.environ.get("WORLD_SIZE", "1"))


def is_simulated() -> bool:
    """Whether this is torch's `fake` group, in which one process plays one rank of many."""
    return is_started() and dist.get_backend() == "fake"


def has_peers() -> bool:
    return is_started() and dist.get_world_size() > 1 and not is_simulated() and not _alone.get()


def is_everyone(group: "dist.ProcessGroup | None") -> bool:
    return is_started() and dist.get_world_size(group) == dist.get_world_size()


def start(device: torch.device) -> None:
    """Start the default process group from the launcher's environment, if there is none."""
    if is_started() or world_size() == 1 or _alone.get():
        return
    backend = dist.get_default_backend_for_device(device)
    if has_own_memory(device):
        torch.accelerator.set_device_index(device)
        # Engines that offload send CPU tensors over the default group too.
        backend = f"cpu:gloo,{device.type}:{backend}"
    patience = timedelta(seconds=_START_SECONDS)
    shared, own, count = next(dist.rendezvous("env://", timeout=patience))
    shared.set_timeout(patience)
    # In the shared store, ranks would find the addresses of an earlier attempt's processes.
    attempt = Attempt(shared, own, count)
    _agree_on(attempt, "Starting the process group", max(timeout(), _START_SECONDS))
    dist.init_process_group(backend, store=attempt.store, rank=own, world_size=count)


def alone(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside the block this rank waits for no other."""
    return scoped(_alone, enabled or _alone.get())


def timeout(default: float = _WAIT_SECONDS) -> float:
    text = os.environ.get("OPTLINEAR_TIMEOUT")
    if text is None:
        return default
    if not text.replace(".", "", 1).isdigit() or float(text) == 0:
        raise ConfigError(f"OPTLINEAR_TIMEOUT={text!r} is not a positive number of seconds.")
    return float(text)


def exchange(purpose: str, value: object, seconds: float = _WAIT_SECONDS) -> list[Any]:
    """Every rank's JSON `value`, by rank. `purpose` names the call in errors."""
    if not has_peers():
        return [value]
    _join(purpose, timeout(seconds))
    rounds = _rounds.setdefault(dist.group.WORLD, Counter())
    values = _meet(purpose, f"{purpose}/{rounds[purpose]}", value, timeout(seconds))
    rounds[purpose] += 1
    return values


def new_subgroup(size: int, backend: str | None = None) -> "dist.ProcessGroup":
    """Divide all ranks into groups of `size`, and return this rank's. All must call it."""
    return new_groups([range(first, first + size) for first in range(0, world_size(), size)], backend)


def new_groups(members: Sequence[range], backend: str | None = None) -> "dist.ProcessGroup":
    """Make a group of each of these sets of ranks, and return this rank's. All must call it."""
    lists, patience = list(map(list, members)), timedelta(seconds=timeout())
    make = partial(dist.new_subgroups_by_enumeration, lists, timeout=patience, backend=backend)
    if is_simulated():
        return make()[0]
    _join("Sharding the base", timeout())
    with groups_meeting_in(_store()):
        return make()[0]


def require_equal(what: str, values: list[dict[str, str]]) -> None:
    for other, value in enumerate(values):
        for key in sorted(value.keys() | values[0].keys()):
            if value.get(key) != values[0].get(key):
                raise DistributedError(
                    f"Ranks disagree on {key} in {what}: rank 0 has {values[0].get(key)}, rank {other} "
                    f"has {value.get(key)}. Give every rank the same arguments."
                )


def require_same_weights(meet: Callable[[object], list[Any]], samples: Mapping[str, str]) -> None:
    """`samples` stand for this rank's checkpoint, tensor by tensor. `meet` gives every rank's value."""
    totals = meet(digest(sorted(samples.items())))
    if (other := next((i for i, total in enumerate(totals) if total != totals[0]), None)) is not None:
        first, second = (
            one for one in meet(dict(samples) if rank() in (0, other) else None) if one is not None
        )
        key = next(key for key in (*first, *second) if first.get(key) != second.get(key))
        raise DistributedError(
            f"Ranks 0 and {other} loaded different checkpoints: {key} is not the same in both. Give every "
            "rank the same model and revision, and check that no machine has an old copy of it."
        )


class Task:
    """Work that all ranks do together. `seed` is rank 0's, so random choices can agree."""

    def __init__(self, purpose: str, key: str | None, seed: int) -> None:
        self.purpose, self.key, self.seed = purpose, key, seed
        self._meetings = 0

    def has_failed(self) -> bool:
        return self.key is not None and _store().check([f"{self.key}/failed"])

    def poll(self) -> None:
        """Raise if another rank has failed."""
        with _in_contact(self.purpose):
            if self.has_failed():
                raise DistributedError(_store().get(f"{self.key}/failed").decode())

    def meet(self, value: object = None) -> list[Any]:
        """Wait for all ranks and return their values, or raise the failure of one."""
        if self.key is None:
            return [value]
        self._meetings += 1
        return _meet(self.purpose, f"{self.key}/{self._meetings}", value, _WORK_SECONDS, self)

    def fail(self, error: BaseException) -> None:
        self._report(f"{self.purpose} failed on rank {rank()}: {type(error).__name__}: {error}")

    def _report(self, message: str) -> None:
        if self.key is not None:
            with suppress(dist.DistError):
                _store().compare_set(f"{self.key}/failed", "", message)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Send heartbeats from a thread during long work, where no timeout can tell slow from dead."""
        if self.key is None:
            yield
            return
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done, timeout()), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _watch(self, done: threading.Event, seconds: float) -> None:
        """Send this rank's heartbeat, and report the next rank if its heartbeat stops."""
        own, other = rank(), (rank() + 1) % world_size()
        pulse, changed = 0, time.monotonic()
        with suppress(dist.DistError):
            while not done.wait(min(seconds / 10, _LONGEST_PULSE)):
                _store().add(f"pulse/{own}", 1)
                if (now := _store().add(f"pulse/{other}", 0)) != pulse:
                    pulse, changed = now, time.monotonic()
                elif (silence := time.monotonic() - changed) > 0.7 * seconds:
                    return self._report(
                        f"{self.purpose} failed, because rank {other} has given no sign of life for "
                        f"{silence:.0f} seconds. It may have been killed for lack of memory: see its log."
                    )


@contextmanager
def together(
    purpose: str, facts: dict[str, str], seed: int = 0, seconds: float = _WAIT_SECONDS
) -> Iterator[Task]:
    """Run a block on all ranks: they must agree on `facts`, and if it fails on one it fails on all.

    A collective inside the block must directly follow `Task.meet`.
    """
    arrivals = exchange(purpose, [facts, seed], seconds)
    require_equal(purpose, [facts for facts, _ in arrivals])
    key = f"{purpose}/task{_rounds[dist.group.WORLD][purpose]}" if has_peers() else None
    task = Task(purpose, key, arrivals[0][1])
    with task.watched():
        try:
            with scoped(_task, task):
                yield task
        except BaseException as error:
            task.fail(error)
            raise
        task.meet()


def current_task() -> Task:
    return _task.get() or Task("", None, 0)


def _store() -> "dist.Store":
    return _attempts[dist.group.WORLD].store


def _join(purpose: str, seconds: float) -> None:
    """Settle on the store of this process group, unless that has been done."""
    if dist.group.WORLD not in _attempts:
        shared = dist.distributed_c10d._get_default_store()
        with _in_contact(purpose):
            _attempts[dist.group.WORLD] = Attempt(shared, rank(), world_size())
    _agree_on(_attempts[dist.group.WORLD], purpose, seconds)


def _agree_on(attempt: Attempt, purpose: str, seconds: float) -> None:
    with _in_contact(purpose):
        for _ in _tries(seconds):
            if attempt.is_agreed or attempt.poll():
                return
        raise _not_called(purpose, attempt.absent(), seconds)


def _tries(seconds: float) -> Iterator[None]:
    """Yield until the time is up, with growing pauses."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    yield
    while time.monotonic() <= deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        yield


def _not_called(purpose: str, absent: list[int], seconds: float) -> DistributedError:
    return DistributedError(
        f"{purpose} must be called on all ranks, but ranks {absent} did not call it within {seconds:g} "
        "seconds of this one. Move it out of any `if rank == 0` block, or set OPTLINEAR_TIMEOUT if they "
        "are only slow."
    )


def _meet(purpose: str, key: str, value: object, seconds: float, task: Task | None = None) -> list[Any]:
    store = _store()
    keys = [f"{key}/{other}" for other in range(dist.get_world_size())]
    with _in_contact(purpose):
        store.set(keys[rank()], json.dumps(value))
        for _ in _tries(seconds):
            # Read first: a rank may fail just after this meeting, which the others must still complete.
            failed = task is not None and task.has_failed()
            if store.check(keys):
                break
            if failed and task is not None:
                task.poll()
        else:
            store.delete_key(keys[rank()])
            absent = [i for i, name in enumerate(keys) if i != rank() and not store.check([name])]
            raise _not_called(purpose, absent, seconds)
        values = [json.loads(text) for text in store.multi_get(keys)]
        _leave(store, key)
    return values


@contextmanager
def _in_contact(purpose: str) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise DistributedError(f"{purpose} lost contact with the other ranks: {error}") from error


def _leave(store: "dist.Store", key: str) -> None:
    """Make rank 0 wait until all ranks have read the store, which it may be hosting."""
    readers = f"{key}/read"
    if store.add(readers, 1) == dist.get_world_size():
        store.set(f"{readers}/all", "")
    if rank() == 0:
        store.wait([f"{readers}/all"], timedelta(seconds=timeout()))
