"""Commands that an export prints, for the user to paste into a shell."""

import shlex
from pathlib import Path


def argument(path: Path) -> str:
    """A path that no program takes for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def command(*words: str | Path) -> str:
    return "  " + shlex.join(argument(word) if isinstance(word, Path) else word for word in words)
