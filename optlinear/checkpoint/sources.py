"""Tensors that are still on disk, of which any rectangular part (a "box") can be read alone.

Stacking, joining, chunking and transposing a `Source` with torch's own functions gives another `Source`,
so transformers' checkpoint conversions run on them without reading a byte.
"""

import bisect
import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optlinear.formats import Format
from optlinear.weight.calibrated import Calibrated
from optlinear.weight.file_reads import read_runs
from optlinear.weight.frozen import RowReader, row_chunks
from optlinear.weight.uploads import UPLOAD_ELEMENTS, Uploads

Starts = tuple[int, ...]
_LARGEST_GAP = 128


class NotLazyError(Exception):
    """An operation needs the values of a `Source`."""


def _put(values: Sequence[int], dim: int, value: int) -> Starts:
    return (*values[:dim], value, *values[dim + 1 :])


class Source:
    """A tensor of `shape` and `dtype` that is read on demand.

    Attributes:
        calibrated: Set for a weight of a packed base whose rows calibration chose.
    """

    shape: torch.Size
    dtype: torch.dtype
    calibrated: Calibrated | None = None

    def read_into(self, out: Tensor, starts: Starts) -> None:
        """Fill `out` with the box of its shape that begins at `starts`."""
        raise NotImplementedError

    def packed(self) -> "tuple[Format, Source] | None":
        """If the values are quantized already: their format, and their rows as `[..., row_bytes]`."""
        return None

    def is_quantized(self) -> bool:
        return False

    def reads_in_parts(self) -> bool:
        """Whether a small box can be had without reading the whole."""
        return True

    def viewed(self, shape: Sequence[int], dtype: torch.dtype) -> "Source":
        """The same bytes as another shape and dtype. Only for a tensor just as the checkpoint has it."""
        raise NotImplementedError

    def read(self, dtype: torch.dtype | None = None, device: torch.device | str = "cpu") -> Tensor:
        out = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        if not self.shape:
            self.read_into(out, ())
            return out
        for start, stop in row_chunks(range(self.shape[0]), math.prod(self.shape[1:])):
            self.read_into(out[start:stop], _put([0] * self.ndim, 0, start))
        return out

    def upload(self, dtype: torch.dtype, device: torch.device, uploads: Uploads) -> Tensor:
        """As `read`, to a GPU that the host does not wait for."""
        out = torch.empty(self.shape, dtype=dtype, device=device)

        def copy(box: Tensor, starts: Starts) -> None:
            pinned = uploads.take(box.shape, self.dtype)
            self.read_into(pinned, starts)
            box.copy_(uploads.send(pinned, device))

        if not self.shape:
            copy(out, ())
            return out
        for start, stop in row_chunks(range(self.shape[0]), math.prod(self.shape[1:]), UPLOAD_ELEMENTS):
            copy(out[start:stop], _put([0] * self.ndim, 0, start))
        return out

    def read_rows(self, start: int, stop: int) -> Tensor:
        """`self[start:stop]`, in new memory on the CPU."""
        out = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype, device="cpu")
        self.read_into(out, (start, *[0] * (self.ndim - 1)))
        return out

    def read_runs(self, out: Tensor, numbers: Sequence[int]) -> None:
        """Fill the contiguous `out[i]` with the slice of its shape that is at place `numbers[i]`."""
        leading = self.shape[: self.ndim - out.dim() + 1]
        for run, number in zip(out, numbers, strict=True):
            place = (number // math.prod(leading[dim + 1 :]) % size for dim, size in enumerate(leading))
            self.read_into(run[(None,) * len(leading)], (*place, *[0] * run.dim()))

    def row_reader(self, staging: "Staging | Uploads") -> RowReader:
        """Reads this matrix, or this stack of matrices, as one long run of rows."""
        *stack, height, width = self.shape

        def read(start: int, stop: int) -> Tensor:
            out = staging.take((stop - start, width), self.dtype)
            if not stack:
                self.read_into(out, (start, 0))
                return out
            for matrix in range(start // height, (stop - 1) // height + 1):
                first, last = max(start, matrix * height), min(stop, (matrix + 1) * height)
                self.read_into(out[None, first - start : last - start], (matrix, first - matrix * height, 0))
            return out

        return read

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Source":
        return self

    def transpose(self, dim0: int, dim1: int) -> "Source":
        dims = dim0 % self.ndim, dim1 % self.ndim
        if isinstance(self, _Transposed) and set(dims) == set(self.dims):
            return self.source
        return _Transposed(self, dims)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple["Source", ...]:
        sizes = [
            p.shape[dim] for p in torch.empty(self.shape, device="meta").split(split_size_or_sections, dim)
        ]  # type: ignore[arg-type]
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(_Narrowed(self, dim % self.ndim, *box) for box in zip(starts, sizes, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Source", ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LAZY:
            raise NotLazyError(func.__name__)
        return _LAZY[func](*args, **(kwargs or {}))


class Staging:
    """One reused buffer. Allocating for each chunk leaves the C allocator holding many times more."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bytes):
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._bytes[:size].view(dtype).view(*shape)


class InMemory(Source):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor.detach(), tensor.shape, tensor.dtype

    def read_into(self, out: Tensor, starts: Starts) -> None:
        out.copy_(self.tensor[tuple(slice(s, s + n) for s, n in zip(starts, out.shape, strict=True))])

    def viewed(self, shape: Sequence[int], dtype: torch.dtype) -> Source:
        return InMemory(self.tensor.reshape(-1).view(dtype).view(tuple(shape)))


class InFile(Source):
    """A contiguous tensor at `offset` of the file that `open_file` returns."""

    def __init__(
        self, open_file: Callable[[], io.FileIO], offset: int, shape: Sequence[int], dtype: torch.dtype
    ):
        self.open_file, self.offset, self.shape, self.dtype = open_file, offset, torch.Size(shape), dtype

    def read_into(self, out: Tensor, starts: Starts) -> None:
        direct = out.dtype == self.dtype and out.device.type == "cpu" and out.is_contiguous()
        target = out if direct else torch.empty(out.shape, dtype=self.dtype, device="cpu")
        # The box is one run of the file from its last partial dimension inwards.
        outer = max((d for d in range(self.ndim) if out.shape[d] != self.shape[d]), default=0)
        strides = [math.prod(self.shape[d + 1 :]) * self.dtype.itemsize for d in range(self.ndim)]
        origin = self.offset + sum(start * stride for start, stride in zip(starts, strides, strict=True))
        offsets = [origin]
        for size, stride in zip(out.shape[:outer], strides, strict=False):
            offsets = [offset + step for offset in offsets for step in range(0, size * stride, stride or 1)]
        read_runs(self.open_file(), offsets, target)
        if not direct:
            out.copy_(target)

    def read_runs(self, out: Tensor, numbers: Sequence[int]) -> None:
        size = out.nbytes // len(numbers)
        read_runs(self.open_file(), [self.offset + number * size for number in numbers], out)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype) -> Source:
        return InFile(self.open_file, self.offset, shape, dtype)


class _Rearranged(Source):
    """`parts`, rearranged along `dims`. If that keeps rows whole, it also works on packed rows."""

    parts: Sequence[Source]
    dims: tuple[int, ...]

    def rebuild(self, parts: Sequence[Source]) -> Source:
        raise NotImplementedError

    def is_quantized(self) -> bool:
        return any(part.is_quantized() for part in self.parts)

    def packed(self) -> tuple[Format, Source] | None:
        found = [packed for part in self.parts if (packed := part.packed()) is not None]
        if len(found) < len(self.parts) or len({fmt for fmt, _ in found}) > 1 or self.ndim - 1 in self.dims:
            return None
        return found[0][0], self.rebuild([rows for _, rows in found])


class _Transposed(_Rearranged):
    def __init__(self, source: Source, dims: tuple[int, int]) -> None:
        self.source, self.parts, self.dims, self.dtype = source, [source], dims, source.dtype
        self.shape = torch.Size(self._swap(source.shape))

    def _swap(self, values: Sequence[int]) -> Starts:
        first, second = self.dims
        return _put(_put(values, first, values[second]), second, values[first])

    def read_into(self, out: Tensor, starts: Starts) -> None:
        self.source.read_into(out.transpose(*self.dims), self._swap(starts))

    def rebuild(self, parts: Sequence[Source]) -> Source:
        return parts[0].transpose(*self.dims)


class _Narrowed(_Rearranged):
    def __init__(self, source: Source, dim: int, start: int, length: int) -> None:
        self.parts, self.dims, self.start, self.dtype = [source], (dim,), start, source.dtype
        self.shape = torch.Size(_put(source.shape, dim, length))

    def read_into(self, out: Tensor, starts: Starts) -> None:
        self.parts[0].read_into(out, _put(starts, self.dims[0], starts[self.dims[0]] + self.start))

    def rebuild(self, parts: Sequence[Source]) -> Source:
        return _Narrowed(parts[0], self.dims[0], self.start, self.shape[self.dims[0]])


class Permuted(_Rearranged):
    """`source.index_select(dim, order)`."""

    def __init__(self, source: Source, dim: int, order: Tensor) -> None:
        self.parts, self.dims, self.order = [source], (dim,), order
        self.shape, self.dtype = source.shape, source.dtype

    def read_into(self, out: Tensor, starts: Starts) -> None:
        dim = self.dims[0]
        wanted, places = self.order[starts[dim] : starts[dim] + out.shape[dim]].sort()
        # Neighbours are read in one run, with what lies between them.
        cuts = ((wanted.diff() > _LARGEST_GAP).nonzero()[:, 0] + 1).tolist()
        for own, targets in zip(wanted.tensor_split(cuts), places.tensor_split(cuts), strict=True):
            first, count = int(own[0]), int(own[-1] - own[0]) + 1
            run = out.new_empty(_put(out.shape, dim, count))
            self.parts[0].read_into(run, _put(starts, dim, first))
            out.index_copy_(dim, targets.to(out.device), run.index_select(dim, (own - first).to(out.device)))

    def rebuild(self, parts: Sequence[Source]) -> Source:
        return Permuted(parts[0], self.dims[0], self.order)


class Joined(_Rearranged):
    """`torch.cat`, or with `stack` `torch.stack`."""

    def __init__(self, parts: Sequence[Source], dim: int = 0, stack: bool = False) -> None:
        # On meta tensors torch works out the shape, and refuses parts that do not fit.
        metas = [torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts]
        joined = (torch.stack if stack else torch.cat)(metas, dim)
        self.parts, self.stack, self.shape, self.dtype = list(parts), stack, joined.shape, joined.dtype
        self.dims = (dim % joined.dim(),)
        self.edges = list(itertools.accumulate((1 if stack else p.shape[dim] for p in parts), initial=0))

    def read_into(self, out: Tensor, starts: Starts) -> None:
        dim = self.dims[0]
        begin = bisect.bisect_right(self.edges, starts[dim]) - 1
        for index in range(begin, bisect.bisect_left(self.edges, starts[dim] + out.shape[dim])):
            part, low, high = self.parts[index], self.edges[index], self.edges[index + 1]
            first, last = max(low, starts[dim]), min(high, starts[dim] + out.shape[dim])
            if first < last and self.stack:
                part.read_into(out.select(dim, first - starts[dim]), starts[:dim] + starts[dim + 1 :])
            elif first < last:
                part.read_into(
                    out.narrow(dim, first - starts[dim], last - first), _put(starts, dim, first - low)
                )

    def rebuild(self, parts: Sequence[Source]) -> Source:
        return Joined(parts, self.dims[0], self.stack)


_LAZY: dict[Any, Callable[..., Any]] = {
    torch.cat: Joined,
    torch.stack: lambda parts, dim=0: Joined(parts, dim, stack=True),
    torch.chunk: Source.chunk,
    torch.split: Source.split,
    torch.transpose: lambda source, dim0, dim1: source.transpose(dim0, dim1),
}
