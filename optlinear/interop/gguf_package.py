"""The gguf package: its tables, and its reader made quick and safe for a file from anywhere."""

import struct
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from optlinear.errors import UnsupportedError

_MOST_ENTRIES = 1 << 16
_MOST_ITEMS = 1 << 24
# Arrays with more items are a vocabulary's.
_MOST_EAGER_ITEMS = 4096
_LENGTH = struct.Struct("<Q")


def package() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise UnsupportedError("GGUF files need the gguf package. Run `pip install gguf`.") from None
    return gguf


def code_grid(name: str) -> Tensor:
    """The magnitudes that an index of an IQ2 or IQ3 type chooses from."""
    kind = getattr(package().quants, name.upper())
    kind.init_grid()
    return torch.tensor(kind.grid, device="cpu")


class LongArray:
    """An array of the metadata that is parsed only when it is asked for."""

    def __init__(self, items: Any, count: int, is_text: bool) -> None:
        self._items, self.count, self._is_text = items, count, is_text

    def read(self) -> list[Any]:
        if not self._is_text:
            return self._items.tolist()
        data, found, place = self._items.tobytes(), [], 0
        for _ in range(self.count):
            start = place + _LENGTH.size
            place = start + _LENGTH.unpack_from(data, place)[0]
            found.append(data[start:place].decode(errors="replace"))
        return found


def open_reader(path: str) -> tuple[dict[str, Any], dict[str, list[Any]], list[Any]]:
    """A file's metadata, the types of its values, and the entries of its tensors.

    A bad file raises a `ValueError`, a `LookupError` or an `ArithmeticError`.
    """
    reader = _reader_class()(path)
    if reader.byte_order != "I":
        raise ValueError("it is for a big-endian machine")
    arrays = reader.arrays
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: arrays.get(field.offset) or field.contents() for key, field in fields.items()}
    return values, {key: field.types for key, field in fields.items()}, reader.tensors


@cache
def _reader_class() -> Any:
    """The package's own trusts every count, and makes two numpy objects for each token of the vocabulary."""
    gguf = package()
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def __init__(self, path: str) -> None:
            # By the offset of their fields.
            self.arrays: dict[int, LongArray] = {}
            self._long: LongArray | None = None
            super().__init__(path)

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> Any:
            found = super()._get(offset, dtype, count, override_order)
            if len(found) != count:
                raise ValueError("it ends too early")
            return found

        def _build_fields(self, offset: int, count: int) -> int:
            return super()._build_fields(offset, _at_most(count, _MOST_ENTRIES))

        def _build_tensor_info(self, offset: int, count: int) -> Any:
            return super()._build_tensor_info(offset, _at_most(count, _MOST_ENTRIES))

        def _push_field(self, field: Any, skip_sum: bool = False) -> int:
            if self._long is not None:
                self.arrays[field.offset], self._long = self._long, None
            return super()._push_field(field, skip_sum)

        def _get_field_parts(self, offset: int, raw_type: int) -> Any:
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(offset, raw_type)
            kind, count = kinds(self._get(offset, "u4")[0]), int(self._get(offset + 4, "u8")[0])
            if kind == kinds.ARRAY:
                raise ValueError("it has an array of arrays")
            if _at_most(count, _MOST_ITEMS) <= _MOST_EAGER_ITEMS:
                return super()._get_field_parts(offset, raw_type)
            start = offset + 12
            if kind == kinds.STRING:
                items = self._get(start, "u1", self._end_of_texts(start, count) - start)
            else:
                items = self._get(start, self.gguf_scalar_to_np[kind], count)
            self._long = LongArray(items, count, kind == kinds.STRING)
            return 12 + items.nbytes, [], [], [kinds.ARRAY, kind]

        def _end_of_texts(self, place: int, count: int) -> int:
            data = memoryview(self.data)
            for _ in range(count):
                if place + _LENGTH.size > len(data):
                    raise ValueError("it ends too early")
                place += _LENGTH.size + _LENGTH.unpack_from(data, place)[0]
            return place

    return Reader


def _at_most(count: int, limit: int) -> int:
    if count > limit:
        raise ValueError(f"it claims to have a list of {count} entries")
    return count
