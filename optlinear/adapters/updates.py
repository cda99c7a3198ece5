"""What merging an adapter does to the rows of its weight."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optlinear.weight.frozen import row_chunks

# Runs of a weight's rows, each with the number of its first row.
Chunks = Iterable[tuple[int, Tensor]]


class RowUpdate:
    """A change to a weight, made on a few fp32 rows at a time. Fused experts are stacked along the rows."""

    def apply(self, rows: Tensor, start: int) -> Tensor:
        """The new values of `rows`, which begin at row `start` and must not be written to."""
        raise NotImplementedError

    def revert(self, rows: Tensor, start: int) -> Tensor:
        """Estimate the rows as they were before `apply`.

        It need not be exact: merging stores each value that this gets wrong, and unmerging restores those.
        """
        return rows


@dataclass
class LowRank(RowUpdate):
    """Adds `left [out, r] @ right [r, in]`, with one fp32 pair for each expert."""

    factors: Sequence[tuple[Tensor, Tensor]]

    def apply(self, rows: Tensor, start: int) -> Tensor:
        return rows + self._delta(start, start + len(rows)).to(rows.device)

    def revert(self, rows: Tensor, start: int) -> Tensor:
        return rows - self._delta(start, start + len(rows)).to(rows.device)

    def _delta(self, start: int, stop: int) -> Tensor:
        first = self.factors[0][0]
        height, parts = len(first), []
        with torch.autocast(first.device.type, enabled=False):
            for expert in range(start // height, (stop - 1) // height + 1):
                left, right = self.factors[expert]
                parts.append(left[max(0, start - expert * height) : stop - expert * height] @ right)
        return torch.cat(parts)


def chunks_of(matrix: Tensor) -> Chunks:
    return ((start, matrix[start:stop]) for start, stop in row_chunks(range(len(matrix)), matrix.shape[1]))


def apply_all(updates: Iterable[RowUpdate], rows: Tensor, start: int) -> Tensor:
    """`rows` after each update in turn, rounded once to their own dtype."""
    total = rows.float()
    for update in updates:
        total = update.apply(total, start)
    return total.to(rows.dtype)
