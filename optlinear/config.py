"""Frozen, validated settings. A wrong value fails when the config is made."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch

from optlinear.errors import ConfigError
from optlinear.log import logger

MAX_RANK = 16384

# Format name -> (q_bits, mantissa_bits). The first entry of a width is that width's default.
_FORMATS: dict[str, tuple[int, int | None]] = {
    "fp8": (8, 3),
    "fp8_e5m2": (8, 2),
    "fp6": (6, 2),
    "fp12": (12, 7),
    "fp4": (4, 1),
    "nf4": (4, None),
    "int8": (8, None),
}
_DEEPSPEED_MANTISSA = 3
_DEEPSPEED_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_SWITCHES = (
    "finetune_vision_layers",
    "finetune_language_layers",
    "finetune_attention_modules",
    "finetune_mlp_modules",
)

Sharding = int | Literal["auto"]
Patterns = Mapping[str, Any] | tuple[tuple[str, Any], ...]


def check_int(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bound = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name}={value!r}, but it must be an integer {bound}.")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or not low <= value <= high:
        bound = "" if low == -math.inf else f" from {low:g} to {high:g}"
        raise ConfigError(f"{name}={value!r}, but it must be a finite number{bound}.")


def check_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(entry, str) and entry for entry in names):
        raise ConfigError(f"{name}={value!r}, but it must be a list of non-empty strings.")
    return tuple(sorted(names)) if isinstance(value, set | frozenset) else names


def check_regex(name: str, value: Any) -> None:
    try:
        re.compile(value)
    except (re.error, TypeError) as error:
        raise ConfigError(f"{name}={value!r} is not a valid regular expression: {error}.") from None


def check_sharding(value: Any) -> None:
    if value != "auto" and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise ConfigError(f"base_weight_sharding={value!r}, but it must be a positive integer or 'auto'.")


def _set(config: Any, name: str, value: Any) -> None:
    object.__setattr__(config, name, value)


def _check_flags(config: Any, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(config, name), bool):
            raise ConfigError(f"{name}={getattr(config, name)!r}, but it must be True or False.")


def _check_dropout(name: str, value: Any) -> None:
    check_number(name, value, 0, 1)
    if value == 1:
        raise ConfigError(f"{name}=1 would drop every input. Use a probability below 1.")


def _check_shared_fields(config: "AdapterConfig") -> None:
    _check_flags(config, "offload", "delay_lora_init", *_SWITCHES)
    check_sharding(config.base_weight_sharding)
    check_number("offload_ratio", config.offload_ratio, 0, 1)
    if config.offload and config.offload_ratio == 0:
        raise ConfigError("offload=True with offload_ratio=0 would offload nothing. Set a ratio up to 1.")
    if not config.offload and (config.offload_ratio or config.offload_dir is not None):
        raise ConfigError("offload_ratio and offload_dir have no effect without offload=True.")
    if config.offload_dir is not None and not isinstance(config.offload_dir, str | os.PathLike):
        raise ConfigError(f"offload_dir={config.offload_dir!r}, but it must be the path of a folder.")
    _set(config, "modules_to_save", check_names("modules_to_save", config.modules_to_save or ()))
    if isinstance(config.target_mods, str):
        check_regex("target_mods", config.target_mods)
    elif config.target_mods is not None:
        targets = check_names("target_mods", config.target_mods)
        if not targets:
            raise ConfigError("target_mods is empty. Name some layers, or pass None for all projections.")
        _set(config, "target_mods", None if set(targets) == _DEEPSPEED_TARGETS else targets)
    for first, second in (_SWITCHES[:2], _SWITCHES[2:]):
        if not getattr(config, first) and not getattr(config, second):
            raise ConfigError(f"{first} and {second} are both False, which selects nothing.")


def _pairs(name: str, patterns: Any) -> tuple[tuple[str, Any], ...]:
    try:
        pairs = tuple(dict(patterns).items())
    except (TypeError, ValueError):
        raise ConfigError(f"{name}={patterns!r}, but it must map module patterns to numbers.") from None
    for pattern, _ in pairs:
        check_regex(name, pattern)
    return pairs


def _look_up(patterns: Patterns, name: str, default: Any) -> Any:
    matches = (value for key, value in dict(patterns).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matches, default)


@dataclass(frozen=True)
class LoRAConfig:
    """A LoRA adapter, `y = base(x) + (alpha / r) * B @ A @ dropout(x)`, and where the base lives.

    Attributes:
        base_weight_sharding: The number of ranks that share one copy of the base, or "auto" for all.
        offload, offload_ratio: Keep that share of the base in host memory, or in `offload_dir`.
        delay_lora_init: A standalone `OptimizedLinear` waits for `init_lora`.
        target_mods: Whole name segments, a regex for the whole name, or None for every projection.
        use_rslora: Scale by `alpha / sqrt(r)`.
        modules_to_save: Dense modules of which the adapter trains and stores its own copy.
        rank_pattern, alpha_pattern: Other values for names that end in these regexes, as in PEFT.
        init: "loftq" starts the adapter at a truncated SVD of the quantization error.
    """

    lora_r: int = 64
    lora_alpha: float = 16.0
    base_weight_sharding: Sharding = 1
    offload: bool = False
    offload_ratio: float = 0.0
    delay_lora_init: bool = False
    target_mods: Sequence[str] | str | None = None
    lora_dropout: float = 0.0
    use_rslora: bool = False
    modules_to_save: Sequence[str] = ()
    _: KW_ONLY
    offload_dir: str | os.PathLike[str] | None = None
    rank_pattern: Patterns = ()
    alpha_pattern: Patterns = ()
    init: Literal["zero", "loftq"] = "zero"
    finetune_vision_layers: bool = True
    finetune_language_layers: bool = True
    finetune_attention_modules: bool = True
    finetune_mlp_modules: bool = True

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        _check_flags(self, "use_rslora")
        _check_dropout("lora_dropout", self.lora_dropout)
        _set(self, "lora_r", check_int("lora_r", self.lora_r, 1, MAX_RANK))
        _set(self, "rank_pattern", _pairs("rank_pattern", self.rank_pattern))
        _set(self, "alpha_pattern", _pairs("alpha_pattern", self.alpha_pattern))
        for rank in dict(self.rank_pattern).values():
            check_int("rank_pattern", rank, 1, MAX_RANK)
        for alpha in (self.lora_alpha, *dict(self.alpha_pattern).values()):
            check_number("lora_alpha", alpha)
            if alpha <= 0:
                raise ConfigError(f"lora_alpha={alpha!r}, but it must be positive.")
        if self.init not in ("zero", "loftq"):
            raise ConfigError(f"init={self.init!r}, but it must be 'zero' or 'loftq'.")

    def rank_for(self, name: str) -> int:
        return _look_up(self.rank_pattern, name, self.lora_r)

    def alpha_for(self, name: str) -> float:
        return _look_up(self.alpha_pattern, name, self.lora_alpha)


@dataclass(frozen=True)
class PVeRAConfig:
    """A PVeRA adapter: two trained vectors a layer around one frozen random pair that all layers share.

    Attributes:
        save_projection: Store the pair; otherwise it is drawn again from `projection_prng_key`.
        kl_weight: Adds that multiple of `pvera_kl(model)` to the training loss.
        generator_seed: Seeds sampling at inference. Training noise follows `torch.manual_seed`.

    The other fields are `LoRAConfig`'s.
    """

    r: int = 256
    d_initial: float = 0.1
    pvera_dropout: float = 0.0
    projection_prng_key: int = 0
    save_projection: bool = True
    sample_at_inference: bool = False
    kl_weight: float = 0.0
    base_weight_sharding: Sharding = 1
    offload: bool = False
    offload_ratio: float = 0.0
    target_mods: Sequence[str] | str | None = None
    modules_to_save: Sequence[str] = ()
    _: KW_ONLY
    delay_lora_init: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    generator_seed: int | None = None
    finetune_vision_layers: bool = True
    finetune_language_layers: bool = True
    finetune_attention_modules: bool = True
    finetune_mlp_modules: bool = True

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        _check_flags(self, "save_projection", "sample_at_inference")
        _check_dropout("pvera_dropout", self.pvera_dropout)
        _set(self, "r", check_int("r", self.r, 1, MAX_RANK))
        check_number("d_initial", self.d_initial)
        check_number("kl_weight", self.kl_weight, 0)
        check_int("projection_prng_key", self.projection_prng_key, 0, 2**63 - 1)
        if self.generator_seed is not None:
            check_int("generator_seed", self.generator_seed, 0, 2**63 - 1)


AdapterConfig = LoRAConfig | PVeRAConfig


@dataclass(frozen=True)
class QuantizationConfig:
    """The number format of the frozen weights, by `format` or by `q_bits` and `mantissa_bits`.

    Attributes:
        q_bits: 8 (the default), 6, 12 or 4 bits a weight.
        mantissa_bits: At 8 bits, 3 for E4M3 or 2 for E5M2. Other widths have one format each.
        group_size: Weights that share a scale. None takes the format's own value.
        format: fp8, fp8_e5m2, fp6, fp12, fp4, nf4 or int8, in any case.
    """

    q_bits: int | None = None
    mantissa_bits: int | None = None
    group_size: int | None = None
    q_dtype: torch.dtype = torch.uint8
    format: str | None = None

    def __post_init__(self) -> None:
        if self.q_bits is not None:
            check_int("q_bits", self.q_bits, 1)
        name = self._by_bits() if self.format is None else self._by_name()
        _set(self, "format", name)
        _set(self, "q_bits", _FORMATS[name][0])
        _set(self, "mantissa_bits", _FORMATS[name][1])
        if self.group_size is not None:
            _set(self, "group_size", check_int("group_size", self.group_size, 1, 2**31 - 1))
        if self.q_dtype != torch.uint8 and (self.q_dtype, name) != (torch.float8_e4m3fn, "fp8"):
            raise ConfigError(f"q_dtype={self.q_dtype!r}, but packed weights are stored as torch.uint8.")

    def _by_name(self) -> str:
        name = str(self.format).strip().lower()
        name = {"fp8_e4m3": "fp8", "e4m3": "fp8", "e5m2": "fp8_e5m2"}.get(name, name)
        if name not in _FORMATS:
            raise ConfigError(f"format={self.format!r} is unknown. Use one of {', '.join(_FORMATS)}.")
        if name == "fp8" == str(self.format).lower() and self.mantissa_bits == 2:
            name = "fp8_e5m2"
        for field, own in zip(("q_bits", "mantissa_bits"), _FORMATS[name], strict=True):
            if getattr(self, field) not in (None, own):
                raise ConfigError(
                    f"{field}={getattr(self, field)!r} contradicts format={self.format!r}. Leave it out."
                )
        return name

    def _by_bits(self) -> str:
        bits = 8 if self.q_bits is None else self.q_bits
        choices = {m: name for name, (q, m) in _FORMATS.items() if q == bits and m is not None}
        if not choices:
            raise ConfigError(f"q_bits={bits!r}, but it must be 4, 6, 8 or 12.")
        default = next(iter(choices.values()))
        if self.mantissa_bits is None:
            return default
        if self.mantissa_bits in choices:
            return choices[self.mantissa_bits]
        if self.mantissa_bits != _DEEPSPEED_MANTISSA:
            raise ConfigError(
                f"mantissa_bits={self.mantissa_bits!r}, but at {bits} bits it must be one of {list(choices)}."
            )
        logger.warning("mantissa_bits counts only at 8 bits, as in deepspeed.linear: using %s.", default)
        return default


@dataclass(frozen=True)
class Settings:
    """Everything that decides how a model's linear layers are held."""

    adapter: AdapterConfig | None = None
    quant: QuantizationConfig | None = None
    skip_modules: tuple[str, ...] = ()
    sharding: Sharding = 1
    device: torch.device | None = None
    compute_dtype: torch.dtype | None = None
    local: bool = False
    frozen: bool = False

    @property
    def freezes(self) -> bool:
        """With no adapter, format or sharding there is nothing to freeze for: the model stays plain."""
        return self.frozen or self.adapter is not None or self.quant is not None or self.sharding != 1

    def facts(self) -> dict[str, str]:
        """What must be equal on all ranks. Paths and devices may differ."""
        facts = {"skip_modules": repr(self.skip_modules), "adapter": type(self.adapter).__name__}
        for config in (self.adapter, self.quant):
            if config is not None:
                facts.update({name: repr(value) for name, value in vars(config).items()})
        facts.pop("offload_dir", None)
        return facts | {"base_weight_sharding": repr(self.sharding)}
