"""`from_pretrained`'s arguments that decide placement or format: each is honoured or refused."""

import dataclasses
import os
from typing import Any

import torch

from optlinear.checkpoint.files import read_json
from optlinear.config import Settings
from optlinear.errors import ConfigError
from optlinear.foreign import with_quantization
from optlinear.weight.placement import default_device

_REFUSED = {
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config", "device_mesh"), "Use base_weight_sharding."),
    **dict.fromkeys(
        ("max_memory", "offload_folder", "offload_buffers"), "Use offload=True and offload_ratio."
    ),
    "gguf_file": "Load a safetensors checkpoint.",
}


def apply_arguments(settings: Settings, kwargs: dict[str, Any]) -> Settings:
    """Move what `Init` must carry out itself from `kwargs` into the settings."""
    for name, advice in _REFUSED.items():
        if kwargs.get(name):
            raise ConfigError(f"from_pretrained({name}=...) cannot be honoured inside Init. {advice}")
    if kwargs.get("weights_only") is False:
        raise ConfigError("weights_only=False would let a checkpoint run code, which Init never allows.")
    if (given := kwargs.pop("quantization_config", None)) is not None:
        if settings.quant is not None:
            raise ConfigError("Both Init's quant_config and from_pretrained's quantization_config are set.")
        settings = with_quantization(settings, given)
    if (device_map := kwargs.pop("device_map", None)) is not None:
        device = _only_device(device_map)
        if settings.device is not None and _indexed(settings.device) != _indexed(device):
            raise ConfigError(f"device_map={device_map!r} contradicts Init(device={str(settings.device)!r}).")
        settings = dataclasses.replace(settings, device=device)
    if settings.device is not None and settings.device.type == "meta":
        raise ConfigError(
            "Weights cannot be loaded onto the meta device. For sizes alone use optlinear.plan."
        )
    return settings


def check_config_file(path: object, subfolder: str = "") -> None:
    """Apply the limits on size and nesting before transformers parses a local config."""
    if isinstance(path, str | os.PathLike) and os.path.isfile(
        file := os.path.join(path, subfolder, "config.json")
    ):
        read_json(file)


def _indexed(device: torch.device) -> tuple[str, int]:
    return device.type, device.index or 0


def _only_device(device_map: str | int | torch.device | dict[str, Any]) -> torch.device:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        if torch.accelerator.device_count() <= 1:
            return default_device()
    else:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        if len(places) == 1 and places != {"disk"}:
            try:
                return torch.device(places.pop())
            except (RuntimeError, TypeError) as error:
                raise ConfigError(f"device_map={device_map!r} names no usable device: {error}") from None
    raise ConfigError(
        f"device_map={device_map!r} spreads the model over several places, but Init keeps each rank on one "
        "device. Name one, and use base_weight_sharding or offload to spread the base."
    )
