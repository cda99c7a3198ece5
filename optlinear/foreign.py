"""Other libraries' config objects as ours. A field that cannot be honoured is refused by name."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from optlinear.adapters.lora import LoRAConfig
from optlinear.adapters.method import method_for, methods_by_peft_type
from optlinear.checks import check_names, check_sharding
from optlinear.config import AdapterConfig, Settings, Sharding
from optlinear.errors import ConfigError
from optlinear.formats import QuantizationConfig
from optlinear.integrations.internals import configs

# PEFT fields that describe the file, follow from the model, or count only with a refused field.
_DESCRIPTIVE = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
}
_SELECTING = ("target_modules", "target_parameters", "modules_to_save")
_NEUTRAL = {"bias": "none", "init_lora_weights": True, "init_weights": True}
_BNB_DEFAULTS = {
    "llm_int8_threshold": 6.0,
    "llm_int8_enable_fp32_cpu_offload": False,
    "llm_int8_has_fp16_weight": False,
    "bnb_4bit_quant_storage": torch.uint8,
}


def from_peft_fields(
    fields: Mapping[str, Any], handled: Iterable[str] = (), notes: Mapping[str, Any] | None = None
) -> AdapterConfig:
    """The config that PEFT's `fields` describe, without its targets. The caller honours `handled`."""
    kind, methods = (
        str(getattr(fields.get("peft_type"), "value", fields.get("peft_type"))),
        methods_by_peft_type(),
    )
    if (method := methods.get(kind.upper())) is None:
        raise ConfigError(
            f"peft_type={kind} is not implemented: only {' and '.join(methods)} are. For other methods load "
            "the model inside Init with no adapter, and use PEFT on top of it."
        )
    names = method.peft_fields
    known = {*names, *_DESCRIPTIVE, *_SELECTING, *handled}
    for name, value in fields.items():
        unset = value is None or value is False or value in ({}, [])
        if name not in known and not (value == _NEUTRAL[name] if name in _NEUTRAL else unset):
            raise ConfigError(
                f"PEFT's {name}={value!r} is not implemented. Remove it, or load the model inside Init "
                "with no adapter and use PEFT on top of it."
            )
    values = {ours: fields[name] for name, ours in names.items() if name in fields}
    if fields.get("modules_to_save"):
        values["modules_to_save"] = fields["modules_to_save"]
    return method.config_from_peft(values, notes or {})


def adapter_config(value: Any) -> AdapterConfig | None:
    """`value` is None, or an adapter's config: ours, DeepSpeed's or PEFT's."""
    if value is None:
        return None
    if isinstance(value, AdapterConfig):
        method_for(value)
        return value
    if configs.is_deepspeed_lora(value):
        return LoRAConfig(**vars(value))
    if not configs.is_peft(value):
        raise ConfigError(
            f"lora_config is a {type(value).__name__}, but it must be a LoRAConfig or PVeRAConfig from "
            "optlinear, DeepSpeed or PEFT."
        )
    config = from_peft_fields({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    targets = None if value.target_modules == "all-linear" else value.target_modules
    if parameters := getattr(value, "target_parameters", None):
        if isinstance(value.target_modules, str):
            raise ConfigError("target_parameters needs target_modules to be a list, not a string.")
        targets = {*(targets or ()), *parameters}
    return dataclasses.replace(config, target_mods=targets)  # type: ignore[type-var]


def with_quantization(settings: Settings, value: Any) -> Settings:
    if value is None or isinstance(value, QuantizationConfig):
        return dataclasses.replace(settings, quant=value)
    if configs.is_deepspeed_quantization(value):
        mantissa = value.mantissa_bits if value.q_bits == 8 else None
        quant = QuantizationConfig(value.q_bits, mantissa, value.group_size, value.q_dtype)
        return dataclasses.replace(settings, quant=quant)
    if not configs.is_bitsandbytes(value):
        raise ConfigError(
            f"quant_config is a {type(value).__name__}, but it must be a QuantizationConfig from optlinear "
            "or DeepSpeed, or a 4-bit BitsAndBytesConfig."
        )
    if not value.load_in_4bit:
        raise ConfigError(
            f"BitsAndBytesConfig has load_in_4bit=False and load_in_8bit={value.load_in_8bit}; only 4 bits "
            "can be honoured. For 8 bits use QuantizationConfig(format='int8')."
        )
    for name, default in _BNB_DEFAULTS.items():
        if getattr(value, name) != default:
            raise ConfigError(f"BitsAndBytesConfig's {name}={getattr(value, name)} cannot be honoured.")
    # Double quantization asks for smaller scales: groups of 64 halve them.
    group_size = 64 if value.bnb_4bit_use_double_quant else None
    return dataclasses.replace(
        settings,
        quant=QuantizationConfig(format=value.bnb_4bit_quant_type, group_size=group_size),
        skip_modules=(*settings.skip_modules, *(value.llm_int8_skip_modules or ())),
        # float32 is also what an unset field reads as.
        compute_dtype=None if value.bnb_4bit_compute_dtype == torch.float32 else value.bnb_4bit_compute_dtype,
    )


def make_settings(
    lora_config: object,
    quant_config: object,
    skip_modules: Iterable[str] = (),
    sharding: Sharding | None = None,
    device: torch.device | str | int | None = None,
    local: bool = False,
) -> Settings:
    adapter = adapter_config(lora_config)
    own = 1 if adapter is None else adapter.base_weight_sharding
    if sharding is not None:
        check_sharding(sharding)
        if own not in (1, sharding):
            raise ConfigError(
                f"base_weight_sharding is {sharding!r} in Init but {own!r} in the adapter's config. "
                "Set it in one place."
            )
    sharding = own if sharding is None else sharding
    if local and sharding != 1:
        raise ConfigError(f"local=True involves no other rank, so base_weight_sharding={sharding!r} cannot.")
    try:
        device = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device={device!r} is not a usable torch device: {error}") from None
    shared = adapter or AdapterConfig()
    settings = Settings(
        adapter=adapter,
        skip_modules=check_names("skip_modules", skip_modules),
        sharding=sharding,
        device=device,
        local=local,
        offload_ratio=shared.offload_ratio,
        offload_dir=shared.offload_dir,
    )
    settings = with_quantization(settings, quant_config)
    if settings.quant is None and (start := shared.start_from_error()) is not None:
        raise ConfigError(f"{start} absorbs the quantization error, so it needs a quant_config.")
    return settings
