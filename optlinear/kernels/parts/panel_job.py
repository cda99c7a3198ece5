"""The job of `triton_panel.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import GpuTile, Grid, Job
from optlinear.kernels.low_rank_jobs import ceil_div
from optlinear.kernels.packed_jobs import DECODE_TILES, Coded
from optlinear.kernels.parts import triton_panel
from optlinear.kernels.parts.specs import LoRATerm
from optlinear.kernels.self_checks import sample_like

# The most matrices, and the most terms, that one launch takes.
SLOTS = 3
# What one program casts of each term.
_A_VALUES, _B_ROWS = 512, 32
# The kernel's arguments for a half that is left out.
_NO_MATRICES = None, None, None, 0, 0, 0, None, None, 0, 0, None, None
_NO_FACTORS = None, None, 0, *(None, None, 0, 0) * SLOTS
# The ranks and rows of a trial's terms, their width, and the rows of its matrices.
_TRIAL_TERMS = (3, 41), (17, 5), (2, 9)
_TRIAL_WIDTH = 45
_TRIAL_ROWS = 5, 3, 11


class Factors:
    """Room for some terms' factors in the dtype of `like`. They have values once `is_cast`.

    Attributes:
        a: The As one under the other, `[all ranks, width]`.
        b: The Bs along a diagonal, with zeros around them, `[all rows, all ranks]`.
    """

    def __init__(self, terms: Sequence[LoRATerm], like: Tensor) -> None:
        self.sources = [(term.a.contiguous(), term.b.contiguous()) for term in terms]
        ranks = sum(term.a.shape[0] for term in terms)
        self.a = like.new_empty(ranks, terms[0].a.shape[1])
        self.b = like.new_empty(sum(term.b.shape[0] for term in terms), ranks)
        self.is_cast = False

    def by_torch(self) -> tuple[Tensor, Tensor]:
        """What `a` and `b` are to hold."""
        every_a, every_b = zip(*self.sources, strict=True)
        return torch.cat(every_a).to(self.a.dtype), torch.block_diag(*every_b).to(self.b.dtype)


class PanelJob(Job):
    """Decodes `matrices` of one format into `panel`, and casts `factors`. It may have either alone."""

    name, kernel, tuned_by = "panel", triton_panel.panel_kernel, ("rows", "runs", "row_units")

    def __init__(self, matrices: Sequence[Coded], panel: Tensor | None, factors: Factors | None) -> None:
        self.matrices, self.panel, self.factors = matrices, panel, factors
        self.rows = self.runs = self.cast_programs = 0
        self.values, self.variant = _NO_MATRICES, ()
        if panel is not None:
            self._add_matrices(panel)
        if factors is None:
            self.values += _NO_FACTORS
        else:
            self._add_factors(factors)
        self.values += _A_VALUES, _B_ROWS

    def _add_matrices(self, panel: Tensor) -> None:
        first, count = self.matrices[0], len(self.matrices)
        self.out, self.weights, self.rows, self.runs = panel, panel.numel(), panel.shape[0], first.runs
        # An empty slot has a real address and no rows, so that one compiled kernel serves any number.
        second, third = self.matrices[min(1, count - 1)], self.matrices[-1]
        third_row = self.rows - third.rows if count == SLOTS else self.rows
        others = second.packed, third.packed, first.rows, third_row
        self.values = *first.values(self.rows), *others, panel, first.coding
        self.variant = first.coding, panel.dtype

    def _add_factors(self, factors: Factors) -> None:
        if self.panel is None:
            self.out = factors.a
        self.values += factors.a, factors.b, factors.a.shape[1]
        for a, b in factors.sources:
            self.values += a, b, a.shape[0], b.shape[0]
            programs = max(ceil_div(a.numel(), _A_VALUES), ceil_div(b.shape[0], _B_ROWS))
            self.cast_programs = max(self.cast_programs, programs)
        self.values += (a, b, 0, 0) * (SLOTS - len(factors.sources))
        self.variant += a.dtype, factors.a.dtype

    def tiles(self, gpu: Gpu) -> Sequence[GpuTile]:
        return DECODE_TILES if self.matrices else DECODE_TILES[:1]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.rows, sizes[0]) * ceil_div(self.runs, sizes[1]) + self.cast_programs, 1, 1

    def trial(self) -> "PanelJob":
        matrices, panel, factors = [], None, None
        if self.panel is not None:
            whole = self.matrices[0].trial(sum(_TRIAL_ROWS))
            matrices = [whole._replace(packed=rows.clone()) for rows in whole.packed.split(_TRIAL_ROWS)]
            panel = self.panel.new_empty(whole.rows, whole.width)
        if self.factors is not None:
            like = self.factors.sources[0][0]
            terms = [
                LoRATerm(sample_like(like, rank, _TRIAL_WIDTH), sample_like(like, rows, rank), 1.0)
                for rank, rows in _TRIAL_TERMS
            ]
            factors = Factors(terms, self.factors.a)
            factors.a.fill_(torch.nan)
            factors.b.fill_(torch.nan)
        return PanelJob(matrices, panel, factors)

    def is_right(self) -> bool:
        pairs = []
        if self.panel is not None:
            decoded = [matrix.decoded(self.panel.dtype) for matrix in self.matrices]
            pairs.append((self.panel, torch.cat(decoded)))
        if self.factors is not None:
            pairs += zip((self.factors.a, self.factors.b), self.factors.by_torch(), strict=True)
        return all(torch.equal(found.cpu(), expected.cpu()) for found, expected in pairs)
