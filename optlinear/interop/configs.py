"""Recognising other libraries' config objects, without importing those libraries."""


def _is(value: object, package: str, class_name: str) -> bool:
    return any(c.__module__.startswith(package) and c.__name__ == class_name for c in type(value).__mro__)


def is_deepspeed_lora(value: object) -> bool:
    return _is(value, "deepspeed", "LoRAConfig")


def is_deepspeed_quantization(value: object) -> bool:
    return _is(value, "deepspeed", "QuantizationConfig")


def is_peft(value: object) -> bool:
    return _is(value, "peft", "PeftConfig")


def is_bitsandbytes(value: object) -> bool:
    return _is(value, "transformers", "BitsAndBytesConfig")
