"""All the code that a class's `forward`, or a function, reaches by name, and whether any of it is patched."""

import dis
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from optlinear.interop.own_code import home_of, innermost, is_written_in, runs_own_code

_LIBRARIES = ("torch", "transformers")


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With those of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(function: FunctionType, operations: tuple[str, ...]) -> list[str]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))


def globals_read(function: FunctionType) -> list[str]:
    return [name for name in _names(function, ("LOAD_GLOBAL",)) if name in function.__globals__]


def is_library_code(function: object) -> bool:
    """Whether this callable is torch's or transformers', with nobody else's wrapper around it."""
    function = function.func if isinstance(function, partial) else function
    if isinstance(function, BuiltinFunctionType):
        return True
    home = home_of(innermost(function))
    return home.partition(".")[0] in _LIBRARIES and is_written_in(function, home)


class Reach:
    """What that code is now. `reach_of` gives a new object after any change, so identity can stand for it.

    Attributes:
        entry: The function beneath the wrappers, or None if it is not written in Python.
        names: The globals and attributes that the code uses.
        patch: The name of something in it that has been replaced by other code, or None.
    """

    def __init__(self, root: Callable[..., Any]) -> None:
        self._class = root if isinstance(root, type) else None
        self._places: list[tuple[Mapping[str, Any], str]] = []
        self._visited: set[FunctionType] = set()
        self.names: list[str] = []
        self.patch: str | None = None
        if self._class is not None:
            self._watch_method("__call__")
            self._watch_method("forward")
            if not runs_own_code(self._class):
                self.patch = self._class.__name__
        entry = innermost(root if self._class is None else getattr(self._class, "forward", None))
        self.entry = entry if isinstance(entry, FunctionType) else None
        self._visit(entry)
        self._values = self._look()

    def _look(self) -> list[object]:
        return [space.get(name) for space, name in self._places]

    def is_current(self) -> bool:
        return all(map(operator.is_, self._look(), self._values))

    def _watch_method(self, name: str) -> type | None:
        """Returns the class that has it. A patch may give it to any class before that one."""
        for base in self._class.__mro__ if self._class is not None else ():
            self._places.append((vars(base), name))
            if name in vars(base):
                return base
        return None

    def _visit(self, function: object) -> None:
        if not isinstance(function, FunctionType) or function in self._visited:
            return
        self._visited.add(function)
        for name in globals_read(function):
            self._follow_global(function.__globals__, name)
        for name in (name for code in _codes(function.__code__) for name in code.co_names):
            if name not in self.names:
                self.names.append(name)
                self._follow_attribute(name)

    def _follow_global(self, space: Mapping[str, Any], name: str) -> None:
        self._places.append((space, name))
        value = space[name]
        if not callable(value) or isinstance(value, type):
            return
        if is_written_in(value, space.get("__name__", "")):
            self._visit(innermost(value))
        elif not is_library_code(value):
            self.patch = self.patch or name

    def _follow_attribute(self, name: str) -> None:
        """It may be one of torch's functions, or a method."""
        for space in (vars(torch), vars(F)):
            value = space.get(name)
            if callable(value) and not isinstance(value, type):
                self._places.append((space, name))
                if not is_library_code(value):
                    self.patch = self.patch or f"torch's {name}"
        if isinstance(getattr(self._class, name, None), FunctionType) and not hasattr(torch.nn.Module, name):
            owner = self._watch_method(name)
            method = getattr(self._class, name)
            if owner is not None and is_written_in(method, owner.__module__):
                self._visit(innermost(method))
            else:
                self.patch = self.patch or name


_reaches: dict[Callable[..., Any], Reach] = {}


def reach_of(root: Callable[..., Any]) -> Reach:
    """For a module's class, or a function."""
    reach = _reaches.get(root)
    if reach is None or not reach.is_current():
        reach = _reaches[root] = Reach(root)
    return reach


def with_globals(function: Any, replacements: Mapping[str, object]) -> FunctionType | None:
    """A copy of the function, wrappers and all, whose code finds `replacements` in place of those globals.

    The original is not changed. The copy keeps the other globals as they are now. None if it cannot be made.
    """
    if not isinstance(function, FunctionType):
        return None
    inner, space, cells = getattr(function, "__wrapped__", None), function.__globals__, function.__closure__
    if inner is None:
        if _names(function, ("STORE_GLOBAL",)):
            return None
        space = space | dict(replacements)
    else:
        new_inner = with_globals(inner, replacements)
        holders = [cell == CellType(inner) for cell in cells or ()]
        if new_inner is None or cells is None or not any(holders):
            return None
        cells = tuple(
            CellType(new_inner) if holds else cell for cell, holds in zip(cells, holders, strict=True)
        )
    made = FunctionType(function.__code__, space, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
