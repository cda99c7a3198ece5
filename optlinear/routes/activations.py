"""Adding tiles, offloading and a budget to a model's gradient checkpointing, whoever switches that on."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from optlinear.config import ActivationConfig
from optlinear.errors import ConfigError
from optlinear.interop import checkpoints
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import is_compiled
from optlinear.interop.trainers import is_reentrant
from optlinear.layers.host import WeaklyBound
from optlinear.layers.ownership import ownership
from optlinear.layers.state import activation_config, own_state
from optlinear.log import warn
from optlinear.routes.budget import BlockStack, budget_stacks
from optlinear.routes.heap import trim_heap
from optlinear.routes.reentrance import bound_keywords, is_self_contained, refusing_losses
from optlinear.routes.stowing import Trail
from optlinear.routes.tiling import DEFAULTS, Tiled
from optlinear.routes.token_parts import candidates, is_norm
from optlinear.routes.untouched import has_own_forward
from optlinear.selection.structure import caller_of, find_blocks
from optlinear.training.checkpointing import track_embeddings
from optlinear.training.hand_over import device_of
from optlinear.weight.devices import has_own_memory
from optlinear.weight.pass_log import Modes, PassLog
from optlinear.weight.passes import in_backward
from optlinear.weight.spill import SpillFolder


class _BlockCall:
    """One call of a checkpointed block. It runs in the same way when it is recomputed."""

    def __init__(self, function: Callable[..., Any], block: nn.Module, config: ActivationConfig) -> None:
        parts = list(block.modules())
        self.function, self.modes, self.log = function, Modes(parts), PassLog(config)
        self.has_run = False
        forwards = ((part, vars(part).get("forward")) for part in parts)
        tiled = ((part, forward) for part, forward in forwards if isinstance(forward, Tiled))
        self.forwards = [(part, forward) for part, forward in tiled if not has_own_forward(part)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor) and args[0].is_cpu:
            trim_heap()
        _give_forwards(self.forwards)
        is_repeat, self.has_run = self.has_run, True
        with self.modes.restored(), self.log.running(is_repeat):
            return self.function(*args, **kwargs)


def _give_forwards(forwards: Iterable[tuple[nn.Module, Tiled]]) -> None:
    """transformers may set a part's `forward` anew at each `train()` and `eval()`."""
    for part, forward in forwards:
        if not has_own_forward(part):
            vars(part)["forward"] = forward


class _Checkpoint:
    """Wraps the function that checkpoints a block, so that forward and recomputation are tiled alike.

    A reentrant one is run in the other mode wherever it might lose a gradient.

    Attributes:
        block: Gives the block, once a pass has begun.
        may_reenter: False if the block must not be reentrant, whatever it does.
        stack: With a budget, what decides whether the block keeps its activations.
    """

    def __init__(self, stock: Callable[..., Any], config: ActivationConfig | None) -> None:
        self.stock, self.config = stock, config
        self.trail: Trail | None = None
        self.stack: BlockStack | None = None
        self.block: Callable[[], nn.Module | None] = lambda: None
        self.may_reenter, self._is_reentrant = False, is_reentrant(stock)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_reentrant and not self._may_reenter(function, args):
            kwargs["use_reentrant"] = False
        if torch.compiler.is_compiling():
            return self.stock(function, *args, **kwargs)
        keywords = bound_keywords(function)
        if self._is_reentrant is None:
            function = refusing_losses(function)
        block = self.block()
        if block is not None:
            function = _BlockCall(function, block, self.config or DEFAULTS)
        with self.trail.stowing(args[0]) if self.trail and args else nullcontext():
            if self.stack is not None and block is not None:
                leaves_inputs = checkpoints.leaves_inputs(self.stock)
                function = self.stack.keeping(function, block, keywords, leaves_inputs)
            return self.stock(function, *args, **kwargs)

    def _may_reenter(self, function: Callable[..., Any], args: tuple[object, ...]) -> bool:
        block = self.block() if self.may_reenter and not torch.compiler.is_compiling() else None
        return block is not None and is_self_contained(block, function, args)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Checkpoint, (self.stock, self.config)


# The modules that call blocks, by a key. torch 2.10's compiler can hand a function a text, but not a module.
_callers = weakref.WeakValueDictionary[str, nn.Module]()


def _before_tracing(key: str) -> None:
    """A block that cannot be traced runs as it is, and would then be reentrant with nothing to check it."""
    for module in _callers[key].modules():
        name = checkpoints.checkpoint_attribute(module)
        if name is not None and is_reentrant(vars(module)[name]):
            vars(module)[name] = partial(vars(module)[name], use_reentrant=False)


# The compiler then calls it on the real modules, and leaves it out of the graph.
_before_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch.compiler.disable
def _warn_of_compiling() -> None:
    warn(
        "Under torch.compile, ActivationConfig neither tiles nor offloads, and uses no budget. It only "
        "checkpoints the blocks."
    )


def _is_compiled_block(module: nn.Module) -> bool:
    return is_compiled(module) and any(map(checkpoints.checkpoint_attribute, module.modules()))


class _BeforeBlocks:
    """A hook on the module that calls the blocks. It checks at each call whether checkpointing is on now."""

    def __init__(
        self, caller: nn.Module, config: ActivationConfig | None, stack: BlockStack | None = None
    ) -> None:
        self.config, self.stack, self.may_reenter = config, stack, True
        self._key = str(id(caller))
        _callers[self._key] = caller
        self._forwards: weakref.WeakKeyDictionary[nn.Module, Tiled] | None = None
        self._outside: list[Tiled] = []

    def __call__(self, caller: nn.Module, args: object) -> None:
        if not caller.training or not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            _before_tracing(self._key)
            if self.config not in (None, DEFAULTS):
                _warn_of_compiling()
        elif not in_backward():
            self._prepare(caller)

    def _prepare(self, caller: nn.Module) -> None:
        config, stack, is_on = self.config, self.stack, False
        trail = Trail(config.offload_dir) if config is not None and config.offload else None
        # A reentrant checkpoint first runs its block without gradients, which leaves nothing to keep.
        may_reenter = self.may_reenter and stack is None
        for module in caller.modules():
            if stack is not None and _is_compiled_block(module):
                _warn_of_compiling()
            name = checkpoints.checkpoint_attribute(module)
            if name is None:
                continue
            is_on = True
            if not isinstance(vars(module)[name], _Checkpoint):
                vars(module)[name] = _Checkpoint(vars(module)[name], config)
            function = vars(module)[name]
            function.config, function.trail, function.stack = config, trail, stack
            function.block, function.may_reenter = weakref.ref(module), may_reenter
        if is_on:
            self._tile(caller)
        if is_on and stack is not None and config is not None:
            stack.open(caller, config.budget)
        for forward in self._outside:
            forward.config = (config or DEFAULTS) if is_on else None

    def _tile(self, caller: nn.Module) -> None:
        if self._forwards is None:
            outside = [module for module in caller.children() if is_norm(module)]
            inside = [part for block in find_blocks(caller).values() for part in candidates(block)]
            self._forwards = weakref.WeakKeyDictionary({part: Tiled(part) for part in (*outside, *inside)})
            self._outside = [self._forwards[part] for part in outside]
        _give_forwards(self._forwards.items())

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _BeforeBlocks, (_callers[self._key], self.config, self.stack)


def manage_activations(model: nn.Module) -> None:
    """Add the hooks to a frozen model, or to one with an `ActivationConfig`.

    A second call changes nothing.
    """
    config = activation_config(model)
    if config is None and not ownership(model).has_base:
        return
    modules = dict(model.named_modules())
    callers = list(dict.fromkeys(caller_of(path, modules) for path in find_blocks(model)))
    stacks = {} if config is None or config.budget is None else budget_stacks(model, callers)
    for caller in callers:
        hooks = [hook for hook in caller._forward_pre_hooks.values() if isinstance(hook, _BeforeBlocks)]
        if not hooks:
            caller.register_forward_pre_hook(_BeforeBlocks(caller, config, stacks.get(caller)))
        elif config is not None:
            hooks[0].config, hooks[0].stack = config, stacks.get(caller)


def forgo_reentrance(model: nn.Module) -> None:
    """From now on, checkpoint the model's blocks in the mode that is not reentrant, whichever is set."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, _BeforeBlocks):
                hook.may_reenter = False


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
    own_state(model).run.activations = config
