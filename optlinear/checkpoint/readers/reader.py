"""What the reader of a pre-quantized layout provides, and the registry of readers."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch

from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.formats import Format

# Scales of layouts that no reader knows, in a checkpoint that claims to be of another.
_OTHER_SCALES = (".weight_scale", ".input_scale", "activation_scale", ".SCB")


class Reader:
    """Opens one layout of quantized checkpoint. A subclass is registered with `register_reader`.

    Its constructor raises `UnsupportedError` for a variant that it cannot read, before any file is opened.

    Attributes:
        method: The `quant_method` in the checkpoint's `quantization_config`, which is `config`.
        description: Names the layout in errors.
        companions: How the keys of a weight's scales and other parts end. One left unused is an error.
        has_model_keys: Its keys are the live model's, so transformers' renamings must not be applied.
        settles_dense: The layers that it holds unpacked stay plain modules.
    """

    method: ClassVar[str]
    description: ClassVar[str]
    companions: ClassVar[tuple[str, ...]] = ()
    has_model_keys: ClassVar[bool] = False
    settles_dense: ClassVar[bool] = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint is in this layout. Of several that say so, the last registered is used."""
        return method_of(config) == cls.method

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        """Replace each quantized weight's parts in `sources` with one `Quantized`, reading no weight.

        Args:
            dtype: What the weights decode to.
            metadata: That of the checkpoint's index, if it has one.
        """
        raise NotImplementedError

    def planned_format(self, width: int, is_experts: bool) -> Format | None:
        """For the planner, the format that such a weight is stored in. None if it is not quantized."""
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


def check_combined(sources: Mapping[str, Source], reader: Reader | None) -> None:
    """Refuse a scale that was not used, and codes that have none: the weights would be wrong."""
    scales = tuple(suffix for known in _readers for suffix in known.companions)
    scales += () if reader is None else _OTHER_SCALES
    for key, source in sources.items():
        if key.endswith(scales):
            raise CheckpointError(
                f"The scale {key} is unused: its weight is not stored quantized, or the weight's quant_state "
                "or the checkpoint's quantization_config is missing."
            )
        if source.dtype.is_floating_point and source.dtype.itemsize == 1:
            raise CheckpointError(f"{key} is {source.dtype}, but the checkpoint gives no way to scale it.")
