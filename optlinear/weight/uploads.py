"""The route of a load to a GPU, on which reading, copying and encoding overlap.

The host reads a chunk into pinned memory and goes on to the next. A side stream copies it to the GPU, while
the current stream encodes the chunk before it.

A load holds 256 MiB of pinned memory. On each GPU it holds 128 MiB for 16-bit weights, or 256 MiB for fp32
ones, and one more chunk if they are cast or offloaded. Small models take less. A chunk is at least one row,
which for a dense stack of matrices is one matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from optlinear.weight.devices import side_stream
from optlinear.weight.file_reads import reading_on_threads
from optlinear.weight.finite_checks import FiniteChecks

# Each chunk costs the host some launches and a round of the reading threads, whatever its size.
UPLOAD_ELEMENTS = 1 << 25
# Readers of quantized checkpoints make temporaries of several times a chunk's size.
PACKED_UPLOAD_BYTES = 1 << 24
# The host waits once for each slot that it fills, so they are large. Pinning is slow, so they are few.
SLOT_BYTES = 1 << 27
SLOTS = 2
# A slot is made for this many of the chunk at hand, so that a small model pins little.
_CHUNKS_IN_A_SLOT = 4
_ALIGNMENT = 256


def _power_of_two(nbytes: int) -> int:
    """torch rounds a pinned size up like this anyway. It also makes a buffer grow seldom."""
    return 1 << (max(nbytes, _ALIGNMENT) - 1).bit_length()


class _Slot:
    """Pinned memory that is handed out piece by piece, and taken back all at once.

    Attributes:
        copies: For each GPU, an event that follows its last copy from or into this memory.
        deliveries: What to do with the pieces that a GPU is filling, once it has.
    """

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.used = 0
        self.copies: dict[torch.device, torch.Event] = {}
        self.deliveries: list[tuple[Callable[[Tensor], None], Tensor]] = []

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < len(self.memory)

    def take_back(self) -> None:
        for copy in self.copies.values():
            copy.synchronize()
        for deliver, piece in self.deliveries:
            deliver(piece)
        self.used = 0
        self.copies.clear()
        self.deliveries.clear()


class _Landing:
    """Two buffers on a GPU. One is filled on a side stream while the current stream uses the other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device) for _ in range(2)]
        self._last_arrival: torch.Event | None = None

    def receive(self, pinned: Tensor) -> tuple[Tensor, torch.Event]:
        """Queue the copy of `pinned`. Returns where it goes, and an event that follows it."""
        current = torch.accelerator.current_stream(self._device)
        side = side_stream(self._device, "load")
        self._buffers.reverse()
        if len(self._buffers[0]) < pinned.nbytes:
            self._buffers[0] = self._buffers[0].new_empty(_power_of_two(pinned.nbytes))
            # The allocator may have given memory that queued work still uses.
            side.wait_stream(current)
        elif self._last_arrival is not None:
            # It follows all uses of this buffer, and none of the other's present contents.
            side.wait_event(self._last_arrival)
        landed = self._buffers[0][: pinned.nbytes].view(pinned.dtype).view(pinned.shape)
        with side:
            landed.copy_(pinned, non_blocking=True)
        current.wait_stream(side)
        self._last_arrival = current.record_event()
        return landed, self._last_arrival


class Uploads:
    """One load's buffers, and its unread checks. What it was given is complete only after `settle`."""

    def __init__(self) -> None:
        self.checks = FiniteChecks()
        # The first is being filled. The others follow in the order in which they were left.
        self._slots = [_Slot() for _ in range(SLOTS)]
        self._landings: dict[torch.device, _Landing] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Read files on several threads inside the block, and give the buffers back after it."""
        try:
            with reading_on_threads():
                yield
        finally:
            # After an error copies may be under way. torch does not reuse pinned memory before they end.
            self._slots = [_Slot() for _ in range(SLOTS)]
            self._landings = {}

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned memory to read into, which `send` takes as it is. It is valid until the next call."""
        nbytes = math.prod(shape) * dtype.itemsize
        slot = self._slots[0]
        if slot.used + nbytes > len(slot.memory):
            slot = self._next_slot(nbytes)
        piece = slot.memory[slot.used : slot.used + nbytes]
        slot.used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return piece.view(dtype).view(tuple(shape))

    def _next_slot(self, nbytes: int) -> _Slot:
        self._slots.append(self._slots.pop(0))
        slot = self._slots[0]
        slot.take_back()
        size = _power_of_two(max(nbytes, min(SLOT_BYTES, _CHUNKS_IN_A_SLOT * nbytes)))
        if len(slot.memory) < size:
            slot.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return slot

    def send(self, values: Tensor, device: torch.device) -> Tensor:
        """`values` on `device`, for work that is queued on its current stream before the next call."""
        if device not in self._landings:
            self._landings[device] = _Landing(device)
        if not values.is_cpu or not values.numel():
            return values.to(device)
        if not self._slots[0].holds(values):
            values = self.take(values.shape, values.dtype).copy_(values)
        landed, arrival = self._landings[device].receive(values)
        self._slots[0].copies[device] = arrival
        return landed

    def bring_back(self, values: Tensor, deliver: Callable[[Tensor], None]) -> None:
        """Queue a copy of a GPU's `values` to the host. `deliver` is given it later, by `settle` at last."""
        piece = self.take(values.shape, values.dtype)
        piece.copy_(values, non_blocking=True)
        slot = self._slots[0]
        slot.copies[values.device] = torch.accelerator.current_stream(values.device).record_event()
        slot.deliveries.append((deliver, piece))

    def settle(self) -> None:
        """Wait until everything so far is in its place.

        Raises:
            NonFiniteError: A tensor holds NaN or infinite values.
        """
        self.checks.check_all()
        for device in self._landings:
            torch.accelerator.current_stream(device).synchronize()
        for slot in self._slots:
            slot.take_back()
