"""The parts that most layouts have, each read a few rows at a time: codes, scales and column orders."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optlinear.checkpoint.readers.entries import check_group
from optlinear.checkpoint.readers.quantized import Quantized, Repacked, take
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError, NonFiniteError
from optlinear.formats import ColumnOrders, Fields, Format
from optlinear.formats.format import FLOAT_DTYPES

Sources = dict[str, Source]
# Gives rows `[start, stop)` of one matrix of a weight: `read(matrix, start, stop)`.
PartReader = Callable[[int, int, int], Tensor]

_ACTIVATION_PARTS = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point"),
)
_CACHE_PART = re.compile(r"(attn|attention|[kv]_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$")


def from_parts(
    fmt: Format, shape: Sequence[int], dtype: torch.dtype, is_matrix: bool = False, **parts: PartReader | None
) -> Quantized:
    """A weight of `shape`, from a reader for each of the `Fields` that `fmt` has."""

    def make(matrix: int, start: int, stop: int) -> Tensor:
        fields = Fields(**{name: read(matrix, start, stop) for name, read in parts.items() if read})
        return fields._replace(scales=fields.scales.to(fmt.scale_dtype)).joined()

    return Quantized(
        fmt, Repacked((*shape[:-1], fmt.row_bytes(shape[-1])), make), shape[-1], dtype, is_matrix
    )


def rows_of(source: Source) -> PartReader:
    """Return a function that reads rows of a matrix, or of a stack of matrices."""

    def read(matrix: int, start: int, stop: int) -> Tensor:
        stack = source.ndim - 2
        out = torch.empty(*[1] * stack, stop - start, source.shape[-1], dtype=source.dtype, device="cpu")
        source.read_into(out, (*[matrix] * stack, start, 0))
        return out.flatten(0, -2)

    return read


def as_stream(source: Source) -> Source:
    """Codes that are packed along the last dimension already, as bytes."""
    return source.viewed((*source.shape[:-1], source.shape[-1] * source.dtype.itemsize), torch.uint8)


def take_matrix(sources: Sources, key: str, *dtypes: torch.dtype, shape: Sequence[int] = ()) -> Source:
    """As `take`, for a matrix or a stack of them, in one of `dtypes` and of `shape` if that is given."""
    source = take(sources, key)
    fits = tuple(source.shape) == tuple(shape) if shape else source.ndim in (2, 3)
    if source.dtype not in dtypes or not fits:
        raise CheckpointError(
            f"{key} is {source.dtype} of shape {tuple(source.shape)}, but {' or '.join(map(str, dtypes))} "
            f"{f'of shape {tuple(shape)}' if shape else 'with 2 or 3 dimensions'} is needed."
        )
    return source


def finite(key: str, values: Tensor) -> Tensor:
    if not values.float().isfinite().all():
        raise NonFiniteError(f"The scale {key} holds NaN or infinite values. The checkpoint is damaged.")
    return values


class Grid:
    """A tensor with one value for each block of a weight, such as its scales. It is a `PartReader`.

    Args:
        shape: The weight's.
        block: Its rows and columns that share a value.
        dtypes: Those that the tensor may have.
        bytes_as: What a tensor of plain bytes stands for.
        transposed: Whether the file has the tensor's last two dimensions the other way round.
    """

    def __init__(
        self,
        sources: Sources,
        key: str,
        shape: Sequence[int],
        block: Sequence[int],
        dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
        bytes_as: torch.dtype = torch.uint8,
        transposed: bool = False,
    ) -> None:
        source, (*stack, rows, width) = take(sources, key), shape
        grid = (*stack, -(-rows // block[0]), -(-width // block[1]))
        if grid[-2:] == (1, 1) and math.prod(source.shape) == 1:
            grid = (1, 1)
        # With one value a row, libraries differ in where they put dimensions of 1.
        is_column = grid[-1] == 1 and [n for n in source.shape if n != 1] == [n for n in grid if n != 1]
        stored = (*grid[:-2], grid[-1], grid[-2]) if transposed else grid
        if tuple(source.shape) != stored and not is_column:
            raise CheckpointError(f"{key} has shape {tuple(source.shape)}, but {stored} is needed.")
        check_group(key, block[0], rows)
        check_group(key, block[1], width)
        self.dtype = bytes_as if source.dtype == torch.uint8 else source.dtype
        if self.dtype not in dtypes:
            raise CheckpointError(f"{key} is {source.dtype}, but {' or '.join(map(str, dtypes))} is needed.")
        values = source.viewed(stored, self.dtype)
        self.key, self.block_rows = key, block[0]
        self.read = rows_of(values.transpose(-1, -2) if transposed else values)

    def __call__(self, matrix: int, start: int, stop: int) -> Tensor:
        first = start // self.block_rows
        values = finite(self.key, self.read(matrix, first, (stop - 1) // self.block_rows + 1))
        return values[torch.arange(start, stop, device="cpu") // self.block_rows - first]


def global_factor(sources: Sources, key: str, shape: Sequence[int], divides: bool) -> PartReader:
    """NVFP4's one scale for a whole matrix, as each row's `factors`."""
    grid = Grid(sources, key, shape, shape[-2:])

    def read(matrix: int, start: int, stop: int) -> Tensor:
        value = grid(matrix, start, stop).float()
        one = torch.ones_like(value)
        if divides and not value.all():
            raise NonFiniteError(f"The scale {key} is zero, and the weights are divided by it.")
        return torch.cat([one, value] if divides else [value, one], dim=1)

    return read


def drop_activation_scales(sources: Sources) -> None:
    """Discard the scales of inputs, outputs and the cache. optlinear never quantizes those."""
    for key, source in list(sources.items()):
        if _CACHE_PART.search(key):
            del sources[key]
        elif source.is_quantized():
            stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
            for part in _ACTIVATION_PARTS:
                sources.pop(stem + part, None)


class Orders:
    """A checkpoint's column orders. Call `add` for every weight before the first call of `of`.

    Weights of one width and group size share a table, so that they have one format and can be fused.
    """

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int], dict[bytes, int]] = defaultdict(dict)
        self._chosen: dict[str, tuple[tuple[int, int], int]] = {}
        self._tables: dict[tuple[int, int], ColumnOrders | None] = {}

    def add(self, key: str, source: Source | None, width: int, group_size: int) -> None:
        """`source`, which is stored as `key`, has each column's group. None stands for the usual order."""
        groups, count = _usual(width, group_size), -(-width // group_size)
        if source is not None:
            if tuple(source.shape) != (width,) or source.dtype.is_floating_point:
                raise CheckpointError(
                    f"{key} is {source.dtype} of shape {tuple(source.shape)}, not {width} integers."
                )
            # compressed-tensors fills one that is not in use with -1.
            groups = groups if ((stored := source.read()) == -1).all() else stored
            if groups.min() < 0 or groups.max() >= min(count, 2**15):
                raise CheckpointError(f"{key} names a group outside the {count} that its weight has.")
        numbers = self._numbers[width, group_size]
        number = numbers.setdefault(groups.to(torch.int16).numpy().tobytes(), len(numbers))
        self._chosen[key] = (width, group_size), number

    def of(self, key: str) -> tuple[ColumnOrders | None, PartReader | None]:
        """A weight's `Format.orders` and the reader of its `order`. None if all columns are in order."""
        kind, number = self._chosen[key]
        if kind not in self._tables:
            rows = bytearray().join(self._numbers.pop(kind))
            table = torch.frombuffer(rows, dtype=torch.int16).view(-1, kind[0])
            self._tables[kind] = None if (table == _usual(*kind).short()).all() else ColumnOrders(table)

        def read(matrix: int, start: int, stop: int) -> Tensor:
            return torch.full((stop - start, 1), number, dtype=torch.int32, device="cpu")

        return self._tables[kind], read if self._tables[kind] else None


def planned_orders(width: int) -> ColumnOrders:
    """Placeholder column orders for the planner, which needs only their size."""
    return ColumnOrders(torch.zeros(1, width, dtype=torch.int16, device="cpu"))


def _usual(width: int, group_size: int) -> Tensor:
    return torch.arange(width, device="cpu") // group_size
