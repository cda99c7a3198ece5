"""The settings of one family in a GGUF file. One that is not understood could change the model's results."""

from typing import TypeVar

import torch
from torch import Tensor

from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.errors import CheckpointError, UnsupportedError

_Value = TypeVar("_Value")
# llama.cpp makes no use of these when it generates text.
_WITHOUT_EFFECT = ("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned")


class Metadata:
    """Notes what is read. A key is given without the family's name, as in `block_count`."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self.family = file, file.get("general.architecture", str)
        self._read = set(_WITHOUT_EFFECT)

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        self._read.add(key)
        return self.file.get(f"{self.family}.{key}", kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise CheckpointError(
                f"{self.file.path} has {self.family}.{key}={value}, which cannot be a size."
            )
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value <= 0:
            raise CheckpointError(f"{self.file.path} has {self.family}.{key}={value}, not a positive number.")
        return value

    def require(self, key: str, needed: object) -> None:
        """Refuse another value than the one that transformers has built in."""
        value = self.get(key, type(needed), needed)
        if value != needed:
            raise self.refusal(f"{self.family}.{key}={value!r:.60}")

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def has_tensor(self, name: str) -> bool:
        return name in self.file.entries

    def factors(self, name: str, count: int) -> Tensor:
        """The values of a tensor that scales the rotary frequencies."""
        source = self.file.source(name, torch.float32)
        if source.shape != (count,) or not ((values := source.read(torch.float32)) > 0).all():
            raise CheckpointError(f"{name} in {self.file.path} is not {count} positive numbers.")
        return values

    def check_all_read(self) -> None:
        prefix = f"{self.family}."
        for key in self.file.fields:
            if key.startswith(prefix) and key.removeprefix(prefix) not in self._read:
                raise self.refusal(f"the setting {key}")

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file.path} has {what}, with which optlinear cannot compute as llama.cpp does. Load the "
            "model's safetensors checkpoint instead."
        )
