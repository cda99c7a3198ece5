"""What trainers and engines leave on the modules that they have run, and in their outputs."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optlinear.interop.checkpoints import is_idle_recorder
from optlinear.interop.engines import own_class
from optlinear.interop.own_code import home_of

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *(
        "_state_dict_pre_hooks",
        "_state_dict_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    ),
)
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_HOOK_SETTERS = (
    "optlinear.",
    "deepspeed.",
    "accelerate.",
    "trl.",
    "torch.distributed.",
    "transformers.modeling_utils",
    "transformers.utils.",
)
_LEFT_BEHIND = {
    # DeepSpeed
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "all_parameters"),
    *("_original_parameters", "_external_params"),
    # FSDP2
    *("_is_fsdp_managed_module", "_fsdp_use_orig_params"),
    # accelerate
    *("_original_forward", "_is_accelerate_prepared", "_old_forward", "_hf_hook"),
    # transformers, for gradient checkpointing and for the hooks that record hidden states
    *("_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"),
    "_output_capturing_hooks_installed",
    # Compiled calls, which would run the module that they were made from.
    *("_compiled_call", "_last_compile_config", "_compiled_call_impl"),
}
_LEFT_BEHIND_PREFIXES = ("ds_", "_ds_", "_z3_", "__composable_api_")


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)`, without what an engine, a trainer or optlinear has added."""
    found = {
        name: value
        for name, value in vars(module).items()
        if name not in (*_LEFT_BEHIND, "forward") and not name.startswith(_LEFT_BEHIND_PREFIXES)
    }
    found["_parameters"] = dict(module._parameters.items())
    for table in _HOOK_TABLES:
        found[table] = OrderedDict(item for item in found[table].items() if not _is_theirs(item[1]))
    kept = {*found["_forward_pre_hooks"], *found["_forward_hooks"]}
    for table in _HOOK_FLAGS:
        found[table] = OrderedDict(item for item in found[table].items() if item[0] in kept)
    forward = _own_forward(module)
    if forward is not None:
        found["forward"] = forward
    if "_gradient_checkpointing_func" in vars(module):
        found["gradient_checkpointing"] = False
    return found


def _is_theirs(hook: Callable[..., Any]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(_HOOK_SETTERS)


def is_stock_module(module: nn.Module) -> bool:
    """Whether its code is a known library's, and not the user's or a checkpoint's."""
    is_known = own_class(module).__module__.startswith(("torch.", "transformers.", "peft.", "optlinear."))
    return is_known and _own_forward(module) is None


def is_observed(module: nn.Module) -> bool:
    """Whether a hook may keep its tensors: one of the user's, or transformers' while it records outputs."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        is_recorder = getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
        if not _is_theirs(hook) or (is_recorder and not is_idle_recorder(hook)):
            return True
    return False


def is_reentrant(function: Callable[..., Any]) -> bool | None:
    """The mode of a checkpoint function. None if it is not known to take `use_reentrant`."""
    keywords = function.keywords if isinstance(function, partial) else {}
    inner = function.func if isinstance(function, partial) else function
    # transformers' own, which offloads, passes its keywords on to torch's.
    if inner is not checkpoint and _package(inner) != "transformers" and "use_reentrant" not in keywords:
        return None
    mode = keywords.get("use_reentrant")
    return mode is None or bool(mode)


def _package(function: object) -> str:
    """Where a callable's code is from. Its `__module__` may be that of the function that it wraps."""
    function = function.func if isinstance(function, partial) else function
    name = home_of(function) or type(function).__module__
    return name.partition(".")[0]


def _own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The `forward` that the user set on this instance, from beneath whatever has wrapped it since."""
    forward, owner = vars(module).get("forward"), None
    while forward is not None:
        if isinstance(forward, MethodType):
            owner, forward = forward.__self__, forward.__func__
        package = _package(forward)
        if forward is type(module).forward or package == "optlinear":
            return None
        if package == "trl":
            forward, owner = inspect.getclosurevars(forward).nonlocals.get("original_forward"), None
        elif package in ("accelerate", "torch") and hasattr(forward, "__wrapped__"):
            forward = forward.__wrapped__
        else:
            return forward if owner is None else MethodType(forward, owner)
    return None


def change_log_probs(output: Any, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """If TRL's fused head made `output`, replace its log-probabilities with `change(them, label mask)`."""
    if getattr(output, "log_probs", None) is not None:
        output.log_probs = change(output.log_probs, output.label_mask)
