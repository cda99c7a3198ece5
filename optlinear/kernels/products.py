"""Sums of matrix products, as one call of the C++ kernels takes them. This mirrors `OlProduct`."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.errors import ConfigError
from optlinear.formats import Format
from optlinear.formats.packing import check_packed
from optlinear.kernels.groups import Groups
from optlinear.kernels.library import TYPES

# It has room for nine terms. Python needs two, and masks neither.
PRODUCT = struct.Struct("14q" + "13qd32x" * 2 + f"{7 * 18 * 8}x")
_NO_MATRIX = (0,) * 6
_NO_TERM = (0,) * 14


class Packed(NamedTuple):
    """A packed weight `W`, decoded to `dtype`, as the right side of a product: `W.T` if `transposed`."""

    rows: Tensor
    format: Format
    width: int
    dtype: torch.dtype
    transposed: bool


# `scale * left @ right`. With groups, a dense `right` is `[experts, depth, n]`, and a packed one is stacked.
Term = tuple[Tensor, Tensor | Packed, float]
# The address of the `OlLayout` for a format, a width and a dtype.
FindLayout = Callable[[Format, int, torch.dtype], int]


def _dense(matrix: Tensor, held: list[Tensor], transposed: bool | None = None) -> tuple[int, ...]:
    """The fields of an `OlMatrix`. A matrix that cannot be read where it is gets a copy in `held`."""
    strides = matrix.stride()
    if transposed is None:
        transposed = strides[-2] == 1 and strides[-1] != 1
    if strides[-2 if transposed else -1] != 1 or matrix.is_neg():
        matrix = (matrix.mT if transposed else matrix).clone(memory_format=torch.contiguous_format)
        held.append(matrix)
        strides = (matrix.mT if transposed else matrix).stride()
    size = matrix.element_size()
    stride = strides[-1 if transposed else -2]
    return matrix.data_ptr(), 0, TYPES[matrix.dtype], stride * size, transposed, strides[0] * size


def describe_product(
    terms: Sequence[Term],
    dtype: torch.dtype,
    addend: Tensor | None,
    groups: Groups | None,
    splits_depth: bool,
    out: Tensor | None,
    find_layout: FindLayout,
) -> tuple[bytes, list[Tensor]]:
    """An `OlProduct`, and the tensors that must live until it has run. The first is its output."""
    held: list[Tensor] = []
    fields: list[float] = []
    experts = 1 if groups is None else groups.experts
    stacked = (experts,) if groups is not None and not splits_depth else ()
    m, n = terms[0][0].shape[0], None
    for left, right, scale in terms:
        if isinstance(right, Packed):
            packed, fmt, width, weight_dtype, transposed = right
            check_packed(packed, fmt, width)
            held.append(packed := packed.contiguous())
            height, row_bytes = packed.shape[0] // experts, packed.shape[1]
            shape = (*stacked, width, height) if transposed else (*stacked, height, width)
            layout = find_layout(fmt, width, weight_dtype)
            own = packed.data_ptr(), layout, TYPES[weight_dtype], row_bytes, transposed, height * row_bytes
        else:
            shape, own = right.shape, _dense(right, held, False if splits_depth else None)  # type: ignore[assignment]
        n, depth = shape[-1] if n is None else n, left.shape[-1]
        if left.shape != (m, depth) or shape != (*stacked, depth, n):
            raise ConfigError(f"{list(left.shape)} times {list(shape)} does not give a [{m}, {n}] matrix.")
        fields += (*_dense(left, held, splits_depth or None), *own, depth, scale)
    added = _NO_MATRIX if addend is None else _dense(addend.expand(m, n), held, False)  # type: ignore[arg-type]
    if out is None:
        out = terms[0][0].new_empty((experts, m, n) if splits_depth else (m, n), dtype=dtype)  # type: ignore[arg-type]
    offsets = 0
    if groups is not None:
        held.append(groups.offsets.to("cpu", torch.int64).contiguous())
        offsets = held[-1].data_ptr()
    header = out.data_ptr(), TYPES[dtype], m, n, offsets, experts, splits_depth, len(terms)
    return PRODUCT.pack(*header, *added, *fields, *_NO_TERM * (2 - len(terms))), [out, *held]
