"""Config classes whose fields can be assigned, and are checked when they are."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

from optlinear.basics.checks import normalize
from optlinear.errors import ConfigError

# The attribute that names the fields which the user has set. It is no field itself.
GIVEN = "given"

_Class = TypeVar("_Class", bound=type)
_Config = TypeVar("_Config")


@dataclass_transform()
def config_class(**aliases: str) -> Callable[[_Class], _Class]:
    """Make a dataclass that calls `self._assigned(name, previous value)` to check each assignment.

    `dataclasses` takes it for a frozen one, so it has a hash, and a frozen dataclass can inherit from it.

    Args:
        aliases: For each second name of a field, the field.
    """

    def decorate(cls: Any) -> Any:
        cls = dataclasses.dataclass(frozen=True)(cls)
        cls.__setattr__ = functools.partialmethod(_assign, aliases)
        cls.__init__ = _noting_given(cls.__init__, aliases)
        for alias, field in aliases.items():
            setattr(cls, alias, property(lambda self, field=field: getattr(self, field)))  # type: ignore[misc]
        return cls

    return decorate


def _assign(config: Any, aliases: Mapping[str, str], name: str, value: object) -> None:
    name, fields = aliases.get(name, name), [field.name for field in dataclasses.fields(config)]
    if name not in fields:
        raise ConfigError(f"{type(config).__name__} has no field {name!r}. It has: {', '.join(fields)}.")
    # On a copy, so that a wrong value leaves the config as it was.
    trial = copy.copy(config)
    normalize(trial, name, value)
    trial._assigned(name, getattr(config, name))
    normalize(trial, GIVEN, tuple(sorted({*getattr(config, GIVEN, ()), name})))
    vars(config).update(vars(trial))


def _noting_given(construct: Callable[..., None], aliases: Mapping[str, str]) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        positional = [field.name for field in dataclasses.fields(self) if not field.kw_only]  # type: ignore[arg-type]
        for alias in aliases.keys() & kwargs.keys():
            if aliases[alias] in (*kwargs, *positional[: len(args)]):
                raise ConfigError(f"{alias} is another name for {aliases[alias]}. Give only one of them.")
            kwargs[aliases[alias]] = kwargs.pop(alias)
        construct(self, *args, **kwargs)
        normalize(self, GIVEN, tuple(sorted({*positional[: len(args)], *kwargs})))

    return __init__


def snapshot(config: _Config) -> _Config:
    """Copy a config, so that later assignments do not affect it, and check its fields against each other."""
    own: Any = copy.copy(config)
    own.__post_init__()
    return own
