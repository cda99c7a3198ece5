"""Staying right when the process forks, as data loaders and some servers make it do."""

import os
import threading
import weakref

_count = 0
_locks: weakref.WeakSet["Lock"] = weakref.WeakSet()


def count() -> int:
    """Goes up at each fork, in the parent and in the child."""
    return _count


class Lock:
    """A reentrant lock. In a forked child it is free, since the thread that held it is not there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> bool:
        """Returns whether another thread had it."""
        return not self._lock.acquire(blocking=False) and self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _before() -> None:
    global _count
    _count += 1


def _in_child() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
