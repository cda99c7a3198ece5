"""Other libraries' config objects as ours. A field that cannot be honoured is refused by name."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from optlinear.adapters import starts
from optlinear.adapters.lora import LoRAConfig
from optlinear.adapters.method import method_for, methods_by_peft_type
from optlinear.basics.assignable import GIVEN, snapshot
from optlinear.basics.checks import check_flags, check_names, check_sharding, normalize
from optlinear.config import LLAMA_TARGETS, ActivationConfig, AdapterConfig, Sample, Settings, Sharding
from optlinear.errors import ConfigError, NotOursError
from optlinear.formats import QuantizationConfig
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.interop import configs
from optlinear.peft_options import PEFT_DEFAULT
from optlinear.weight.devices import indexed

# PEFT's fields that can be ignored: they describe the file, follow from the model, or matter only together
# with a field or a start that is refused.
_DESCRIPTIVE = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The beginnings of the starts with which PEFT rewrites the base.
_REWRITING_STARTS = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
# The fields that stock PEFT cannot serve on a frozen base either, and why.
_IMPOSSIBLE = {
    "kasa_config": "It truncates the base's weights, which are frozen here",
    "megatron_config": "It is for Megatron's parallel layers. Here base_weight_sharding divides the base",
    "use_qalora": "PEFT has it only on its own GPTQ layers, and passes it over on any other",
}
_STARTS = ("init_lora_weights", "init_weights")
_SELECTING = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
)
_TRAINED_TOO = ("modules_to_save", "bias", "ensure_weight_tying")
_TOKENS = "trainable_token_indices"
ON_TOP = "To use it, load the model inside Init with no adapter, and use PEFT on top of that."
_BNB_DEFAULTS = {
    "llm_int8_threshold": 6.0,
    "llm_int8_enable_fp32_cpu_offload": False,
    "llm_int8_has_fp16_weight": False,
}


def _is_set(value: object) -> bool:
    return not (value is None or value is False or value in ({}, []))


def _from_peft_fields(
    fields: Mapping[str, Any], passed_on: Iterable[str], handled: Iterable[str], notes: Mapping[str, Any]
) -> AdapterConfig:
    """Build our config from PEFT's `fields`.

    Those in `passed_on` are copied, and the caller deals with `handled`.
    """
    if not fields.get("peft_type"):
        raise ConfigError('peft_type is missing. It names the method, as in "peft_type": "LORA".')
    for name, why in _IMPOSSIBLE.items():
        if _is_set(fields.get(name)):
            raise ConfigError(f"PEFT's {name} cannot be honoured. {why}. Leave it out.")
    kind = str(getattr(fields.get("peft_type"), "value", fields.get("peft_type")))
    methods = methods_by_peft_type()
    method = methods.get(kind.upper())
    if method is None:
        raise _only_in_peft(fields, f"peft_type={kind} is not implemented: only {' and '.join(methods)} are.")
    names = {**method.peft_fields, **{name: name for name in passed_on if fields.get(name) is not None}}
    for name, value in fields.items():
        if name not in {*names, *_DESCRIPTIVE, *handled} and _is_set(value):
            raise _only_in_peft(fields, f"PEFT's {name}={value!r} is not implemented.")
    return method.config_from_peft({ours: fields[n] for n, ours in names.items() if n in fields}, notes)


def rewriting_start(fields: Mapping[str, Any]) -> str | None:
    """The setting in PEFT's config, if any, for which stock PEFT would write to the base."""
    for name in _STARTS:
        if str(fields.get(name)).lower().startswith(_REWRITING_STARTS):
            return f"{name}={fields[name]!r}"
    return None


def _only_in_peft(fields: Mapping[str, Any], finding: str) -> ConfigError:
    start = rewriting_start(fields)
    if start is None:
        return NotOursError(f"{finding} {ON_TOP}")
    return ConfigError(
        f"{finding} Stock PEFT could serve it, but not with {start}, for which it would rewrite the frozen "
        "base. Leave one of the two out."
    )


def _peft_start(fields: Mapping[str, Any]) -> object:
    """PEFT takes None for False."""
    return next((fields[name] or False for name in _STARTS if name in fields), True)


def _unknown_start(fields: Mapping[str, Any]) -> ConfigError:
    name = next(name for name in _STARTS if name in fields)
    start = str(fields[name]).lower()
    finding = f"PEFT's {name}={fields[name]!r} is not implemented."
    if start == "mica":
        return NotOursError(f"{finding} {ON_TOP}")
    if start == "loftq":
        return ConfigError(f"{finding} Give Init optlinear.LoRAConfig(init='loftq') and a quant_config.")
    why = " It would rewrite the base, which is frozen here." if start in _REWRITING_STARTS else ""
    return ConfigError(
        f"{finding}{why} LoRA takes True, False, 'gaussian', 'orthogonal', 'nora', 'pissa', 'olora', 'eva', "
        "and 'pissa_niter_' with a number."
    )


def from_adapter_file(fields: Mapping[str, Any], notes: Mapping[str, Any]) -> AdapterConfig:
    """The config that an `adapter_config.json` describes, without its targets and its start."""
    start = rewriting_start(fields)
    if start is not None:
        raise ConfigError(
            f"With {start} PEFT has rewritten the base, and the adapter fits no other. Load and merge it "
            "with PEFT outside Init, and use the merged model as the base. Or have PEFT save it with "
            "path_initial_model_for_weight_conversion."
        )
    handled = (*_SELECTING, *_STARTS, _TOKENS, "eva_config", "inference_mode")
    config = _from_peft_fields(fields, _TRAINED_TOO, handled, notes)
    if starts.from_peft(_peft_start(fields)) is None:
        raise _unknown_start(fields)
    return config


def _from_peft_config(value: Any) -> AdapterConfig:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if fields.get("target_modules") is None:
        fields["target_modules"] = PEFT_DEFAULT
    passed_on = (*_SELECTING, *_TRAINED_TOO, _TOKENS, "inference_mode")
    config = _from_peft_fields(fields, passed_on, (*_STARTS, "eva_config"), {})
    if configs.has_custom_layers(value):
        raise _only_in_peft(fields, "The adapter classes that you registered with PEFT are not implemented.")
    started = config.with_peft_start(_peft_start(fields))
    if started is None:
        raise _unknown_start(fields)
    if isinstance(started, LoRAConfig) and started.init == "eva":
        return dataclasses.replace(started, eva_config=fields["eva_config"])
    return started


def _from_deepspeed_config(value: Any) -> AdapterConfig:
    config = LoRAConfig(**vars(value))
    # Its default list was not written by the user, and so names no experts.
    is_default = set(config.target_mods or ()) == LLAMA_TARGETS
    return dataclasses.replace(config, target_mods=None) if is_default else config


def adapter_config(value: Any) -> AdapterConfig | None:
    """A checked copy of `value`, which is None or an adapter's config: ours, DeepSpeed's or PEFT's."""
    if value is None:
        return None
    if isinstance(value, AdapterConfig):
        method_for(value)
        return snapshot(value)
    if configs.is_deepspeed_lora(value):
        return _given_as_in(_from_deepspeed_config(value), _from_deepspeed_config(type(value)()))
    if not configs.is_peft(value):
        raise ConfigError(
            f"lora_config is a {type(value).__name__}, but it must be a LoRAConfig or PVeRAConfig from "
            "optlinear, DeepSpeed or PEFT."
        )
    return _given_as_in(_from_peft_config(value), _from_peft_config(type(value)()))


def _given_as_in(config: AdapterConfig, defaults: AdapterConfig) -> AdapterConfig:
    """Another library's config does not tell which fields were set, only which differ from its defaults."""
    names = (field.name for field in dataclasses.fields(config))
    normalize(
        config, GIVEN, tuple(name for name in names if getattr(config, name) != getattr(defaults, name))
    )
    return config


def with_quantization(settings: Settings, value: Any) -> Settings:
    if isinstance(value, str) and value.strip().lower() == "none":
        return dataclasses.replace(settings, stays_unquantized=True)
    if value is None or isinstance(value, QuantizationConfig):
        return dataclasses.replace(settings, quant=value and snapshot(value))
    if configs.is_deepspeed_quantization(value):
        mantissa = value.mantissa_bits if value.q_bits == 8 else None
        quant = QuantizationConfig(value.q_bits, mantissa, value.group_size, value.q_dtype)
        return dataclasses.replace(settings, quant=quant)
    if not configs.is_bitsandbytes(value):
        raise ConfigError(
            f"quant_config is a {type(value).__name__}, but it must be a QuantizationConfig from optlinear "
            'or DeepSpeed, a BitsAndBytesConfig, or "none".'
        )
    return _with_bitsandbytes(settings, value)


def _with_bitsandbytes(settings: Settings, value: Any) -> Settings:
    """Our settings for a `BitsAndBytesConfig`.

    `bnb_4bit_quant_storage` is only for FSDP, and is not needed.
    """
    if not value.load_in_4bit and not value.load_in_8bit:
        raise ConfigError("BitsAndBytesConfig has neither load_in_4bit nor load_in_8bit. Set one of them.")
    for name, default in _BNB_DEFAULTS.items():
        # The threshold keeps large inputs unquantized at 8 bits. Here no input is ever quantized.
        if getattr(value, name) != default and not (value.load_in_8bit and name == "llm_int8_threshold"):
            raise ConfigError(
                f"BitsAndBytesConfig's {name}={getattr(value, name)} cannot be honoured. Leave it out."
            )
    spared = check_names("llm_int8_skip_modules", value.llm_int8_skip_modules or ())
    settings = dataclasses.replace(settings, unquantized=spared)
    if value.load_in_8bit:
        return dataclasses.replace(settings, quant=QuantizationConfig(format="int8"))
    # Double quantization asks for smaller scales: groups of 64 halve them.
    group_size = 64 if value.bnb_4bit_use_double_quant else None
    return dataclasses.replace(
        settings,
        quant=QuantizationConfig(format=value.bnb_4bit_quant_type, group_size=group_size),
        # float32 is also what an unset field reads as.
        compute_dtype=None if value.bnb_4bit_compute_dtype == torch.float32 else value.bnb_4bit_compute_dtype,
    )


def _embedding_format(value: object) -> str | None:
    if value is None:
        return None
    if str(value).strip().lower() == "dense":
        return "dense"
    try:
        return QuantizationConfig(format=value).format  # type: ignore[arg-type]
    except ConfigError:
        raise ConfigError(
            f"embedding_format={value!r}, but it must be 'dense' or one of {', '.join(CODEBOOKS)}."
        ) from None


def make_settings(
    lora_config: object,
    quant_config: object,
    skip_modules: Iterable[str] = (),
    sharding: Sharding | None = None,
    device: torch.device | str | int | None = None,
    local: bool = False,
    activations: object = None,
    embedding_format: object = None,
    calibration: Sample | None = None,
    allow_other_base: bool = False,
    expert_parallel: bool = False,
) -> Settings:
    if not isinstance(activations, ActivationConfig | None):
        raise ConfigError(f"activations={activations!r}, but it must be an ActivationConfig.")
    adapter = adapter_config(lora_config)
    own = 1 if adapter is None else adapter.base_weight_sharding
    if sharding is not None:
        check_sharding(sharding)
        if own not in (1, sharding):
            raise ConfigError(
                f"base_weight_sharding is {sharding!r} in Init but {own!r} in the adapter's config. "
                "Set it in one place."
            )
    is_named = sharding is not None or (
        adapter is not None and "base_weight_sharding" in adapter.given_fields()
    )
    sharding = own if sharding is None else sharding
    if expert_parallel is True and sharding == 1:
        if is_named or local:
            raise ConfigError(
                "expert_parallel=True divides the experts among the ranks that share a base, so it cannot go "
                f"with {'local=True' if local else 'base_weight_sharding=1'}. Leave one of them out."
            )
        sharding = "auto"
    if local and sharding != 1:
        raise ConfigError(f"base_weight_sharding={sharding!r} needs other ranks. Leave local=True out.")
    try:
        device = None if device is None else indexed(torch.device(device))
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
        activations=activations and snapshot(activations),
        embedding_format=_embedding_format(embedding_format),
        calibration=calibration,
        allow_other_base=allow_other_base,
        expert_parallel=expert_parallel,
    )
    check_flags(settings, "allow_other_base", "expert_parallel")
    settings = with_quantization(settings, quant_config)
    if settings.quant is None and (start := shared.start_from_error()) is not None:
        raise ConfigError(f"{start} absorbs the quantization error, so it needs a quant_config.")
    if calibration is None and shared.repair_rank("") is not None:
        raise ConfigError(
            f"{shared.start_from_error()} repairs the error on sample inputs, so it only works in Init with "
            "calibration=. On a saved base leave init out: a loaded or resumed adapter brings its start."
        )
    if calibration is not None and settings.quant is None:
        raise ConfigError("calibration= fits the quantized weights to a sample, so it needs a quant_config.")
    return settings
