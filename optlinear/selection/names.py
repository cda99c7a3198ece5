"""Matching dotted module names."""

from collections.abc import Iterable


def has_segments(name: str, pattern: str) -> bool:
    """Whether `pattern` is a run of whole segments of `name`: `mlp.gate` is not in `mlp.gate_proj`."""
    return f".{pattern}." in f".{name}."


def first_match(name: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if has_segments(name, pattern)), None)


def ends_with(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def ancestors(path: str) -> list[str]:
    """The paths of the modules above `path`, from the root down."""
    segments = path.split(".") if path else []
    return [".".join(segments[:length]) for length in range(len(segments))]
