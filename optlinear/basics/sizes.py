"""Byte counts as people write and read them, and plain tables."""

import re
from collections.abc import Sequence

from optlinear.errors import ConfigError

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: int | str) -> int:
    """`80GB` is 80 * 10^9 bytes and `80 GiB` is 80 * 2^30, in any case. A bare number counts bytes."""
    match = _SIZE.fullmatch(" ".join(str(size).split())) if len(str(size)) < 64 else None
    if match is not None:
        power = " kmgt".index((match[2] or " ").lower())
        count = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if count > 0:
            return count
    raise ConfigError(
        f"{size!r} is not a size. Write one such as 80GB, 80 GiB or 1.5TB, with a decimal point."
    )


def format_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


def format_table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
