"""The ranks that must recompute the same blocks as this one.

Recomputing a block repeats its gathers and other collectives. A rank that did so alone would leave the agreed
order of a sharded base, or wait in a collective that the others never enter.
"""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch.distributed as dist
from torch import nn

from optlinear.interop.rank_groups import groups_inside
from optlinear.layers.sites import frozen_weights
from optlinear.weight import ranks
from optlinear.weight.gather import Gatherer

if TYPE_CHECKING:
    Partners: TypeAlias = tuple[Gatherer | dist.ProcessGroup, ...]

_Item = TypeVar("_Item")


def find_partners(module: nn.Module) -> "Partners":
    """Empty where ranks run the module's blocks on their own, as under DDP and ZeRO-2 with a whole base."""
    if not ranks.has_peers():
        return ()
    placements = (weight.placement for weight in frozen_weights(module))
    gatherers = dict.fromkeys(placement.gatherer for placement in placements if placement.shards > 1)
    return (*gatherers, *groups_inside(module))


def common_items(own: set[_Item], partners: "Partners") -> set[_Item]:
    """The items that all those ranks have. Each of them must call this."""
    for group in partners:
        channel = group.meet() if isinstance(group, Gatherer) else group
        heard: list[set[_Item]] = [set() for _ in range(channel.size())]
        dist.all_gather_object(heard, own, group=channel)
        own = own.intersection(*heard)
    return own
