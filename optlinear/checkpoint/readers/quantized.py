"""What a reader makes of a checkpoint's tensors: rows that are repacked on demand, never quantized again."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.checkpoint.sources import Source, Starts
from optlinear.errors import CheckpointError, NonFiniteError
from optlinear.formats import Format, pack


class Quantized(Source):
    """Values that exist as packed rows.

    Attributes:
        is_matrix: True if it is `[out, in]` even for a layer whose dense weight is stored transposed.
        other_way: For a stack whose scales fit its columns as well as its rows, its packed transpose.
    """

    other_way: "Quantized | None" = None

    def __init__(self, fmt: Format, rows: Source, width: int, dtype: torch.dtype, is_matrix: bool) -> None:
        self.format, self.rows, self.dtype, self.is_matrix = fmt, rows, dtype, is_matrix
        self.shape = torch.Size([*rows.shape[:-1], width])

    def is_quantized(self) -> bool:
        return not self.format.is_dense

    def packed(self) -> tuple[Format, Source]:
        return self.format, self.rows

    def transpose(self, dim0: int, dim1: int) -> Source:
        if self.other_way is not None and {dim0 % self.ndim, dim1 % self.ndim} == {1, 2}:
            return self.other_way
        return super().transpose(dim0, dim1)

    def read_into(self, out: Tensor, starts: Starts) -> None:
        packed = torch.empty(*out.shape[:-1], self.rows.shape[-1], dtype=torch.uint8, device="cpu")
        self.rows.read_into(packed, (*starts[:-1], 0))
        values = kernels.decode(packed.flatten(0, -2), self.format, self.shape[-1], self.dtype)
        out.copy_(values[:, starts[-1] : starts[-1] + out.shape[-1]].view(out.shape))


class Repacked(Source):
    """Whole packed rows, made on demand by `make(matrix, first row, last row)`."""

    def __init__(self, shape: tuple[int, ...], make: Callable[[int, int, int], Tensor]) -> None:
        self.shape, self.dtype, self.make = torch.Size(shape), torch.uint8, make

    def read_into(self, out: Tensor, starts: Starts) -> None:
        first = starts[0] if self.ndim == 3 else 0
        for offset, matrix in enumerate(out if self.ndim == 3 else [out]):
            matrix.copy_(self.make(first + offset, starts[-2], starts[-2] + len(matrix)))


def take(sources: dict[str, Source], key: str, count: int | None = None) -> Source:
    """Remove and return a part of a quantized weight, which must exist and hold `count` values."""
    if key not in sources:
        raise CheckpointError(f"{key} is missing, so its quantized weight cannot be decoded.")
    if count is not None and math.prod(sources[key].shape) != count:
        raise CheckpointError(f"{key} has shape {tuple(sources[key].shape)}, but {count} values are needed.")
    return sources.pop(key)


def pack_checked(key: str, codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    """`formats.pack`, with the weight's name in the error for a code or scale that is not finite."""
    try:
        return pack(codes, scales, fmt)
    except NonFiniteError:
        raise NonFiniteError(f"{key} or its scale holds NaN or infinite values.") from None
