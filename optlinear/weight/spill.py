"""Packed rows kept in a file, for a base that is larger than memory."""

import io
import os
import tempfile
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from optlinear.errors import CheckpointError, ConfigError


def read_exactly(file: io.FileIO, offset: int, out: Tensor) -> None:
    """Fill the contiguous CPU tensor `out` from an unbuffered file, without mapping it."""
    if out.numel() == 0:
        return
    view = memoryview(out.reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
    file.seek(offset)
    while view:
        count = file.readinto(view)
        if not count:
            raise CheckpointError(f"{file.name} ends {len(view)} bytes early: it is truncated.")
        view = view[count:]


class SpillFile:
    """A nameless file in `folder`. The system removes it when the model or the process is gone."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        try:
            os.makedirs(folder, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"offload_dir={self.folder!r} cannot be written to: {error}") from error
        weakref.finalize(self, self.file.close)
        self.lock = threading.Lock()
        self.size = 0


class SpilledRows:
    """A `[rows, row_bytes]` stretch of a `SpillFile`."""

    def __init__(self, spill: SpillFile, rows: int, row_bytes: int) -> None:
        self.spill, self.shape, self.nbytes = spill, (rows, row_bytes), rows * row_bytes
        with spill.lock:
            self.offset = spill.size
            spill.size += self.nbytes

    def write(self, start: int, packed: Tensor) -> None:
        view = memoryview(packed.cpu().reshape(-1).numpy())  # type: ignore[arg-type]
        with self.spill.lock:
            self.spill.file.seek(self.offset + start * self.shape[1])
            while view:
                view = view[self.spill.file.write(view) :]

    def read(self, start: int, out: Tensor) -> None:
        staged = out if out.device.type == "cpu" else torch.empty_like(out, device="cpu")
        with self.spill.lock:
            read_exactly(self.spill.file, self.offset + start * self.shape[1], staged)
        if staged is not out:
            out.copy_(staged)

    def expect(self) -> None:
        """Let the system read ahead while the present layer computes."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.spill.file.fileno(), self.offset, self.nbytes, os.POSIX_FADV_WILLNEED)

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
        return torch.as_tensor, (self.load(),)
