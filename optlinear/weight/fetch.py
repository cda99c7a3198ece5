"""One bucket of weights on its way into a buffer: from host memory, from a file and from other ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.weight.devices import has_own_memory, side_stream

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

_ALIGNMENT = 256


class Buffers:
    """A model's spare buffers on a CPU, where new memory is slow. A GPU's allocator keeps its own."""

    def __init__(self) -> None:
        self.spare: list[Tensor] = []

    def take(self, nbytes: int, device: torch.device) -> Tensor:
        self.spare.sort(key=len)
        for position, buffer in enumerate(self.spare):
            if len(buffer) >= nbytes and buffer.device == device:
                return self.spare.pop(position)
        self.spare.clear()
        # One made under inference_mode could not be written to in training afterwards.
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def give_back(self, buffer: Tensor) -> None:
        if buffer.is_cpu:
            self.spare.append(buffer)


class Fetch:
    """The fetch of one bucket. Its steps are `prepare`, `start`, `rows` and `release`.

    Calling a step first runs any earlier one that has not run yet.
    """

    def __init__(self, weights: Sequence["FrozenWeight"], group: "dist.ProcessGroup | None") -> None:
        self.weights, self.group, self.device = weights, group, weights[0].device
        self.places = {weight.identity: position for position, weight in enumerate(weights)}
        self.nbytes = sum(weight.gather_bytes for weight in weights)
        self._staged: list[Callable[[Tensor], None]] | None = None
        self._buffer: Tensor | None = None
        self._wholes: list[Tensor] = []
        self._work: dist.Work | None = None
        self._copied: torch.Event | None = None
        # On a GPU: the stream whose memory the buffer is, and those that have waited for its contents.
        self._home: torch.Stream | None = None
        self._readers: list[torch.Stream] = []

    def prepare(self) -> list[Callable[[Tensor], None]]:
        """Begin to read what is in a file."""
        if self._staged is None:
            self._staged = [weight.offloaded.stage(self.device) for weight in self.weights]
        return self._staged

    def start(self) -> None:
        if self._buffer is not None:
            return
        rooms = [-(-weight.gather_bytes // _ALIGNMENT) * _ALIGNMENT for weight in self.weights]
        buffer = self.weights[0].placement.buffers.take(sum(rooms), self.device)
        slots = zip(self.weights, buffer[: sum(rooms)].split(rooms), strict=True)
        self._wholes = [slot[: w.gather_bytes].view(-1, w.row_bytes) for w, slot in slots]
        side = None
        if has_own_memory(self.device):
            self._home = torch.accelerator.current_stream(self.device)
            if any(weight.offloaded.nbytes for weight in self.weights):
                side = side_stream(self.device, "weights")
                # The buffer is free only when the work that is queued on its last contents has run.
                side.wait_stream(self._home)
                # Nobody waits for a fetch that is dropped unused, and the model may be freed before it ends.
                for weight in self.weights:
                    weight.resident.record_stream(side)
        with side or nullcontext():
            try:
                shards = [
                    self._own_shard(*each)
                    for each in zip(self.weights, self._wholes, self.prepare(), strict=True)
                ]
            finally:
                self._copied, self._staged = None if side is None else side.record_event(), None
            if self.group is not None:
                self._work = self.group.allgather_into_tensor_coalesced(self._wholes, shards)
        self._buffer = buffer

    def _own_shard(self, weight: "FrozenWeight", whole: Tensor, staged: Callable[[Tensor], None]) -> Tensor:
        own, near = whole.chunk(weight.placement.shards)[weight.placement.index], len(weight.resident)
        if near == len(own) and self.group is not None:
            return weight.resident
        own[:near] = weight.resident
        staged(own[near : len(weight.own)])
        return own

    def wait(self) -> None:
        """On a GPU it is the current stream that waits, and not the host."""
        self.start()
        if self._home is not None:
            self._order_before(torch.accelerator.current_stream(self.device))
        elif self._work is not None:
            work, self._work = self._work, None
            work.wait()

    def _order_before(self, stream: torch.Stream) -> None:
        if stream not in self._readers:
            self._readers.append(stream)
            if self._copied is not None:
                stream.wait_event(self._copied)
            elif self._home is not None and stream != self._home:
                stream.wait_stream(self._home)
            if self._work is not None:
                with stream:
                    self._work.wait()

    def rows(self, weight: "FrozenWeight") -> Tensor:
        self.wait()
        gathered = self._wholes[self.places[weight.identity]]
        return gathered[: weight.rows] if weight.share is None else weight.share.without_padding(gathered)

    def release(self) -> None:
        """Free the buffer. A GPU's allocator reuses it at once, so its stream first waits for all readers."""
        if self._home is not None:
            self._order_before(self._home)
            for reader in self._readers:
                if reader != self._home:
                    self._home.wait_stream(reader)
        elif self._buffer is not None and self._work is None:
            self.weights[0].placement.buffers.give_back(self._buffer)
        self._home, self._buffer, self._wholes, self._work, self._readers = None, None, [], None, []

    def __del__(self) -> None:
        self.release()
