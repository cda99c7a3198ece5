"""Carrying tensors from one GPU to the next, in a model whose blocks are on several."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import has_hook
from optlinear.layers.pending import peek_parameters
from optlinear.selection.structure import block_of, find_blocks, stacks_of
from optlinear.weight.devices import moved


def device_of(module: nn.Module) -> torch.device | None:
    for inner in module.modules():
        if isinstance(inner, FrozenHost) and inner.base is not None:
            return inner.base.device
        for parameter in peek_parameters(inner).values():
            return parameter.device
    return None


def _bring_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    device = device_of(module)
    return moved(args, device), {name: moved(value, device) for name, value in kwargs.items()}


class _SendOn:
    """Sends a block's output to the next block's device. Checkpointing replays random numbers only on the
    devices of a block's inputs, so moving them when that block begins would be too late."""

    def __init__(self, following: nn.Module) -> None:
        self.following: Callable[[], Any] = weakref.ref(following)

    def __call__(self, module: nn.Module, args: object, output: Any) -> Any:
        following = self.following()
        return None if following is None else moved(output, device_of(following))

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _SendOn, (self.following(),)


def connect_devices(model: nn.Module) -> None:
    """If `device_map` has put the model's blocks on several GPUs, make tensors follow them. Idempotent."""
    if not any("hf_device_map" in vars(module) for module in model.modules()):
        return
    blocks = find_blocks(model)
    devices = {path: device_of(block) for path, block in blocks.items()}
    if len({device for device in devices.values() if device is not None and device.type != "cpu"}) < 2:
        return
    outside = [
        m for path, m in model.named_modules() if block_of(path, blocks) is None and peek_parameters(m)
    ]
    for module in (*blocks.values(), *outside):
        if not has_hook(module, _bring_inputs):
            module.register_forward_pre_hook(_bring_inputs, with_kwargs=True, prepend=True)
    for stack in stacks_of(blocks):
        for path, following in zip(stack, [*stack[1:], stack[0]], strict=True):
            has_one = any(isinstance(hook, _SendOn) for hook in blocks[path]._forward_hooks.values())
            if devices[path] != devices[following] and not has_one:
                blocks[path].register_forward_hook(_SendOn(blocks[following]))
