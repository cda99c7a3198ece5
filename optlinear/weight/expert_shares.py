"""Which experts a rank owns under expert parallelism, and the parameters of which it holds that part."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from optlinear.errors import ConfigError, StateError
from optlinear.interop.engines import EXPERT_PART
from optlinear.interop.torch_versions import all_gather_single

# The parameters that have had a gradient made for them.
_trained: WeakIdKeyDictionary = WeakIdKeyDictionary()


def divide_experts(experts: int, shards: int) -> list[range]:
    """Each rank's experts. No rank has more than one more than another."""
    if experts < shards:
        raise ConfigError(
            f"expert_parallel=True gives each rank whole experts, and {experts} are too few for {shards} "
            f"ranks. Set base_weight_sharding to a divisor of the world size that is at most {experts}."
        )
    edges = [-(-index * experts // shards) for index in range(shards + 1)]
    return list(map(range, edges, edges[1:]))


class _OfThisProcess:
    """A copy of a model shares this object, and it cannot go to another process."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise StateError("This rank holds only its own experts, which cannot be pickled. Use save_adapter.")


@dataclass(frozen=True, eq=False)
class ExpertGroups(_OfThisProcess):
    """The process groups of expert parallelism.

    Attributes:
        owners: The ranks that hold one copy of the experts between them.
        replicas: Those that own the same experts as this rank, or None if it alone does.
    """

    owners: "dist.ProcessGroup"
    replicas: "dist.ProcessGroup | None"

    def averaged(self, grad: Tensor) -> Tensor:
        """From a gradient of the sum of the owners' losses, that of the mean of all ranks' losses."""
        mean = (grad / dist.get_world_size()).contiguous()
        if self.replicas is not None:
            dist.all_reduce(mean, group=self.replicas)
        return mean

    def from_all(self, own: Tensor) -> Tensor:
        """The owners' tensors, which have one shape, stacked."""
        every = own.new_empty(self.owners.size(), *own.shape)
        all_gather_single(every.view(-1), own.contiguous().view(-1), self.owners)
        return every


class ExpertShare(_OfThisProcess):
    """How one module's experts are divided.

    Attributes:
        by_rank: The experts of each of the owners. This rank is number `index` among them.
        most: How many the fullest rank has.
    """

    def __init__(self, experts: int, groups: ExpertGroups) -> None:
        self.experts, self.groups, self.index = experts, groups, groups.owners.rank()
        self.by_rank = divide_experts(experts, groups.owners.size())
        self.own, self.most = self.by_rank[self.index], len(self.by_rank[0])

    def own_rows(self, rows: int) -> range:
        """Of a matrix that has all experts' rows, one expert after another."""
        height = rows // self.experts
        return range(self.own.start * height, self.own.stop * height)

    def without_padding(self, gathered: Tensor) -> Tensor:
        """For rows from all ranks, of which each has sent as many as the fullest."""
        if self.experts == self.most * len(self.by_rank):
            return gathered
        by_rank = gathered.unflatten(0, (len(self.by_rank), self.most, -1))
        return torch.cat(
            [sent[: len(own)].flatten(0, 1) for sent, own in zip(by_rank, self.by_rank, strict=True)]
        )


@dataclass(frozen=True, eq=False)
class ExpertPart(_OfThisProcess):
    """Marks a parameter that is this rank's part of a matrix for all experts.

    Attributes:
        dim: 0 if each expert has a run of rows. 1 if the experts take turns along the columns.
    """

    share: ExpertShare
    dim: int

    def mark(self, parameter: Tensor) -> None:
        setattr(parameter, EXPERT_PART, self)

    def watch(self, parameter: Tensor) -> None:
        """Call this before the parameter is used with gradients. No engine will average them."""
        if parameter.requires_grad and parameter not in _trained:
            _trained[parameter] = parameter.register_hook(self.share.groups.averaged)

    def whole_shape(self, own: Tensor) -> torch.Size:
        sizes = list(own.shape)
        sizes[self.dim] = sizes[self.dim] // len(self.share.own) * self.share.experts
        return torch.Size(sizes)

    def own_part(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part."""
        own = self.share.own
        part = self._by_expert(whole, self.share.experts)[own.start : own.stop]
        return self._as_matrix(part).clone(memory_format=torch.contiguous_format)

    def gather(self, own: Tensor) -> Tensor:
        """The whole matrix, on the CPU: a GPU has no room for all. Every owner must call this."""
        share = self.share
        stack = self._by_expert(own.detach(), len(share.own))
        padded = stack.new_zeros(share.most, *stack.shape[1:])
        padded[: len(stack)] = stack
        every = share.groups.from_all(padded).flatten(0, 1)
        return self._as_matrix(share.without_padding(every)).contiguous().cpu()

    def _by_expert(self, matrix: Tensor, experts: int) -> Tensor:
        if self.dim == 0:
            return matrix.unflatten(0, (experts, -1))
        return matrix.unflatten(1, (-1, experts)).movedim(2, 0)

    def _as_matrix(self, stack: Tensor) -> Tensor:
        return stack.flatten(0, 1) if self.dim == 0 else stack.movedim(0, 2).flatten(1)


def owners_by_gradient() -> dict[int, ExpertGroups]:
    """By the `id` of each gradient that is only this rank's part: the ranks that have the other parts."""
    with_gradient = (parameter for parameter in _trained if parameter.grad is not None)
    return {id(p.grad): getattr(p, EXPERT_PART).share.groups for p in with_gradient}
