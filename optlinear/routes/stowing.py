"""Keeping checkpointed blocks' inputs in host memory or in a file, from forward to backward.

An input is copied out while its block runs, and let go when the next block begins. In backward it is copied
in while the block after it runs. So the device holds two of them at most.
"""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.weight.devices import has_own_memory, side_stream
from optlinear.weight.host_rows import HostRows, PinnedSlabs
from optlinear.weight.spill import SpilledRows, SpillFolder


def _as_row(tensor: Tensor) -> Tensor:
    return tensor.view(1, -1).view(torch.uint8)


class _Stowed:
    """One offloaded input.

    `tensor` is its device copy, which the side stream uses until the event `_copied`.
    """

    def __init__(self, x: Tensor, rows: HostRows | SpilledRows, previous: "_Stowed | None") -> None:
        self._copied: torch.Event | None = None
        self.rows, self.previous = rows, None if previous is None else weakref.ref(previous)
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.tensor: Tensor | None = x.detach().contiguous()
        self._version, self._is_original, self._was_changed = self.tensor._version, True, False
        self._writing: Future[None] | None = None
        self._staged: Callable[[Tensor], None] | None = None
        row = _as_row(self.tensor)
        if isinstance(rows, HostRows):
            self._copy(partial(rows.write, 0, row, non_blocking=True))
        elif has_own_memory(x.device):
            buffer = torch.empty_like(row, device="cpu", pin_memory=True)
            copied = self._copy(partial(buffer.copy_, row, non_blocking=True))
            self._writing = rows.spill.reader.after(copied, partial(rows.write, 0), buffer)
        else:
            rows.write(0, row)

    def _copy(self, work: Callable[[], object]) -> torch.Event:
        self._home, side = torch.accelerator.current_stream(self.device), side_stream(self.device, "inputs")
        side.wait_stream(self._home)
        with side:
            work()
        self._copied = side.record_event()
        return self._copied

    def _settle(self) -> None:
        """Make the compute stream wait for the copy, since the allocator reuses freed memory at once."""
        if self._copied is not None:
            self._home.wait_event(self._copied)
            self._copied = None

    def _check(self) -> None:
        if self._is_original and self.tensor is not None:
            self._was_changed = self.tensor._version != self._version

    def let_go(self) -> None:
        self._check()
        self._settle()
        self.tensor, self._is_original = None, False
        if self._writing is not None:
            self._writing.result()

    def prefetch(self) -> None:
        if self.tensor is None and self._staged is None:
            self._staged = self.rows.stage(self.device)
            if isinstance(self.rows, HostRows):
                self._receive()

    def _receive(self) -> None:
        self.tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        fill, self._staged = partial(self._staged or self.rows.stage(self.device), _as_row(self.tensor)), None
        self._copy(fill) if has_own_memory(self.device) else fill()

    def take(self) -> Tensor:
        self._check()
        if self._was_changed:
            raise StateError(
                "A checkpointed block's input was modified by an inplace operation, so the block cannot be "
                "run again from it."
            )
        if self.tensor is None:
            self._receive()
        self._settle()
        tensor = self.tensor
        assert tensor is not None
        self.tensor = tensor if self._is_original else None
        if self.previous is not None and (previous := self.previous()) is not None:
            previous.prefetch()
        return tensor

    def __del__(self) -> None:
        self._settle()


class Trail:
    """The offloaded inputs of one forward pass. Their memory or file is freed with the last of them."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder, self._slabs = folder, PinnedSlabs()
        self._last: Callable[[], _Stowed | None] = lambda: None

    def stowing(self, x: object) -> AbstractContextManager[object]:
        """Inside the block, `x` is offloaded when it is saved for backward. Other tensors are left alone."""
        if type(x) is not Tensor or not x.numel() or x.is_meta:
            return nullcontext()
        if self.folder is None and not has_own_memory(x.device):
            return nullcontext()
        # The hooks live as long as the graph does, so they must not hold the tensor.
        return torch.autograd.graph.saved_tensors_hooks(partial(self._pack, weakref.ref(x)), _unpack)

    def _pack(self, wanted: Callable[[], Tensor | None], x: Tensor) -> object:
        if x is not wanted():
            return x.detach()
        previous = self._last()
        if previous is not None:
            previous.let_go()
        rows: HostRows | SpilledRows
        if self.folder is None:
            rows = HostRows.empty(1, x.nbytes, x.device, self._slabs)
        else:
            earlier = previous and previous.rows
            spill = earlier.spill if isinstance(earlier, SpilledRows) else SpillFolder(self.folder)
            rows = SpilledRows(spill, 1, x.nbytes)
        stowed = _Stowed(x, rows, previous)
        self._last = weakref.ref(stowed)
        return stowed


def _unpack(packed: Tensor | _Stowed) -> Tensor:
    return packed.take() if isinstance(packed, _Stowed) else packed
