"""Reading bytes from a file into a tensor, on one thread or on several."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from optlinear.basics.scoped import scoped
from optlinear.errors import CheckpointError

# One thread copies about 5 GB/s out of the page cache, and a GPU takes ten times that.
MOST_THREADS = 16
# A shorter piece takes less time to read than to hand to a thread.
LEAST_PIECE_BYTES = 1 << 20


class _Readers:
    """Threads that divide a long run of a file among them. The caller's thread is one of the `count`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count - 1, "optlinear-load")

    def read(self, file: io.FileIO, view: memoryview, offset: int) -> None:
        pieces = min(self.count, len(view) // LEAST_PIECE_BYTES)
        step = -(-len(view) // pieces)
        others = []
        try:
            for start in range(step, len(view), step):
                others.append(self.pool.submit(_read_run, file, view[start : start + step], offset + start))
            _read_run(file, view[:step], offset)
        finally:
            # Even after an error, the file must stay open until no thread reads it.
            wait(others)
        for other in others:
            other.result()


_readers: ContextVar[_Readers | None] = ContextVar("optlinear_readers", default=None)


def thread_count() -> int:
    """How many threads may read at once: this process's share of the machine's cores."""
    if not hasattr(os, "preadv"):
        # The threads would share the file's position.
        return 1
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(MOST_THREADS, allowed, share))


@contextmanager
def reading_on_threads() -> Iterator[None]:
    """Inside the block, this thread's long reads are divided among several.

    They end with the block, so a later fork inherits no pool whose threads are missing.
    """
    count = thread_count()
    if count == 1:
        yield
        return
    readers = _Readers(count)
    try:
        with scoped(_readers, readers):
            yield
    finally:
        readers.pool.shutdown()


def bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def read_runs(file: io.FileIO, offsets: Sequence[int], out: Tensor) -> None:
    """Fill the contiguous CPU tensor `out` from an unbuffered file, without mapping it.

    Args:
        offsets: Where each run begins. The runs have equal lengths, and follow one another in `out`.
    """
    if out.numel() == 0:
        return
    whole, length = bytes_of(out), out.nbytes // len(offsets)
    readers = _readers.get()
    read = _read_run if readers is None or length < 2 * LEAST_PIECE_BYTES else readers.read
    for index, offset in enumerate(offsets):
        read(file, whole[index * length : (index + 1) * length], offset)


def _read_run(file: io.FileIO, view: memoryview, offset: int) -> None:
    while view:
        count = _read_at(file, view, offset)
        if not count:
            raise CheckpointError(f"{file.name} ends {len(view)} bytes early: it is truncated.")
        view, offset = view[count:], offset + count


def _read_at(file: io.FileIO, view: memoryview, offset: int) -> int | None:
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [view], offset)
    file.seek(offset)
    return file.readinto(view)
