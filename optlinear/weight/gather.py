"""Assembling a sharded or offloaded weight in a reused buffer, one layer ahead of its use."""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.errors import DistributedError

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

# A weight's tag, whether autograd is running (as in recomputation), and whether it is for a gradient.
Use = tuple[int, bool, bool]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclass
class _Fetch:
    identity: tuple[int, int]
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
    request, so their histories, and with them the collectives that they start, are always the same.
    """

    def __init__(
        self, data_group: "dist.ProcessGroup | None" = None, control_group: "dist.ProcessGroup | None" = None
    ) -> None:
        self.data_group, self.control_group = data_group, control_group
        self.capacity = 0
        self.bytes_gathered = 0
        self.prefetched = 0
        self._names: dict[int, str] = {}
        self._buffers: list[Tensor] = []
        self._stream: torch.cuda.Stream | None = None
        self._ahead: _Fetch | None = None
        self._last: Use | None = None
        self._next: dict[Use, weakref.ref[FrozenWeight]] = {}
        self._order: dict[int, int] = {}

    def register(self, weight: "FrozenWeight") -> None:
        self._names[weight.tag] = weight.name
        self.capacity = max(self.capacity, weight.gather_bytes)

    def fetch(self, weight: "FrozenWeight", for_gradient: bool = False, predict: bool = True) -> Tensor:
        """The whole packed weight. It is valid until the next call."""
        use = (weight.tag, in_backward(), for_gradient)
        self._check_identity(weight, for_gradient)
        ahead, self._ahead = self._ahead, None
        packed = None if ahead is None else ahead.wait()
        if ahead is not None and packed is not None and ahead.identity == (id(weight), weight.version):
            self.prefetched += 1
        else:
            packed = self._start(weight).wait()
        if predict:
            self._learn(use, weight)
            following = self._next[use]() if use in self._next else None
            if following is not None:
                self._prefetch(following)
        else:
            self._last = None
        return packed

    def _learn(self, use: Use, weight: "FrozenWeight") -> None:
        last, self._last = self._last, use
        position = self._order.setdefault(weight.tag, len(self._order))
        if last is None:
            return
        # Nothing is fetched past the end of a pass: the next one may never come.
        same_pass = use[1] == last[1] and (use[1] or position > self._order[last[0]])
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
            stream.wait_stream(torch.cuda.current_stream(weight.device))
        work = None
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            weight.read_own(0, own[: len(weight.own)], non_blocking=True)
            if self.data_group is not None:
                work = dist.all_gather_single(whole, own, group=self.data_group, async_op=True)
                self.bytes_gathered += whole.numel()
        return _Fetch((id(weight), weight.version), whole[: weight.rows], work, stream)

    def _free_buffer(self, device: torch.device) -> Tensor:
        first = self._buffers[0] if self._buffers else None
        if first is None or first.device != device or first.numel() < self.capacity:
            # Buffers made under inference_mode could not be written to in training afterwards.
            with torch.inference_mode(False):
                self._buffers = [torch.empty(self.capacity, dtype=torch.uint8, device=device) for _ in "ab"]
            self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers.reverse()
        return self._buffers[0]

    def _check_identity(self, weight: "FrozenWeight", for_gradient: bool) -> None:
        if self.control_group is None:
            return
        wanted = torch.tensor([2 * weight.tag + for_gradient], device="cpu")
        seen = wanted.new_empty(weight.placement.shards)
        try:
            dist.all_gather_single(seen, wanted, group=self.control_group)
        except RuntimeError as error:
            raise DistributedError(
                f"The other ranks did not come to gather {weight.name}. With a sharded base every rank must "
                f"run each forward, backward and full_weight(). Cause: {error}"
            ) from error
        codes = seen.tolist()
        if len(set(codes)) > 1:
            members = dist.get_process_group_ranks(self.control_group)
            wishes = "; ".join(
                f"rank {rank} wants {self._names.get(code // 2, 'a layer of another model')}"
                f" ({'backward' if code % 2 else 'forward'})"
                for rank, code in zip(members, codes, strict=True)
            )
            raise DistributedError(
                f"Ranks disagree on which layer comes next: {wishes}. With a sharded base every rank must "
                "call the same layers in the same order."
            )
