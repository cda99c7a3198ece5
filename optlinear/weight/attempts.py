"""Keeping each attempt at a job to a part of the key-value store that no earlier attempt has written to.

torchrun's store outlives the processes that it restarts. Its count of restarts cannot name that part, since
each machine counts for itself, and not at all when another machine joins.
"""

import json

import torch.distributed as dist

_TICKETS, _ANSWER = "optlinear/tickets", "optlinear/answer"


class Attempt:
    """One rank's side of agreeing on that part, which is named after rank 0's ticket.

    Each rank draws a ticket from a counter in the store. Rank 0 keeps answering with its own and with the
    highest one drawn. An answer that covers a rank's ticket was written after it was drawn, so is not stale.

    Attributes:
        store: The attempt's own part. Until `is_agreed`, it may still be the whole.
    """

    def __init__(self, shared: "dist.Store", rank: int, world_size: int) -> None:
        self.store, self.is_agreed = shared, False
        self._shared, self._rank, self._world_size = shared, rank, world_size
        self._ticket = shared.add(_TICKETS, 1)
        if rank == 0:
            self._enter(self._ticket)

    def poll(self) -> bool:
        """Take the next step, without waiting. Returns whether all ranks have agreed."""
        if self._rank == 0:
            self._shared.set(_ANSWER, json.dumps([self._ticket, self._shared.add(_TICKETS, 0)]))
        elif not self._has_entered() and self._shared.check([_ANSWER]):
            name, highest = json.loads(self._shared.get(_ANSWER))
            if highest >= self._ticket:
                self._enter(name)
        keys = [f"entered/{rank}" for rank in range(self._world_size)]
        self.is_agreed = self._has_entered() and self.store.check(keys)
        return self.is_agreed

    def absent(self) -> list[int]:
        """The ranks that are known not to have come. Without rank 0, nothing is known of the others."""
        if not self._has_entered():
            return [0]
        return [rank for rank in range(self._world_size) if not self.store.check([f"entered/{rank}"])]

    def _has_entered(self) -> bool:
        return self.store is not self._shared

    def _enter(self, name: int) -> None:
        self.store = dist.PrefixStore(f"optlinear/{name}", self._shared)
        self.store.set(f"entered/{self._rank}", "")
