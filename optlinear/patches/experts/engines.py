"""Keeping DDP and FSDP2 away from the experts' adapters, which they would broadcast, average or shard."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optlinear.errors import UnsupportedError
from optlinear.interop.engines import expert_part
from optlinear.layers.experts import owned_experts
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, given_arguments

if TYPE_CHECKING:
    from torch.nn.parallel import DistributedDataParallel

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_ANCHOR = "optlinear_anchor"


def owns_experts(subject: str) -> Gate:
    return Gate(
        "A model whose experts are divided",
        lambda model: isinstance(model, nn.Module) and bool(owned_experts(model)),
        subject,
    )


def own_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those of which this rank holds only its own experts, by name."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if expert_part(parameter) is not None}


def require_all_ranks(engine: str, count: int) -> None:
    """The experts' gradients are averaged over all ranks, so the engine's must be too."""
    if count != dist.get_world_size():
        raise UnsupportedError(
            f"With expert_parallel=True {engine} must average gradients over all {dist.get_world_size()} "
            f"ranks, and this one does over {count}. Leave out tensor, pipeline and sequence parallelism."
        )


@torch.no_grad()
def copy_to_replicas(parameters: Iterable[Tensor]) -> None:
    """As an engine gives all ranks the first one's values of the other parameters."""
    for parameter in parameters:
        replicas = expert_part(parameter).share.groups.replicas
        if replicas is not None:
            dist.broadcast(parameter.data, group=replicas, group_src=0)


def building_ddp(stock: Function) -> Function:
    def __init__(self: "DistributedDataParallel", module: nn.Module, *args: Any, **kwargs: Any) -> None:
        own = own_parameters(module)
        with _ignoring(module, own):
            stock(self, module, *args, **kwargs)
        require_all_ranks("DDP", self.process_group.size())
        copy_to_replicas(own.values())

    return __init__


@contextmanager
def _ignoring(module: nn.Module, own: dict[str, nn.Parameter]) -> Iterator[None]:
    before = dict(vars(module))
    vars(module)[_IGNORED] = [*getattr(module, _IGNORED, ()), *own]
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    if trained and trained <= own.keys():
        # DDP refuses a model that leaves it nothing to average. This never gets a gradient.
        module.register_parameter(_ANCHOR, nn.Parameter(own[min(trained)].new_zeros(1)))
    try:
        yield
    finally:
        module._parameters.pop(_ANCHOR, None)
        del vars(module)[_IGNORED]
        if _IGNORED in before:
            vars(module)[_IGNORED] = before[_IGNORED]


def refuse_fsdp1(stock: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "expert_parallel=True cannot go with FSDP 1, which would flatten each rank's own experts into "
            "shared shards. Use FSDP2."
        )

    return __init__


def fully_shard(stock: Function) -> Function:
    def shard(*args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, *args, **kwargs)
        modules = [given["module"]] if isinstance(given["module"], nn.Module) else given["module"]
        experts = [own for module in modules for own in owned_experts(module)]
        if not experts:
            return stock(*args, **kwargs)
        if given["mesh"] is not None:
            require_all_ranks("FSDP2", given["mesh"].size())
        for own in experts:
            # The others may be in one of FSDP2's gathers, and a message that none takes delays an exit.
            own.weight.placement.tells_failures = False
        parameters = [p for module in modules for p in own_parameters(module).values()]
        copy_to_replicas(parameters)
        return stock(*args, **kwargs | {"ignored_params": {*(given["ignored_params"] or ()), *parameters}})

    return shard
