"""Opening weight and JSON files that may come from strangers: no code runs, and sizes are limited."""

import io
import json
import os
import re
import struct
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import rapidjson
import torch
from safetensors import SafetensorError, safe_open

from optlinear.checkpoint.sources import InFile, InMemory, Source
from optlinear.errors import CheckpointError

PathLike = str | os.PathLike[str]

MAX_HEADER_BYTES = 64 << 20
MAX_CONFIG_BYTES = 16 << 20
MAX_NESTING = 64

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64},
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?([eE][-+]?[0-9]{1,2})?")
_TEXT_FIELD = re.compile(r"(name_or_path|revision|version|modules|layers_pattern|id2label)$")
# Fields that hold whole numbers: one, a list, or lists by name.
_LISTS = ("layers_to_transform", "trainable_token_indices")
_COUNT_FIELD = re.compile(r"^(r|n_.*|num_.*)$|_(size|dim|embeddings|id|key|seed)$")


class _Decoder(rapidjson.Decoder):
    """Refuses a key that is given twice with different values."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            first = result.setdefault(key, value)
            if first is not value and first != value:
                raise ValueError(f"{key!r} is given twice, as {first!r:.60} and {value!r:.60}")
        return result


_decode = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return any(isinstance(item, dict | list) for item in level)


def read_json(path: PathLike, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """A JSON object, as editors save it: any BOM or line ending, comments, trailing commas."""
    try:
        if os.path.getsize(path) > limit:
            raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
        data = Path(path).read_bytes()
        value = _decode(data.decode(json.detect_encoding(data)))
        if _too_deep(value):
            raise RecursionError
    except RecursionError:
        raise CheckpointError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {str(error).rstrip('.')}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, but holds a {type(value).__name__}.")
    return value


def read_typed_config(path: PathLike) -> dict[str, Any]:
    """A config that may be edited by hand: numbers in quotes, `8.0` for a count, `LoRA ` for `LORA`."""
    return _as_meant("", read_json(path))


def _as_meant(key: str, value: Any) -> Any:
    if _TEXT_FIELD.search(key):
        return value
    if isinstance(value, dict):
        return {name: _as_meant(key if key in _LISTS else name, inner) for name, inner in value.items()}
    if isinstance(value, list) and key in _LISTS:
        return [_as_meant(key, inner) for inner in value]
    if isinstance(value, str) and key in ("peft_type", "model_type"):
        return value.strip().upper() if key == "peft_type" else value.strip().lower()
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = json.loads(value.strip())
    is_count = isinstance(value, float) and value.is_integer() and (key in _LISTS or _COUNT_FIELD.search(key))
    return int(value) if is_count else value


def write_json(path: PathLike, value: object) -> None:
    Path(path).write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def check_index(path: PathLike) -> dict[str, Any]:
    """Read a checkpoint's index, and refuse file names outside its folder.

    Symbolic links are not resolved for that check, because the hub's cache is made of them.
    """
    index = read_json(path, MAX_HEADER_BYTES)
    files = index.get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{path} has no weight_map.")
    for name in files.values():
        if not isinstance(name, str) or re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.([/\\]|$)", name):
            raise CheckpointError(f"{path} names the file {name!r}, which is outside its folder.")
    return index


def read_header(path: PathLike) -> tuple[dict[str, Any], int]:
    """A safetensors header, validated by safetensors itself, and where the data begins."""
    try:
        with open(path, "rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            if size > MAX_HEADER_BYTES:
                raise CheckpointError(
                    f"{path} is not a safetensors file, or its header of {size} bytes is past the limit of "
                    f"{MAX_HEADER_BYTES >> 20} MiB."
                )
            with safe_open(path, "pt", backend="pread"):
                return json.loads(file.read(size)), 8 + size
    except FileNotFoundError:
        raise CheckpointError(f"The checkpoint's file {path} is missing.") from None
    except (SafetensorError, struct.error) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}.") from None


class WeightFiles:
    """The tensors of some safetensors or `.bin` files, unread and unmapped. One file is open at a time."""

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self.sources: dict[str, Source] = {}
        self.metadata: dict[str, str] = {}
        self._file: io.FileIO | None = None
        for path in map(str, paths):
            found = self._safetensors(path) if path.endswith(".safetensors") else self._pickled(path)
            twice = sorted(found.keys() & self.sources.keys())
            if twice:
                raise CheckpointError(f"{twice[0]} is in {path} and in another file of the same checkpoint.")
            self.sources |= found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _open(self, path: str) -> io.FileIO:
        if self._file is None or self._file.name != path:
            self.__exit__()
            self._file = io.FileIO(path)
        return self._file

    def _safetensors(self, path: str) -> dict[str, Source]:
        header, start = read_header(path)
        self.metadata |= header.pop("__metadata__", None) or {}
        found: dict[str, Source] = {}
        for key, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(f"{key} in {path} has the unsupported dtype {entry['dtype']}.")
            offset = start + entry["data_offsets"][0]
            found[key] = InFile(partial(self._open, path), offset, entry["shape"], _DTYPES[entry["dtype"]])
        return found

    def _pickled(self, path: str) -> dict[str, Source]:
        try:
            stored = _is_uncompressed_zip(path)
            # Loaded to meta, an archive tells where each tensor's bytes are without reading them.
            state = torch.load(path, "meta" if stored else "cpu", weights_only=True)
            if stored and not all(map(_is_readable_in_place, state.values())):
                state, stored = torch.load(path, "cpu", weights_only=True, mmap=True), False
            if not stored:
                return {key: InMemory(tensor) for key, tensor in state.items()}
            return {
                key: InFile(
                    partial(self._open, path),
                    t.untyped_storage()._checkpoint_offset + t.storage_offset() * t.element_size(),
                    t.shape,
                    t.dtype,
                )
                for key, t in state.items()
            }
        except Exception as error:
            # Unpickling a damaged or hostile file can raise nearly anything.
            raise CheckpointError(
                f"{path} is missing, damaged, or holds more than tensors: {error}"
            ) from None


def _is_readable_in_place(tensor: torch.Tensor) -> bool:
    # torch 2.10 does not say where the bytes are.
    return tensor.is_contiguous() and tensor.untyped_storage()._checkpoint_offset is not None


def _is_uncompressed_zip(path: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def check_version(notes: dict[str, Any], newest: int, path: PathLike) -> None:
    version = notes.get("format_version")
    if type(version) is not int or not 1 <= version <= newest:
        raise CheckpointError(
            f"{path} has format_version {version!r}, and this optlinear reads up to {newest}. Upgrade it."
        )
