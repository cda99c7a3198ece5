"""Optimizers over the experts' adapters. Their state dicts are whole, as those of one process are."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from optlinear.errors import CheckpointError
from optlinear.interop.engines import expert_part, full_shape, is_dtensor
from optlinear.patches.experts.gradients import by_kind
from optlinear.patches.patch import Function
from optlinear.weight import ranks

if TYPE_CHECKING:
    from transformers import Trainer

# In place of state that has no value for each element, such as Adafactor's: what each rank has.
_BY_RANK = "optlinear_by_rank"
State = dict[str, Any]


def add_param_group(stock: Function) -> Function:
    """Every optimizer calls this. Its own methods are wrapped, since some classes' run no hooks."""

    def add(self: Optimizer, param_group: State) -> None:
        stock(self, param_group)
        if "state_dict" not in vars(self) and by_kind(self.param_groups[-1]["params"])[1]:
            optimizer = weakref.ref(self)
            vars(self)["state_dict"] = partial(_whole_state, optimizer)
            vars(self)["load_state_dict"] = partial(_load_own_state, optimizer)
            apart = _KindsApart()
            self.register_step_pre_hook(apart.split)
            self.register_step_post_hook(apart.join)

    return add


class _KindsApart:
    """Under FSDP2, gives the experts' parameters groups of their own for the time of a step."""

    def __init__(self) -> None:
        self.groups: list[State] | None = None

    def split(self, optimizer: Optimizer, *_: object) -> None:
        self.join(optimizer)
        groups = optimizer.param_groups
        if any(is_dtensor(parameter) for group in groups for parameter in group["params"]):
            kinds = ((group, kind) for group in groups for kind in by_kind(group["params"]))
            self.groups, optimizer.param_groups = groups, [g | {"params": kind} for g, kind in kinds if kind]

    def join(self, optimizer: Optimizer, *_: object) -> None:
        if self.groups is not None:
            optimizer.param_groups, self.groups = self.groups, None


def _own_entries(optimizer: Optimizer, saved: State) -> Iterator[tuple[object, Tensor]]:
    """Each key of the state that is for this rank's part of a parameter, and that part."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    # The optimizer itself refuses groups of other sizes.
    pairs = zip(keys, parameters, strict=False)
    return ((key, p) for key, p in pairs if expert_part(p) is not None and key in saved["state"])


def _whole_state(reference: Any) -> State:
    optimizer = reference()
    saved = type(optimizer).state_dict(optimizer)
    entries = list(_own_entries(optimizer, saved))
    if entries:
        ranks.exchange("With expert_parallel=True, an optimizer's state_dict", None, ranks.SAVE_SECONDS)
    return saved | {"state": saved["state"] | {key: _gathered(saved["state"][key], p) for key, p in entries}}


def _gathered(value: Any, parameter: Tensor) -> Any:
    if isinstance(value, dict):
        return {name: _gathered(inner, parameter) for name, inner in value.items()}
    if not isinstance(value, Tensor) or not value.dim():
        return value
    part = expert_part(parameter)
    if value.shape == parameter.shape:
        return part.gather(value.to(parameter.device))
    by_rank: list[Any] = [None] * len(part.share.by_rank)
    dist.all_gather_object(by_rank, value.cpu(), group=part.share.groups.owners)
    return {_BY_RANK: by_rank}


def _load_own_state(reference: Any, state_dict: State, *args: Any, **kwargs: Any) -> None:
    optimizer = reference()
    own = {key: _own(state_dict["state"][key], p) for key, p in _own_entries(optimizer, state_dict)}
    type(optimizer).load_state_dict(
        optimizer, state_dict | {"state": state_dict["state"] | own}, *args, **kwargs
    )


def _own(value: Any, parameter: Tensor) -> Any:
    part = expert_part(parameter)
    if isinstance(value, dict) and _BY_RANK not in value:
        return {name: _own(inner, parameter) for name, inner in value.items()}
    if isinstance(value, dict):
        if len(value[_BY_RANK]) == len(part.share.by_rank):
            return value[_BY_RANK][part.share.index]
    elif not isinstance(value, Tensor) or not value.dim():
        return value
    elif value.shape == full_shape(parameter):
        return part.own_part(value)
    raise CheckpointError(
        "This optimizer's state cannot be divided by expert anew, as AdamW's can. Resume with the sharding "
        "and expert_parallel of that run, or open its adapter with load_adapter and start a new optimizer."
    )


def save_optimizer(stock: Function) -> Function:
    """With no other engine than DDP, `Trainer` asks for the state only on the ranks that write it."""

    def save(self: "Trainer", output_dir: str) -> None:
        if not (self.args.should_save or self.is_deepspeed_enabled or self.is_fsdp_enabled):
            self.optimizer.state_dict()
        stock(self, output_dir)

    return save
