"""ZeRO stages 1 and 2 for the rest of the model, while each rank steps its own experts' adapters.

DeepSpeed is built around one-element stand-ins for those, so it neither broadcasts, casts nor partitions
them. Its own path for experts needs its own layers, and clips by the mean of the ranks' norms.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.patches.experts.engines import copy_to_replicas, own_parameters, require_all_ranks
from optlinear.patches.patch import Function, given_arguments

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

# All of a rank's saved state is under this key, so that no other reader takes it for the whole.
STATE_KEY = "optlinear_expert_parallel"
START_ANEW = (
    "ZeRO's state cannot be divided anew. Resume with the settings of that run, or open its adapter with "
    "load_adapter and start a new optimizer."
)
_WRAPPED = (
    *("independent_gradient_partition_epilogue", "has_overflow", "scaled_global_norm", "step"),
    *("state_dict", "load_state_dict"),
)
Swaps = Mapping[Any, nn.Parameter]


def building_deepspeed(stock: Function) -> Function:
    def __init__(self: "DeepSpeedEngine", *args: Any, **kwargs: Any) -> None:
        given = given_arguments(stock, self, *args, **kwargs)
        _check_config(given["config_class"])
        model, own = given["model"], own_parameters(given["model"])
        stand_ins: Swaps = {p: nn.Parameter(p.new_zeros(1), p.requires_grad) for p in own.values()}
        if isinstance(given["optimizer"], torch.optim.Optimizer):
            for group in given["optimizer"].param_groups:
                group["params"] = _swapped(group["params"], stand_ins)
        if given["model_parameters"] is not None:
            given["model_parameters"] = _swapped(given["model_parameters"], stand_ins)
        _put(model, {name: stand_ins[parameter] for name, parameter in own.items()})
        try:
            stock(**given)
        finally:
            _put(model, own)
        for name, parameter in own.items():
            parameter.data = parameter.data.to(stand_ins[parameter].device)
            self.param_names[parameter] = name
        require_all_ranks(
            "DeepSpeed", self.dp_world_size or dist.get_world_size() // self.sequence_parallel_size
        )
        copy_to_replicas(own.values())
        real: Swaps = {
            stand_in: parameter for parameter, stand_in in stand_ins.items() if parameter.requires_grad
        }
        if real and self.basic_optimizer is not None:
            _OwnSteps(self.optimizer, real).install()

    return __init__


def _check_config(config: Any) -> None:
    if config.zero_optimization_stage == 3:
        raise UnsupportedError(
            "expert_parallel=True cannot go with ZeRO stage 3, which would partition each rank's own experts "
            "again. Use stage 1 or 2. The base is sharded already."
        )


def _swapped(parameters: Any, stand_ins: Swaps) -> list[Any]:
    """For parameters, or groups of them as an optimizer takes."""
    return [
        item | {"params": _swapped(item["params"], stand_ins)}
        if isinstance(item, dict)
        else stand_ins.get(item, item)
        for item in parameters
    ]


def _put(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        path, _, field = name.rpartition(".")
        model.get_submodule(path)._parameters[field] = parameter


def _obstacle(zero: Any) -> str | None:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    if type(zero) is not DeepSpeedZeroOptimizer:
        return f"DeepSpeed's {type(zero).__name__}. Use ZeRO stage 1 or 2, with the default grad_accum_dtype"
    if zero.cpu_offload:
        return "offload_optimizer. A rank holds only its own experts' state anyway, so leave that out"
    if zero.torch_autocast_gradscaler:
        return "torch_autocast in fp16. Use DeepSpeed's fp16 or bf16"
    if any(group.get("use_muon") for group in zero.param_groups):
        return "Muon. Use AdamW"
    return None


class _OwnSteps:
    """Steps the real parameters with ZeRO's own inner optimizer, settings, loss scale and clipping.

    Attributes:
        groups: The real parameters of each of that optimizer's groups.
        norm: This step's norm of all gradients, still scaled, if ZeRO has asked for one.
    """

    def __init__(self, zero: Any, real: Swaps) -> None:
        if (obstacle := _obstacle(zero)) is not None:
            raise UnsupportedError(
                f"With expert_parallel=True, adapters on experts cannot train with {obstacle}."
            )
        self.zero, self.state = zero, defaultdict[Tensor, Any](dict)
        self.groups = [[real[p] for p in group if p in real] for group in zero.bit16_groups]
        self.norm: Tensor | None = None

    def install(self) -> None:
        for name in _WRAPPED:
            setattr(self.zero, name, partial(getattr(self, name), getattr(self.zero, name)))

    def _gradients(self) -> list[Tensor]:
        return [p.grad for group in self.groups for p in group if p.grad is not None]

    def _own_groups(self) -> list[dict[str, Any]]:
        pairs = zip(self.zero.param_groups, self.groups, strict=True)
        return [group | {"params": own} for group, own in pairs if own]

    @contextmanager
    def _as_own(self, groups: list[dict[str, Any]]) -> Iterator[torch.optim.Optimizer]:
        """The inner optimizer, with these groups and their state in place of ZeRO's."""
        inner = self.zero.optimizer
        theirs = inner.param_groups, inner.state
        inner.param_groups, inner.state = groups, self.state
        try:
            yield inner
        finally:
            self.state = inner.state
            inner.param_groups, inner.state = theirs

    def independent_gradient_partition_epilogue(self, stock: Function) -> None:
        # ZeRO does this at its first gradient, and gets none if only experts are trained.
        self.zero.setup_buckets()
        stock()

    def has_overflow(self, stock: Function, *args: Any, **kwargs: Any) -> bool:
        largest = nn.utils.get_total_norm(self._gradients(), torch.inf)
        return stock(*args, **kwargs) or not largest.isfinite()

    def scaled_global_norm(self, stock: Function, *args: Any, **kwargs: Any) -> Tensor:
        rest = stock(*args, **kwargs)
        own = nn.utils.get_total_norm(self._gradients()).to(rest)
        # A negative norm is ZeRO's sign for one that is not finite.
        self.norm = torch.where(rest < 0, rest, torch.hypot(rest, own))
        return self.norm

    def step(self, stock: Function, *args: Any, **kwargs: Any) -> None:
        # Some optimizers count their steps in the group, so it is copied before ZeRO's own step.
        groups = self._own_groups()
        stock(*args, **kwargs)
        if not self.zero.overflow:
            self.zero.unscale_and_clip_grads(self._gradients(), self.norm)
            with self._as_own(groups) as inner:
                inner.step()
        for group in self.groups:
            for parameter in group:
                parameter.grad = None

    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(parameter.shape) for group in self.groups for parameter in group]

    def state_dict(self, stock: Function) -> dict[str, Any]:
        with self._as_own(self._own_groups()) as inner:
            # The class's method gives only this rank's experts.
            own = type(inner).state_dict(inner)
        return {STATE_KEY: {"zero": stock(), "experts": own, "shapes": self._shapes()}}

    def load_state_dict(self, stock: Function, *args: Any, **kwargs: Any) -> None:
        given = given_arguments(stock, *args, **kwargs)
        by_rank = given["state_dict_list"] or ()
        saved = by_rank[dist.get_rank()].get(STATE_KEY) if len(by_rank) == dist.get_world_size() else None
        if saved is None or saved["shapes"] != self._shapes():
            raise CheckpointError(f"The checkpoint's experts were not divided as they are now. {START_ANEW}")
        stock(**given | {"state_dict_list": [one and one[STATE_KEY]["zero"] for one in by_rank]})
        if given["load_optimizer_states"]:
            with self._as_own(self._own_groups()) as inner:
                type(inner).load_state_dict(inner, saved["experts"])


def refuse_divided_state(stock: Function) -> Function:
    """For ZeRO's own `load_state_dict`, which a run with expert parallelism calls with only its part."""

    def load_state_dict(self: object, state_dict_list: list[Any] | None, *args: Any, **kwargs: Any) -> None:
        if any(one and STATE_KEY in one for one in state_dict_list or ()):
            raise CheckpointError(f"The checkpoint is from a run with expert_parallel=True. {START_ANEW}")
        stock(self, state_dict_list, *args, **kwargs)

    return load_state_dict
