"""Products with offloaded experts, reading only those that have tokens."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optlinear.kernels import grouped
from optlinear.kernels.groups import Groups
from optlinear.weight import forks, passes
from optlinear.weight.buckets import BUCKET_BYTES
from optlinear.weight.devices import has_own_memory

if TYPE_CHECKING:
    from optlinear.weight.frozen import FrozenWeight

# The two projections of one block.
_WEIGHTS_HELD = 2


class BusyExperts:
    """A CPU reads one expert at a time. A GPU collects a block's, for all its tiles and for its backward."""

    def __init__(self) -> None:
        self._turn = forks.Lock()
        # For a weight and a stream: room for all its rows, and the experts that are there.
        self._held: dict[object, tuple[Tensor, set[int]]] = {}

    def product(self, weight: "FrozenWeight", x: Tensor, groups: Groups, backward: bool) -> Tensor:
        layout, height = (weight.format, weight.width, weight.dtype), len(weight.own) // groups.experts
        busy = [expert for expert, _ in groups.spans()]
        if has_own_memory(weight.device):
            return grouped.packed_matmul(x, self._collect(weight, busy, height), *layout, groups, backward)
        for rows in _runs(weight, busy, height):
            # So that the system reads ahead.
            weight.offloaded.stage(weight.device, _offloaded_part(weight, rows))
        read = partial(_expert_rows, weight, height)
        return grouped.by_expert(x, read, height, *layout, groups, backward)

    def _collect(self, weight: "FrozenWeight", busy: list[int], height: int) -> Tensor:
        key = weight.identity, torch.accelerator.current_stream(weight.device)
        with self._turn:
            if (held := self._held.get(key)) is None:
                self._held = dict(list(self._held.items())[1 - _WEIGHTS_HELD :])
                held = weight.resident.new_empty(len(weight.own), weight.row_bytes), set()
                held[0][: len(weight.resident)] = weight.resident
                if passes.join(lambda is_complete: self._held.clear()):
                    self._held[key] = held
            (packed, present), near = held, len(weight.resident)
            for rows in _runs(weight, [expert for expert in busy if expert not in present], height):
                weight.offloaded.stage(weight.device, _offloaded_part(weight, rows))(
                    packed[max(near, rows.start) : rows.stop]
                )
            present.update(busy)
        return packed


def _expert_rows(weight: "FrozenWeight", height: int, expert: int) -> Tensor:
    return weight.own_packed(expert * height, (expert + 1) * height)


def _offloaded_part(weight: "FrozenWeight", rows: range) -> range:
    near = len(weight.resident)
    return range(max(0, rows.start - near), rows.stop - near)


def _runs(weight: "FrozenWeight", experts: list[int], height: int) -> list[range]:
    """The rows of those `experts` that are not resident, with neighbours joined up to a bucket's size."""
    runs: list[range] = []
    for rows in (range(expert * height, (expert + 1) * height) for expert in experts):
        if (
            runs
            and runs[-1].stop == rows.start
            and (len(runs[-1]) + height) * weight.row_bytes <= BUCKET_BYTES
        ):
            runs[-1] = range(runs[-1].start, rows.stop)
        elif rows.stop > len(weight.resident):
            runs.append(rows)
    return runs
