"""What an adapter method provides, and the registry through which the rest of optlinear reaches it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from optlinear.adapters.own_experts import WithOwnExperts
from optlinear.adapters.penalty import Penalty
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors, Value
from optlinear.adapters.updates import Chunks, RowUpdate, apply_all, chunks_of
from optlinear.config import AdapterConfig
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.weight.frozen import FrozenWeight, RowReader

# `(experts, out, in)`, with one expert for a linear layer.
Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Target:
    """A frozen layer that is about to get an adapter.

    Attributes:
        seed: Equal on all ranks. None for a model on the meta device, whose adapters need no storage.
        start: What `Adapter.study` returned for this layer.
        is_embedding: The layer is a token table, taken as a linear layer on one-hot inputs.
    """

    name: str
    shape: Shape
    base: FrozenWeight
    seed: int | None
    start: tuple[Tensor, ...] | None = None
    is_embedding: bool = False

    def generator(self) -> torch.Generator | None:
        """A CPU generator for this layer alone, so its values do not depend on the rank or other layers."""
        if self.seed is None:
            return None
        return torch.Generator().manual_seed(self.seed + zlib.crc32(self.name.encode()))


class Size(NamedTuple):
    """What an adapter takes.

    Attributes:
        parameters: Its trainable fp32 values.
        shared_bytes: Its frozen tensors, which no engine splits.
        start_bytes: The most that is held beside the model while its initial values are found.
    """

    parameters: int
    shared_bytes: int = 0
    start_bytes: int = 0


class PlainTerm(NamedTuple):
    """`scale * x @ down.T @ up.T`. With `drops`, the adapter's dropout applies to `x`."""

    down: Tensor
    up: Tensor
    scale: float
    drops: bool = True


class InputStart(NamedTuple):
    """What a layer's adapter asks of EVA: its share of all ranks, and the fields of PEFT's `EvaConfig`."""

    rank: int
    options: Mapping[str, object]


class Adapter(WithOwnExperts):
    """One layer's adapter. A method is a subclass, registered with `register_method`.

    Each method has a config class of its own, so `config` is untyped here.

    Attributes:
        config_class: The configs that this method serves.
        peft_type: Its name in `adapter_config.json`. Its keys begin with that in lower case, and `_`.
        peft_fields: For each of PEFT's config fields that it honours, the field of `config_class`.
        peft_reads_token_rows: Whether PEFT's version of the method can hold trained token rows.
        fuses_base: Whether `forward` takes `y=None`, and then computes the base's product itself.
        is_additive: Whether it only adds a term that depends on neither the base nor other adapters.
        adapts_embeddings: Whether it can go on an embedding. It then needs `adapted_weight`.
        can_grow: Whether it has `grow`, so that tokens can be added to a table that it is on.
        peft_order: The names of its parameters in the order of PEFT's, where that differs.
        penalty: Set by a method that adds a term to the loss.
        sampling: Set by a method that draws noise: whether it does so in eval mode too.
        in_owners_call: True while the module whose bare parameter it adapts is running. `adapted_weight` is
            then about to multiply an input, and so applies dropout.
    """

    config_class: ClassVar[type[AdapterConfig]]
    peft_type: ClassVar[str]
    peft_fields: ClassVar[Mapping[str, str]] = {}
    peft_reads_token_rows: ClassVar[bool] = False
    fuses_base: ClassVar[bool] = False
    is_additive: ClassVar[bool] = False
    adapts_embeddings: ClassVar[bool] = False
    can_grow: ClassVar[bool] = False
    peft_order: ClassVar[tuple[str, ...]] = ()

    penalty: Penalty | None = None
    sampling: bool | None = None
    in_owners_call = False

    @property
    def dropout(self) -> float:
        """The share of inputs that it drops in training."""
        module: Any = self._modules.get("input_dropout")
        return 0.0 if module is None else module.p

    @dropout.setter
    def dropout(self, probability: float) -> None:
        # This module is never called. Trainers switch dropout off by finding `nn.Dropout` and setting its
        # `p`.
        self._modules.pop("input_dropout", None)
        if probability:
            self.input_dropout = nn.Dropout(probability)

    @classmethod
    def serves(cls, config: AdapterConfig) -> bool:
        """Whether `config` asks for this method. Of several that say so, the last registered is used."""
        return isinstance(config, cls.config_class)

    @classmethod
    def study(cls, config: Any, name: str, base: FrozenWeight, read: RowReader) -> tuple[Tensor, ...] | None:
        """Work out the adapter's initial values from a layer's quantization error, if the method does that.

        It is called just after the layer is encoded, while `read` still gives the original rows. A method
        that reads `base` here must say so in its config's `start_from_error`, for the load to finish `base`.
        """
        return None

    @classmethod
    def create(cls, config: Any, targets: Sequence[Target]) -> list[Self]:
        """A fresh adapter for each target, with fp32 parameters. With a sharded base all ranks call this."""
        raise NotImplementedError

    @classmethod
    def size(cls, config: Any, shapes: Mapping[str, Shape]) -> Size:
        """For the planner: the size of the adapters that `create` would make for these layers."""
        raise NotImplementedError

    def shared_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that `Size.shared_bytes` counts."""
        return ()

    def forward(self, x: Tensor, base: FrozenWeight, bias: Tensor | None, y: Tensor) -> Tensor:
        """The layer's output for `x`, where `y` is its output so far: base, bias and earlier adapters."""
        raise NotImplementedError

    def term_factors(self) -> tuple[Tensor, Tensor] | None:
        """Return differentiable fp32 `(left [out, r], right [r, in])`, or None.

        A method returns these only if all that it does is add their product to the weight.
        """
        return None

    def plain_terms(self) -> list[PlainTerm] | None:
        """Return the terms if `forward` would add just their sum. A factor may be frozen.

        A fused layer may then leave `forward` out. It applies `dropout`, and finds their gradients.
        """
        return None

    def input_start(self) -> InputStart | None:
        """Set if the adapter is to start from the main directions of its layer's inputs."""
        return None

    def start_from_inputs(self, directions: Tensor) -> None:
        """Take those directions, `[rank, in]`. The rank may be another than the adapter asked for."""
        raise NotImplementedError

    def adapted_weight(self, weight: Tensor) -> Tensor:
        """A dense fp32 `[rows, in]` weight with this adapter, differentiable, for code that reads it."""
        if (factors := self.term_factors()) is None:
            raise UnsupportedError(
                f"{type(self).__name__} cannot be applied to a weight that is read directly, since it has no "
                "adapted_weight. Leave that module out of the targets, or call it. For the base alone, use "
                "the layer's full_weight()."
            )
        return torch.addmm(weight, *factors)

    def repair(self) -> RowUpdate | None:
        """The part of `row_update` that only repairs the base's quantization error, if it began as one."""
        return None

    def offset_factors(self) -> tuple[Tensor, Tensor] | None:
        """The initial `(down, up)` that it subtracts, if it began as a part of the base."""
        return None

    def less(self, initial: "Adapter") -> Self | None:
        """A twin, to be saved, that has `initial` as its offset. None if the two do not fit."""
        return None

    def is_neutral(self) -> bool:
        """Whether the adapter is known to have no effect yet, as before its first training step."""
        factors = self.term_factors()
        return factors is not None and not all(factor.any() for factor in factors)

    def grow(self, outputs: int, inputs: int) -> None:
        """Add that many inputs and outputs, on which the adapter has no effect yet.

        Either may be negative.
        """
        raise NotImplementedError

    def row_update(self, original: Chunks) -> RowUpdate:
        """Return what merging does to the weight's rows. `original` yields those rows before the merge."""
        raise NotImplementedError

    @classmethod
    def config_from_peft(cls, values: dict[str, Any], notes: Mapping[str, Any]) -> AdapterConfig:
        """The config for `values`, which are PEFT's under our names. `notes` is `optlinear.json`."""
        return cls.config_class(**values)

    @classmethod
    def save(cls, adapters: Mapping[Slot, Self], files: AdapterFiles, value: Value) -> None:
        """Add the adapters' tensors and config fields to `files`. Read each parameter through `value`."""
        raise NotImplementedError

    @classmethod
    def load(cls, config: Any, slots: Sequence[Slot], stored: StoredTensors) -> list[Self]:
        """The adapter that `stored` holds for each slot."""
        raise NotImplementedError

    @classmethod
    def join(cls, shape: Shape, parts: Mapping[tuple[int, int], Self]) -> Self | None:
        """Combine the adapters of layers that transformers now fuses into one, if the method can."""
        return None


_methods: list[type[Adapter]] = []
_Method = TypeVar("_Method", bound=type[Adapter])


def register_method(method: _Method) -> _Method:
    """A class decorator. `Init`, the files, the merges and the planner then accept the method's config."""
    for name in ("config_class", "peft_type"):
        if not hasattr(method, name):
            raise ConfigError(f"{method.__name__} cannot be registered without a {name}.")
    _methods.append(method)
    return method


def method_for(config: AdapterConfig) -> type[Adapter]:
    method = next((method for method in reversed(_methods) if method.serves(config)), None)
    if method is None:
        raise ConfigError(f"No adapter method serves a {type(config).__name__}. Use register_method first.")
    return method


def methods_by_peft_type() -> dict[str, type[Adapter]]:
    """For each PEFT type, the first method registered. A later one is a variant that shares its config."""
    found: dict[str, type[Adapter]] = {}
    for method in _methods:
        found.setdefault(method.peft_type.upper(), method)
    return found


def merge_into(matrix: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Fold `adapters`, in order, into a dense `[rows, in]` copy of their base. Returns `matrix`."""
    updates = [adapter.row_update(chunks_of(matrix)) for adapter in adapters]
    for start, rows in chunks_of(matrix) if updates else ():
        rows.copy_(apply_all(updates, rows, start))
    return matrix
