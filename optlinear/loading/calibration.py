"""Calibrating one block: watch the inputs of its layers, and encode each layer for those.

Every rank runs the whole sample through the whole block. The encoding is divided into fixed pieces, each made
by one rank and sent to all. So all hold the same bytes, even where their arithmetic differs.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optlinear import kernels
from optlinear.config import Sample
from optlinear.errors import NonFiniteError
from optlinear.formats import Format
from optlinear.formats.feedback import Feedback, column_spans, encode_with_feedback
from optlinear.layers.sites import Site
from optlinear.loading.rehearsal import Rehearsal
from optlinear.weight import ranks
from optlinear.weight.calibrated import Calibrated
from optlinear.weight.digests import digest
from optlinear.weight.frozen import FrozenWeight, RowReader, row_chunks
from optlinear.weight.moments import Moments, damped
from optlinear.weight.placement import Placement
from optlinear.weight.residual import fit_to_inputs

# The most weights that are encoded at once. A GPU needs many, since each column takes its own launches.
PIECE_WEIGHTS = 1 << 25

# What each matrix was multiplied with, by its site's key and its expert.
_Inputs = dict[tuple[str, int], tuple[Moments, ...]]


@dataclass
class Fitted:
    """One site of the block.

    Attributes:
        original, packed: The whole weight, before and after.
        repair_rank: The rank of the adapter's start, if that is to be found.
        start: Its `(left, right)`. None too for a layer that the sample never reached.
    """

    site: Site
    original: Tensor
    packed: FrozenWeight
    repair_rank: int | None
    start: tuple[Tensor, Tensor] | None = None

    @classmethod
    def read(
        cls, site: Site, read: RowReader, fmt: Format, device: torch.device, repair_rank: int | None
    ) -> "Fitted":
        original = torch.empty(site.matrix, dtype=site.dtype, device=device)
        for start, stop in row_chunks(range(len(original)), site.matrix[1]):
            if not original[start:stop].copy_(read(start, stop)).isfinite().all():
                raise NonFiniteError(f"{site.key} holds NaN or infinite values as {site.dtype}.")
        packed = FrozenWeight(site.key, site.matrix, fmt, site.dtype, device, Placement())
        packed.resident.zero_()
        return cls(site, original, packed, repair_rank)

    def read_original(self, start: int, stop: int) -> Tensor:
        return self.original[start:stop]


class _Watcher:
    """Sums `X.T @ X` over each matrix's inputs. Layers that are given the same tensor share the sums."""

    def __init__(self, layers: Mapping[str, Fitted], max_columns: int) -> None:
        self.layers, self.max_columns = layers, max_columns
        # By the keys of the sites, and the expert.
        self.moments: dict[tuple[tuple[str, ...], int], Moments] = {}
        self._seen: list[tuple[Tensor, Tensor, list[str]]] = []

    def see(self, key: str, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, *rest = *args, *kwargs.values()
        if self.layers[key].site.is_experts:
            for expert, rows in rest[0].spans():
                self._add((key,), expert, x[rows])
            return
        for given, values, keys in self._seen:
            if given is x and torch.equal(values, x) and key not in keys:
                return keys.append(key)
        self._seen.append((x, x.clone(), [key]))

    def end_batch(self) -> None:
        while self._seen:
            _, values, keys = self._seen.pop()
            self._add(tuple(keys), 0, values.reshape(-1, values.shape[-1]))

    def _add(self, keys: tuple[str, ...], expert: int, x: Tensor) -> None:
        extremes = torch.stack(x.aminmax()) if len(x) else x
        if not extremes.isfinite().all():
            raise NonFiniteError(
                f"The calibration sample gives {keys[0]} inputs that are NaN or infinite as {x.dtype}. If "
                "the model overflows in float16, load it with dtype=torch.bfloat16."
            )
        if not extremes.any():
            return
        if (keys, expert) not in self.moments:
            spans = column_spans(x.shape[1], self.layers[keys[0]].packed.format, self.max_columns)
            self.moments[keys, expert] = Moments(spans)
        self.moments[keys, expert].add(x)

    def inputs(self) -> _Inputs:
        found: _Inputs = defaultdict(tuple)
        for (keys, expert), moments in self.moments.items():
            for key in keys:
                found[key, expert] += (moments,)
        return found


def calibrate_block(rehearsal: Rehearsal, sample: Sample, layers: Sequence[Fitted]) -> None:
    """Fill in `layers`, which are those of the block that the rehearsal has stopped at."""
    watcher = _Watcher({layer.site.key: layer for layer in layers}, sample.max_columns)
    hosts = {
        one.site.key: rehearsal.hold(one.site, FrozenWeight.over(one.site.key, one.original))
        for one in layers
    }
    hooks = [
        host.register_forward_pre_hook(partial(watcher.see, key), with_kwargs=True)
        for key, host in hosts.items()
    ]
    for _ in rehearsal.trials() if layers else ():
        ranks.current_task().poll()
        watcher.end_batch()
    for hook in hooks:
        hook.remove()
    inputs, turns = watcher.inputs(), _turns()
    idle = _encode(layers, inputs, sample.max_columns, turns)
    for layer in layers:
        key, packed = layer.site.key, layer.packed
        _add_up(packed.resident)
        rehearsal.hold(layer.site, packed)
        if idle[key] < layer.site.shape[0]:
            pieces = (
                digest(packed.resident[a:b]) for a, b in row_chunks(range(packed.rows), packed.row_bytes)
            )
            packed.calibrated = Calibrated(f"{digest(*pieces):x}", sample.tokens, idle[key])
    _find_starts([layer for layer in layers if layer.packed.calibrated is not None], inputs, turns)


def _turns() -> Iterator[bool]:
    """Yield, for one piece of work after another, whether this rank is to do it."""
    count, own = (ranks.world_size(), ranks.rank()) if ranks.has_peers() else (1, 0)
    return (turn == own for turn in itertools.cycle(range(count)))


def _add_up(tensor: Tensor) -> None:
    """Give every rank all values, by summing them: each was made by one rank, and is zero on the others."""
    if ranks.has_peers():
        ranks.current_task().meet()
        dist.all_reduce(tensor)


def _encode(
    layers: Sequence[Fitted], inputs: _Inputs, max_columns: int, turns: Iterator[bool]
) -> dict[str, int]:
    """Write this rank's pieces. Returns how many matrices of each site had no inputs."""
    idle: set[tuple[str, int]] = set()
    feedback: dict[tuple[Moments, ...], list[Feedback]] = {}
    for layer in layers:
        (experts, height, width), key, fmt = layer.site.shape, layer.site.key, layer.packed.format
        step = max(1, PIECE_WEIGHTS // min(width, max_columns))
        for expert, first in itertools.product(range(experts), range(0, height, step)):
            if not next(turns):
                continue
            ranks.current_task().poll()
            own = slice(expert * height + first, expert * height + min(first + step, height))
            rows, out = layer.original[own], layer.packed.resident[own]
            parts = inputs.get((key, expert))
            if not parts:
                idle.add((key, expert))
                kernels.encode(rows, fmt, out)
                continue
            if parts not in feedback:
                feedback.clear()
                feedback[parts] = [Feedback.of(span, moments, fmt) for span, moments in damped(parts)]
            out.copy_(encode_with_feedback(rows, fmt, feedback[parts]))
    everywhere = {(key, expert) for found in ranks.current_task().meet(list(idle)) for key, expert in found}
    return {layer.site.key: sum(key == layer.site.key for key, _ in everywhere) for layer in layers}


def _find_starts(layers: Sequence[Fitted], inputs: _Inputs, turns: Iterator[bool]) -> None:
    for layer in layers:
        if layer.repair_rank is None:
            continue
        original, (height, width) = layer.original, layer.site.matrix
        rank = min(layer.repair_rank, height, width)
        if next(turns):
            moments = list(damped(inputs[layer.site.key, 0]))
            layer.start = fit_to_inputs(layer.packed, layer.read_original, rank, moments)
        else:
            blank = partial(original.new_zeros, dtype=torch.float32)
            layer.start = blank(height, rank), blank(rank, width)
    for factor in (factor for layer in layers for factor in layer.start or ()):
        _add_up(factor)
