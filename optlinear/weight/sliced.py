"""A token table as frozen weights. If it is sharded or offloaded, only one slice is whole at a time."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear.formats import Format, dense_format
from optlinear.log import logger
from optlinear.weight.derivatives import refuse_tracing, refuse_transforms
from optlinear.weight.frozen import FrozenWeight, RowReader, row_chunks
from optlinear.weight.placement import Placement
from optlinear.weight.uploads import Uploads

SLICE_WEIGHTS = 1 << 25


def slice_rows(rows: int, width: int, is_whole: bool) -> list[range]:
    """The rows of each slice."""
    step = max(1, SLICE_WEIGHTS // width)
    # A multiple of 64 keeps the logits of a slice aligned for cuBLAS.
    step = rows if is_whole else step - step % 64 or step
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


class SlicedWeight:
    """A `[rows, width]` matrix. If it is sharded, every rank must call each method that reads or writes it.

    Attributes:
        slices: Each slice's rows in the table, and the weight that holds them.
        shown: The tensor that stands for it as `module.weight`, while a module holds that.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        format: Format,
        dtype: torch.dtype,
        device: torch.device,
        placement: Placement,
    ) -> None:
        self.name, self.format, self.placement, (self.rows, self.width) = name, format, placement, shape
        self.is_whole = placement.shards == 1 and placement.offload_ratio == 0
        self.slices = [
            (
                own,
                FrozenWeight(self._slice_name(own), (len(own), self.width), format, dtype, device, placement),
            )
            for own in slice_rows(*shape, self.is_whole)
        ]
        self.shown: weakref.ref[Tensor] | None = None

    def _slice_name(self, own: range) -> str:
        return self.name if len(own) == self.rows else f"{self.name}[{own.start}:{own.stop}] of {self.rows}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shown": None}

    def __len__(self) -> int:
        return self.rows

    @property
    def first(self) -> FrozenWeight:
        """The first slice, which has what all share: the format, the dtype, the device and the placement."""
        return self.slices[0][1]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def device(self) -> torch.device:
        return self.first.device

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        for _, weight in self.slices:
            weight.follow(convert)

    # Writing

    def fill(self, read: RowReader, uploads: Uploads | None = None) -> None:
        for own, weight in self.slices:
            weight.fill(partial(_shifted, read, own.start), uploads)

    def fill_packed(self, read: RowReader, uploads: Uploads | None = None) -> None:
        for own, weight in self.slices:
            weight.fill_packed(partial(_shifted, read, own.start), uploads)

    def note_change(self, *values: object) -> None:
        """As `FrozenWeight.note_change`.

        Recording it on one slice is enough, since every pass gathers them all.
        """
        first = self.first
        first.note_change(first.edition, *values)

    def write(self, ids: Sequence[int], rows: Tensor) -> None:
        """Set these rows, rounded to the table's format."""
        self._make_writable()
        packed = self.first.encode(rows)
        for own, weight in self.slices:
            for position, row in enumerate(token - own.start for token in ids):
                if row in weight.own:
                    weight.write_own(row - weight.own.start, packed[position : position + 1])
        self.note_change(list(ids))

    def resize(self, rows: int, filler: Tensor | None) -> None:
        """Drop the last rows, or add some that equal `filler`. The others keep their bytes."""
        if filler is not None:
            self._make_writable()
        new = self._blank(rows, self.format)
        added = None if filler is None else self.first.encode(filler[None])
        for own, weight in new.slices if self.device.type != "meta" else ():
            packed = self.packed_rows(own.start, min(own.stop, self.rows))
            if added is not None:
                packed = torch.cat([packed, added.expand(len(own) - len(packed), -1)])
            weight.write_own(0, packed[weight.own.start : weight.own.stop])
        new.note_change(self.first.edition)
        self.rows, self.slices = rows, new.slices

    def _blank(self, rows: int, fmt: Format) -> "SlicedWeight":
        return SlicedWeight(self.name, (rows, self.width), fmt, self.dtype, self.device, self.placement)

    def _make_writable(self) -> None:
        """No new row can be made in some formats of checkpoints. The table then keeps its values unpacked."""
        if self.format.is_encodable:
            return
        logger.info("%s is unpacked from %s, so that it can take new rows.", self.name, self.format.name)
        new = self._blank(self.rows, dense_format(self.dtype))
        for own, weight in new.slices:
            packed = self.packed_rows(own.start, own.stop)
            weight.fill(lambda start, stop, packed=packed: self.first.decode(packed[start:stop]))  # type: ignore[misc]
        new.note_change(self.first.edition)
        self.format, self.slices = new.format, new.slices

    # Reading

    def packed_rows(self, start: int, stop: int) -> Tensor:
        """A copy of the rows `[start, stop)`. It gathers the slices that have any of them."""
        first = self.first
        out = first.resident.new_empty(max(0, stop - start), first.row_bytes)
        for own, weight in self.slices:
            if (low := max(start, own.start)) < (high := min(stop, own.stop)):
                rows = slice(low - own.start, high - own.start)
                weight.use(partial(_copy_rows, rows, out[low - start : high - start]))
        return out

    def decoded_rows(self, start: int, stop: int) -> Tensor:
        return self.first.decode(self.packed_rows(start, stop))

    def dense(self, device: torch.device | str | None = None) -> Tensor:
        """A new dense copy of the whole table."""
        out = torch.empty(self.rows, self.width, dtype=self.dtype, device=device or self.device)
        for own, weight in self.slices:
            weight.use(partial(_decode_into, weight, out[own.start : own.stop]))
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows of these tokens, `[*ids.shape, width]`."""
        refuse_transforms()
        if not self.is_whole:
            refuse_tracing("the fetching of a sharded or offloaded table")
        first, flat = self.first, ids.reshape(-1).to(self.device)
        rows = first.decode(first.resident.index_select(0, flat)) if self.is_whole else self._collect(flat)
        return rows.view(*ids.shape, self.width)

    @torch.compiler.disable
    def _collect(self, ids: Tensor) -> Tensor:
        wanted, places = ids.cpu().unique(return_inverse=True)
        if len(stray := wanted[(wanted < 0) | (wanted >= self.rows)]):
            raise IndexError(f"Token {int(stray[-1])} is out of range: {self.name} has {self.rows} rows.")
        starts = torch.tensor([own.start for own, _ in self.slices], device="cpu")
        owners = torch.searchsorted(starts, wanted, right=True) - 1
        counts, local = owners.bincount(minlength=len(starts)).tolist(), wanted - starts[owners]
        is_shared = self.placement.shards > 1
        parts = zip(self.slices, (local.to(self.device) if is_shared else local).split(counts), strict=True)
        packed = torch.cat([(_gather_rows if is_shared else _read_rows)(w, rows) for (_, w), rows in parts])
        return self.first.decode(packed)[places.to(self.device)]

    # Products, as a `FrozenWeight` has them

    def product(self, x: Tensor, wide: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
        if len(self.slices) == 1:
            return self.first.product(x, wide, bias, exact)
        out = x.new_empty(len(x), self.rows)
        for own, weight in self.slices:
            columns = slice(own.start, own.stop)
            out[:, columns] = weight.product(x, wide, None if bias is None else bias[columns], exact)
        return out

    def input_gradient(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if len(self.slices) == 1:
            return self.first.input_gradient(wide, dtype)
        total = wide.new_zeros(len(wide), self.width, dtype=torch.float32)
        for own, weight in self.slices:
            total += weight.input_gradient(wide[:, own.start : own.stop].contiguous(), dtype)
        return total.to(wide.dtype)


def _shifted(read: RowReader, offset: int, start: int, stop: int) -> Tensor:
    return read(offset + start, offset + stop)


def _copy_rows(rows: slice, out: Tensor, packed: Tensor) -> None:
    out.copy_(packed[rows])


def _decode_into(weight: FrozenWeight, out: Tensor, packed: Tensor) -> None:
    for start, stop in row_chunks(range(weight.rows), weight.width):
        out[start:stop] = weight.decode(packed[start:stop])


def _gather_rows(weight: FrozenWeight, rows: Tensor) -> Tensor:
    """Gather the slice and take these rows. Do so even for no rows, because other ranks may need it."""
    return weight.use(lambda packed: packed.index_select(0, rows))


def _read_rows(weight: FrozenWeight, rows: Tensor) -> Tensor:
    """Read only these `rows`, given in rising order, from an offloaded weight."""
    held = len(weight.resident)
    near, far = rows[rows < held], (rows[rows >= held] - held).tolist()
    staged = torch.empty(len(far), weight.row_bytes, dtype=torch.uint8, device="cpu")
    for row, out in zip(far, staged, strict=True):
        weight.offloaded.read(row, out)
    return torch.cat([weight.resident[near.to(weight.device)], staged.to(weight.device)])
