"""From the number of rows that each rank has for each expert: which of them travel in each round.

Every rank works this out from the same counts, on the host.
"""

from functools import cached_property

import torch
from torch import Tensor

from optlinear.weight.expert_shares import ExpertShare

# In one round a rank takes at most this many times the mean number of rows.
_MOST_LOAD = 2
# A mean below this counts as this. Such buffers are too small to be worth another round.
LEAST_MEAN = 1024


def most_rows(mean: int, tile_rows: int | None) -> int:
    """The most rows that a rank's experts take at once, if ranks send `mean` rows on average."""
    usual = max(mean, LEAST_MEAN)
    return _MOST_LOAD * min(usual, tile_rows or usual)


class Round:
    """One journey of rows to their experts' owners, and back.

    Attributes:
        sent, received: For each rank, how many rows this one sends it and gets from it.
        by_expert: How many each of this rank's experts gets.
    """

    def __init__(self, share: ExpertShare, counts: Tensor, firsts: Tensor) -> None:
        """`counts` is `[ranks, experts]`. `firsts` says where this rank's rows for each expert begin."""
        self._leaving, self._firsts = counts[share.index], firsts
        self._arriving = counts[:, share.own.start : share.own.stop]
        leaving = self._leaving.tolist()
        self.sent = [sum(leaving[own.start : own.stop]) for own in share.by_rank]
        self.received: list[int] = self._arriving.sum(1).tolist()
        self.by_expert: list[int] = self._arriving.sum(0).tolist()

    def places_sent(self) -> Tensor:
        """The places of the rows that leave, among all of this rank's when those are sorted by expert."""
        gaps = self._firsts - _starts(self._leaving)
        return torch.arange(sum(self.sent), device="cpu") + gaps.repeat_interleave(self._leaving)

    @cached_property
    def order(self) -> Tensor:
        """Rows arrive rank by rank. This sorts them by expert."""
        ranks, experts = self._arriving.shape
        numbers = torch.arange(experts, device="cpu").repeat(ranks)
        return numbers.repeat_interleave(self._arriving.flatten()).argsort(stable=True)


def plan_rounds(share: ExpertShare, counts: Tensor, tile_rows: int | None) -> list[Round]:
    """As few rounds as keep every rank within `most_rows`. There is one even if no rank has a row."""
    loads = [int(counts[:, own.start : own.stop].sum()) for own in share.by_rank]
    limit = most_rows(-(-sum(loads) // len(loads)), tile_rows)
    count = -(-max(loads) // limit)
    firsts = _starts(counts[share.index])
    if count <= 1:
        return [Round(share, counts, firsts)]
    rounds, done = [], torch.zeros_like(counts)
    for number in range(1, count + 1):
        parts = (
            _first_rows(counts[:, own.start : own.stop], load * number // count)
            for own, load in zip(share.by_rank, loads, strict=True)
        )
        so_far = torch.cat(list(parts), dim=1)
        rounds.append(Round(share, so_far - done, firsts + done[share.index]))
        done = so_far
    return rounds


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _first_rows(counts: Tensor, wanted: int) -> Tensor:
    """The counts of one owner's first `wanted` rows. They go by expert, so few are decoded twice."""
    in_order = counts.T.flatten()
    taken = (wanted - _starts(in_order)).clamp(min=0).minimum(in_order)
    return taken.view(counts.T.shape).T
