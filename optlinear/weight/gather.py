"""Gathering sharded or offloaded weights, one bucket ahead of their use.

A pass is expected to need the same buckets as the last pass that began with the same weight. The ranks agree
on that order once, and each then takes part in all of those gathers, whatever its own model does. So a rank
that calls other layers can neither mix up shards nor make the others hang. The next exchange reports it.

Under expert parallelism the ranks meet at each experts module too, and agree on the gathers up to the next.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optlinear.weight import forks, passes
from optlinear.weight.devices import has_own_memory
from optlinear.weight.digests import digest
from optlinear.weight.fetch import Fetch
from optlinear.weight.peers import ROW_DTYPES, Agreement, Helper, Offer, Peers, Weights, Wish

if TYPE_CHECKING:
    from optlinear.weight.expert_exchange import OwnExperts
    from optlinear.weight.frozen import FrozenWeight
    from optlinear.weight.placement import Placement


@dataclass(eq=False)
class _Pass:
    """`order` has the weight that asked for each bucket since the weight or the experts of `first_tag`."""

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
        # In `generate`, the experts that this rank runs for the others, by their tags.
        self._served: dict[int, OwnExperts] = {}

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
    def serving(self, experts: Iterable["OwnExperts"] = ()) -> Iterator[None]:
        """Inside the block ranks may run different layers.

        At its end each sends shards, and runs its `experts`, until all have finished.
        """
        peers = self.peers
        if peers is None or peers.is_serving:
            yield
            return
        peers.is_serving, self._served = True, {own.weight.tag: own for own in experts}
        peers.know_of_failure = False
        try:
            yield
            with self._turn:
                self._drain()
                peers.finish(self._helper)
        except Exception:
            for own in islice(self._served.values(), 1):
                self.tell_failure(own.weight.placement)
            raise
        finally:
            peers.is_serving, self._served = False, {}

    def meet(self) -> "torch.distributed.ProcessGroup":
        """Between two passes, check that the ranks are in step. Returns their group for small messages."""
        assert self.peers is not None
        with self._turn:
            self._drain()
            self.peers.finish(self._helper)
        return self.peers.group

    # Experts that ranks own

    def make_room_for_counts(self, weights: Iterable["FrozenWeight"]) -> None:
        """All ranks call this once they have loaded these weights."""
        if self.peers is not None:
            counts = (weight.share.experts for weight in weights if weight.share is not None)
            self.peers.most_experts = max(self.peers.most_experts, max(counts, default=0))

    def share_counts(self, weight: "FrozenWeight", wish: Wish, counts: Sequence[int]) -> Tensor:
        """Meet the other ranks at these experts. Returns each one's `counts`, as `[ranks, experts]`."""
        assert self.peers is not None
        with self._turn as has_waited:
            self.peers.check_caller(has_waited)
            self._join_pass(weight)
            self._drain()
            own = self._pass
            if own is not None:
                self._orders[own.first_tag, own.is_backward] = own.order
                own.first_tag, own.order = _stop_tag(wish), []
            offer = Offer([], [], []) if own is None else self._offer_after(wish)
            agreed = self.peers.agree(wish, offer, self._is_last(), self._helper, counts)
            if own is not None:
                own.checks_at_end = agreed.is_last
            self._fetch_ahead(agreed.buckets)
        return agreed.counts[:, : len(counts)]

    def watch_pass(self, placement: "Placement") -> None:
        """Call this as a forward pass begins. If it fails, however early, the other ranks raise too."""
        assert self.peers is not None
        self.peers.know_of_failure = False
        passes.join(lambda is_complete: None if is_complete else self.tell_failure(placement))

    def tell_failure(self, placement: "Placement") -> None:
        """Make the others raise at their next exchange. This rank waits for nothing."""
        if self.peers is not None and placement.tells_failures and not self.peers.know_of_failure:
            with self._turn, suppress(RuntimeError):
                # They make these gathers first.
                for fetch in self._queue:
                    fetch.start()
                self.peers.tell_failure()

    def _fetch_ahead(self, buckets: list[Weights]) -> None:
        self._enqueue(buckets)
        if self._queue:
            with self.in_contact():
                self._queue[0].start()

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
                    self.peers.finish(self._helper)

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
        with self.in_contact():
            self._queue[0].wait()
            fetch = self._queue.popleft()
            started = int(self._looks_ahead(fetch.weights[0]))
            for position, later in enumerate(islice(self._queue, started + 1)):
                later.start() if position < started else later.prepare()
        self.gathers, self.bytes_gathered = self.gathers + 1, self.bytes_gathered + fetch.nbytes
        return fetch

    @contextmanager
    def in_contact(self, occasion: str = "a gather") -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.peers is None or isinstance(error, torch.OutOfMemoryError):
                raise
            self._queue.clear()
            raise self.peers.absent(occasion, error) from error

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

    def _known_order(self, first_tag: int, is_backward: bool) -> list[Weights]:
        """The buckets that came after `first_tag` last time, or none if they are not known."""
        askers = [asker() for asker in self._orders.get((first_tag, is_backward), ())]
        buckets = [self._bucket(asker) for asker in askers if asker is not None]
        return buckets if len(buckets) == len(askers) else []

    def _offer(self, weight: "FrozenWeight", is_backward: bool, opens_pass: bool = True) -> Offer:
        order = self._known_order(weight.tag, is_backward) if opens_pass else []
        is_valid = order and weight.identity in (first.identity for first in order[0])
        return Offer(order if is_valid else [], self._bucket(weight), [weight])

    def _offer_after(self, wish: Wish) -> Offer:
        """For a wish for experts."""
        return Offer(self._known_order(_stop_tag(wish), wish.in_backward), [], [])

    def _is_last(self) -> bool:
        """Whether a pass must be checked at its end. One with gradients is when its backward begins."""
        return self.peers is not None and passes.is_inference() and not self.peers.is_serving

    def _agree(self, weight: "FrozenWeight") -> list[Weights]:
        """Agree with the other ranks on the buckets to fetch, starting with that of `weight`."""
        own = self._pass
        offer = Offer([], [weight], [weight])
        if own is not None:
            offer = self._offer(weight, own.is_backward, not own.order)
        if self.peers is None:
            return offer.order or [offer.bucket]
        wish = Wish(weight.tag, passes.in_backward(), weight.edition)
        agreed = self.peers.agree(wish, offer, self._is_last(), self._helper)
        if own is not None and not own.order:
            own.checks_at_end = agreed.is_last
        return agreed.buckets

    def _enqueue(self, buckets: list[Weights]) -> None:
        group = None if self.peers is None else self.peers.data_group
        self._queue.extend(Fetch(weights, group) for weights in buckets)

    # Helping the other ranks in `generate`

    @property
    def _helper(self) -> Helper:
        return Helper(self._offer_for, self._serve)

    def _offer_for(self, wish: Wish) -> Offer | None:
        assert self.peers is not None
        if wish.dtype:
            own = self._served.get(wish.tag)
            return None if own is None or own.edition() != wish.edition else self._offer_after(wish)
        weight = self.peers.find(wish)
        return None if weight is None else self._offer(weight, wish.in_backward)

    def _serve(self, wish: Wish, agreed: Agreement) -> None:
        """Take part in exchanges that only other ranks need."""
        self._fetch_ahead(agreed.buckets)
        if (dtype := ROW_DTYPES[wish.dtype]) is not None:
            own = self._served[wish.tag]
            own.serve(agreed.counts[:, : own.share.experts], dtype)
        self._drain()


def _stop_tag(wish: Wish) -> int:
    """Tells apart a module's recomputation and its backward, after which other gathers come."""
    return digest(wish.tag, wish.edition)
