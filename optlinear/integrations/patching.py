"""Replacing a function of another library, after checking that it is still the one that we know."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from optlinear.errors import UnsupportedError

Function = Callable[..., Any]

_lock = threading.RLock()
_lasting: set[tuple[object, str]] = set()


@dataclass(frozen=True)
class Patch:
    """A function, method or property, and what takes its place.

    Attributes:
        parameters: The names, between spaces, that its signature must have.
        wrap: Makes the new function from the original.
    """

    owner: Any
    name: str
    parameters: str
    wrap: Callable[[Function], Function]

    def replacement(self) -> object:
        """The new attribute. Raises `UnsupportedError` if the original has gone, or takes other arguments."""
        held = vars(self.owner).get(self.name)
        function = held.fget if isinstance(held, property) else getattr(held, "__func__", held)
        if (
            not callable(function)
            or not {*self.parameters.split()} <= inspect.signature(function).parameters.keys()
        ):
            library = getattr(self.owner, "__module__", self.owner.__name__).partition(".")[0]
            raise UnsupportedError(
                f"This version of {library} has changed {self.owner.__name__}.{self.name}, which optlinear "
                f"relies on. Upgrade optlinear, or install an earlier {library}."
            )
        new = wraps(function)(self.wrap(function))
        return type(held)(new) if isinstance(held, classmethod | staticmethod | property) else new


def install_for_good(patch: Patch) -> None:
    """For a patch that leaves every model but ours as it was. Idempotent."""
    with _lock:
        if (patch.owner, patch.name) not in _lasting:
            setattr(patch.owner, patch.name, patch.replacement())
            _lasting.add((patch.owner, patch.name))


class SharedPatches:
    """In place from the first `acquire` to the last `release`, by any threads."""

    def __init__(self, make: Callable[[], Sequence[Patch]]) -> None:
        self._make, self._users = make, 0
        self._originals: list[tuple[Patch, object]] = []

    def acquire(self) -> None:
        with _lock:
            if self._users == 0:
                # All are checked before the first is put in place.
                checked = [(patch, patch.replacement()) for patch in self._make()]
                self._originals = [(patch, vars(patch.owner)[patch.name]) for patch, _ in checked]
                for patch, new in checked:
                    setattr(patch.owner, patch.name, new)
            self._users += 1

    def release(self) -> None:
        with _lock:
            self._users -= 1
            for patch, original in self._originals if self._users == 0 else ():
                setattr(patch.owner, patch.name, original)
