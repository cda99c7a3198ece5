"""Matching dotted module names."""

import difflib
import re
from collections.abc import Iterable


def has_segments(name: str, pattern: str) -> bool:
    """Whether `pattern` is a run of whole segments of `name`: `mlp.gate` is not in `mlp.gate_proj`."""
    return f".{pattern}." in f".{name}."


def first_match(name: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if has_segments(name, pattern)), None)


def ends_with(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def last_segment(name: str) -> str:
    return name.rpartition(".")[2]


def spells_out(pattern: str, name: str) -> bool:
    """Whether a target, which may be a regex, has the last segment of `name` as a word of its own."""
    return last_segment(name) in re.findall(r"\w+", pattern)


def near_names(wanted: str, names: Iterable[str]) -> str:
    """A sentence for an error, with those of `names` that `wanted` may have meant."""
    tails = sorted({".".join(name.split(".")[-1 - wanted.count(".") :]) for name in names if name})
    close = difflib.get_close_matches(wanted, tails, n=5, cutoff=0.5)
    return f"Near names: {', '.join(close)}." if close else f"The model has: {', '.join(tails[:20])}."


def ancestors(path: str) -> list[str]:
    """The paths of the modules above `path`, from the root down."""
    segments = path.split(".") if path else []
    return [".".join(segments[:length]) for length in range(len(segments))]
