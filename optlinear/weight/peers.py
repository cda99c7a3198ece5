"""How the ranks that share a base agree on which weights to gather next."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist

from optlinear.errors import DistributedError
from optlinear.interop.torch_versions import all_gather_single
from optlinear.weight.digests import digest
from optlinear.weight.passes import in_backward

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

Weights = list["FrozenWeight"]


class Offer(NamedTuple):
    """What a rank could fetch with a weight: the whole pass's buckets if it knows them, or one bucket."""

    order: list[Weights]
    bucket: Weights


# This rank's offer for a weight that another wants, in backward or not.
Offers = Callable[["FrozenWeight", bool], Offer]
Serve = Callable[[list[Weights]], None]


class _Wish(NamedTuple):
    tag: int = 0
    in_backward: bool = False
    edition: int = 0


class _Word(NamedTuple):
    """The message that one rank sends to the others in an exchange.

    Attributes:
        order, bucket: Digests of its offer.
        history: A digest of the weights that it has used since the last exchange.
        is_last: No backward will follow this pass.
    """

    wish: _Wish
    order: int
    bucket: int
    history: int
    is_last: bool
    has_waited: bool
    is_serving: bool


_NOTHING = _Wish()


def _digest(buckets: Sequence[Weights]) -> int:
    return digest([[(weight.tag, weight.edition) for weight in bucket] for bucket in buckets])


class Peers:
    """One group of ranks. Weights are sent over `data_group`, and messages over the CPU group `group`.

    Attributes:
        is_serving: In `generate`, where ranks take turns if they want different weights.
    """

    def __init__(self, data_group: "dist.ProcessGroup", group: "dist.ProcessGroup") -> None:
        self.data_group, self.group = data_group, group
        self.is_serving, self.exchanges = False, 0
        # A weight and its copies have one tag.
        self._weights: dict[int, WeakSet[FrozenWeight]] = defaultdict(WeakSet)
        self._history: list[_Wish] = []
        self._process, self._has_waited = os.getpid(), False

    def register(self, weight: "FrozenWeight") -> None:
        self._weights[weight.tag].add(weight)

    def check_caller(self, has_waited: bool) -> None:
        self._has_waited |= has_waited
        if os.getpid() != self._process:
            raise DistributedError(
                "A forked process cannot run a sharded model: the other ranks know only its parent. Run it "
                "in the process that loaded it."
            )

    def note_use(self, weight: "FrozenWeight") -> None:
        if not self.is_serving:
            self._history.append(_Wish(weight.tag, in_backward()))

    def agree(
        self, weight: "FrozenWeight", offer: Offer, is_last: bool, offers: Offers, serve: Serve
    ) -> tuple[list[Weights], bool]:
        """The buckets that all ranks now gather, from `weight` on, and whether all said `is_last`."""
        wish = _Wish(weight.tag, in_backward(), weight.edition)
        words = self._take_turns(wish, offer, is_last, offers, serve)
        return _common(weight, offer, words), all(word.is_last for word in words)

    def finish(self, offers: Offers, serve: Serve) -> None:
        """Return once no rank needs another weight. Outside `generate`, a rank that does is an error."""
        self._take_turns(_NOTHING, Offer([], []), False, offers, serve)

    def absent(self, occasion: str, cause: Exception) -> DistributedError:
        return DistributedError(
            f"The other ranks did not take part in {occasion}. With a sharded base every rank must run each "
            f"forward, backward, generate and full_weight(). Cause: {cause}"
        )

    def _take_turns(
        self, wish: _Wish, offer: Offer, is_last: bool, offers: Offers, serve: Serve
    ) -> list[_Word]:
        while True:
            words = self._exchange(wish, offer, is_last)
            if len({word.wish for word in words}) == 1:
                return words
            first = next(word.wish for word in words if word.wish != _NOTHING)
            weight = next((w for w in self._weights[first.tag] if w.edition == first.edition), None)
            own = (
                offer
                if wish == first
                else Offer([], [])
                if weight is None
                else offers(weight, first.in_backward)
            )
            # A rank that lacks that weight reports it by asking for the edition -1.
            words = self._exchange(first if weight is not None else first._replace(edition=-1), own, False)
            if weight is None or any(word.wish != first for word in words):
                raise changed_apart(self._name(first))
            if wish == first:
                return words
            serve(_common(weight, own, words))

    def _exchange(self, wish: _Wish, offer: Offer, is_last: bool) -> list[_Word]:
        history, self._history = self._history, []
        digests = _digest(offer.order), _digest([offer.bucket]), digest(history)
        said = torch.tensor([*wish, *digests, is_last, self._has_waited, self.is_serving], device="cpu")
        heard = said.new_empty(self.group.size() * len(said))
        self.exchanges, self._has_waited = self.exchanges + 1, False
        try:
            all_gather_single(heard, said, self.group)
        except RuntimeError as error:
            occasion = "the end of the pass" if wish == _NOTHING else f"gather {self._name(wish)}"
            raise self.absent(occasion, error) from error
        words = [_Word(_Wish(*row[:3]), *row[3:]) for row in heard.view(-1, len(said)).tolist()]
        self._check(words, history)
        return words

    def _check(self, words: list[_Word], history: list[_Wish]) -> None:
        if any(word.has_waited for word in words):
            raise DistributedError(
                "Two threads ran a sharded model at once. Ranks must call its layers in one order, so let "
                "the threads take turns, or batch their inputs."
            )
        wishes, serving = [word.wish for word in words], [word.is_serving for word in words]
        if len({word.history for word in words}) > 1:
            paths: list[Any] = [None] * len(words)
            dist.all_gather_object(paths, history, group=self.group)
            steps = itertools.zip_longest(
                *([*p, w] for p, w in zip(paths, wishes, strict=True)), fillvalue=_NOTHING
            )
            wishes = list(next((step for step in steps if len({wish[:2] for wish in step}) > 1), wishes))
        elif all(serving) or (len(set(wishes)) == 1 and not any(serving)):
            return
        elif len({wish[:2] for wish in wishes}) == 1 and not any(serving):
            raise changed_apart(self._name(wishes[0]))
        ranks = zip(dist.get_process_group_ranks(self.group), wishes, serving, strict=True)
        told = "; ".join(f"rank {rank} {self._describe(wish, serves)}" for rank, wish, serves in ranks)
        raise DistributedError(
            f"Ranks disagree on which layer comes next: {told}. With a sharded base every rank must call "
            "the same layers in the same order, from one thread."
        )

    def _describe(self, wish: _Wish, is_serving: bool) -> str:
        phase = "generate" if is_serving else "backward" if wish.in_backward else "forward"
        return f"has finished {phase}" if wish == _NOTHING else f"wants {self._name(wish)} ({phase})"

    def _name(self, wish: _Wish) -> str:
        return next((weight.name for weight in self._weights[wish.tag]), "a layer of another model")


def _common(weight: "FrozenWeight", offer: Offer, words: list[_Word]) -> list[Weights]:
    """The longest plan that all ranks have offered alike.

    Offers differ if a rank holds other copies of a model.
    """
    if offer.order and len({word.order for word in words}) == 1:
        return offer.order
    return [offer.bucket if len({word.bucket for word in words}) == 1 else [weight]]


def changed_apart(name: str) -> DistributedError:
    return DistributedError(
        f"{name} was not changed alike on all ranks, so its shards are parts of different weights. Call "
        "merge_adapters, unmerge_adapters and load_state_dict on every rank, with the same values."
    )
