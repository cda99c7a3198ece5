"""The ranks that share a base, telling each other which weight they want next."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist

from optlinear.errors import DistributedError

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight
    from optlinear.weight.gather import Gatherer


class Use(NamedTuple):
    """A request for a weight.

    Attributes:
        in_backward: Whether autograd is running, as in recomputation.
        is_in_pass: Whether it is a step of a pass, after which the next weight can be fetched ahead.
    """

    tag: int
    in_backward: bool
    for_gradient: bool
    is_in_pass: bool


class _Word(NamedTuple):
    """What one rank says in an exchange."""

    use: Use
    edition: int
    has_waited: bool
    is_serving: bool


_NOTHING = Use(0, False, False, False)


class Peers:
    """One group of ranks, for all the models that they share. `group` is a CPU group of its own."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        # A weight and its copies have one tag.
        self._weights: dict[int, WeakSet[FrozenWeight]] = defaultdict(WeakSet)
        self._process, self._is_serving = os.getpid(), False
        self._served: set[Gatherer] = set()

    def register(self, weight: "FrozenWeight") -> None:
        self._weights[weight.tag].add(weight)

    def ask(self, weight: "FrozenWeight", use: Use, has_waited: bool) -> None:
        """Returns when the ranks are to gather this weight. Raises if they cannot agree."""
        self._take_turns(_Word(use, weight.edition, has_waited, self._is_serving), f"gather {weight.name}")

    @contextmanager
    def serving(self) -> Iterator[None]:
        """In this block each rank goes its own way, and gives its shards to the others until all are done."""
        if self._is_serving:
            yield
            return
        self._is_serving = True
        try:
            yield
            self._take_turns(_Word(_NOTHING, 0, False, True), "the end of generate")
        finally:
            self._is_serving = False
            while self._served:
                # Where a weight has copies, the ranks may have learned the order from different ones.
                self._served.pop().forget()

    def _take_turns(self, own: _Word, occasion: str) -> None:
        while True:
            words = self._exchange(own, occasion)
            first = next((word for word in words if word.use != _NOTHING), own)
            self._check(words, first)
            if len(set(words)) == 1:
                return
            weight = next((w for w in self._weights[first.use.tag] if w.edition == first.edition), None)
            if weight is None:
                raise changed_apart(self._name(first.use))
            self._served.add(weight.placement.gatherer)
            if own == first:
                return
            weight.placement.gatherer.serve(weight, first.use)

    def _exchange(self, own: _Word, occasion: str) -> list[_Word]:
        if os.getpid() != self._process:
            raise DistributedError(
                "A forked process cannot run a sharded model: the other ranks know only its parent. Run it "
                "in the process that loaded it."
            )
        said = torch.tensor([*own.use, *own[1:]], device="cpu")
        heard = said.new_empty(self.group.size() * len(said))
        try:
            dist.all_gather_single(heard, said, group=self.group)
        except RuntimeError as error:
            raise DistributedError(
                f"The other ranks did not come to {occasion}. With a sharded base every rank must run each "
                f"forward, backward, generate and full_weight(). Cause: {error}"
            ) from error
        return [_Word(Use(*row[:4]), *row[4:]) for row in heard.view(-1, len(said)).tolist()]

    def _check(self, words: list[_Word], first: _Word) -> None:
        if any(word.has_waited for word in words):
            raise DistributedError(
                f"Two threads ran a sharded model at once, and met at {self._name(first.use)}. Ranks must "
                "call its layers in one order, so let the threads take turns, or batch their inputs."
            )
        if all(word.is_serving for word in words) or len(set(words)) == 1:
            return
        if len({word._replace(edition=0) for word in words}) == 1:
            raise changed_apart(self._name(first.use))
        members = dist.get_process_group_ranks(self.group)
        wishes = "; ".join(
            f"rank {rank} {self._wish(word)}" for rank, word in zip(members, words, strict=True)
        )
        raise DistributedError(
            f"Ranks disagree on which layer comes next: {wishes}. With a sharded base every rank must call "
            "the same layers in the same order, from one thread."
        )

    def _wish(self, word: _Word) -> str:
        phase = "generate" if word.is_serving else "backward" if word.use.in_backward else "forward"
        return "has finished generate" if word.use == _NOTHING else f"wants {self._name(word.use)} ({phase})"

    def _name(self, use: Use) -> str:
        return next((weight.name for weight in self._weights[use.tag]), "a layer of another model")


def changed_apart(name: str) -> DistributedError:
    return DistributedError(
        f"{name} was not changed alike on all ranks, so its shards are parts of different weights. Call "
        "merge_adapters, unmerge_adapters and load_state_dict on every rank, with the same values."
    )
