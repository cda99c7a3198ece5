"""Checks of single settings. Each raises a `ConfigError` that names the setting."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from optlinear.errors import ConfigError


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bound = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name}={value!r}, but it must be an integer {bound}.")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or not low <= value <= high:
        bound = "" if low == -math.inf else f" from {low:g} to {high:g}"
        raise ConfigError(f"{name}={value!r}, but it must be a finite number{bound}.")


def check_names(name: str, value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(entry, str) and entry for entry in names):
        raise ConfigError(f"{name}={value!r}, but it must be a list of non-empty strings.")
    return tuple(sorted(names)) if isinstance(value, set | frozenset) else names


def check_regex(name: str, value: Any) -> None:
    try:
        re.compile(value)
    except (re.error, TypeError) as error:
        raise ConfigError(f"{name}={value!r} is not a valid regular expression: {error}.") from None


def check_sharding(value: object) -> None:
    if value != "auto" and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise ConfigError(f"base_weight_sharding={value!r}, but it must be a positive integer or 'auto'.")


def check_folder(name: str, value: object) -> None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name}={value!r}, but it must be the path of a folder.")


def check_flags(config: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(config, name), bool):
            raise ConfigError(f"{name}={getattr(config, name)!r}, but it must be True or False.")


def check_dropout(name: str, value: float) -> None:
    check_number(name, value, 0, 1)
    if value == 1:
        raise ConfigError(f"{name}=1 would drop every input. Use a probability below 1.")


def normalize(config: object, name: str, value: object) -> None:
    """Store the checked form of a field in a frozen dataclass."""
    object.__setattr__(config, name, value)


def unhonoured(
    options: Mapping[str, object], moot: Collection[str], honoured: Mapping[str, Sequence[object]]
) -> dict[str, object]:
    """The options that are set but cannot be honoured.

    Those in `moot`, and those at one of their `honoured` values, do not count.
    """
    return {
        name: value
        for name, value in options.items()
        if name not in moot and value not in honoured.get(name, (None, False))
    }
