"""Assembling a sharded or offloaded weight in a reused buffer, one layer ahead of its use."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.weight import forks
from optlinear.weight.peers import Peers, Use

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclass
class _Fetch:
    identity: tuple[object, ...]
    packed: Tensor
    work: "dist.Work | None"
    stream: torch.cuda.Stream | None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        if self.stream is not None:
            torch.cuda.current_stream(self.packed.device).wait_stream(self.stream)
        return self.packed


class Gatherer:
    """Two buffers: one holds the weight in use while the other receives the one expected next.

    The expectation is the order seen last time. Ranks compare the layer's identity before they act on a
    request, so their histories, and with them the collectives that they start, are always the same. Threads
    take turns, one weight at a time.
    """

    def __init__(self, data_group: "dist.ProcessGroup | None" = None, peers: Peers | None = None) -> None:
        self.data_group, self.peers = data_group, peers
        self.capacity = 0
        self.bytes_gathered = 0
        self.prefetched = 0
        self._buffers: list[Tensor] = []
        self._stream: torch.cuda.Stream | None = None
        self._ahead: _Fetch | None = None
        self._last: Use | None = None
        self._next: dict[Use, weakref.ref[FrozenWeight]] = {}
        self._order: dict[int, int] = {}
        self._turn = forks.Lock()
        # The thread and the weight of the open `lend`, and the rows that it gave.
        self._lent: tuple[tuple[int, int], Tensor] | None = None
        # The streams that have read the buffers since they were last filled.
        self._readers: list[torch.cuda.Stream] = []

    def register(self, weight: "FrozenWeight") -> None:
        if self.peers is not None:
            self.peers.register(weight)
        self.capacity = max(self.capacity, weight.gather_bytes)

    @contextmanager
    def lend(
        self, weight: "FrozenWeight", for_gradient: bool = False, predict: bool = True
    ) -> Iterator[Tensor]:
        """The whole packed weight, valid inside the block. No other weight may be asked for there."""
        borrower = threading.get_ident(), id(weight)
        with self._turn as has_waited:
            if self._lent is not None and self._lent[0] == borrower:
                yield self._lent[1]
                return
            use = Use(weight.tag, in_backward(), for_gradient, predict)
            if self.peers is not None:
                self.peers.ask(weight, use, has_waited)
            self._lent = borrower, self._fetch(weight, use)
            try:
                yield self._lent[1]
            finally:
                self._lent = None

    def serve(self, weight: "FrozenWeight", use: Use) -> None:
        """Take part in what the other ranks fetch."""
        with self._turn:
            self._fetch(weight, use)

    def forget(self) -> None:
        """Drop the order that has been learned. Every rank must call this."""
        self._next, self._last = {}, None

    def _identity(self, weight: "FrozenWeight") -> tuple[object, ...]:
        """Equal for equal rows. Of a sharded weight, each rank may hold a different one of its copies."""
        return (
            (id(weight), weight.version)
            if self.peers is None
            else (weight.tag, weight.edition, weight.device)
        )

    def _fetch(self, weight: "FrozenWeight", use: Use) -> Tensor:
        ahead, self._ahead = self._ahead, None
        packed = None if ahead is None else ahead.wait()
        if ahead is not None and packed is not None and ahead.identity == self._identity(weight):
            self.prefetched += 1
        else:
            packed = self._start(weight).wait()
        if use.is_in_pass:
            self._learn(use, weight)
            following = self._next[use]() if use in self._next else None
            if following is not None:
                self._prefetch(following)
        else:
            self._last = None
        if self._stream is not None:
            self._readers = list({*self._readers, torch.cuda.current_stream(weight.device)})
        return packed

    def _learn(self, use: Use, weight: "FrozenWeight") -> None:
        last, self._last = self._last, use
        position = self._order.setdefault(weight.tag, len(self._order))
        if last is None:
            return
        # Nothing is fetched past the end of a pass: the next one may never come.
        same_pass = use.in_backward == last.in_backward and (
            use.in_backward or position > self._order[last.tag]
        )
        if same_pass:
            self._next[last] = weakref.ref(weight)
        else:
            self._next.pop(last, None)

    def _prefetch(self, weight: "FrozenWeight") -> None:
        if self.data_group is None and weight.device.type != "cuda":
            weight.expect()
        else:
            self._ahead = self._start(weight)

    def _start(self, weight: "FrozenWeight") -> _Fetch:
        whole = self._free_buffer(weight.device)[: weight.gather_bytes].view(-1, weight.row_bytes)
        own = whole.chunk(weight.placement.shards)[weight.placement.index]
        stream = self._stream
        if stream is not None:
            # The buffer is free only when the compute queued on it has run.
            for reader in {*self._readers, torch.cuda.current_stream(weight.device)}:
                stream.wait_stream(reader)
            self._readers = []
        work = None
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            weight.read_own(0, own[: len(weight.own)], non_blocking=True)
            if self.data_group is not None:
                work = dist.all_gather_single(whole, own, group=self.data_group, async_op=True)
                self.bytes_gathered += whole.numel()
        return _Fetch(self._identity(weight), whole[: weight.rows], work, stream)

    def _free_buffer(self, device: torch.device) -> Tensor:
        first = self._buffers[0] if self._buffers else None
        if first is None or first.device != device or first.numel() < self.capacity:
            # Buffers made under inference_mode could not be written to in training afterwards.
            with torch.inference_mode(False):
                self._buffers = [torch.empty(self.capacity, dtype=torch.uint8, device=device) for _ in "ab"]
            self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers.reverse()
        return self._buffers[0]
