"""What the fast GPU kernels are told of a format, when they are compiled."""

import math
from dataclasses import dataclass

import torch

from optlinear.formats import Format
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import dtype_name
from optlinear.formats.packing import code_values
from optlinear.formats.tables import OVER_127

# The weights that one thread decodes at a time.
RUN = 32
# The widest load, in bytes. Tensors that a fast kernel reads or writes start at a multiple of it.
ALIGNMENT = 16


@dataclass(frozen=True)
class Coding:
    """Rows of one format, at one width or at several. Triton caches compiled kernels by its `repr`.

    Attributes:
        table_bits: The fp32 bits of a table's values. As floats, Triton would drop the sign of -0.
        has_nan: Whether the highest codes stand for NaN or infinity.
        scale: The name of the scales' dtype.
        unit: What every weight is multiplied by, after its scale.
        group: The weights that share a scale.
        span: How many neighbours in a run are sure to share one.
        alignment: Every row starts at a multiple of this many bytes.
    """

    spec: str
    kind: str
    bits: int
    mantissa_bits: int
    table_bits: tuple[int, ...]
    has_nan: bool
    scale: str
    scale_bytes: int
    zero_point: int
    unit: float
    group: int
    span: int
    alignment: int


# By the format's spec, since a format itself would keep its column orders alive.
_known: dict[tuple[str, int], Coding | None] = {}


def coding_of(fmt: Format, width: int) -> Coding | None:
    """None for rows that the fast kernels cannot read."""
    key = fmt.spec, width
    if key not in _known:
        _known[key] = _describe(fmt, width)
    return _known[key]


def _describe(fmt: Format, width: int) -> Coding | None:
    group = fmt.group_width(width)
    span = 1 if fmt.orders else math.gcd(group, RUN)
    if fmt.is_dense or fmt.is_blocks or width % RUN or (span < 16 and not fmt.orders):
        return None
    book = CODEBOOKS[fmt.name]
    table = code_values(fmt).view(torch.uint32).tolist() if book.kind == "table" else []
    return Coding(
        spec=fmt.spec,
        kind=book.kind,
        bits=fmt.bits,
        mantissa_bits=book.mantissa_bits,
        table_bits=tuple(table),
        has_nan=not all(map(math.isfinite, book.values)),
        scale=dtype_name(fmt.scale_dtype),
        scale_bytes=fmt.scale_dtype.itemsize,
        zero_point=int(fmt.zero_point),
        unit=OVER_127 if fmt.over_127 else 1.0,
        group=group,
        span=span,
        alignment=math.gcd(fmt.row_bytes(width), ALIGNMENT),
    )
