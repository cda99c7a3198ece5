"""Reading the entries of a checkpoint's `quantization_config`, which may hold any value."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from optlinear.errors import CheckpointError

_LARGEST = 1 << 24


def wrong_entry(name: str, value: object, needed: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's quantization_config has {name}={value!r:.80}, but {needed} is needed. Correct "
        "its config.json, or download the checkpoint again."
    )


@dataclass(frozen=True)
class EntryKind:
    """A kind of value. `needed` names it in errors."""

    needed: str
    fits: Callable[[object], bool]

    def read(self, config: Mapping[str, Any], name: str, default: Any = None) -> Any:
        """The entry, or `default` if it is absent or null. Raises `CheckpointError` for another kind."""
        value = config.get(name)
        if value is None:
            return default
        if not self.fits(value):
            raise wrong_entry(name, value, self.needed)
        return value


def is_size(value: object) -> bool:
    return type(value) is int and 1 <= value <= _LARGEST


def _is_group(value: object) -> bool:
    return is_size(value) or (type(value) is int and value == -1)


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _is_block(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(is_size, value))


def _is_name_lists(value: object) -> bool:
    return isinstance(value, list | tuple) and all(_is_list_of(item, str) for item in value)


def _is_sections(value: object) -> bool:
    return isinstance(value, Mapping) and _is_list_of(list(value.values()), Mapping)


FLAG = EntryKind("true or false", lambda value: isinstance(value, bool))
TEXT = EntryKind("a string", lambda value: isinstance(value, str))
SIZE = EntryKind(f"an integer from 1 to {_LARGEST:,}", is_size)
GROUP = EntryKind(f"{SIZE.needed}, or -1 for whole rows,", _is_group)
BLOCK = EntryKind("a list of two positive integers", _is_block)
NAMES = EntryKind("a list of strings", lambda value: _is_list_of(value, str))
NAME_LISTS = EntryKind("a list of lists of strings", _is_name_lists)
SECTION = EntryKind("an object", lambda value: isinstance(value, Mapping))
SECTION_LIST = EntryKind("a list of objects", lambda value: _is_list_of(value, Mapping))
SECTIONS = EntryKind("an object whose values are objects", _is_sections)


def pattern_of(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError):
        raise wrong_entry("pattern", text, "a valid regular expression") from None


def check_group(key: str, size: int, length: int) -> None:
    """Refuse a size of group that the shape of the scales `key` cannot confirm.

    Sizes near the true one give as many groups, and would give some weights their neighbours' scale.
    Quantizers leave a short last group only where the size is a power of two.
    """
    if size < length and length % size and size.bit_count() != 1:
        raise CheckpointError(
            f"The checkpoint's quantization_config gives {key} groups of {size}, which neither divides its "
            f"weight's {length} nor is a power of two. Correct the size in its config.json."
        )
