"""Where transformers and torch keep the function that checkpoints a block, and what torch's one is doing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_FUNCTION = "_gradient_checkpointing_func"


def checkpoint_attribute(module: nn.Module) -> str | None:
    """The name of the attribute with which `module` checkpoints, or None if checkpointing is off.

    That attribute is called as `(function, *inputs)`.
    """
    own = module.__dict__
    if own.get("gradient_checkpointing") and _FUNCTION in own:
        return _FUNCTION
    return (
        "checkpoint_fn"
        if "checkpoint_fn" in own and "_checkpoint_wrapped_module" in module._modules
        else None
    )


def can_checkpoint(model: nn.Module) -> bool:
    return getattr(model, "supports_gradient_checkpointing", False)


def enable_checkpointing(model: Any, options: dict[str, Any] | None = None) -> None:
    """For a transformers model. Later versions deprecate the name that earlier ones have."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)


def give_checkpoint_function(block: nn.Module) -> None:
    """Give a block of any model the attributes with which transformers' own blocks checkpoint."""
    function = partial(checkpoint.checkpoint, use_reentrant=False)
    vars(block).update({"gradient_checkpointing": True, _FUNCTION: function})


def checkpoint_function(block: nn.Module) -> Callable[..., Any] | None:
    name = checkpoint_attribute(block)
    return None if name is None else vars(block)[name]


def checkpoint_in_forward(block: nn.Module) -> Callable[..., Any] | None:
    """The checkpoint function that the class's `forward` would call now, or None.

    Earlier versions of transformers checkpoint in `__call__`, and so always give None.
    """
    is_due = block.training and torch.is_grad_enabled() and type(block).__call__ is nn.Module.__call__
    return checkpoint_function(block) if is_due else None


def saving_hooks() -> tuple[Callable[[Tensor], object], Callable[[object], Tensor]] | None:
    """The functions that pack and unpack a tensor that is saved for backward now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_saving_hooks() -> bool:
    """Whether something, such as a checkpoint, is told of each tensor that is saved for backward."""
    return saving_hooks() is not None


def leaves_inputs(function: Callable[..., Any]) -> bool:
    """Whether this checkpoint function, if it were called now, would surely not offload its inputs."""
    return getattr(function, "func", function) is checkpoint.checkpoint and not has_saving_hooks()


def running_checkpoint() -> tuple[object, object] | None:
    """Inside torch's checkpoint, if it is not reentrant: an object for that checkpoint, and one for this run.

    The first is the same in the recomputation. torch keeps it in the closure of its saved-tensor hook.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = None if hooks is None else inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != checkpoint.__name__:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))  # type: ignore[union-attr]
    if "frame" in cells:
        return cells["frame"].cell_contents, pack
    return (cells["target_frame_ref"].cell_contents(), pack) if "target_frame_ref" in cells else None


def is_selective() -> bool:
    """Whether selective checkpointing is counting operations, which must then be the same in both runs."""
    return any(type(mode).__module__ == checkpoint.__name__ for mode in _get_current_dispatch_mode_stack())


def is_idle_recorder(hook: object) -> bool:
    """Whether this is one of transformers' hooks that record outputs, and has nothing to record now.

    It only applies to hooks inside a block, which record attention weights.
    """
    home = getattr(hook, "__globals__", {})
    if home.get("__name__") != "transformers.utils.output_capturing" or "_active_collector" not in home:
        return False
    return {*(home["_active_collector"].get() or ())} <= {"hidden_states", "_hidden_states_layers"}
