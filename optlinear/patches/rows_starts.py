"""Rows on their way into the table."""

from optlinear.patches.patch import Patch

ROWS: tuple[Patch, ...] = ()
