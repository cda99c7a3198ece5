"""The settings that PEFT's configs have beside a method's own. They mean what they mean in PEFT."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optlinear.basics.checks import check_flags, check_int, check_names, check_regex, normalize
from optlinear.errors import ConfigError

ALL_LINEAR, PEFT_DEFAULT = "all-linear", "default"
_BIASES = ("none", "all", "lora_only", "pvera_only")


@dataclass(frozen=True, kw_only=True)
class PeftOptions:
    """The keywords that `LoRAConfig` and `PVeRAConfig` share with PEFT's configs. They mean the same here.

    Attributes:
        target_modules: In place of `target_mods`, to select what PEFT selects: the ends of names, a regex,
            "all-linear", or "default" for PEFT's list for the model's type. Names that the model lacks are
            ignored. Whatever it has under one of these names is trained, or the config is refused.
        target_parameters: The ends of the names of parameters to adapt, such as fused experts. Each must
            match.
        exclude_modules: The ends of names, or a regex, to leave out.
        layers_to_transform: The numbers of the blocks to adapt.
        layers_pattern: The name of the list that holds those blocks.
        bias: With "all" the adapter trains its own copy of every bias, and with "lora_only" of those in the
            adapted layers.
        trainable_token_indices: Rows of the embedding to train, or such a list for each named table.
        ensure_weight_tying: A tied embedding and head share one adapter, or one trained copy.
        inference_mode: The new adapter is frozen, until `set_adapter` chooses it.
    """

    target_modules: Sequence[str] | str | None = None
    target_parameters: Sequence[str] = ()
    exclude_modules: Sequence[str] | str = ()
    layers_to_transform: Sequence[int] | int = ()
    layers_pattern: Sequence[str] | str = ()
    bias: str = "none"
    trainable_token_indices: Sequence[Any] | Mapping[str, Sequence[int]] = ()
    ensure_weight_tying: bool = False
    inference_mode: bool = False

    @property
    def selects_as_peft(self) -> bool:
        return self.target_modules is not None or bool(self.target_parameters)

    @property
    def targets_by_kind(self) -> bool:
        """Whether `target_modules` is "all-linear" or the default, and so names no layer."""
        return self.target_modules in (ALL_LINEAR, PEFT_DEFAULT)

    def tokens_by_table(self) -> dict[str | None, tuple[int, ...]]:
        """`trainable_token_indices` by the end of a table's name. None stands for the input embedding."""
        given: Any = self.trainable_token_indices
        return {None: given} if given and not isinstance(given[0], tuple) else dict(given)

    def _check_peft_options(self) -> None:
        for name in ("target_modules", "exclude_modules"):
            if isinstance(value := getattr(self, name), str):
                check_regex(name, value)
            elif value is not None or name == "exclude_modules":
                normalize(self, name, check_names(name, value or ()))
        normalize(self, "target_parameters", check_names("target_parameters", self.target_parameters or ()))
        if self.target_modules == () and not self.target_parameters:
            raise ConfigError(f"target_modules is empty. Name some layers, or pass {ALL_LINEAR!r}.")
        normalize(self, "layers_pattern", check_names("layers_pattern", _listed(self.layers_pattern)))
        for pattern in self.layers_pattern:
            check_regex("layers_pattern", pattern)
        normalize(self, "layers_to_transform", _numbers("layers_to_transform", self.layers_to_transform))
        if self.layers_pattern and not self.layers_to_transform:
            raise ConfigError("layers_pattern has no effect without layers_to_transform.")
        if self.bias not in _BIASES:
            raise ConfigError(f"bias={self.bias!r}, but it must be 'none', 'all' or 'lora_only'.")
        normalize(self, "trainable_token_indices", _token_indices(self.trainable_token_indices))
        check_flags(self, "ensure_weight_tying", "inference_mode")


def _listed(value: Any) -> list[Any]:
    """One value or several, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value in (None, "") else [value]


def _numbers(name: str, value: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(check_int(name, number, 0) for number in _listed(value)))


def _token_indices(value: Any) -> tuple[Any, ...]:
    """Ids, or pairs of a name and its ids. Tuples, so that the config has a hash."""
    name, entries = "trainable_token_indices", _listed(value.items() if isinstance(value, Mapping) else value)
    if not all(isinstance(entry, tuple) and len(entry) == 2 for entry in entries):
        return _numbers(name, entries)
    check_names(name, [table for table, _ in entries])
    return tuple((table, _numbers(name, ids)) for table, ids in entries)
