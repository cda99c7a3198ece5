"""Gathering sharded or offloaded weights, one bucket ahead of their use.

A pass is expected to need the same buckets as the last pass that began with the same weight. The ranks agree
on that order once, and each then takes part in all of those gathers, whatever its own model does. So a rank
that calls other layers can neither mix up shards nor make the others hang. The next exchange reports it.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optlinear.weight import forks, passes
from optlinear.weight.devices import has_own_memory
from optlinear.weight.fetch import Fetch
from optlinear.weight.peers import Offer, Peers, Weights

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight


@dataclass(eq=False)
class _Pass:
    """`order` has the weight that asked for each bucket so far."""

    is_backward: bool
    first_tag: int
    order: list[weakref.ref["FrozenWeight"]] = field(default_factory=list)
    checks_at_end: bool = False


class Gatherer:
    """Fetches weights for all models that a group of ranks shares, or for one offloaded model.

    Only one thread can use it at a time.
    """

    def __init__(self, peers: Peers | None = None) -> None:
        self.peers = peers
        self.gathers = self.bytes_gathered = 0
        self._turn = forks.Lock()
        self._pass: _Pass | None = None
        self._orders: dict[tuple[int, bool], list[weakref.ref[FrozenWeight]]] = {}
        # Fetches that the ranks have agreed on, and that are not used yet. After a failed pass this rank must
        # still take part in them.
        self._queue: deque[Fetch] = deque()
        # The buckets of one span, by the identities of their weights.
        self._held: dict[object, Fetch] = {}
        self._used: set[object] = set()
        self._span: int | None = None
        # The thread and the weight of the open `lend`, and the rows that it gave.
        self._lent: tuple[tuple[int, int], Tensor] | None = None

    @contextmanager
    def lend(self, weight: "FrozenWeight") -> Iterator[Tensor]:
        """The whole packed weight, valid inside the block. No other weight may be asked for there."""
        borrower = threading.get_ident(), id(weight)
        with self._turn as has_waited:
            if self._lent is not None and self._lent[0] == borrower:
                yield self._lent[1]
                return
            try:
                self._lent = borrower, self._obtain(weight, has_waited)
                yield self._lent[1]
            finally:
                self._lent = None
                if self._pass is None:
                    self._release()

    def settle(self) -> None:
        """Finish and drop all fetches.

        Call this before a weight changes or moves, so that no stale copy is used.
        """
        if self._held or self._queue:
            with self._turn:
                self._release()
                self._drain()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Inside the block ranks may run different layers.

        At its end each sends shards until all have finished.
        """
        peers = self.peers
        if peers is None or peers.is_serving:
            yield
            return
        peers.is_serving = True
        try:
            yield
            with self._turn:
                self._drain()
                peers.finish(self._offer, self._serve)
        finally:
            peers.is_serving = False

    def meet(self) -> "torch.distributed.ProcessGroup":
        """Between two passes, check that the ranks are in step. Returns their group for small messages."""
        assert self.peers is not None
        with self._turn:
            self._drain()
            self.peers.finish(self._offer, self._serve)
        return self.peers.group

    # Passes

    def _join_pass(self, weight: "FrozenWeight") -> None:
        if self._pass is not None and self._pass.is_backward and not passes.in_backward():
            self._end_pass(self._pass, False)
        if self._pass is None:
            self._drain()
            new = _Pass(passes.in_backward(), weight.tag)
            self._pass = new if passes.join(partial(self._end_pass, new)) else None

    def _end_pass(self, ended: _Pass, is_complete: bool) -> None:
        with self._turn:
            if self._pass is not ended:
                return
            self._pass = None
            self._release()
            # After a failure the other ranks may be waiting elsewhere, and joining them would hide the error.
            if is_complete or self.peers is None:
                self._drain()
            if is_complete:
                self._orders[ended.first_tag, ended.is_backward] = ended.order
                if self.peers is not None and ended.checks_at_end:
                    self.peers.finish(self._offer, self._serve)

    # Fetching

    def _obtain(self, weight: "FrozenWeight", has_waited: bool) -> Tensor:
        if self.peers is not None:
            self.peers.check_caller(has_waited)
        self._join_pass(weight)
        if weight.identity not in self._held:
            span = weight.bucket.span if weight.bucket is not None and self._looks_ahead(weight) else None
            if span is None or span != self._span:
                self._release()
            if not any(weight.identity in fetch.places for fetch in self._queue):
                self._drain()
                self._enqueue(self._agree(weight))
            while weight.identity not in (fetch := self._next()).places:
                fetch.release()
            self._held |= dict.fromkeys(fetch.places, fetch)
            self._span = span
            if self._pass is not None:
                self._pass.order.append(weakref.ref(weight))
        # Only the first use counts: ranks with more tokens use a weight for more tiles.
        if self.peers is not None and weight.identity not in self._used:
            self._used.add(weight.identity)
            self.peers.note_use(weight)
        return self._held[weight.identity].rows(weight)

    def _next(self) -> Fetch:
        with self._in_contact():
            self._queue[0].wait()
            fetch = self._queue.popleft()
            started = int(self._looks_ahead(fetch.weights[0]))
            for position, later in enumerate(islice(self._queue, started + 1)):
                later.start() if position < started else later.prepare()
        self.gathers, self.bytes_gathered = self.gathers + 1, self.bytes_gathered + fetch.nbytes
        return fetch

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.peers is None or isinstance(error, torch.OutOfMemoryError):
                raise
            self._queue.clear()
            raise self.peers.absent("a gather", error) from error

    def _drain(self) -> None:
        while self._queue:
            (self._queue.popleft() if self.peers is None else self._next()).release()

    def _release(self) -> None:
        held, self._held, self._used = self._held, {}, set()
        for fetch in held.values():
            fetch.release()

    def _looks_ahead(self, weight: "FrozenWeight") -> bool:
        """Whether to fetch ahead.

        A CPU that only reads its own rows has no transfer to overlap with its work.
        """
        return self.peers is not None or has_own_memory(weight.device)

    # Agreeing

    def _bucket(self, weight: "FrozenWeight") -> Weights:
        is_shared = weight.bucket is not None and self._looks_ahead(weight)
        return weight.bucket.fetched_with(weight) if is_shared else [weight]  # type: ignore[union-attr]

    def _expected(self, first: "FrozenWeight", is_backward: bool) -> list[Weights]:
        """The buckets of a pass that begins with `first`, or none if they are not known."""
        askers = [asker() for asker in self._orders.get((first.tag, is_backward), ())]
        buckets = [self._bucket(asker) for asker in askers if asker is not None]
        is_valid = (
            buckets and len(buckets) == len(askers) and first.identity in (w.identity for w in buckets[0])
        )
        return buckets if is_valid else []

    def _offer(self, weight: "FrozenWeight", is_backward: bool, opens_pass: bool = True) -> Offer:
        return Offer(self._expected(weight, is_backward) if opens_pass else [], self._bucket(weight))

    def _agree(self, weight: "FrozenWeight") -> list[Weights]:
        """Agree with the other ranks on the buckets to fetch, starting with that of `weight`."""
        own = self._pass
        offer = Offer([], [weight]) if own is None else self._offer(weight, own.is_backward, not own.order)
        if self.peers is None:
            return offer.order or [offer.bucket]
        # A pass with gradients is checked when its backward begins.
        is_last = passes.is_inference() and not self.peers.is_serving
        buckets, all_are_last = self.peers.agree(weight, offer, is_last, self._offer, self._serve)
        if own is not None and not own.order:
            own.checks_at_end = all_are_last
        return buckets

    def _enqueue(self, buckets: list[Weights]) -> None:
        group = None if self.peers is None else self.peers.data_group
        self._queue.extend(Fetch(weights, group) for weights in buckets)

    def _serve(self, buckets: list[Weights]) -> None:
        """Take part in gathers that only other ranks need."""
        self._enqueue(buckets)
        self._drain()
