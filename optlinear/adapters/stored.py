"""What an adapter method sees of PEFT's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

# Gives a parameter's whole value, also when an engine has split it across ranks.
Value = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Slot:
    """One adapted layer's place in the files.

    Attributes:
        shape: `(experts, out, in)`, with one expert for a linear layer.
        prefix: What the layer's keys begin with.
        flipped: In the files this layer's inputs and outputs have changed places.
        same_format: On loading, whether the base is quantized just as it was in training.
        is_embedding: The layer is a token table, whose inputs are the tokens.
    """

    name: str
    shape: tuple[int, int, int]
    dtype: torch.dtype
    prefix: str
    flipped: bool = False
    same_format: bool = False
    is_embedding: bool = False


@dataclass
class AdapterFiles:
    """The contents of `adapter_config.json`, the weights file and `optlinear.json`, about to be written."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: dict[str, Any]


class StoredTensors(Protocol):
    """An adapter's tensors on disk. Loading fails if the method leaves any of them unread."""

    @property
    def notes(self) -> Mapping[str, Any]:
        """The contents of `optlinear.json`. Empty if PEFT wrote the folder."""

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        """None if the file has no such key."""

    def take(self, key: str, shape: Sequence[int]) -> Tensor:
        """Read a tensor as fp32. Raises `CheckpointError` if it is missing, misshapen or not finite."""
