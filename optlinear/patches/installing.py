"""Putting patches in place at their time, and refusing frozen models where a library has changed."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from packaging.version import Version
from wrapt import register_post_import_hook

from optlinear.errors import UnsupportedError
from optlinear.layers.ownership import ownership
from optlinear.log import warn
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, Patch
from optlinear.patches.replacing import Attribute, changed, locate, module_of, prepare
from optlinear.weight.ranks import world_size

_lock = threading.RLock()
# Each lasting patch that has been dealt with, with its owner and name.
_lasting: set[tuple[Patch, object, str]] = set()
# The patches that wait for the imports of their modules, or have done so.
_hooked: set[Patch] = set()


def _places(patch: Patch, target: str, model_class: type | None = None) -> list[Attribute]:
    place = locate(target)
    if patch.owners is None:
        return [place]
    return [place._replace(owner=owner) for owner in patch.owners(place.owner, model_class)]


def _install_for_good(patch: Patch, place: Attribute) -> None:
    with _lock:
        if (patch, place.owner, place.name) not in _lasting:
            prepare(patch, place)()
            _lasting.add((patch, place.owner, place.name))


def is_patched(owner: object, name: str) -> bool:
    return any((its_owner, its_name) == (owner, name) for _, its_owner, its_name in _lasting)


def install_now(patch: Patch, model_class: type | None) -> None:
    """Install a lasting patch, importing its library. Raises `UnsupportedError` if a target has changed."""
    for target in patch.targets:
        try:
            for place in _places(patch, target, model_class):
                _install_for_good(patch, place)
        except UnsupportedError:
            if not patch.needs_ranks or world_size() > 1:
                raise


def install_on_import(patch: Patch) -> None:
    """Install a lasting patch on each target whose module is imported, now or later.

    If a target has changed, the import only warns, since it may be for a model that is not ours.
    """
    with _lock:
        if patch in _hooked:
            return
        _hooked.add(patch)
    for target in patch.targets:
        register_post_import_hook(partial(install_or_refuse, patch, target), module_of(target))
        # A module that has been moved is never imported, so that is noticed when a door's module is.
        for door in patch.doors or ():
            register_post_import_hook(partial(_refuse_if_moved, patch, target, door), module_of(door))


def install_or_refuse(patch: Patch, target: str, _module: object = None) -> None:
    if patch.since and Version(version(target.partition(".")[0])).release < Version(patch.since).release:
        return
    try:
        places = _places(patch, target)
    except UnsupportedError as error:
        _give_up(patch, error, None)
        return
    for place in places:
        try:
            _install_for_good(patch, place)
        except UnsupportedError as error:
            _give_up(patch, error, place)


def _refuse_if_moved(patch: Patch, target: str, door: str, _module: object) -> None:
    module = module_of(target)
    with suppress(ModuleNotFoundError):
        if module in sys.modules or find_spec(module) is not None:
            return
    _close_door(patch, door, str(changed(target)))


def _give_up(patch: Patch, error: UnsupportedError, place: Attribute | None) -> None:
    if patch.doors is None:
        warn(str(error))
        return
    problem = f"{error} Until then it cannot take a frozen model."
    for door in patch.doors:
        register_post_import_hook(partial(_close_door, patch, door, problem), module_of(door))
    if place is not None:
        _refuse_at(patch, place, problem)
        # A method that has gone cannot refuse, so its class does when an object is made.
        if isinstance(place.owner, type) and place.name not in vars(place.owner):
            _refuse_at(patch, place._replace(name="__init__"), problem)
    warn(problem)


def _close_door(patch: Patch, door: str, problem: str, _module: object = None) -> None:
    with suppress(UnsupportedError):
        _refuse_at(patch, locate(door), problem)


def _refuse_at(patch: Patch, place: Attribute, problem: str) -> None:
    wrap = partial(_refusing, problem)
    refusal = Patch((place.text,), "", patch.when, Gate("A frozen base"), wrap, problem)
    # It may have gone too.
    with suppress(UnsupportedError), _lock:
        prepare(refusal, place)()


def _refusing(problem: str, stock: Function) -> Function:
    def check(given: list[object]) -> None:
        # A trainer holds its model.
        held = [getattr(value, "__dict__", {}).get("model") for value in given]
        if any(ownership(value).has_base for value in given + held):
            raise UnsupportedError(problem)

    def call(*args: Any, **kwargs: Any) -> Any:
        check([*args, *kwargs.values()])
        result = stock(*args, **kwargs)
        # A trainer that was given a path has loaded its model by now.
        check(list(args[:1]))
        return result

    return call


class Passing:
    """Patches that stay in place from the first `acquire` to the last `release`, across all threads."""

    def __init__(self) -> None:
        self._users = 0
        self._originals: list[tuple[Attribute, object]] = []

    def acquire(self, patches: Iterable[Patch]) -> None:
        with _lock:
            if self._users == 0:
                self._install(patches)
            self._users += 1

    def _install(self, patches: Iterable[Patch]) -> None:
        # All are checked before the first is put in place.
        steps: dict[Attribute, Callable[[], None]] = {}
        for patch in patches:
            for target in patch.targets:
                steps |= {place: prepare(patch, place) for place in _places(patch, target)}
        self._originals = [(place, vars(place.owner)[place.name]) for place in steps]
        for step in steps.values():
            step()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                for place, original in self._originals:
                    setattr(place.owner, place.name, original)
