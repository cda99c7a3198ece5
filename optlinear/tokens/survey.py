"""Telling the trained rows of a table from the others, in chunks.

Tokens that pretraining never saw all get the same gradient, so their rows end up zero or almost parallel.
A low norm is no sign: common names have one too.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import StateError
from optlinear.layers.packed_table import readable
from optlinear.tokens.embeddings import Table

EPS = 1e-16
COSINE = 0.98
LOOKALIKES = 3

_CHUNK_VALUES = 1 << 18
_BLOCK = 1024
_SKETCH_WIDTH, _SKETCH_BLOCK, _SKETCH_COSINE, _HASH_BITS = 64, 128, 0.95, 16
_AT_MEAN = 0.02  # Of a typical row's distance from the mean; bf16 rounding is a tenth of this.


def chunks(values: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The table as fp32, a megabyte at a time."""
    step = max(1, _CHUNK_VALUES // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        yield slice(start, start + step), values[start : start + step].float()


def mean_of_rows(values: Tensor, keep: Tensor | None = None) -> Tensor:
    """The fp32 mean of the rows under the mask `keep`, or of all."""
    total = torch.zeros(values.shape[1], dtype=torch.float64, device="cpu")
    for span, chunk in chunks(values):
        total += (chunk if keep is None else chunk[keep[span]]).sum(0).cpu()
    return (total / (len(values) if keep is None else int(keep.sum()))).float().to(values.device)


class Survey:
    """The state of one table's rows. If the table is partitioned, every rank must make one."""

    def __init__(self, table: Table, eps: float = EPS) -> None:
        self.table = table
        self.values = readable(table.weight)
        peaks = torch.cat([chunk.abs().amax(1) for _, chunk in chunks(self.values)])
        self._live = (peaks > eps) & peaks.isfinite()
        self._eps = eps

    @cached_property
    def zero(self) -> set[int]:
        return set((~self._live).nonzero().flatten().tolist())

    @cached_property
    def mean(self) -> Tensor:
        """The mean of the trained rows: those that are neither zero nor almost parallel to several others."""
        trained = self._live.clone()
        trained[self._crowded(self._live.nonzero().flatten())] = False
        if not trained.any():
            raise StateError(
                f"All {len(trained)} rows of the table are zero (at most eps={self._eps:g}) or alike, so "
                "there is no trained mean. Check that the model's weights were loaded."
            )
        return mean_of_rows(self.values, trained)

    def untrained(self, candidates: Iterable[int], first_spare: int) -> set[int]:
        """The ids of all zero rows, and of the candidates whose rows are almost parallel to several others.

        Rows from `first_spare` on belong to no token, and count as lookalikes.
        """
        candidates = set(candidates)
        crowded = self._crowded(self._index(candidates.union(range(first_spare, len(self.values)))))
        alike = candidates.intersection(crowded.tolist())
        return self.zero | (alike - self.at_mean(alike))

    def at_mean(self, candidates: Iterable[int]) -> set[int]:
        """The candidates that a repair or a resize set to the mean, and that have not moved since."""
        ids = self._index(candidates)
        if not len(ids):
            return set()
        sample = self.values[:: max(1, len(self.values) // _BLOCK)].float()
        typical = (sample - self._centre).norm(dim=1).nanmedian()
        found: set[int] = set()
        for block in ids.split(_BLOCK):
            rows = self.values[block].float()
            distance = (rows - self._centre).norm(dim=1)
            # The trained mean takes a search of the whole table, and lies near the centre.
            if (distance < typical / 2).any():
                distance = distance.minimum((rows - self.mean).norm(dim=1))
                found.update(block[distance <= _AT_MEAN * typical].tolist())
        return found

    @cached_property
    def _centre(self) -> Tensor:
        return mean_of_rows(self.values, self._live)

    def _index(self, ids: Iterable[int]) -> Tensor:
        usable = sorted(i for i in ids if i < len(self.values) and i not in self.zero)
        return torch.tensor(usable, dtype=torch.long, device=self.values.device)

    def _directions(self, ids: Tensor) -> Tensor:
        return F.normalize(self.values[ids].float() - self._centre, dim=1)

    def _crowded(self, ids: Tensor) -> Tensor:
        """Those of `ids` whose mean-centred cosine exceeds COSINE with LOOKALIKES others of them."""
        if len(ids) <= LOOKALIKES:
            return ids[:0]
        if len(ids) <= _BLOCK:
            return ids[_neighbours(self._directions(ids), COSINE) >= LOOKALIKES]
        ids, sketch = self._suspects(ids)
        counts = [_neighbours(self._directions(block), COSINE) for block in ids.split(_BLOCK)]
        crowded = torch.cat(counts) >= LOOKALIKES
        # The few that remain may have their lookalikes in another block. The sketch says where.
        for part in (~crowded).nonzero().flatten().split(_SKETCH_WIDTH) if len(counts) > 1 else ():
            nearest = (sketch[part] @ sketch.T).topk(2 * LOOKALIKES + 1).indices
            others = self._directions(ids[nearest].flatten()).unflatten(0, nearest.shape)
            cosines = (others * self._directions(ids[part])[:, None]).sum(2)
            crowded[part] = ((cosines > COSINE) & (nearest != part[:, None])).sum(1) >= LOOKALIKES
        return ids[crowded]

    def _suspects(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that may have a lookalike, with similar ones side by side, and a short sketch of each.

        A random projection keeps angles, so sorting by its signs brings parallel rows together, and
        only rows that are near in that order need comparing.
        """
        generator = torch.Generator().manual_seed(0)
        shape = (self.values.shape[1], _SKETCH_WIDTH)
        projection = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(ids.device)
        step = max(1, _CHUNK_VALUES // shape[0])
        sketch = F.normalize(torch.cat([self._directions(part) @ projection for part in ids.split(step)]))
        powers = 2 ** torch.arange(_HASH_BITS, device=ids.device)
        suspect = torch.zeros_like(ids, dtype=torch.bool)
        for signs in (sketch > 0).split(_HASH_BITS, dim=1):
            order = (signs * powers).sum(1).argsort(stable=True)
            for block in order.split(_SKETCH_BLOCK):
                suspect[block] |= _neighbours(sketch[block], _SKETCH_COSINE) > 0
        order = order[suspect[order]]
        return ids[order], sketch[order]


def _neighbours(directions: Tensor, cosine: float) -> Tensor:
    return (directions @ directions.T > cosine).fill_diagonal_(False).sum(1)
