"""Adding tiles and offloaded inputs to a model's gradient checkpointing, whoever switches that on."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from optlinear.config import ActivationConfig
from optlinear.errors import ConfigError
from optlinear.integrations.internals import checkpoints
from optlinear.integrations.internals.architectures import is_transformers_model
from optlinear.layers.host import WeaklyBound
from optlinear.layers.record import find_record, record_of
from optlinear.layers.sites import is_prepared
from optlinear.log import warn
from optlinear.selection.structure import caller_of, find_blocks
from optlinear.training.checkpointing import track_embeddings
from optlinear.training.hand_over import device_of
from optlinear.training.heap import trim_heap
from optlinear.training.stowing import Trail
from optlinear.training.tiling import DEFAULTS, Tiled, is_replaceable, tiling
from optlinear.training.token_parts import candidates, is_norm
from optlinear.weight.devices import has_own_memory
from optlinear.weight.passes import in_backward
from optlinear.weight.spill import SpillFolder


def _in_tiles(config: ActivationConfig, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor) and args[0].is_cpu:
        trim_heap()
    with tiling(config):
        return function(*args, **kwargs)


class _Checkpoint:
    """Wraps the function that checkpoints a block, so that forward and recomputation are tiled alike."""

    def __init__(self, stock: Callable[..., Any], config: ActivationConfig | None) -> None:
        self.stock, self.config = stock, config
        self.trail: Trail | None = None

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(function, *args, **kwargs)
        with self.trail.stowing(args[0]) if self.trail and args else nullcontext():
            return self.stock(partial(_in_tiles, self.config or DEFAULTS, function), *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Checkpoint, (self.stock, self.config)


@torch.compiler.disable
def _warn_of_compiling() -> None:
    warn("Under torch.compile, ActivationConfig neither tiles nor offloads. It only checkpoints the blocks.")


class _BeforeBlocks:
    """A hook on the module that calls the blocks. It checks at each call whether checkpointing is on now."""

    def __init__(self, config: ActivationConfig | None) -> None:
        self.config = config
        self._forwards: weakref.WeakKeyDictionary[nn.Module, Tiled] | None = None
        self._outside: list[Tiled] = []

    def __call__(self, caller: nn.Module, args: object) -> None:
        if not caller.training or not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            if self.config not in (None, DEFAULTS):
                _warn_of_compiling()
        elif not in_backward():
            self._prepare(caller)

    def _prepare(self, caller: nn.Module) -> None:
        config, is_on = self.config, False
        trail = Trail(config.offload_dir) if config is not None and config.offload else None
        for module in caller.modules():
            if (name := checkpoints.checkpoint_attribute(module)) is not None:
                if not isinstance(function := vars(module)[name], _Checkpoint):
                    function = vars(module)[name] = _Checkpoint(function, config)
                function.config, function.trail, is_on = config, trail, True
        if is_on:
            self._tile(caller)
        for forward in self._outside:
            forward.config = (config or DEFAULTS) if is_on else None

    def _tile(self, caller: nn.Module) -> None:
        if self._forwards is None:
            outside = [module for module in caller.children() if is_norm(module)]
            inside = [part for block in find_blocks(caller).values() for part in candidates(block)]
            self._forwards = weakref.WeakKeyDictionary({part: Tiled(part) for part in (*outside, *inside)})
            self._outside = [self._forwards[part] for part in outside]
        # transformers sets `forward` anew at each `train()` when it uses kernels from the hub.
        for part, forward in self._forwards.items():
            if is_replaceable(part):
                vars(part)["forward"] = forward

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _BeforeBlocks, (self.config,)


def manage_activations(model: nn.Module) -> None:
    """Add the hooks to a frozen model, or to one with an `ActivationConfig`.

    A second call changes nothing.
    """
    config = next((r.activations for m in model.modules() if (r := find_record(m)) and r.activations), None)
    if config is None and not is_prepared(model):
        return
    modules = dict(model.named_modules())
    for caller in dict.fromkeys(caller_of(path, modules) for path in find_blocks(model)):
        hooks = [hook for hook in caller._forward_pre_hooks.values() if isinstance(hook, _BeforeBlocks)]
        if not hooks:
            caller.register_forward_pre_hook(_BeforeBlocks(config))
        elif config is not None:
            hooks[0].config = config


def _checkpointed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward, function = partial(type(block).forward, block, **kwargs), checkpoints.checkpoint_function(block)
    is_due = function is not None and block.training and torch.is_grad_enabled()
    return function(forward, *args) if is_due else forward(*args)  # type: ignore[misc]


def switch_on(model: nn.Module, config: ActivationConfig) -> None:
    """Start gradient checkpointing: transformers' own, or for another model on each repeated block."""
    models = [module for module in model.modules() if is_transformers_model(module)]
    able, blocks = list(filter(checkpoints.can_checkpoint, models)), find_blocks(model)
    if not (able if models else blocks):
        lack = (
            "does not support it" if models else "has no repeated blocks in an nn.ModuleList or nn.Sequential"
        )
        raise ConfigError(f"activations= needs gradient checkpointing, and {type(model).__name__} {lack}.")
    device = device_of(model) or torch.device("meta")
    if config.offload_dir is not None:
        # A folder that cannot be written to fails now, and not in the first step.
        SpillFolder(config.offload_dir)
    elif config.offload and not has_own_memory(device) and device.type != "meta":
        warn(
            f"ActivationConfig(offload=True) saves nothing on {device}, whose memory is the host's. Set "
            "offload_dir to keep the checkpoints in a file."
        )
    track_embeddings(model)
    inner = {id(m) for outer in able for m in outer.modules() if m is not outer}
    for outermost in (one for one in able if id(one) not in inner):
        checkpoints.enable_checkpointing(outermost)
    for block in () if models else blocks.values():
        checkpoints.give_checkpoint_function(block)
        vars(block).setdefault("forward", WeaklyBound(_checkpointed_forward, block))
    record_of(model).activations = config
