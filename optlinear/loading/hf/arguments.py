"""`from_pretrained`'s arguments that decide placement or format: each is honoured or refused."""

import dataclasses
import os
from typing import Any

import torch

from optlinear.basics.sizes import parse_size
from optlinear.checkpoint.files import read_json
from optlinear.config import Settings, Spread
from optlinear.errors import ConfigError
from optlinear.foreign import with_quantization
from optlinear.weight import ranks
from optlinear.weight.devices import default_device, has_own_memory, indexed, is_launched

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_REFUSED = {
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config", "device_mesh"), "Use base_weight_sharding."),
    **dict.fromkeys(("offload_folder", "offload_buffers"), "Use offload=True and offload_ratio."),
}


def apply_arguments(settings: Settings, kwargs: dict[str, Any]) -> Settings:
    """Move what `Init` must carry out itself from `kwargs` into the settings."""
    for name, advice in _REFUSED.items():
        if kwargs.get(name):
            raise ConfigError(f"from_pretrained({name}=...) cannot be honoured inside Init. {advice}")
    if kwargs.get("weights_only") is False:
        raise ConfigError("weights_only=False would let a checkpoint run code, which Init never allows.")
    given = kwargs.pop("quantization_config", None)
    # TRL asks for this since it cannot train on the stored form. A frozen base has the same values, packed.
    is_moot = settings.freezes and getattr(given, "dequantize", False)
    if given is not None and not is_moot:
        if settings.quant is not None or settings.stays_unquantized:
            raise ConfigError("Both Init's quant_config and from_pretrained's quantization_config are set.")
        settings = with_quantization(settings, given)
    device_map, max_memory = kwargs.pop("device_map", None), kwargs.pop("max_memory", None)
    if device_map in _STRATEGIES:
        settings = _with_strategy(settings, device_map, max_memory or {})
    elif max_memory:
        raise ConfigError(f'max_memory is honoured only with device_map="auto", but that is {device_map!r}.')
    elif device_map is not None:
        device = indexed(_only_device(device_map))
        if settings.device is not None and _place(settings.device) != _place(device):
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


def _place(device: torch.device) -> tuple[str, int]:
    return device.type, device.index or 0


def _with_strategy(settings: Settings, strategy: str, max_memory: dict[Any, int | str]) -> Settings:
    """A process that a launcher started, or that `Init` gave a device, has only that one."""
    home = settings.device or default_device()
    if not has_own_memory(home):
        if max_memory:
            raise ConfigError(
                f"max_memory limits GPUs, but the model goes on {home}. Use offload_dir instead."
            )
        return settings
    is_pinned = settings.device is not None or is_launched() or ranks.world_size() > 1
    indices = [home.index] if is_pinned else range(torch.accelerator.device_count())
    if max_memory:
        indices = [index for index in indices if index in max_memory]
        if not indices:
            raise ConfigError(
                f"max_memory={max_memory!r} names no GPU that this process can use, such as {home.index}."
            )
    elif len(indices) == 1:
        return settings
    devices = tuple(torch.device(home.type, index) for index in indices)
    limits = tuple(parse_size(max_memory[index]) for index in indices if max_memory)
    spread = Spread(strategy, devices, limits)
    return dataclasses.replace(settings, device=home if home in devices else devices[0], spread=spread)


def _only_device(device_map: str | int | torch.device | dict[str, Any]) -> torch.device:
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) > 1 or places <= {"disk"}:
        raise ConfigError(
            f'device_map={device_map!r} is not one device. Inside Init, name one, or pass "auto" with '
            "max_memory to divide the blocks among GPUs, or use offload=True and offload_ratio."
        )
    try:
        return torch.device(places.pop())
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device_map={device_map!r} names no usable device: {error}") from None
