"""Reading from a file into pinned memory on a thread, while a GPU computes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from optlinear.weight.buckets import BUCKET_BYTES

# The host can queue work far ahead of a GPU, and each copy that it has queued holds pinned memory.
MOST_IN_FLIGHT = 2 * BUCKET_BYTES


class ReadAhead:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "optlinear-read")
        self._in_flight: deque[tuple[torch.Event, int]] = deque()

    def stage(self, nbytes: int, read: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
        """Run `read` on a pinned buffer. Returns a function that queues that buffer's copy to a GPU."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        overdue = []
        while sum(size for _, size in self._in_flight) > MOST_IN_FLIGHT:
            overdue.append(self._in_flight.popleft()[0])
        # torch reuses a pinned buffer only when the copies from it have run.
        with torch.inference_mode(False):
            buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return partial(self._send, buffer, self._thread.submit(_work_after, overdue, read, buffer))

    def after(self, copy: torch.Event, work: Callable[[Tensor], None], buffer: Tensor) -> "Future[None]":
        """Run `work` on a pinned buffer once `copy` has filled it, and before any later read."""
        return self._thread.submit(_work_after, [copy], work, buffer)

    def _send(self, buffer: Tensor, reading: "Future[None]", out: Tensor) -> None:
        reading.result()
        out.view(-1).copy_(buffer, non_blocking=True)
        self._in_flight.append((torch.accelerator.current_stream(out.device).record_event(), len(buffer)))


def _work_after(copies: list[torch.Event], work: Callable[[Tensor], None], buffer: Tensor) -> None:
    for copy in copies:
        copy.synchronize()
    work(buffer)
