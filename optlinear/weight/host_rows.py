"""Packed rows kept in host memory, which is pinned if they are for a GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear.weight.devices import has_own_memory


class PinnedSlabs:
    """Hands out pinned bytes from slabs.

    torch rounds each pinned allocation up to a power of two, so the slabs have such sizes already. Only the
    last has room left, and it is small beside the total.
    """

    def __init__(self) -> None:
        self._total = 0
        self._left = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, nbytes: int) -> list[Tensor]:
        pieces = []
        while nbytes:
            if not len(self._left):
                size = 1 << (max(nbytes, self._total // 16).bit_length() - 1)
                with torch.inference_mode(False):
                    self._left = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._total += size
            pieces.append(self._left[:nbytes])
            self._left, nbytes = self._left[nbytes:], nbytes - len(pieces[-1])
        return pieces


class HostRows:
    """`[rows, row_bytes]`, in `pieces` that may end in the middle of a row."""

    def __init__(self, pieces: list[Tensor], row_bytes: int) -> None:
        self.pieces, self.row_bytes, self.nbytes = pieces, row_bytes, sum(map(len, pieces))

    @classmethod
    def empty(cls, rows: int, row_bytes: int, device: torch.device, slabs: PinnedSlabs) -> "HostRows":
        """For a weight on `device`."""
        if has_own_memory(device):
            return cls(slabs.take(rows * row_bytes), row_bytes)
        host = "meta" if device.type == "meta" else "cpu"
        return cls([torch.empty(rows * row_bytes, dtype=torch.uint8, device=host)], row_bytes)

    def serve(self, device: torch.device, slabs: PinnedSlabs) -> None:
        """Move to pinned memory, if the weight is now on a device that needs it."""
        if has_own_memory(device) and not all(piece.is_pinned() for piece in self.pieces):
            (whole,), self.pieces = self.pieces, slabs.take(self.nbytes)
            self.write(0, whole)

    def _pairs(self, start: int, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each stretch of own bytes from row `start` on, with the same stretch of the contiguous `rows`."""
        rest, skipped = rows.view(-1), start * self.row_bytes
        for piece in self.pieces:
            own, skipped = piece[skipped : skipped + len(rest)], max(0, skipped - len(piece))
            if len(own):
                yield own, rest[: len(own)]
                rest = rest[len(own) :]

    def write(self, start: int, packed: Tensor, non_blocking: bool = False) -> None:
        for own, given in self._pairs(start, packed.contiguous()):
            own.copy_(given, non_blocking)

    def read(self, start: int, out: Tensor, non_blocking: bool = False) -> None:
        for own, target in self._pairs(start, out):
            target.copy_(own, non_blocking)

    def stage(self, device: torch.device, rows: range | None = None) -> Callable[[Tensor], None]:
        """A function that queues the copy of `rows`, or of all, into a tensor on `device`."""
        return partial(self.read, rows.start if rows else 0, non_blocking=has_own_memory(device))

    def __deepcopy__(self, memo: dict[int, Any]) -> "HostRows":
        return HostRows(*self.__reduce__()[1])

    def __reduce__(self) -> tuple[Any, ...]:
        # Copy the rows, since pickling a piece would store the whole slab that it is part of.
        return HostRows, ([torch.cat(self.pieces)] if self.pieces else [], self.row_bytes)
