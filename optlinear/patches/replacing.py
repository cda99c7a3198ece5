"""Replacing one function of another library, after checking that it is still the one that we know."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from optlinear.errors import UnsupportedError
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, How, Patch


class Attribute(NamedTuple):
    """A name in a class or a module. `text` is the target that led to it."""

    owner: Any
    name: str
    text: str


def module_of(target: str) -> str:
    return target.partition(":")[0]


def changed(target: str) -> UnsupportedError:
    library = module_of(target).partition(".")[0]
    return UnsupportedError(
        f"This version of {library} has changed {target.replace(':', '.')}, which optlinear relies on. "
        f"Upgrade optlinear, or install a version of {library} that it supports."
    )


def locate(target: str) -> Attribute:
    """Find the target's owner, importing its module. Raises `UnsupportedError` if that has gone."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    try:
        owner = sys.modules.get(module) or import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
    except (AttributeError, ImportError) as error:
        raise changed(target) from error
    return Attribute(owner, name, target)


def prepare(patch: Patch, place: Attribute) -> Callable[[], None]:
    """Check the place, and return the step that patches it. Raises `UnsupportedError` if it has changed."""
    if patch.how is How.CODE:
        return _prepare_code(patch, place)
    makers = {
        How.ATTRIBUTE: _attribute,
        How.NEW_NAME: _new_name,
        How.AUTOGRAD_FUNCTION: _autograd_function,
        How.CLASS: _class,
    }
    new = makers[patch.how](patch, place)
    return lambda: setattr(place.owner, place.name, new)


def _original(patch: Patch, place: Attribute) -> Function:
    held = vars(place.owner).get(place.name)
    function = held.fget if isinstance(held, property) else getattr(held, "__func__", held)
    needed = {*patch.parameters.split(), patch.gate.subject.partition(".")[0]} - {""}
    if not callable(function) or not needed <= inspect.signature(function).parameters.keys():
        raise changed(place.text)
    return function


def _gated(gate: Gate, stock: Function, replacement: Any) -> Function:
    """A function that calls `replacement` where the gate is open, and `stock` elsewhere."""
    is_open = gate.is_open
    if is_open is None:
        return replacement
    parameter, _, attribute = gate.subject.partition(".")
    position = list(inspect.signature(stock).parameters).index(parameter) if parameter else sys.maxsize

    def call(*args: Any, **kwargs: Any) -> Any:
        subject = args[position] if position < len(args) else kwargs.get(parameter)
        if attribute:
            subject = getattr(subject, attribute, None)
        if is_open(subject):
            return replacement(*args, **kwargs)
        return stock(*args, **kwargs)

    return call


def _attribute(patch: Patch, place: Attribute) -> object:
    stock, held = _original(patch, place), vars(place.owner)[place.name]
    new = wraps(stock)(_gated(patch.gate, stock, patch.wrap(stock)))
    return type(held)(new) if isinstance(held, classmethod | staticmethod | property) else new


def _new_name(patch: Patch, place: Attribute) -> object:
    if place.name in vars(place.owner):
        raise changed(place.text)
    return patch.wrap(place.owner, place.name)


def _class(patch: Patch, place: Attribute) -> object:
    return patch.wrap(_original(patch, place))


def _autograd_function(patch: Patch, place: Attribute) -> object:
    """Its arguments are passed by position, so the parameters must come first, and in this order."""
    function = getattr(place.owner, place.name, None)
    needed = ["ctx", *patch.parameters.split()]
    if function is None or list(inspect.signature(function.forward).parameters)[: len(needed)] != needed:
        raise changed(place.text)
    return SimpleNamespace(apply=patch.wrap(function))


def _relay(*args: Any, _optlinear: Function, **kwargs: Any) -> Any:
    return _optlinear(*args, **kwargs)


def _prepare_code(patch: Patch, place: Attribute) -> Callable[[], None]:
    function: Any = inspect.unwrap(_original(patch, place))
    # Code can only be replaced by code with as many free variables.
    if not isinstance(function, FunctionType) or function.__closure__:
        raise changed(place.text)
    stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    # Its code may be another patch's already.
    vars(stock)["__signature__"] = vars(function)["__signature__"] = inspect.signature(function)
    replacement = _gated(patch.gate, stock, patch.wrap(stock))

    def replace_code() -> None:
        function.__kwdefaults__ = {"_optlinear": replacement}
        function.__code__, function.__defaults__ = _relay.__code__, None

    return replace_code
