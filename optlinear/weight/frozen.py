"""A frozen matrix: this rank's packed rows, and the products with the whole.

It is a plain object, not a parameter or a buffer: engines broadcast, partition, cast and checkpoint
those, and each of these silently destroys bytes that differ by rank.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from optlinear import kernels
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError, UnsupportedError
from optlinear.formats import FLOAT_DTYPES, Format, dense_format
from optlinear.formats.packing import check_values
from optlinear.interop.engines import whole
from optlinear.kernels import grouped
from optlinear.kernels.groups import Groups
from optlinear.weight import ranks, scratch
from optlinear.weight.buckets import Bucket
from optlinear.weight.calibrated import Calibrated
from optlinear.weight.digests import digest
from optlinear.weight.expert_shares import ExpertShare
from optlinear.weight.finite_checks import non_finite_error
from optlinear.weight.host_rows import HostRows
from optlinear.weight.placement import Placement, offloaded_rows, rows_per_shard
from optlinear.weight.postponing import Experience
from optlinear.weight.spill import SpilledRows
from optlinear.weight.uploads import PACKED_UPLOAD_BYTES, UPLOAD_ELEMENTS, Uploads

CHUNK_ELEMENTS = 1 << 21
_view_versions = itertools.count()
_Result = TypeVar("_Result")

# Returns rows [start, stop) of a matrix. The result may be overwritten by the next call.
RowReader = Callable[[int, int], Tensor]


def row_chunks(rows: range, width: int, elements: int | None = None) -> Iterator[tuple[int, int]]:
    """Runs of rows that have at most `elements`, by default `CHUNK_ELEMENTS`, or else one row."""
    step = max(1, (elements or CHUNK_ELEMENTS) // max(1, width))
    for start in range(rows.start, rows.stop, step):
        yield start, min(start + step, rows.stop)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise UnsupportedError(
            f"{name} would be {dtype}, but a frozen weight is bfloat16, float16 or float32."
        )


class FrozenWeight:
    """A `[rows, width]` matrix in `format`. Fused experts are stacked along the rows.

    Attributes:
        dtype: What the values decode to. Casting the model changes this, never the bytes.
        own: The rows that this rank holds; the first are `resident`, the rest `offloaded`.
        share: Set if those are whole experts, to which tokens are sent. No pass then gathers the weight.
        tag: Identifies the weight to the other ranks.
        edition: Stands for the changes to a sharded weight since it was loaded. Ranks must agree on it.
        bucket: The weights that it is fetched with, in a pass.
        experience: What recomputation has shown about its product.
        calibrated: Set while it holds the bytes that calibration chose.
    """

    calibrated: Calibrated | None = None
    share: ExpertShare | None = None

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        format: Format,
        dtype: torch.dtype,
        device: torch.device,
        placement: Placement,
        share: ExpertShare | None = None,
    ) -> None:
        check_dtype(name, dtype)
        self.name, self.format, self.dtype, self.placement = name, format, dtype, placement
        self.rows, self.width = shape
        self.row_bytes = format.row_bytes(self.width)
        self.share = share
        self.own = (share or placement).own_rows(self.rows)
        self.version = self.edition = 0
        self.is_whole = placement.shards == 1 and placement.offload_ratio == 0
        most = rows_per_shard(self.rows, placement.shards)
        if share is not None:
            most = self.rows // share.experts * share.most
        self.gather_bytes = most * placement.shards * self.row_bytes
        self.tag = digest(name, tuple(shape), format.spec, placement.serial)
        away = offloaded_rows(len(self.own), placement.offload_ratio)
        self.resident = torch.empty(len(self.own) - away, self.row_bytes, dtype=torch.uint8, device=device)
        self.offloaded: HostRows | SpilledRows
        if placement.spill is not None:
            self.offloaded = SpilledRows(placement.spill, away, self.row_bytes)
        else:
            self.offloaded = HostRows.empty(away, self.row_bytes, device, placement.slabs)
        self.bucket: Bucket | None = None
        self.experience = Experience()
        self._register()

    @classmethod
    def over(cls, name: str, matrix: Tensor) -> "FrozenWeight":
        """A dense matrix as a frozen weight, in the same memory if it is contiguous."""
        shape, dtype = (len(matrix), matrix.shape[1]), matrix.dtype
        check_dtype(name, dtype)
        weight = cls(name, shape, dense_format(dtype), dtype, torch.device("meta"), Placement())
        weight.resident = whole(matrix).contiguous().view(torch.uint8)
        # The values may have changed since the last such view, so nothing cached for that one is valid.
        weight.version = next(_view_versions)
        return weight

    @property
    def device(self) -> torch.device:
        return self.resident.device

    @property
    def nbytes(self) -> int:
        """The packed bytes that this rank holds, offloaded or not."""
        return len(self.own) * self.row_bytes

    @property
    def identity(self) -> tuple[object, ...]:
        """A key that is equal for weights with equal rows.

        For a sharded weight it is the same for all its copies, since ranks may be using different ones.
        """
        return (
            (id(self), self.version) if self.placement.shards == 1 else (self.tag, self.edition, self.device)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.bucket is not None:
            self.bucket.add(self)
        self._register()
        self._pin()

    def _register(self) -> None:
        if (peers := self.placement.gatherer.peers) is not None:
            peers.register(self)

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Take the device and dtype that `Module._apply` gives a parameter."""
        probe = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        check_dtype(self.name, probe.dtype)
        self.dtype = probe.dtype
        if probe.device != self.device:
            self.placement.gatherer.settle()
            self.resident = self.resident.to(probe.device)
            self.version += 1
            self._pin()

    def _pin(self) -> None:
        if isinstance(self.offloaded, HostRows):
            self.offloaded.serve(self.device, self.placement.slabs)

    # Writing

    def encode(self, rows: Tensor, out: Tensor | None = None, non_finite: Tensor | None = None) -> Tensor:
        try:
            return kernels.encode(rows.to(self.device, self.dtype).contiguous(), self.format, out, non_finite)
        except NonFiniteError:
            raise non_finite_error(self.name, self.dtype) from None

    def fill(self, read: RowReader, uploads: Uploads | None = None) -> None:
        """Encode this rank's rows, a chunk at a time.

        Args:
            uploads: The route of a load to a GPU. With it the rows are in place, and `NonFiniteError` is
                raised, only when that is settled.
        """
        self.placement.gatherer.settle()
        self.calibrated = None
        if uploads is None:
            self._fill_at_once(read)
        else:
            self._queue_fill(read, uploads)
        self.version += 1

    def _fill_at_once(self, read: RowReader) -> None:
        for start, stop in row_chunks(self.own, self.width):
            first, last = start - self.own.start, stop - self.own.start
            if last <= len(self.resident):
                self.encode(read(start, stop), self.resident[first:last])
            else:
                out = self.placement.staging(stop - start, self.row_bytes, self.device)
                self.write_own(first, self.encode(read(start, stop), out))

    def _queue_fill(self, read: RowReader, uploads: Uploads) -> None:
        non_finite = uploads.checks.flag(self.name, self.dtype, self.device)
        for start, stop in row_chunks(self.own, self.width, UPLOAD_ELEMENTS):
            rows = uploads.send(read(start, stop), self.device)
            first, last = start - self.own.start, stop - self.own.start
            if last <= len(self.resident):
                self.encode(rows, self.resident[first:last], non_finite)
            else:
                self._queue_write(first, self.encode(rows, non_finite=non_finite), uploads)

    def _queue_write(self, start: int, packed: Tensor, uploads: Uploads) -> None:
        """As `write_own`, but the host does not wait. `packed` may be on either side."""
        near, far_start = self._split(start, len(packed))
        if near:
            self.resident[start : start + near] = uploads.send(packed[:near], self.device)
        far = packed[near:]
        if isinstance(self.offloaded, HostRows):
            self.offloaded.write(far_start, far, non_blocking=True)
        elif far.is_cpu:
            self.offloaded.write(far_start, far)
        elif len(far):
            uploads.bring_back(far, partial(self.offloaded.write, far_start))
        self.version += 1

    def fill_packed(self, read: RowReader, uploads: Uploads | None = None) -> None:
        """Take this rank's rows as they are. Runs are long, as some layouts need a read for each column.

        Args:
            uploads: As for `fill`, but damaged rows raise at once.
        """
        self.placement.gatherer.settle()
        chunk_bytes = 2 * CHUNK_ELEMENTS if uploads is None else PACKED_UPLOAD_BYTES
        for start, stop in row_chunks(self.own, self.row_bytes, chunk_bytes):
            packed = read(start, stop)
            self._check_packed(packed)
            if uploads is None:
                self.write_own(start - self.own.start, packed)
            else:
                self._queue_write(start - self.own.start, packed, uploads)

    def _check_packed(self, packed: Tensor) -> None:
        try:
            check_values(packed, self.format, self.width)
        except NonFiniteError:
            raise NonFiniteError(
                f"{self.name} has a scale or a code that is NaN or infinite. The checkpoint is damaged."
            ) from None
        except ConfigError as error:
            raise CheckpointError(f"{self.name} is damaged in the checkpoint. {error}") from None

    def note_change(self, *values: object) -> None:
        """Record the inputs of a change to all rows, to detect ranks that changed the weight differently."""
        if self.placement.shards > 1:
            self.placement.gatherer.settle()
            self.edition = digest(*values)

    def write_own(self, start: int, packed: Tensor) -> None:
        self.placement.gatherer.settle()
        near, far_start = self._split(start, len(packed))
        self.resident[start : start + near] = packed[:near]
        self.offloaded.write(far_start, packed[near:])
        self.version += 1

    # Reading

    def _split(self, start: int, count: int) -> tuple[int, int]:
        """Of `count` own rows from `start`: how many are resident, and where the rest begin."""
        held = len(self.resident)
        return max(0, min(count, held - start)), max(0, start - held)

    def own_packed(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Own rows `[start, stop)`, counted from this rank's first. Do not write to the result."""
        stop = len(self.own) if stop is None else stop
        if stop <= len(self.resident):
            return self.resident[start:stop]
        out, (near, far_start) = (
            self.resident.new_empty(stop - start, self.row_bytes),
            self._split(start, stop - start),
        )
        out[:near] = self.resident[start : start + near]
        self.offloaded.read(far_start, out[near:])
        return out

    def own_chunks(self) -> Iterator[tuple[int, Tensor]]:
        """This rank's rows decoded, a few megabytes at a time, each run with the number of its first."""
        for start, stop in row_chunks(self.own, self.width):
            yield start, self.decode(self.own_packed(start - self.own.start, stop - self.own.start))

    def sum_over_shards(self, own: Tensor) -> Tensor:
        """Add up, in place, what each rank made from its own rows. Every rank must call this."""
        if (peers := self.placement.gatherer.peers) is not None:
            self.placement.gatherer.settle()
            ranks.current_task().meet()
            dist.all_reduce(own, group=peers.data_group)
        return own

    def use(self, compute: Callable[[Tensor], _Result]) -> _Result:
        """Return `compute(all packed rows)`. If the weight is sharded, every rank must call this.

        `compute` may use this weight again, but no other.
        """
        return compute(self.resident) if self.is_whole else _use_gathered(self, compute)

    def decode(self, packed: Tensor) -> Tensor:
        return kernels.decode(packed, self.format, self.width, self.dtype)

    def dense(self) -> Tensor:
        """A new dense copy of the whole matrix. Every rank must call this."""
        return self.use(self.decode)

    # Products, with no autograd

    def matmul(self, x: Tensor, packed: Tensor, out: Tensor | None = None) -> Tensor:
        return kernels.matmul(x, packed, self.format, self.width, self.dtype, out)

    def matmul_backward(self, grad: Tensor, packed: Tensor, out: Tensor | None = None) -> Tensor:
        return kernels.matmul_backward(grad, packed, self.format, self.width, self.dtype, out)

    def product(self, x: Tensor, wide: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
        """`x @ W.T + bias` in the dtype of `wide`, which is `x` in the fastest dtype.

        With `exact`, an unquantized weight gives the plain model's result bit for bit. If `wide` is not `x`
        the result may lie in scratch memory, which the cast back to the dtype of `x` leaves.
        """
        if self.is_whole:
            return self._product(x, wide, bias, exact, self.resident)
        return self.use(partial(self._product, x, wide, bias, exact))

    def product_and_casts(
        self, x: Tensor, wide: Tensor, bias: Tensor | None, exact: bool, first: Tensor, second: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`product`, and two tensors in the dtype of `wide`."""
        if self.format.is_dense:
            return self.product(x, wide, bias, exact), first.to(wide.dtype), second.to(wide.dtype)
        layout = self.format, self.width, self.dtype
        y, first, second = self.use(
            lambda packed: kernels.matmul_and_cast(wide, packed, *layout, first, second)
        )
        return y if bias is None else y.add_(bias), first, second

    def _product(self, x: Tensor, wide: Tensor, bias: Tensor | None, exact: bool, packed: Tensor) -> Tensor:
        if self.format.is_dense and x.dtype == self.dtype == self.format.scale_dtype:
            if exact or wide.dtype == x.dtype:
                bias = None if bias is None else bias.to(x.dtype)
                return F.linear(x, packed.view(x.dtype), bias).to(wide.dtype)
        y = self.matmul(wide, packed, None if wide is x else scratch.borrow(scratch.OUTPUT, wide, self.rows))
        return y if bias is None else y.add_(bias)

    def input_gradient(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """`wide @ W`, which the caller must cast to `dtype`."""
        out = None if wide.dtype == dtype else scratch.borrow(scratch.OUTPUT, wide, self.width)
        return self.use(lambda packed: self.matmul_backward(wide, packed, out))

    def grouped_product(self, x: Tensor, groups: Groups, backward: bool) -> Tensor:
        """For stacked experts: `x @ W.T`, or `x @ W` if `backward`, each expert on its own rows."""
        if self.placement.reads_busy_experts:
            return _with_busy_experts(self, x, groups, backward)
        layout = self.format, self.width, self.dtype
        if self.share is not None:
            return grouped.packed_matmul(x, self.resident, *layout, groups, backward)
        return self.use(lambda packed: grouped.packed_matmul(x, packed, *layout, groups, backward))


@torch.compiler.disable
def _use_gathered(weight: FrozenWeight, compute: Callable[[Tensor], _Result]) -> _Result:
    with weight.placement.gatherer.lend(weight) as packed:
        return compute(packed)


@torch.compiler.disable
def _with_busy_experts(weight: FrozenWeight, x: Tensor, groups: Groups, backward: bool) -> Tensor:
    return weight.placement.experts.product(weight, x, groups, backward)
