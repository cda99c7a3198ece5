"""Number formats: how a row of weights is laid out, and the plain-torch oracle for every kernel."""

from optlinear.formats.format import FLOAT_DTYPES, FORMAT_NAMES, Format, dense_format, get_format
from optlinear.formats.packing import code_values, pack, unpack

__all__ = [
    "FLOAT_DTYPES",
    "FORMAT_NAMES",
    "Format",
    "code_values",
    "dense_format",
    "get_format",
    "pack",
    "unpack",
]
