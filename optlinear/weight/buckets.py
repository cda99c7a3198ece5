"""Which weights are fetched together, and which are held together."""

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

BUCKET_BYTES = 256 << 20
# A transformer's block is less than five of its largest weight. A larger one may be most of the model.
_WEIGHTS_HELD = 5


def _runs(indices: Iterable[int], sizes: Sequence[int], limit: int) -> list[list[int]]:
    runs: list[list[int]] = []
    room = -1
    for index in indices:
        if sizes[index] > room:
            runs.append([])
            room = limit
        runs[-1].append(index)
        room -= sizes[index]
    return runs


def partition(sizes: Sequence[int]) -> list[list[list[int]]]:
    """For the sizes of a block's weights: its spans, each a list of buckets, each a list of indices.

    A bucket is fetched at once. It has at most `BUCKET_BYTES`, or else one weight. A span's buckets are held
    until a weight outside it is needed. Nearly always the whole block is one span.
    """
    spans = _runs(range(len(sizes)), sizes, max(BUCKET_BYTES, _WEIGHTS_HELD * max(sizes, default=0)))
    return [_runs(span, sizes, BUCKET_BYTES) for span in spans]


class Bucket:
    """Weights that are fetched together. A copy starts empty, and the copied weights add themselves to it."""

    def __init__(self, span: int) -> None:
        self.span = span
        self._members: list[weakref.ref[FrozenWeight]] = []

    def add(self, weight: "FrozenWeight") -> None:
        weight.bucket = self
        self._members.append(weakref.ref(weight))

    def fetched_with(self, weight: "FrozenWeight") -> list["FrozenWeight"]:
        alive = (member() for member in self._members)
        return [other for other in alive if other is not None and other.device == weight.device]

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Bucket, (self.span,)


def assign_buckets(block: Sequence["FrozenWeight"]) -> None:
    for span in partition([weight.gather_bytes for weight in block]):
        for indices in span:
            bucket = Bucket(block[span[0][0]].tag)
            for index in indices:
                bucket.add(block[index])
