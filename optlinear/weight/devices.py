"""Which device a model goes on, and what kind of device that is."""

import os
from functools import cache
from typing import Any

import torch


def has_own_memory(device: torch.device) -> bool:
    """Whether it is a GPU, to which rows are copied from pinned memory on a stream of their own."""
    return device.type not in ("cpu", "meta", "mps")


@cache
def side_stream(device: torch.device, purpose: str) -> torch.Stream:
    """The stream on which one kind of copy runs beside a GPU's other work."""
    return torch.Stream(device)


def is_launched() -> bool:
    """Whether a launcher started this process, and so has given it one device."""
    return int(os.environ.get("LOCAL_RANK", -1)) >= 0


def indexed(device: torch.device) -> torch.device:
    """`device`, or for one such as "cuda" this process's own device of that kind."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if (
        device.index is not None
        or not has_own_memory(device)
        or getattr(accelerator, "type", "") != device.type
    ):
        return device
    if is_launched():
        # A scheduler may show each task only its own GPU.
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return torch.device(device.type, torch.accelerator.current_device_index())


def default_device() -> torch.device:
    """This process's GPU, else the CPU. On a Mac that is the CPU, since Apple's GPUs have no kernels."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        indexed(accelerator)
        if accelerator is not None and has_own_memory(accelerator)
        else torch.device("cpu")
    )


def moved(value: Any, device: torch.device | None) -> Any:
    """With its GPU tensors on `device`. A cache stays: each layer's part is made on that layer's device."""
    if isinstance(value, torch.Tensor):
        return value if device is None or value.is_cpu else value.to(device)
    if type(value) in (tuple, list):
        return type(value)(moved(item, device) for item in value)
    if type(value) is dict and any(moved(item, device) is not item for item in value.values()):
        return {name: moved(item, device) for name, item in value.items()}
    return value
