"""Rows of bytes kept in a file, for a base or activations that are larger than memory.

A forked process shares its parent's open files. So reads and writes name their position, and a file from
before a fork is never written to again: rows that change move to a new one.
"""

import errno
import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear.basics.sizes import format_size
from optlinear.errors import ConfigError, OffloadError
from optlinear.weight import forks
from optlinear.weight.devices import has_own_memory
from optlinear.weight.file_reads import bytes_of, read_runs
from optlinear.weight.host_rows import HostRows
from optlinear.weight.read_ahead import ReadAhead


def _write_at(file: io.FileIO, view: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(file.fileno(), view, offset)
    file.seek(offset)
    return file.write(view)


class _File:
    """A nameless file. The system removes it when its last rows, or the process, are gone."""

    def __init__(self, folder: str) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
            self.io = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"offload_dir={folder!r} cannot be written to: {error}") from error
        weakref.finalize(self, self.io.close)
        self.size, self._forks = 0, forks.count()

    @property
    def is_shared(self) -> bool:
        return self._forks != forks.count()


class SpillFolder:
    """Hands out room in `offload_dir`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self.lock = os.path.abspath(folder), forks.Lock()
        self._file, self.reader = _File(self.folder), ReadAhead()

    def reserve(self, nbytes: int) -> tuple[_File, int]:
        """A file that only this process has, and where the room in it begins."""
        with self.lock:
            if self._file.is_shared:
                self._file = _File(self.folder)
            file, offset = self._file, self._file.size
            file.size += nbytes
            # So that rows which are not written yet can be moved with the others.
            with self.writing(nbytes):
                file.io.truncate(file.size)
        return file, offset

    @contextmanager
    def writing(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            failure = OffloadError(
                f"offload_dir={self.folder!r} {'is full: it ' * is_full}could not take {format_size(nbytes)} "
                f"more ({error.strerror or error}). Free some space there, or choose another folder."
            )
            failure.errno = error.errno
            raise failure from error


class SpilledRows:
    """A `[rows, row_bytes]` stretch of a file in `spill`."""

    def __init__(self, spill: SpillFolder, rows: int, row_bytes: int) -> None:
        self.spill, self.shape, self.nbytes = spill, (rows, row_bytes), rows * row_bytes
        self.file, self.offset = spill.reserve(self.nbytes)

    def write(self, start: int, packed: Tensor) -> None:
        if not len(packed):
            return
        with self.spill.lock:
            if self.file.is_shared:
                moved = self.__deepcopy__({})
                self.file, self.offset = moved.file, moved.offset
            view, offset = bytes_of(packed.cpu()), self.offset + start * self.shape[1]
            with self.spill.writing(len(view)):
                while view:
                    count = _write_at(self.file.io, view, offset)
                    view, offset = view[count:], offset + count

    def read(self, start: int, out: Tensor) -> None:
        staged = out if out.device.type == "cpu" else torch.empty_like(out, device="cpu")
        with self.spill.lock:
            read_runs(self.file.io, [self.offset + start * self.shape[1]], staged)
        if staged is not out:
            out.copy_(staged)

    def stage(self, device: torch.device, rows: range | None = None) -> Callable[[Tensor], None]:
        """Begin to read `rows`, or all, for use on `device`. Returns a function that fills a tensor."""
        rows = rows or range(self.shape[0])
        read, nbytes = partial(self.read, rows.start), len(rows) * self.shape[1]
        if nbytes and has_own_memory(device):
            return self.spill.reader.stage(nbytes, read)
        if nbytes and hasattr(os, "posix_fadvise"):
            offset = self.offset + rows.start * self.shape[1]
            os.posix_fadvise(self.file.io.fileno(), offset, nbytes, os.POSIX_FADV_WILLNEED)
        return read

    def load(self) -> Tensor:
        out = torch.empty(self.shape, dtype=torch.uint8, device="cpu")
        self.read(0, out)
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> "SpilledRows":
        twin = SpilledRows(self.spill, *self.shape)
        twin.write(0, self.load())
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The file does not travel: the rows come back in host memory.
        return HostRows, ([self.load().view(-1)], self.shape[1])
