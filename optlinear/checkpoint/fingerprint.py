"""Telling one base from another by samples of its tensors, whatever its dtype or its quantization."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.layers.sites import Site
from optlinear.layers.state import BaseDigests, Sketch
from optlinear.weight.digests import digest

# The entries that hold a fingerprint, in an adapter's notes and in a packed base's index.
MARKS, SKETCHES = "base_marks", "base_sketches"
_FIRST_VALUES = 2048
_OUTLINED_VALUES = 96
# Unrelated matrices have about nine, and rounding makes none.
_MOST_CONFLICTS = 2
_SAMPLED_ROWS = 16
_PRIME = 2**31 - 1
# Sizes are added up as whole numbers of this unit, so that the order of the sum does not matter.
_UNIT = 2.0**-24

# Gives every rank's value.
Exchange = Callable[[Any], list[Any]]


class Fingerprint(BaseDigests):
    """A base's digests, with the ways to take, store and compare them."""

    @classmethod
    def of(
        cls,
        sources: Mapping[str, Source],
        sites: Mapping[str, Site],
        metadata: Mapping[str, Any] | None = None,
        own_rows: Mapping[str, Sequence[range]] | None = None,
        exchange: Exchange = lambda value: [value],
    ) -> Self:
        """Take a checkpoint's fingerprint. A packed base keeps its original's in its `metadata`.

        Args:
            own_rows: For each sharded weight, the rows that this rank holds. It samples only those.
            exchange: With `own_rows`, gives the values of the ranks that hold one copy of the base.
        """
        found, own_rows = cls(), own_rows or {}
        shares = {}
        for key, source in sources.items():
            if not source.reads_in_parts() or not all(source.shape):
                continue
            first, site = _first_values(source), sites.get(key)
            found.exact[key] = f"{digest(first):x}"
            if not first.is_floating_point() or not source.shape:
                continue
            if source.packed() is not None or source.is_quantized():
                # The layout of a packed weight may be the transpose of the dense one.
                if site is None or not site.transposed:
                    found.sketches[key] = Sketch(outline_of(first))
                if source.is_quantized():
                    continue
            if source.ndim > 1:
                found.marks[key] = f"{digest(first.float().signbit()):x}"[:8]
            if source.packed() is None:
                sums = _sums(source, site, own_rows.get(key))
                found.sketches[key] = Sketch(outline_of(first), list(source.shape), *sums)
                if key in own_rows:
                    shares[key] = sums
        if own_rows:
            found._add_up(exchange(shares))
        for key, sketch in found.sketches.items():
            found.exact[key] += f" {sketch.signs} {sketch.size}"
        inherited = cls.stored_in(metadata or {}, "The packed base's index")
        found.marks |= inherited.marks
        found.sketches |= inherited.sketches
        return found

    def _add_up(self, shares: list[dict[str, Sequence[int]]]) -> None:
        for key in shares[0].keys() & self.sketches.keys():
            # Ranks that have loaded different models find that out later.
            parts = [share[key] for share in shares if key in share]
            signs, size = sum(part[0] for part in parts) % _PRIME, sum(part[1] for part in parts)
            self.sketches[key] = self.sketches[key]._replace(signs=signs, size=size)

    @classmethod
    def stored_in(cls, entries: Mapping[str, Any], where: str) -> Self:
        """The inverse of `entries`."""
        try:
            sketches = {key: _checked(Sketch(*parts)) for key, parts in entries.get(SKETCHES, {}).items()}
            return cls(marks=dict(entries.get(MARKS, {})), sketches=sketches)
        except (AttributeError, TypeError, ValueError):
            raise CheckpointError(f"{where} has a damaged fingerprint of the base.") from None

    def entries(self, without: Iterable[str] = ()) -> dict[str, Any]:
        """What to store, as JSON."""
        left_out = set(without)
        marks = {key: mark for key, mark in self.marks.items() if key not in left_out}
        sketches = {key: list(sketch) for key, sketch in self.sketches.items() if key not in left_out}
        return {MARKS: marks, SKETCHES: sketches}

    def differences(self, other: "Fingerprint") -> list[str]:
        """The keys at which the two are known to differ."""
        found = [key for key, mark in self.marks.items() if other.marks.get(key, mark) != mark]
        # Some quantizers move a factor from a layer's weights into the norm before it.
        is_rescaled = any(one.signs is None for one in (*self.sketches.values(), *other.sketches.values()))
        for key, sketch in self.sketches.items():
            if key in other.sketches and not _agree(sketch, other.sketches[key], is_rescaled):
                found.append(key)
        return list(dict.fromkeys(found))


def _checked(sketch: Sketch) -> Sketch:
    signs = None if sketch.signs is None else int(sketch.signs)
    return Sketch(str(sketch.outline), list(sketch.shape), signs, int(sketch.size))


def _agree(one: Sketch, other: Sketch, is_rescaled: bool) -> bool:
    if is_rescaled and len(one.shape) == 1:
        return True
    if one.signs is None or other.signs is None or one.shape != other.shape:
        conflicts = sum({a, b} == {"+", "-"} for a, b in zip(one.outline, other.outline, strict=False))
        return conflicts <= _MOST_CONFLICTS
    # fp16 rounds the smallest values by up to a unit each.
    slack = _SAMPLED_ROWS * one.shape[-1]
    is_as_large = math.isclose(one.size, other.size, rel_tol=0.01, abs_tol=slack)
    return one.signs == other.signs and (is_as_large or is_rescaled)


def outline_of(values: Tensor) -> str:
    """The outline of the tensor that begins with these values."""
    first = values.flatten(0, -2)[0] if values.dim() > 1 else values
    numbers = first[:_OUTLINED_VALUES].float().tolist()
    usual = sum(map(abs, numbers)) / len(numbers)
    return "".join("+" if number > usual else "-" if number < -usual else "." for number in numbers)


def _first_values(source: Source) -> Tensor:
    box: list[int] = []
    left = _FIRST_VALUES
    for size in reversed(source.shape):
        box.insert(0, max(1, min(size, left)))
        left //= size
    out = torch.empty(box, dtype=source.dtype, device="cpu")
    source.read_into(out, (0,) * source.ndim)
    return out


def _sums(source: Source, site: Site | None, own_rows: Sequence[range] | None) -> tuple[int, int]:
    """A sketch's `signs` and `size`, or this rank's share of them. What it does not read counts as zero."""
    is_stack = site is not None and site.is_experts and source.ndim == 3
    leading = 2 if is_stack else min(1, source.ndim - 1)
    rows = math.prod(source.shape[:leading])
    count = min(rows, max(_SAMPLED_ROWS, source.shape[0] if is_stack else 0))
    sample = torch.zeros(count, *source.shape[leading:], dtype=source.dtype, device="cpu")
    # The middle of each part. Rows at the ends of a token table are often written again.
    chosen = [(2 * position + 1) * rows // (2 * count) for position in range(count)]
    if own_rows is None:
        source.read_runs(sample, chosen)
    else:
        for out, row in zip(sample, chosen, strict=True):
            place = (divmod(row, source.shape[1]) if is_stack else (row,))[:leading]
            for columns in _own_columns(source, site, own_rows, row):
                box = out[..., columns.start : columns.stop]
                inner = (0,) * (box.dim() - 1)
                source.read_into(box[(None,) * leading], (*place, *inner, columns.start))
    values = sample.flatten(1).float()
    by_row = (values.signbit() * _factors(values.shape[1])).sum(1).tolist()
    signs = sum(total * (2 * position + 1) for position, total in enumerate(by_row))
    sizes = values.abs().nan_to_num(0, 0).clamp(max=2**14) / _UNIT
    return signs % _PRIME, int(sizes.long().sum())


def _own_columns(source: Source, site: Site | None, own: Sequence[range], row: int) -> Iterator[range]:
    """The parts of a stored row that belong to this rank. In a transposed weight its rows are columns."""
    width = source.shape[-1]
    if site is None or not site.transposed:
        yield from (range(width) for rows in own if row in rows)
    else:
        first = row // source.shape[-2] * width
        parts = (range(max(0, rows.start - first), min(width, rows.stop - first)) for rows in own)
        yield from filter(None, parts)


@cache
def _factors(width: int) -> Tensor:
    """A number for each column. No random generator makes them, since those change between versions."""
    columns = torch.arange(1, width + 1, dtype=torch.int64, device="cpu") * 48271 % _PRIME
    return columns * columns % _PRIME * columns % _PRIME
