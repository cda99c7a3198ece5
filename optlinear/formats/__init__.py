"""Number formats: how a row of weights is laid out, and the plain-torch oracle for every kernel."""

from optlinear.formats.codebooks import Codebook, register_format
from optlinear.formats.format import FLOAT_DTYPES, FORMAT_NAMES, Format, dense_format, get_format
from optlinear.formats.orders import ColumnOrders
from optlinear.formats.packing import Fields, code_values, pack, unpack
from optlinear.formats.quantization import QuantizationConfig

__all__ = [
    "FLOAT_DTYPES",
    "FORMAT_NAMES",
    "Codebook",
    "ColumnOrders",
    "Fields",
    "Format",
    "QuantizationConfig",
    "code_values",
    "dense_format",
    "get_format",
    "pack",
    "register_format",
    "unpack",
]
