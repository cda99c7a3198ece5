"""Raising at the first backward pass of a run in which nothing can train.

Gradient checkpointing makes the embeddings' output need a gradient, so such a run would go on to its end.
"""

import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from optlinear.errors import StateError
from optlinear.interop.trainers import change_log_probs
from optlinear.layers.host import AdapterHost, adapter_names, has_hook, hosts, selected_names
from optlinear.training.checkpointing import INPUT_LAYERS


def _can_train(module: nn.Module) -> bool:
    """Whether some parameter in use needs a gradient. Usually one of the first few does."""
    if any(p is not None and p.requires_grad for p in module._parameters.values()):
        return True
    children: Any = module._modules.values()
    if isinstance(module, AdapterHost):
        children = [*module.active_adapters(), *(child for child in children if child is not module.adapters)]
    return any(child is not None and _can_train(child) for child in children)


def _advice(model: nn.Module) -> str:
    if not adapter_names(model):
        return (
            "The base is frozen, and no adapter is trainable. Give Init an adapter's config, or load one "
            "with optlinear.load_adapter. With stock PEFT, load it with is_trainable=True."
        )
    if any(host.merged for _, host in hosts(model)):
        return "The adapters are merged. Call optlinear.unmerge_adapters(model)."
    if any(host.disabled for _, host in hosts(model)):
        return (
            "The adapters are disabled. Call model.enable_adapters(), or leave the block that disables them."
        )
    name = (selected_names(model) or adapter_names(model))[0]
    return f"No adapter is both active and trainable. Call optlinear.set_adapter(model, {name!r})."


def _reaches_other_than(known: set[int]) -> bool:
    """Whether the running backward pass gives a gradient to any tensor but these.

    torch cannot list a running graph, but it can say of a tensor whether it is in it. So every live tensor
    is asked about, which happens at most once for a model.
    """
    for item in gc.get_objects():
        is_tensor = type(item) is Tensor or issubclass(type(item), nn.Parameter)
        if is_tensor and item.requires_grad and item.is_leaf and id(item) not in known:
            try:
                if torch._C._will_engine_execute_node(get_gradient_edge(item).node):  # type: ignore[attr-defined]
                    return True
            except RuntimeError:
                # An engine has freed its memory, so it is a parameter that is being trained.
                return True
    return False


class _IdlePass:
    """A forward pass of a model with nothing to train.

    Another model in the same run may still be training.
    """

    def __init__(self, guard: "IdleGuard", advice: str) -> None:
        self.guard, self.advice = weakref.ref(guard), advice

    def note(self, leaf: object) -> None:
        if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.is_leaf and (guard := self.guard()):
            guard.leaves[id(leaf)] = leaf
            leaf.register_hook(self._check)

    def _check(self, grad: Tensor) -> None:
        guard = self.guard()
        # `_is_checkpoint_valid` is False inside `torch.autograd.grad`, whose caller asks for this gradient on
        # purpose.
        if guard is None or guard.is_excused or not torch.autograd._is_checkpoint_valid():
            return
        if not _reaches_other_than({*guard.leaves}):
            raise StateError(f"Nothing can train: this backward pass reaches no parameter. {self.advice}")
        guard.is_excused = True

    def tracked(self, value: Tensor) -> Tensor:
        """Make `value` require a gradient, so that its backward raises our error, which names the cause."""
        if value.requires_grad:
            return value
        self.note(leaf := value.new_zeros((), requires_grad=True))
        return value + leaf


class IdleGuard:
    """Hooks that detect a run with nothing to train. They act only on the outermost call of the model.

    Attributes:
        leaves: The tensors of idle passes that need a gradient, though nobody trains them.
        is_excused: An idle pass has turned out to be part of a run that trains something else.
    """

    def __init__(self) -> None:
        self.depth, self.is_excused = 0, False
        self.leaves = weakref.WeakValueDictionary[int, Tensor]()
        self.idle: _IdlePass | None = None
        self.handles: list[RemovableHandle] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return IdleGuard, ()

    def enter(self, model: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.depth += 1
        is_step = self.depth == 1 and model.training and torch.is_grad_enabled()
        if is_step and not self.is_excused and not _can_train(model):
            idle = self.idle = _IdlePass(self, _advice(model))
            tables = [module for module in model.modules() if isinstance(module, INPUT_LAYERS)]
            self.handles = [t.register_forward_hook(lambda _, __, output: idle.note(output)) for t in tables]

    def leave(self, model: nn.Module, args: object, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.depth = max(0, self.depth - 1)
        if self.depth or (idle := self.idle) is None:
            return
        for handle in self.handles:
            handle.remove()
        self.idle, self.handles = None, []
        change_log_probs(output, lambda log_probs, _: idle.tracked(log_probs))
        if isinstance(getattr(output, "loss", None), Tensor):
            output.loss = idle.tracked(output.loss)


def guard_against_idling(models: list[nn.Module]) -> None:
    """For a transformers model and those inside it. Idempotent."""
    hooks = [hook for model in models for hook in model._forward_pre_hooks.values()]
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    guard = next((owner for owner in owners if isinstance(owner, IdleGuard)), IdleGuard())
    for model in models:
        if not has_hook(model, guard.enter):
            model.register_forward_pre_hook(guard.enter)
            model.register_forward_hook(guard.leave, always_call=True)
