"""DeepSpeed, FSDP2, DDP and `torch.compile`: their wrappers, and the parameters that they split."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The names under which activation checkpointing and `torch.compile` hold the module that they wrap.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")
_ENGINES = ("torch.nn.parallel", "torch._dynamo", "deepspeed")
# The attribute of a parameter that holds only this rank's experts. Its value is an `ExpertPart`.
EXPERT_PART = "expert_part"


class Shell(nn.Module):
    """A wrapper of optlinear's own around a whole model."""

    @property
    def inner(self) -> nn.Module:
        raise NotImplementedError


def unwrap(model: nn.Module) -> Any:
    """The model inside DDP, a DeepSpeed engine, `torch.compile` or `as_peft`, whose names the files use."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    while type(model).__module__.startswith(_ENGINES):
        inner = model._modules.get("module", model._modules.get("_orig_mod"))
        if inner is None:
            break
        model = inner
    return unwrap(model.inner) if isinstance(model, Shell) else model


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside, if `module` is one of torch's wrappers around a part of a model."""
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


def plain_name(name: str) -> str:
    """A module's dotted name without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def state_dict_key(name: str) -> str:
    """A tensor's key in the state dict, from which the checkpointing wrapper removes its own name."""
    return name.replace(f"{_WRAPPED[0]}.", "")


def is_under_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, beneath the one that `fully_shard` gives it."""
    bases = type(module).__bases__
    is_given = is_under_fsdp2(module) and bases[0] is sys.modules["torch.distributed.fsdp"].FSDPModule
    return bases[1] if is_given else type(module)


def is_under_zero3(item: Tensor | nn.Module) -> bool:
    return hasattr(item, "ds_id")


def has_master_copy(parameter: Tensor) -> bool:
    """Whether ZeRO's optimizer keeps an fp32 copy, from which each step overwrites the parameter."""
    return getattr(parameter, "_z3_optimizer", None) is not None or hasattr(parameter, "_hp_mapping")


def master_copy(parameter: Tensor) -> Tensor:
    """Gather ZeRO's fp32 copy of the parameter, or the parameter if it has none.

    Every rank must call this.
    """
    from deepspeed.utils import safe_get_full_fp32_param

    return safe_get_full_fp32_param(parameter) if has_master_copy(parameter) else whole(parameter)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_partitioned(parameter: Tensor) -> bool:
    return is_under_zero3(parameter) or is_dtensor(parameter)


def expert_part(parameter: Tensor) -> Any:
    """How the parameter is divided under expert parallelism, or None if it is not."""
    return getattr(parameter, EXPERT_PART, None)


def is_divided(parameter: Tensor) -> bool:
    """Whether other ranks hold a part of it, so that all must ask for its value together."""
    return is_partitioned(parameter) or expert_part(parameter) is not None


def full_shape(parameter: Tensor) -> torch.Size:
    if (part := expert_part(parameter)) is not None:
        return part.whole_shape(parameter)
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def without_values(parameter: Tensor) -> Tensor:
    """A meta tensor of the parameter's full shape. No other rank is involved."""
    return torch.empty(full_shape(parameter), dtype=parameter.dtype, device="meta")


def held_bytes(parameter: Tensor) -> int:
    """The bytes of this rank's share."""
    local = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
    return local.numel() * local.element_size()


def unsharded(tensor: Tensor) -> Tensor:
    """A `DTensor` as an ordinary tensor, with its autograd history."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def within_call(module: nn.Module, method: Callable[..., Any], *args: Any) -> Any:
    """Run a method as if it were the module's `forward`, so that ZeRO-3 gathers the parameters for it."""
    if not is_under_zero3(module):
        return method(*args)
    vars(module)["forward"] = method
    try:
        return module(*args)
    finally:
        del vars(module)["forward"]


def succeed(old: Any, new: nn.Parameter) -> None:
    """Prepare `new` to replace the parameter `old`: partition it alike, and copy the engine's attributes."""
    if is_under_zero3(old):
        old.convert_to_zero_parameters([new])
    else:
        vars(new).update(vars(old))


@contextmanager
def gathered(parameters: Iterable[Tensor], write: bool = False) -> Iterator[None]:
    """Make ZeRO-3 parameters whole inside the block. With `write`, rank 0's changes are kept."""
    split: list[Any] = list({id(p): p for p in parameters if is_under_zero3(p)}.values())
    if not write:
        # One that is whole already may be in use by a forward pass, and must not be released here.
        split = [p for p in split if p.ds_status.name != "AVAILABLE"]
    if not split:
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(split, modifier_rank=0 if write else None):
        yield


def whole(parameter: Tensor) -> Tensor:
    """The full, detached value. Every rank must call this if the parameter is partitioned or sharded."""
    if hasattr(parameter, "produce"):
        # A packed weight's view, which has no values of its own.
        return parameter.produce()
    if is_dtensor(parameter):
        return unsharded(parameter.detach())
    if (part := expert_part(parameter)) is not None:
        return part.gather(parameter)
    if not is_under_zero3(parameter):
        return parameter.detach()
    with gathered([parameter]):
        return parameter.detach().clone()


@torch.no_grad()
def assign(parameter: Any, value: Tensor) -> None:
    """Write a full value, equal on all ranks, into a parameter that may be partitioned."""
    if (part := expert_part(parameter)) is not None:
        value = part.own_part(value)
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(
            value.to(parameter.device), parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    if has_master_copy(parameter):
        from deepspeed.utils import safe_set_full_fp32_param

        safe_set_full_fp32_param(parameter, value.to(parameter.device, torch.float32))
    with gathered([parameter], write=True):
        parameter.copy_(value)


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has been given the model, in any of its wrappers."""
    for module in model.modules():
        if "_orig_mod" in module._modules or "_compiled_call_impl" in vars(module):
            return True
        if module is unwrap(model):
            return False
    return False


@contextmanager
def groups_meeting_in(store: "dist.Store") -> Iterator[None]:
    """Groups that are made inside the block use `store`. `new_group` has no argument for that."""
    table, world = dist.distributed_c10d._world.pg_map, dist.distributed_c10d._get_default_group()
    backend, before = table[world]
    table[world] = backend, store
    try:
        yield
    finally:
        table[world] = backend, before
