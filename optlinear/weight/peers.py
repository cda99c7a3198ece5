"""How the ranks that share a base agree on which weights to gather next, or which experts to run."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.errors import DistributedError
from optlinear.formats import FLOAT_DTYPES
from optlinear.interop.torch_versions import all_gather_single
from optlinear.weight.digests import digest
from optlinear.weight.passes import in_backward

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

Weights = list["FrozenWeight"]
# The dtypes of rows that are sent to experts, by their numbers in a wish. None is for a gather.
ROW_DTYPES = (None, *FLOAT_DTYPES)


class Wish(NamedTuple):
    """What a rank needs next: a weight's shards or, with a `dtype`, the experts that have that weight."""

    tag: int = 0
    in_backward: bool = False
    edition: int = 0
    dtype: int = 0


class Offer(NamedTuple):
    """What a rank could fetch for a wish: the buckets to come if it knows them, one bucket, or one weight."""

    order: list[Weights]
    bucket: Weights
    alone: Weights


class Agreement(NamedTuple):
    """The buckets to gather now, whether all ranks said `is_last`, and each one's rows for each expert."""

    buckets: list[Weights]
    is_last: bool
    counts: Tensor


class Helper(NamedTuple):
    """How this rank meets another's wish. `offer` gives None if it lacks what is wanted."""

    offer: Callable[[Wish], Offer | None]
    serve: Callable[[Wish, Agreement], None]


class _Word(NamedTuple):
    """The message that one rank sends to the others in an exchange.

    Attributes:
        order, bucket: Digests of its offer.
        history: A digest of the weights that it has used since the last exchange.
        is_last: No backward will follow this pass.
    """

    wish: Wish
    order: int
    bucket: int
    history: int
    is_last: bool
    has_waited: bool
    is_serving: bool


_NOTHING, _FAILED = Wish(), Wish(tag=-1)
_NO_OFFER = Offer([], [], [])
_WORD_LENGTH = len(Wish.__annotations__) + len(_Word.__annotations__) - 1


def _digest(buckets: Sequence[Weights]) -> int:
    return digest([[(weight.tag, weight.edition) for weight in bucket] for bucket in buckets])


class Peers:
    """One group of ranks. Weights are sent over `data_group`, and messages over the CPU group `group`.

    Attributes:
        is_serving: In `generate`, where ranks take turns if they want different weights.
        most_experts: How many counts of rows a message has room for.
        know_of_failure: All ranks know that this pass has failed, or will from their next exchange.
    """

    def __init__(self, data_group: "dist.ProcessGroup", group: "dist.ProcessGroup") -> None:
        self.data_group, self.group = data_group, group
        self.is_serving = self.know_of_failure = False
        self.exchanges = self.most_experts = 0
        self._telling: object = None
        # A weight and its copies have one tag.
        self._weights: dict[int, WeakSet[FrozenWeight]] = defaultdict(WeakSet)
        self._history: list[Wish] = []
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
            self._history.append(Wish(weight.tag, in_backward()))

    def find(self, wish: Wish) -> "FrozenWeight | None":
        return next((w for w in self._weights[wish.tag] if w.edition == wish.edition), None)

    def agree(
        self, wish: Wish, offer: Offer, is_last: bool, helper: Helper, counts: Sequence[int] = ()
    ) -> Agreement:
        """Return once all ranks are ready for this wish. In `generate` those of others may come first."""
        while True:
            words, heard = self._exchange(wish, offer, is_last, counts)
            if len({word.wish for word in words}) == 1:
                return _agreement(offer, words, heard)
            first = next(word.wish for word in words if word.wish != _NOTHING)
            own = offer if wish == first else helper.offer(first)
            # A rank that lacks what is wanted reports it by asking for the edition -1.
            said = first._replace(edition=-1) if own is None else first
            words, heard = self._exchange(said, own or _NO_OFFER, False, counts if wish == first else ())
            if own is None or any(word.wish != first for word in words):
                raise self._unlike(first)
            if wish == first:
                return _agreement(offer, words, heard)
            helper.serve(first, _agreement(own, words, heard))

    def finish(self, helper: Helper) -> None:
        """Return once no rank needs another weight. Outside `generate`, a rank that does is an error."""
        self.agree(_NOTHING, _NO_OFFER, False, helper)

    def absent(self, occasion: str, cause: Exception) -> DistributedError:
        self._note_failure()
        return DistributedError(
            f"The other ranks did not take part in {occasion}. With a sharded base every rank must run each "
            f"forward, backward, generate and full_weight(). Cause: {cause}"
        )

    def tell_failure(self) -> None:
        """Answer the others' next message with the news. This does not wait, as they may never send it."""
        self._note_failure()
        said, heard = self._message([*_FAILED, *[0] * (_WORD_LENGTH - len(_FAILED))], ())
        self._telling = all_gather_single(heard, said, self.group, async_op=True), said, heard

    def _note_failure(self) -> None:
        # Each rank has come its own way since the last exchange.
        self.know_of_failure, self._history = True, []

    def _message(self, word: Sequence[int], counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """What this rank says, and room for what all say. It has one length, whatever each rank is doing."""
        said = torch.tensor([*word, *counts, *[0] * (self.most_experts - len(counts))], device="cpu")
        return said, said.new_empty(self.group.size() * len(said))

    def _exchange(
        self, wish: Wish, offer: Offer, is_last: bool, counts: Sequence[int]
    ) -> tuple[list[_Word], Tensor]:
        history, self._history = self._history, []
        digests = _digest(offer.order), _digest([offer.bucket]), digest(history)
        said, heard = self._message([*wish, *digests, is_last, self._has_waited, self.is_serving], counts)
        self.exchanges, self._has_waited = self.exchanges + 1, False
        try:
            all_gather_single(heard, said, self.group)
        except RuntimeError as error:
            occasion = "the end of the pass" if wish == _NOTHING else f"the use of {self._name(wish)}"
            raise self.absent(occasion, error) from error
        by_rank, length = heard.view(-1, len(said)), len(wish)
        words = [_Word(Wish(*row[:length]), *row[length:]) for row in by_rank[:, :_WORD_LENGTH].tolist()]
        try:
            self._check(words, history)
        except DistributedError:
            self._note_failure()
            raise
        return words, by_rank[:, _WORD_LENGTH:]

    def _unlike(self, wish: Wish) -> DistributedError:
        self._note_failure()
        if not wish.dtype:
            return changed_apart(self._name(wish))
        return DistributedError(
            f"Ranks run the experts of {self._name(wish)} in different ways. With expert_parallel=True a "
            "rank computes other ranks' tokens, so all need the same active and merged adapters, train or "
            "eval mode, need for gradients, tile size and dtype."
        )

    def _check(self, words: list[_Word], history: list[Wish]) -> None:
        members = dist.get_process_group_ranks(self.group)
        if failed := [rank for rank, word in zip(members, words, strict=True) if word.wish == _FAILED]:
            raise DistributedError(
                f"This pass has failed on rank {failed[0]}. Its own error gives the cause."
            )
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
            raise self._unlike(wishes[0])
        ranks = zip(members, wishes, serving, strict=True)
        told = "; ".join(f"rank {rank} {self._describe(wish, serves)}" for rank, wish, serves in ranks)
        raise DistributedError(
            f"Ranks disagree on which layer comes next: {told}. With a sharded base every rank must call "
            "the same layers in the same order, from one thread."
        )

    def _describe(self, wish: Wish, is_serving: bool) -> str:
        phase = "generate" if is_serving else "backward" if wish.in_backward else "forward"
        return f"has finished {phase}" if wish == _NOTHING else f"wants {self._name(wish)} ({phase})"

    def _name(self, wish: Wish) -> str:
        return next((weight.name for weight in self._weights[wish.tag]), "a layer of another model")


def _agreement(offer: Offer, words: list[_Word], counts: Tensor) -> Agreement:
    """With the longest plan that all ranks have offered alike.

    Offers differ if a rank holds other copies of a model.
    """
    if offer.order and len({word.order for word in words}) == 1:
        buckets = offer.order
    else:
        bucket = offer.bucket if len({word.bucket for word in words}) == 1 else offer.alone
        buckets = [bucket] if bucket else []
    return Agreement(buckets, all(word.is_last for word in words), counts)


def changed_apart(name: str) -> DistributedError:
    return DistributedError(
        f"{name} was not changed alike on all ranks, so its shards are parts of different weights. Call "
        "merge_adapters, unmerge_adapters and load_state_dict on every rank, with the same values."
    )
