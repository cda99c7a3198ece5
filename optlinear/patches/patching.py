"""Replacing a function of another library, after checking that it is still the one that we know."""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from wrapt import register_post_import_hook

from optlinear.errors import UnsupportedError
from optlinear.layers.sites import is_prepared
from optlinear.log import warn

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

    def original(self) -> Function:
        """Raises `UnsupportedError` if the function has gone, or takes other arguments."""
        held = vars(self.owner).get(self.name)
        function = held.fget if isinstance(held, property) else getattr(held, "__func__", held)
        if (
            not callable(function)
            or not {*self.parameters.split()} <= inspect.signature(function).parameters.keys()
        ):
            raise self.changed()
        return function

    def changed(self) -> UnsupportedError:
        library = getattr(self.owner, "__module__", self.owner.__name__).partition(".")[0]
        return UnsupportedError(
            f"This version of {library} has changed {self.owner.__name__}.{self.name}, which optlinear "
            f"relies on. Upgrade optlinear, or install an earlier {library}."
        )

    def replacement(self) -> object:
        """The new attribute."""
        held, function = vars(self.owner).get(self.name), self.original()
        new = wraps(function)(self.wrap(function))
        return type(held)(new) if isinstance(held, classmethod | staticmethod | property) else new

    def apply(self) -> None:
        setattr(self.owner, self.name, self.replacement())


class Redirect(Patch):
    """A patch for a function that others import by name.

    Its code is replaced, so import order does not matter.
    """

    def original(self) -> Function:
        function = inspect.unwrap(super().original())
        if not isinstance(function, FunctionType) or function.__closure__:
            raise self.changed()
        return function

    def apply(self) -> None:
        function: Any = self.original()
        before = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        before.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = inspect.signature(function)
        function.__kwdefaults__ = {"_optlinear": self.wrap(before)}
        function.__code__, function.__defaults__ = _relay.__code__, None


def _relay(*args: Any, _optlinear: Function, **kwargs: Any) -> Any:
    return _optlinear(*args, **kwargs)


def install_for_good(patch: Patch) -> None:
    """Install a patch permanently. It must change nothing for other models. A second call does nothing."""
    with _lock:
        if (patch.owner, patch.name) not in _lasting:
            patch.apply()
            _lasting.add((patch.owner, patch.name))


def install_on_import(name: str, make: Callable[[Any], Sequence[Patch]]) -> None:
    """Patch the module `name` for good: now if it is imported, and otherwise as soon as it is.

    If a target has changed, none is patched, and all refuse a frozen model. The import itself only warns,
    since it may be for a model that is not ours.
    """

    def install(module: ModuleType) -> None:
        with _lock:
            patches: list[Patch] = []
            try:
                patches = [patch for patch in make(module) if not is_installed(patch.owner, patch.name)]
                for patch in patches:
                    patch.original()
            except (AttributeError, UnsupportedError) as error:
                problem = f"{name} has changed in this version, and cannot take a frozen model. {error}"
                _refuse_frozen_models(patches, problem)
                warn(problem)
                return
            for patch in patches:
                install_for_good(patch)

    register_post_import_hook(install, name)


def _refuse_frozen_models(patches: Sequence[Patch], problem: str) -> None:
    # The other kinds of patch replace something that is not a function.
    for patch in (patch for patch in patches if type(patch) in (Patch, Redirect)):
        # A method that has gone cannot refuse, so its class does when an object is made.
        is_gone = isinstance(patch.owner, type) and patch.name not in vars(patch.owner)
        guarded = Patch(patch.owner, "__init__", "", patch.wrap) if is_gone else patch
        with suppress(UnsupportedError):
            dataclasses.replace(guarded, parameters="", wrap=partial(_refusing, problem)).apply()


def _refusing(problem: str, stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        # A trainer holds its model.
        held = [getattr(value, "__dict__", {}).get("model") for value in given]
        # In its own `__init__` a module has no children yet.
        models = [one for one in given + held if isinstance(one, nn.Module) and "_modules" in vars(one)]
        if any(map(is_prepared, models)):
            raise UnsupportedError(problem)
        return stock(*args, **kwargs)

    return call


def is_installed(owner: object, name: str) -> bool:
    return (owner, name) in _lasting


def given_arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults. A wrong call is left for the function to refuse."""
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return defaults | dict(zip(parameters, args, strict=False)) | kwargs


class Installation:
    """Calls `install` when it is made or unpickled, so that an unpickled model gets its patches too."""

    def __init__(self, install: Callable[[], None]) -> None:
        self.install = install
        install()

    def __reduce__(self) -> tuple[type, tuple[Callable[[], None]]]:
        return Installation, (self.install,)


class SharedPatches:
    """Patches that stay in place from the first `acquire` to the last `release`, across all threads."""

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
