"""The metadata and the tensors of a GGUF file, which may be in several parts and may come from anywhere."""

import io
import math
import re
import weakref
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.gguf.rows import FLOAT_TYPES, FORMATS, quantized_source
from optlinear.checkpoint.sources import InFile, Source
from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.interop.gguf_package import LongArray, open_reader

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_MOST_PARTS = 1024
_Value = TypeVar("_Value")


def part_names(name: str) -> list[str]:
    """The names of all the parts, given that of any one."""
    part = _PART.fullmatch(name)
    if part is None:
        return [name]
    if not 0 < int(part[2]) <= _MOST_PARTS:
        raise CheckpointError(f"{name} claims to have {int(part[2])} parts.")
    return [f"{part[1]}-{number + 1:05}-of-{part[2]}.gguf" for number in range(int(part[2]))]


class Entry(NamedTuple):
    """Where one tensor is. `kind` is GGUF's name for its type, and `shape` is in torch's order."""

    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]


class _OneOpenFile:
    """It is closed when the next is opened, or when no tensor needs it any more."""

    def __init__(self) -> None:
        self._files: list[io.FileIO] = []
        weakref.finalize(self, _close, self._files)

    def open(self, path: Path) -> io.FileIO:
        if not self._files or self._files[0].name != str(path):
            _close(self._files)
            self._files.append(io.FileIO(str(path)))
        return self._files[0]


def _close(files: list[io.FileIO]) -> None:
    while files:
        files.pop().close()


class GGUFFile:
    """Its constructor reads no weight, and raises for a file that is damaged or has an unknown type.

    Attributes:
        path: That of the first part, which has the metadata.
    """

    def __init__(self, path: PathLike) -> None:
        paths = [Path(path).with_name(name) for name in part_names(Path(path).name)]
        self.path, self._handle = paths[0], _OneOpenFile()
        self.entries: dict[str, Entry] = {}
        self.fields, self.field_types = self._add_part(self.path)
        for later in paths[1:]:
            self._add_part(later)
        parts = self.get("split.count", int, 1) or 1
        if parts != len(paths) or self.get("split.tensors.count", int, len(self.entries)) != len(
            self.entries
        ):
            raise CheckpointError(
                f"{self.path} is one of {parts} parts, and the others do not fit it. Keep them together, "
                "under the names that they were published with."
            )

    def _add_part(self, path: Path) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        if not path.is_file():
            raise CheckpointError(f"The GGUF file {path} is missing.")
        try:
            fields, types, tensors = open_reader(str(path))
        except (ArithmeticError, LookupError, ValueError) as error:
            raise CheckpointError(f"{path} is truncated or damaged, or is no GGUF file: {error}") from None
        for tensor in tensors:
            kind, shape = tensor.tensor_type.name, tuple(int(size) for size in reversed(tensor.shape))
            if kind not in FLOAT_TYPES and (kind not in FORMATS or len(shape) < 2):
                raise UnsupportedError(
                    f"{tensor.name} in {path} has the type {kind}. optlinear opens matrices of "
                    f"{', '.join([*FORMATS, *FLOAT_TYPES])}. Choose another of the model's files."
                )
            if tensor.name in self.entries or math.prod(shape) != tensor.n_elements or 0 in shape:
                raise CheckpointError(
                    f"{path} is damaged: {tensor.name} is there twice, or has no real shape."
                )
            self.entries[tensor.name] = Entry(path, tensor.data_offset, kind, shape)
        return fields, types

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """A value of the metadata. Without a default it must be there."""
        value = self.fields.get(key, default)
        value = value.read() if isinstance(value, LongArray) else value
        if value is None:
            raise CheckpointError(f"{self.path} lacks {key}. It is damaged, or holds no language model.")
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise CheckpointError(f"{self.path} has {key}={value!r:.60}, but one {kind.__name__} is needed.")
        return value

    @property
    def is_quantized(self) -> bool:
        return any(entry.kind in FORMATS for entry in self.entries.values())

    @property
    def dtype(self) -> torch.dtype:
        """The default for the model: that of its matrices if they all have one, and otherwise bf16."""
        kinds = {entry.kind for entry in self.entries.values()}
        return torch.bfloat16 if kinds - {"F32", "F16"} else FLOAT_TYPES[min(kinds, default="F32")]

    def source(self, name: str, dtype: torch.dtype) -> Source:
        """One tensor, unread. `dtype` is what a quantized one decodes to."""
        if name not in self.entries:
            raise CheckpointError(f"{self.path} lacks {name}. It is incomplete, or is for another model.")
        path, offset, kind, shape = self.entries[name]
        in_file = partial(InFile, partial(self._handle.open, path), offset)
        if kind in FLOAT_TYPES:
            return in_file(shape, FLOAT_TYPES[kind])
        stored = in_file((*shape[:-1], FORMATS[kind].row_bytes(shape[-1])), torch.uint8)
        return quantized_source(kind, stored, shape[-1], dtype)
