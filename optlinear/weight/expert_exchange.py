"""Sending rows to the ranks that own their experts, and the results back.

Forward, recomputation and backward each begin with one message between the hosts, which shows that all ranks
have come to the same place. Then each round is two all-to-all exchanges.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optlinear.errors import DistributedError
from optlinear.kernels.groups import Groups
from optlinear.weight import passes
from optlinear.weight.derivatives import apply_node, plain_backward
from optlinear.weight.digests import digest
from optlinear.weight.expert_rounds import Round, plan_rounds
from optlinear.weight.expert_shares import ExpertShare
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.pass_log import Modes, current_log, recall
from optlinear.weight.peers import ROW_DTYPES, Wish


@dataclass(frozen=True)
class OwnExperts:
    """This rank's experts of one module, as they are now.

    Attributes:
        weight: The module's first. Its tag stands for the module.
        compute: Their outputs, `width` wide, from rows sorted by expert, each row's expert and the groups.
        state: What decides those outputs beside the weights, such as the active adapters. Ranks must agree.
    """

    module: nn.Module
    weight: FrozenWeight
    share: ExpertShare
    compute: Callable[[Tensor, Tensor, Groups], Tensor]
    width: int
    state: object

    def edition(self, tracked: tuple[bool, ...] = (), tile_rows: int | None = None) -> int:
        return digest(self.state, tracked, tile_rows)

    @torch.no_grad()
    def serve(self, counts: Tensor, dtype: torch.dtype) -> None:
        """Compute other ranks' rows, while this one has none."""
        nothing = torch.empty(0, self.weight.width, dtype=dtype, device=self.weight.device)
        self._run_rounds(
            nothing, nothing.new_empty(0, dtype=torch.int64), 1, plan_rounds(self.share, counts, None)
        )

    def run(self, x: Tensor, chosen: Tensor, choices: int) -> Tensor:
        """Row `i` of the result is what expert `chosen[i]` gives for `x[i // choices]`, or else zero."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # Rounding could make a recomputed router choose otherwise, and backward expects the first choice.
        order, own_counts = recall(("routing", id(self.module)), partial(_sort, chosen, self.share.experts))
        tile_rows = self._tile_rows(choices)
        edition = self.edition(self._tracked(x), tile_rows)
        wish = Wish(self.weight.tag, passes.in_backward(), edition, ROW_DTYPES.index(x.dtype))
        counts = self.weight.placement.gatherer.share_counts(self.weight, wish, own_counts)
        places, results = self._run_rounds(x, order, choices, plan_rounds(self.share, counts, tile_rows))
        return results.new_zeros(len(chosen), self.width).index_put_((places,), results)

    def _tile_rows(self, choices: int) -> int | None:
        log, peers = current_log(), self.weight.placement.gatherer.peers
        # A rank that only serves the others is in no block, and could not know their tiles.
        if log is None or log.config is None or (peers is not None and peers.is_serving):
            return None
        tokens = log.config.tile_size(self.weight.device.type != "cpu", self.share.experts)
        return tokens and tokens * choices

    def _tracked(self, x: Tensor) -> tuple[bool, ...]:
        """What needs a gradient, which decides the exchanges of backward."""
        if not torch.is_grad_enabled():
            return ()
        return x.requires_grad, *(parameter.requires_grad for parameter in self.module.parameters())

    def _run_rounds(
        self, x: Tensor, order: Tensor, choices: int, rounds: list[Round]
    ) -> tuple[Tensor, Tensor]:
        """The places in `chosen` of the rows that have an expert, and their results."""
        trips = [_Trip(self, one, x.dtype) for one in rounds]
        try:
            if len(trips) == 1:
                return order, trips[0].run(x, order // choices)
            by_round = [order[_upload(one.places_sent(), x.device)] for one in rounds]
            # Each is a checkpoint, so backward too holds one round's activations at a time.
            results = [
                checkpoint(trip.run, x, places // choices, use_reentrant=False)
                for trip, places in zip(trips, by_round, strict=True)
            ]
            return torch.cat(by_round), torch.cat(results)
        except DistributedError:
            raise
        except Exception:
            self._abandon(trips)
            raise

    def _abandon(self, trips: list["_Trip"]) -> None:
        """The other ranks are waiting in these exchanges, and can hear of the failure only after them."""
        with suppress(RuntimeError):
            for trip in trips:
                trip.end_with_nan()
        self.weight.placement.gatherer.tell_failure(self.weight.placement)


def _sort(chosen: Tensor, experts: int) -> tuple[Tensor, list[int]]:
    """The rows that have an expert, sorted by it, and how many each has. This is the one wait for a GPU."""
    rising, order = chosen.sort(stable=True)
    bounds = Groups.of_sorted(rising, experts).offsets.tolist()
    return order[bounds[0] : bounds[-1]], [stop - start for start, stop in itertools.pairwise(bounds)]


def _upload(indices: Tensor, device: torch.device) -> Tensor:
    return indices if device.type == "cpu" else indices.pin_memory().to(device, non_blocking=True)


class _Trip:
    """One round on this rank."""

    def __init__(self, experts: OwnExperts, plan: Round, dtype: torch.dtype) -> None:
        self.experts, self.plan, self.dtype = experts, plan, dtype
        self.modes = Modes(experts.module.modules())
        self.exchanges = 0

    def run(self, x: Tensor, picked: Tensor) -> Tensor:
        experts, device = self.experts, x.device
        order = _upload(self.plan.order, device)
        groups = Groups.of_counts(self.plan.by_expert, device)
        rows = apply_node(_Send, x[picked], self, True)[order]
        numbers = torch.searchsorted(groups.offsets[1:], torch.arange(len(rows), device=device), right=True)
        with self.modes.restored(), self._autocast():
            results = experts.compute(rows, numbers + experts.share.own.start, groups).to(self.dtype)
        return apply_node(_Send, torch.empty_like(results).index_put_((order,), results), self, False)

    def _autocast(self) -> AbstractContextManager[object]:
        """It follows the rows, since a rank that only serves others is outside their autocast."""
        weight = self.experts.weight
        casts = self.dtype not in (weight.dtype, torch.float32)
        return torch.autocast(weight.device.type, self.dtype if casts else None, casts)

    def send(self, rows: Tensor, to_owners: bool) -> Tensor:
        sent, received = self.plan.sent, self.plan.received
        if not to_owners:
            sent, received = received, sent
        arrived, weight = rows.new_empty(sum(received), rows.shape[1]), self.experts.weight
        rows = rows.contiguous()
        with weight.placement.gatherer.in_contact(f"an exchange of tokens for {weight.name}"):
            dist.all_to_all_single(arrived, rows, received, sent, group=self.experts.share.groups.owners)
        self.exchanges += 1
        return arrived

    def end_with_nan(self) -> None:
        """Make the exchanges that are left, with values that no rank can take for a result."""
        weight = self.experts.weight
        shapes = (sum(self.plan.sent), weight.width), (sum(self.plan.received), self.experts.width)
        for number in range(self.exchanges, 2):
            self.send(
                torch.full(shapes[number], torch.nan, dtype=self.dtype, device=weight.device), number == 0
            )

    def begin_backward(self) -> None:
        weight = self.experts.weight
        wish = Wish(weight.tag, True, digest("gradients"), ROW_DTYPES.index(self.dtype))
        weight.placement.gatherer.share_counts(weight, wish, [])


class _Send(torch.autograd.Function):
    """A rank with no rows has this node too, so it joins the exchanges of backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip, to_owners: bool) -> Tensor:
        ctx.trip, ctx.to_owners = trip, to_owners
        return trip.send(rows, to_owners)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.to_owners:
            ctx.trip.begin_backward()
        return ctx.trip.send(grad, not ctx.to_owners), None, None
