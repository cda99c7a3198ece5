"""Giving the modules in an adapter's files other paths: those of the published checkpoint, and back."""

import re
from collections.abc import Mapping
from typing import Any

from optlinear.checkpoint import peft_keys as names

# For some modules' paths, the paths that they are to have.
Paths = Mapping[str, str]

_NAME_LISTS = ("target_modules", "target_parameters", "modules_to_save")
_PATTERNS = ("rank_pattern", "alpha_pattern")


def renamed(name: str, paths: Paths) -> str:
    """The new name of a module, or of anything inside one."""
    parts = name.split(".")
    for count in range(len(parts), 0, -1):
        path = ".".join(parts[:count])
        if path in paths:
            return ".".join([paths[path], *parts[count:]])
    return name


def renamed_key(key: str, paths: Paths) -> str:
    prefix = f"{names.key()}."
    return prefix + renamed(key.removeprefix(prefix), paths) if key.startswith(prefix) else key


def renamed_patterns(fields: Mapping[str, Any], paths: Paths) -> dict[str, dict[str, Any]]:
    """The config's patterns of ranks and alphas. Those that we write are each one escaped name."""

    def new_pattern(pattern: str) -> str:
        name = pattern.removeprefix("^").replace("\\", "")
        return f"^{re.escape(renamed(name, paths))}" if pattern == f"^{re.escape(name)}" else pattern

    return {
        field: {new_pattern(pattern): value for pattern, value in fields[field].items()}
        for field in _PATTERNS
        if isinstance(fields.get(field), dict)
    }


def renamed_fields(fields: Mapping[str, Any], paths: Paths) -> dict[str, Any]:
    """A copy of PEFT's config. A value of the wrong kind is left for the config's own checks."""
    changed = {**fields, **renamed_patterns(fields, paths)}
    for field in _NAME_LISTS:
        if isinstance(fields.get(field), list):
            changed[field] = [
                renamed(name, paths) if isinstance(name, str) else name for name in fields[field]
            ]
    tables = fields.get("trainable_token_indices")
    if isinstance(tables, dict):
        changed["trainable_token_indices"] = {renamed(path, paths): ids for path, ids in tables.items()}
    return changed
