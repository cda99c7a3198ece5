"""What the reader of a pre-quantized layout provides, and the registry of readers."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from optlinear.checkpoint.readers.entries import wrong_entry
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.formats import Format
from optlinear.interop.architectures import is_spared

# A dense model may have keys that end like this too, so an unused one is an error only in a quantized
# checkpoint.
_OTHER_SCALES = (
    *(".weight_scale", ".weight_scale_2", ".weight_global_scale", ".weight_zero_point", ".weight_g_idx"),
    *(".input_scale", "activation_scale", ".pre_quant_scale", ".scales", "_proj_scales", "_proj_scale"),
    *("_proj_weight_scale", "_proj_weight_scale_2"),
)


class StoredLayer(NamedTuple):
    """A layer that the planner asks about.

    Attributes:
        names: Its path in the checkpoint, and in the model. For fused experts, the first expert's.
        dtype: The one that the checkpoint's config names.
        is_in_tower: Whether it is outside the language model, in a model that also reads images or sound.
    """

    names: tuple[str, ...]
    width: int
    is_experts: bool
    dtype: torch.dtype
    is_in_tower: bool = False

    def is_among(self, skip_list: Iterable[str] | None) -> bool:
        """Whether transformers would leave it unquantized for such a list."""
        patterns = list(skip_list or ())
        try:
            return any(is_spared(name, patterns) for name in self.names)
        except re.error:
            raise wrong_entry("modules", patterns, "a list of names or regular expressions") from None


class Reader:
    """Opens one layout of quantized checkpoint. A subclass is registered with `register_reader`.

    Its constructor raises `UnsupportedError` for a variant that it cannot read, before any file is opened.
    The config may hold any value: `entries.py` reads one of a given kind, or raises `CheckpointError`.

    Attributes:
        method: The `quant_method` in the checkpoint's `quantization_config`, which is `config`.
        description: Names the layout in errors.
        companions: How the keys of a weight's scales and other parts end. One left unused is an error.
        has_model_keys: Its keys are the live model's, so transformers' renamings must not be applied.
        settles_dense: The layers that it holds unpacked stay plain modules.
        keeps_tables: The token tables that it holds packed stay so.
        is_quantized: False for a checkpoint that has nothing quantized, though its layout could.
    """

    method: ClassVar[str]
    description: ClassVar[str]
    companions: ClassVar[tuple[str, ...]] = ()
    has_model_keys: ClassVar[bool] = False
    settles_dense: ClassVar[bool] = False
    keeps_tables: ClassVar[bool] = False
    is_quantized: bool = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint is in this layout. Of several that say so, the last registered is used."""
        return method_of(config) == cls.method

    @classmethod
    def recognises(cls, keys: Collection[str]) -> bool:
        """Whether a checkpoint with these tensors is in this layout, though its config does not say so."""
        return False

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        """Replace each quantized weight's parts in `sources` with one `Quantized`, reading no weight.

        Args:
            dtype: What the weights decode to.
            metadata: That of the checkpoint's index, if it has one.
        """
        raise NotImplementedError

    def planned_format(self, layer: StoredLayer) -> Format | None:
        """For the planner, the format that this layer is stored in. None if it is not quantized."""
        raise NotImplementedError


_readers: list[type[Reader]] = []
_Registered = TypeVar("_Registered", bound=type[Reader])


def register_reader(reader: _Registered) -> _Registered:
    """A class decorator. `from_pretrained` inside `Init`, the file merge and the planner then use it."""
    _readers.append(reader)
    return reader


def method_of(config: Mapping[str, Any]) -> str:
    method = config.get("quant_method")
    return str(getattr(method, "value", method))


def unsupported(method: str) -> UnsupportedError:
    return UnsupportedError(
        f"This checkpoint is quantized with {method}. Init reads "
        f"{', '.join(reader.description for reader in _readers)}. Load the unquantized checkpoint instead."
    )


def reader_for(config: Mapping[str, Any]) -> Reader:
    """The reader of a checkpoint whose `quantization_config` is `config`."""
    reader = next((reader for reader in reversed(_readers) if reader.matches(config)), None)
    if reader is None:
        raise unsupported(method_of(config))
    return reader(config)


def reader_by_keys(keys: Collection[str]) -> Reader | None:
    """The reader of a checkpoint that has no `quantization_config`, if it is quantized all the same."""
    return next((reader({}) for reader in reversed(_readers) if reader.recognises(keys)), None)


def check_combined(sources: Mapping[str, Source], reader: Reader | None, expected: Collection[str]) -> None:
    """Refuse a scale that was not used, and codes that have none: the weights would be wrong.

    Args:
        expected: The model's own keys.
    """
    scales = tuple(suffix for known in _readers for suffix in known.companions)
    scales += () if reader is None else _OTHER_SCALES
    for key, source in sources.items():
        if key.endswith(scales) and key not in expected:
            raise CheckpointError(
                f"The scale {key} is unused: its weight is not stored quantized in a way that is known, or "
                "the weight's quant_state or the checkpoint's quantization_config is missing."
            )
        is_weight = source.dtype.is_floating_point or (key.endswith(".weight") and source.ndim > 1)
        if is_weight and source.dtype.itemsize == 1:
            raise CheckpointError(f"{key} is {source.dtype}, but the checkpoint gives no way to scale it.")
