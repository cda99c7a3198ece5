"""Recognising other libraries' config objects, without importing those libraries, and reading them."""

import dataclasses
from typing import Any

from optlinear.basics.checks import check_flags, check_number
from optlinear.errors import ConfigError


def _is(value: object, package: str, class_name: str) -> bool:
    return any(c.__module__.startswith(package) and c.__name__ == class_name for c in type(value).__mro__)


def is_deepspeed_lora(value: object) -> bool:
    return _is(value, "deepspeed", "LoRAConfig")


def is_deepspeed_quantization(value: object) -> bool:
    return _is(value, "deepspeed", "QuantizationConfig")


def is_peft(value: object) -> bool:
    return _is(value, "peft", "PeftConfig")


def has_custom_layers(peft_config: object) -> bool:
    """Whether the user has registered adapter classes of their own with a `LoraConfig`."""
    return bool(getattr(peft_config, "_custom_modules", None))


def eva_options(value: Any) -> tuple[tuple[str, object], ...] | None:
    """The fields of an `EvaConfig`, or of a dict for one, as pairs, so that our config has a hash."""
    if value is None:
        return None
    from peft import EvaConfig

    try:
        config = value if isinstance(value, EvaConfig) else EvaConfig(**dict(value))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"eva_config={value!r}, but it must be PEFT's EvaConfig or a dict of its fields: {error}"
        ) from None
    check_number("eva_config's rho", config.rho, 1)
    check_number("eva_config's tau", config.tau, 0, 1)
    check_flags(config, "use_label_mask", "whiten", "adjust_scaling_factors")
    return tuple(dataclasses.asdict(config).items())


def is_bitsandbytes(value: object) -> bool:
    return _is(value, "transformers", "BitsAndBytesConfig")
