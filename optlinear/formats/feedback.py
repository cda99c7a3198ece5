"""Encoding with error feedback, as in GPTQ: later columns make up for the rounding of earlier ones.

For inputs `X` and an error `E = W - Q`, the outputs' squared error is the trace of `E @ H @ E.T`, with
`H = X.T @ X`. Written as `H = L.T @ D @ L`, with `L` unit lower triangular, that is a sum over the columns
of `D[k] * (E @ L[k]) ** 2`. Term `k` has only the columns up to `k`, so each in turn gets the code that makes
its own term least. The result is ordinary packed rows.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import Format
from optlinear.formats.packing import Fields, pack_bits
from optlinear.formats.reference import choose_scales, factors_for, in_groups
from optlinear.formats.tables import tables

_LONGEST_SEARCHED_GROUP = 256
# The columns that are rounded between two matrix products, where groups do not set that.
_RUN = 64
# Steps that make wide copies take this many rows at a time.
_FEW_ROWS = 256


def _searched_group(fmt: Format) -> int | None:
    """The group size, if each group's scale is to be searched after earlier errors have been fed into it."""
    is_searched = CODEBOOKS[fmt.name].kind == "table" and fmt.group_size <= _LONGEST_SEARCHED_GROUP
    return fmt.group_size if is_searched else None


def column_spans(width: int, fmt: Format, most: int) -> list[range]:
    """Nearly equal runs of at most `most` columns, or of one group. No feedback passes between them."""
    unit = _searched_group(fmt) or 1
    units = -(-width // unit)
    step = unit * -(-units // -(-units // max(1, most // unit)))
    return [range(start, min(start + step, width)) for start in range(0, width, step)]


class Feedback(NamedTuple):
    """How to encode one span of columns.

    Attributes:
        columns: In the order in which they are rounded: those with the largest inputs first.
        runs: The lengths of the parts of that order. Where scales are searched, each is one group.
        lower, importance: `L`, and the diagonal of `D`, in that order.
    """

    columns: Tensor
    runs: list[int]
    lower: Tensor
    importance: Tensor

    @classmethod
    def of(cls, span: range, moments: Tensor, fmt: Format) -> "Feedback":
        """`moments` is the span's `H`, which must be positive definite."""
        energy, size = moments.diagonal().cpu(), _searched_group(fmt)
        if size is None:
            parts = list(energy.argsort(descending=True, stable=True).split(_RUN))
        else:
            groups = enumerate(energy.split(size))
            parts = [own.argsort(descending=True, stable=True) + index * size for index, own in groups]
            parts.sort(key=lambda part: -float(energy[part[0]]))
        order = torch.cat(parts)
        # Cholesky gives `L @ L.T`, and `L.T @ L` is needed. Reversing the columns before and after turns one
        # into the other.
        backward = order.flip(0).to(moments.device)
        root = torch.linalg.cholesky(moments[backward[:, None], backward], upper=True).flip(0, 1)
        diagonal = root.diagonal().clone()
        lower = root.div_(diagonal[:, None]).contiguous()
        return cls(order + span.start, [len(part) for part in parts], lower, diagonal.square())


def encode_with_feedback(rows: Tensor, fmt: Format, spans: Sequence[Feedback]) -> Tensor:
    """Packs finite `rows` `[n, width]`, which will be decoded to their own dtype, into `[n, row_bytes]`."""
    encoder = _Encoder(rows, fmt)
    for span in spans:
        encoder.encode_span(span)
    return encoder.packed()


class _Encoder:
    """It holds matrices transposed, so that a column is contiguous."""

    def __init__(self, rows: Tensor, fmt: Format) -> None:
        self.rows, self.format, self.size = rows, fmt, fmt.group_width(rows.shape[1])
        constants = tables(fmt, rows.device)
        (usable,) = (constants.values.abs() <= constants.largest).nonzero(as_tuple=True)
        self.levels, order = constants.values[usable].sort(stable=True)
        self.level_codes = usable[order].short()
        self.midpoints = (self.levels[:-1] + self.levels[1:]) / 2
        self.codes = rows.new_empty(rows.shape[::-1], dtype=torch.int16)
        self.factors = factors_for(rows, fmt)
        # Stored scales are converted at the end: torch can do little with the one-byte dtypes.
        self.scales = rows.new_empty(fmt.groups(rows.shape[1]), len(rows), dtype=torch.float32)
        if _searched_group(fmt) is None:
            for first in range(0, len(rows), _FEW_ROWS):
                self._fix_scales(slice(first, first + _FEW_ROWS))

    def _fix_scales(self, own: slice) -> None:
        width, factors = self.rows.shape[1], None if self.factors is None else self.factors[own]
        grouped = in_groups(self.rows[own].float(), self.format)
        self.scales[:, own] = choose_scales(grouped, width, self.format, factors).scales.float().T

    def encode_span(self, span: Feedback) -> None:
        columns = span.columns.to(self.rows.device)
        groups = columns // self.size
        # Each column holds its weights until it is rounded, and then its errors.
        work = self.rows.T[columns].float().contiguous()
        for start, stop in itertools.pairwise([0, *itertools.accumulate(span.runs)]):
            lower, owed = span.lower[start:stop, start:stop], span.lower[start:stop, :start] @ work[:start]
            # What the run's weights would have to gain to cancel all earlier errors.
            gain = torch.linalg.solve_triangular(lower, owed, upper=False, unitriangular=True)
            wanted, own = work[start:stop] + gain, groups[start:stop]
            if _searched_group(self.format) is not None:
                self.scales[own[:1]] = self._search_scale(wanted, span.importance[start:stop])
            self.codes[columns[start:stop]], missed = self._round(wanted, self.scales[own], lower)
            torch.sub(missed, gain, out=work[start:stop])

    def _search_scale(self, wanted: Tensor, importance: Tensor) -> Tensor:
        """For one group. Feedback may push a weight beyond its dtype, and the scale must not follow it."""
        limit = torch.finfo(self.rows.dtype).max
        group = wanted.T.contiguous().clamp(-limit, limit)[:, None]
        found = choose_scales(group, len(wanted), self.format, self.factors, importance / importance.max())
        return found.scales.float().T

    def _round(self, wanted: Tensor, scales: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of one run of columns, and by how much they miss `wanted`."""
        scales = scales if self.factors is None else scales * self.factors[:, 0]
        divisors, missed = torch.where(scales == 0, 1.0, scales), torch.zeros_like(wanted)
        places, so_far = [], missed.T
        for column, scale, divisor, shares, miss in zip(wanted, scales, divisors, lower, missed, strict=True):
            places.append(torch.bucketize(torch.addmv(column, so_far, shares).div_(divisor), self.midpoints))
            torch.sub(column, self.levels.take(places[-1]).mul_(scale).to(self.rows.dtype), out=miss)
        return self.level_codes[torch.stack(places)], missed

    def packed(self) -> Tensor:
        bits = self.format.bits
        stream = torch.cat([pack_bits(codes, bits) for codes in self.codes.T.split(_FEW_ROWS)])
        return Fields(stream, self.scales.T.to(self.format.scale_dtype), factors=self.factors).joined()
