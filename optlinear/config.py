"""The settings that every adapter method shares, and the whole of what `Init` was asked for."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Literal, Self

import torch

from optlinear.basics.assignable import GIVEN, config_class
from optlinear.basics.checks import (
    check_flags,
    check_folder,
    check_int,
    check_names,
    check_number,
    check_regex,
    check_sharding,
    normalize,
)
from optlinear.basics.sizes import parse_size
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.formats import FLOAT_DTYPES, Format, QuantizationConfig, dense_format, get_format
from optlinear.peft_options import PeftOptions

MAX_RANK = 16384
# The fewest tokens to calibrate on.
LEAST_SAMPLE = 128

# DeepSpeed's default targets.
LLAMA_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_SWITCHES = (
    "finetune_vision_layers",
    "finetune_language_layers",
    "finetune_attention_modules",
    "finetune_mlp_modules",
)

Sharding = int | Literal["auto"]


class AdapterConfig(PeftOptions):
    """The base of every adapter method's config: which layers it adapts, and where their base lives.

    A subclass is a frozen dataclass. It declares as fields those of these settings that it offers, in its
    own order, and gets the defaults for the rest. `LoRAConfig` describes them. `PeftOptions` gives it more.
    """

    base_weight_sharding: Sharding = 1
    offload: bool = False
    offload_ratio: float = 0.0
    offload_dir: str | os.PathLike[str] | None = None
    delay_lora_init: bool = False
    target_mods: Sequence[str] | str | None = None
    modules_to_save: Sequence[str] = ()
    finetune_vision_layers: bool = True
    finetune_language_layers: bool = True
    finetune_attention_modules: bool = True
    finetune_mlp_modules: bool = True

    def __post_init__(self) -> None:
        self._check_fields()
        if self.offload and self.offload_ratio == 0:
            raise ConfigError("offload=True with offload_ratio=0 would offload nothing. Set a ratio up to 1.")
        if not self.offload and (self.offload_ratio or self.offload_dir is not None):
            raise ConfigError("offload_ratio and offload_dir have no effect without offload=True.")

    def _assigned(self, name: str, previous: object) -> None:
        # One of `offload` and its ratio must be set before the other, so they are compared only when used.
        self._check_fields()

    def _check_fields(self) -> None:
        check_flags(self, "offload", "delay_lora_init", *_SWITCHES)
        check_sharding(self.base_weight_sharding)
        check_number("offload_ratio", self.offload_ratio, 0, 1)
        self._check_peft_options()
        if self.target_mods is not None and self.selects_as_peft:
            raise ConfigError(
                "Set target_mods, or PEFT's target_modules and target_parameters, but not both."
            )
        check_folder("offload_dir", self.offload_dir)
        normalize(self, "modules_to_save", check_names("modules_to_save", self.modules_to_save or ()))
        if isinstance(self.target_mods, str):
            check_regex("target_mods", self.target_mods)
        elif self.target_mods is not None:
            targets = check_names("target_mods", self.target_mods)
            if not targets:
                raise ConfigError("target_mods is empty. Name some layers, or pass None for all projections.")
            normalize(self, "target_mods", targets)
        for first, second in (_SWITCHES[:2], _SWITCHES[2:]):
            if not getattr(self, first) and not getattr(self, second):
                raise ConfigError(f"{first} and {second} are both False, which selects nothing.")

    def given_fields(self) -> set[str]:
        """The fields that the user has set. Where that was not noted, those that are not at their default."""
        changed = {own.name for own in fields(self) if getattr(self, own.name) != own.default}
        return {*getattr(self, GIVEN, changed)}

    def with_peft_start(self, start: object) -> Self | None:
        """A copy with the start that PEFT's `init_lora_weights` names, or None if it has no such option."""
        return self if start is True else None

    def start_from_error(self) -> str | None:
        """The setting, if any, that starts the adapter from the base's quantization error."""
        return None

    def repair_rank(self, name: str) -> int | None:
        """The rank with which this layer's adapter is fitted to the calibration sample, or None."""
        return None

    def experts_obstacle(self) -> str | None:
        """The setting that keeps this adapter off fused experts and other bare parameters, or None."""
        return type(self).__name__.removesuffix("Config")


def _budget_bytes(budget: object) -> int:
    if isinstance(budget, str):
        with suppress(ConfigError):
            return parse_size(budget)
    elif isinstance(budget, Real) and not isinstance(budget, bool) and 0 <= float(budget) < math.inf:
        return int(float(budget))
    raise ConfigError(
        f"budget={budget!r}, but it must be a number of bytes that is finite and not negative, a size such "
        "as '8GB', 'auto' or None."
    )


@config_class()
class ActivationConfig:
    """How a training step keeps its activations. Giving one to `Init` switches gradient checkpointing on.

    Attributes:
        offload: Keep each block's input in pinned host memory until backward needs it.
        offload_dir: Keep those inputs in a file in this folder instead. It implies `offload`.
        tile_tokens: The most tokens that an MLP, experts or a norm work on at once. "auto" is 512 on a CPU
            and 2,048 on a GPU, and up to four times that for 64 experts or more. With None they run whole.
        budget: Spare memory on each device, in bytes or as a size such as "8GB". As many blocks as fit in it
            keep their activations, and are not recomputed. "auto" takes what the device has to spare.

    Raises:
        ConfigError: A value is wrong, whether it is given here or assigned later.

    Examples:
        >>> activations = optlinear.ActivationConfig(offload_dir="scratch")
        >>> with optlinear.Init(optlinear.LoRAConfig(16), activations=activations):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
    """

    offload: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    tile_tokens: int | Literal["auto"] | None = "auto"
    budget: int | str | None = None

    def __post_init__(self) -> None:
        check_flags(self, "offload")
        check_folder("offload_dir", self.offload_dir)
        normalize(self, "offload", self.offload or self.offload_dir is not None)
        if self.tile_tokens not in ("auto", None):
            normalize(self, "tile_tokens", check_int("tile_tokens", self.tile_tokens, 1))
        if self.budget not in ("auto", None):
            normalize(self, "budget", _budget_bytes(self.budget))

    def _assigned(self, name: str, previous: object) -> None:
        if name == "offload" and not self.offload and self.offload_dir is not None:
            raise ConfigError("offload=False cannot go with an offload_dir. Set offload_dir=None first.")
        self.__post_init__()

    def tile_size(self, on_gpu: bool, experts: int = 1) -> int | None:
        if not isinstance(self.tile_tokens, str):
            return self.tile_tokens
        # Each tile decodes the weights again, so a tile must be large enough to give every expert enough
        # tokens.
        return (2048 if on_gpu else 512) * min(4, max(1, experts // 32))


@config_class()
class CalibrationConfig:
    """The sample to which `Init` fits the quantized weights. The data is read when `Init` is made.

    Attributes:
        data: Texts, token ids, conversations, or a data set of those. Text needs `Init`'s tokenizer. Padding
            that an `attention_mask` marks is dropped.
        max_tokens: How much of the data to use, at least 128. By default all of a tensor, and 8,192 tokens of
            other data.
        seq_len: Longer rows are cut to this, and shorter ones joined. By default a tensor's own length, or
            512.
        max_columns: A wider matrix is calibrated in independent parts, which bounds memory and time.

    Raises:
        ConfigError: A value is wrong. `Init` raises it for data that is too short or holds no text.

    Examples:
        >>> sample = optlinear.CalibrationConfig(torch.randint(50, (8, 32)), max_columns=4096)
        >>> nf3 = optlinear.QuantizationConfig(format="nf3")
        >>> with optlinear.Init(optlinear.LoRAConfig(4, init="residual"), nf3, calibration=sample):
        ...     model = AutoModelForCausalLM.from_pretrained(name)
    """

    data: object = field(repr=False)
    _: KW_ONLY
    max_tokens: int | None = None
    seq_len: int | None = None
    max_columns: int = 8192

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", LEAST_SAMPLE), ("seq_len", 2), ("max_columns", 1)):
            if getattr(self, name) is not None or name == "max_columns":
                normalize(self, name, check_int(name, getattr(self, name), least))

    def _assigned(self, name: str, previous: object) -> None:
        self.__post_init__()


@dataclass(frozen=True, eq=False)
class Sample:
    """What has been taken from a `CalibrationConfig`.

    Attributes:
        batches: Token ids, each `[sequences, length]`, with no padding.
        digest: Equal for equal samples.
    """

    batches: tuple[torch.Tensor, ...]
    max_columns: int
    digest: str = ""

    @property
    def tokens(self) -> int:
        return sum(batch.numel() for batch in self.batches)


@dataclass(frozen=True)
class Spread:
    """How one process may divide a model among GPUs.

    Attributes:
        strategy: `from_pretrained`'s `device_map`.
        max_memory: The bytes that weights may take on each of `devices`. Empty stands for what is free.
    """

    strategy: str
    devices: tuple[torch.device, ...]
    max_memory: tuple[int, ...] = ()

    def limit(self, device: torch.device) -> int:
        if self.max_memory:
            return self.max_memory[self.devices.index(device)]
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached


@dataclass(frozen=True)
class Settings:
    """Everything that decides how a model's linear layers are held.

    Attributes:
        unquantized: bitsandbytes' skip list. Unlike `skip_modules` these can still be targets.
        stays_unquantized: The user has asked for no quantization by name, whatever an adapter records.
    """

    adapter: AdapterConfig | None = None
    quant: QuantizationConfig | None = None
    skip_modules: tuple[str, ...] = ()
    unquantized: tuple[str, ...] = ()
    sharding: Sharding = 1
    device: torch.device | None = None
    compute_dtype: torch.dtype | None = None
    local: bool = False
    frozen: bool = False
    offload_ratio: float = 0.0
    offload_dir: str | os.PathLike[str] | None = None
    spread: Spread | None = None
    activations: ActivationConfig | None = None
    embedding_format: str | None = None
    calibration: Sample | None = None
    stays_unquantized: bool = False
    allow_other_base: bool = False
    expert_parallel: bool = False

    @property
    def involves_all_ranks(self) -> bool:
        """Whether all ranks must load together.

        Calibrating ranks share the work, and so end with equal weights.
        """
        return self.sharding != 1 or (self.calibration is not None and not self.local)

    @property
    def freezes(self) -> bool:
        """Whether the base is frozen. With no adapter, format or sharding the model stays plain."""
        asked = (self.adapter, self.quant, self.embedding_format)
        return self.frozen or self.sharding != 1 or any(setting is not None for setting in asked)

    def format_for(self, dtype: torch.dtype) -> Format:
        """The format in which a weight of `dtype` is frozen."""
        if self.quant is None:
            if dtype not in FLOAT_DTYPES:
                raise UnsupportedError(f"The model is {dtype}, but a frozen weight is one of {FLOAT_DTYPES}.")
            return dense_format(dtype)
        return get_format(str(self.quant.format), self.quant.group_size)

    def table_format(self, dtype: torch.dtype) -> Format:
        """The format of an embedding or head of `dtype`, in the layers' groups if it is their format."""
        if self.quant is not None and self.quant.format == self.embedding_format:
            return self.format_for(dtype)
        if self.embedding_format in (None, "dense"):
            return Settings().format_for(dtype)
        return get_format(str(self.embedding_format), None)

    def facts(self) -> dict[str, str]:
        """The settings that must be equal on all ranks. Paths and devices may differ."""
        facts = {"skip_modules": repr(self.skip_modules), "llm_int8_skip_modules": repr(self.unquantized)}
        facts["adapter"] = type(self.adapter).__name__
        for config in (self.adapter, self.quant):
            if config is not None:
                facts.update({name: repr(value) for name, value in vars(config).items()})
        facts.pop("offload_dir", None)
        facts.pop(GIVEN, None)
        return facts | {
            "base_weight_sharding": repr(self.sharding),
            "expert_parallel": repr(self.expert_parallel),
            "embedding_format": repr(self.embedding_format),
            # Ranks that have one tell each other which blocks they keep. Its size may differ.
            "having an activation budget": repr(getattr(self.activations, "budget", None) is not None),
            "the calibration sample": repr(self.calibration and self.calibration.digest),
        }
