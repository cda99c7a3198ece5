"""Where a model's frozen rows live: on which ranks, and on the device, in host memory or in a file."""

import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from optlinear.config import Settings, Sharding
from optlinear.errors import ConfigError, StateError
from optlinear.weight import ranks
from optlinear.weight.busy_experts import BusyExperts
from optlinear.weight.expert_shares import ExpertGroups, ExpertShare
from optlinear.weight.fetch import Buffers
from optlinear.weight.gather import Gatherer
from optlinear.weight.host_rows import PinnedSlabs
from optlinear.weight.peers import Peers
from optlinear.weight.spill import SpillFolder

_Shared = tuple[Gatherer, ExpertGroups | None]
_shared: WeakKeyDictionary["dist.ProcessGroup | None", dict[tuple[int, bool], _Shared]] = WeakKeyDictionary()
_serials = itertools.count(1)


def shard_count(sharding: Sharding, world_size: int) -> int:
    if sharding == "auto":
        return world_size
    if world_size % sharding:
        divisors = ", ".join(str(n) for n in range(1, world_size + 1) if world_size % n == 0)
        raise ConfigError(
            f"base_weight_sharding={sharding}, but this launch has {world_size} "
            f"process{'es' if world_size > 1 else ''}. Use a divisor of the world size ({divisors}), or "
            f"launch with `torchrun --nproc-per-node {sharding}`."
        )
    return sharding


def start_ranks(settings: Settings, device: torch.device) -> None:
    """Refuse a sharding that does not divide the launch, then start the process group if it is needed."""
    shard_count(settings.sharding, ranks.world_size())
    if settings.involves_all_ranks:
        ranks.start(device)


def rows_per_shard(rows: int, shards: int) -> int:
    return -(-rows // shards)


def offloaded_rows(own_rows: int, ratio: float) -> int:
    """How many of a rank's rows of one weight are off the device."""
    return round(own_rows * ratio)


@dataclass(eq=False)
class Placement:
    """One model's share of ranks and memory, with the buffers that its layers gather into.

    Attributes:
        expert_groups: Set if each rank owns whole experts.
        tells_failures: Whether a rank whose pass fails says so to the others.
    """

    shards: int = 1
    index: int = 0
    offload_ratio: float = 0.0
    spill: SpillFolder | None = None
    gatherer: Gatherer = field(default_factory=Gatherer)
    serial: int = 0
    buffers: Buffers = field(default_factory=Buffers)
    slabs: PinnedSlabs = field(default_factory=PinnedSlabs)
    experts: BusyExperts = field(default_factory=BusyExperts)
    expert_groups: ExpertGroups | None = None
    tells_failures: bool = False
    _staging: torch.Tensor | None = None

    @classmethod
    def create(cls, settings: Settings, device: torch.device) -> "Placement":
        """All ranks must call this together when the base is sharded."""
        shards = shard_count(settings.sharding, ranks.world_size())
        placement = cls(shards, ranks.rank() % shards)
        if shards > 1:
            placement.gatherer, placement.expert_groups = _shared_groups(shards, settings.expert_parallel)
            placement.tells_failures = settings.expert_parallel
            # Tells two models with the same layer names apart. Sharded loads count alike on all ranks.
            placement.serial = next(_serials)
        placement.offload_ratio = settings.offload_ratio
        if settings.offload_dir is not None and device.type != "meta":
            placement.spill = SpillFolder(settings.offload_dir)
        return placement

    @property
    def reads_busy_experts(self) -> bool:
        """Whether to read only the experts in use.

        Not if they are gathered: ranks would have to exchange their routing.
        """
        return (self.shards == 1 or self.expert_groups is not None) and self.offload_ratio > 0

    def share_of(self, experts: int) -> ExpertShare | None:
        """None unless each rank owns whole experts."""
        return None if self.expert_groups is None else ExpertShare(experts, self.expert_groups)

    def own_rows(self, rows: int) -> range:
        step = rows_per_shard(rows, self.shards)
        return range(min(self.index * step, rows), min((self.index + 1) * step, rows))

    def staging(self, rows: int, row_bytes: int, device: torch.device) -> torch.Tensor:
        """A reused buffer for rows on their way out. One for each chunk would fragment the C heap."""
        held = self._staging
        if held is None or held.device != device or len(held) < rows * row_bytes:
            with torch.inference_mode(False):
                held = self._staging = torch.empty(rows * row_bytes, dtype=torch.uint8, device=device)
        return held[: rows * row_bytes].view(rows, row_bytes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.shards > 1:
            raise StateError(
                f"This rank holds 1/{self.shards} of the base, so the model cannot be pickled. Use "
                "save_adapter and save_base on all ranks."
            )
        return Placement, (1, 0, self.offload_ratio)


def _shared_groups(shards: int, owns_experts: bool) -> _Shared:
    """Those of the ranks with which this one holds a base in that many shards."""
    known, key = _shared.setdefault(dist.group.WORLD, {}), (shards, owns_experts)
    if key not in known:
        data = ranks.new_subgroup(shards)
        words = data if ranks.is_simulated() else ranks.new_subgroup(shards, "gloo")
        known[key] = Gatherer(Peers(data, words)), _expert_groups(shards) if owns_experts else None
    return known[key]


def _expert_groups(shards: int) -> ExpertGroups:
    # Tokens have a group of their own, so that they do not wait behind the next block's gather.
    owners, world = ranks.new_subgroup(shards), ranks.world_size()
    same_experts = [range(index, world, shards) for index in range(shards)]
    return ExpertGroups(owners, ranks.new_groups(same_experts) if world > shards else None)
