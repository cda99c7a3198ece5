"""The packed weights of a decided model, gathered before any module is changed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from optlinear.config import Settings
from optlinear.formats import Format
from optlinear.layers.frozen import as_rows, format_for, loftq_start
from optlinear.layers.sites import Site
from optlinear.selection.decision import Decision
from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight, RowReader
from optlinear.weight.placement import Placement


@dataclass
class Packing:
    """Filled site by site, then installed at once, so that a failure leaves the model as it was."""

    settings: Settings
    device: torch.device
    placement: Placement
    seed: int
    decision: Decision = field(default_factory=Decision)
    bases: dict[str, FrozenWeight] = field(default_factory=dict)
    starts: dict[str, tuple[Tensor, Tensor] | None] = field(default_factory=dict)

    def allocate(self, site: Site, fmt: Format) -> FrozenWeight:
        ranks.current_task().poll()
        base = FrozenWeight(site.key, site.matrix, fmt, site.dtype, self.device, self.placement)
        self.bases[site.name] = base
        return base

    def encode(self, site: Site, read: RowReader, fmt: Format | None = None) -> None:
        base = self.allocate(site, fmt or format_for(self.settings, site.dtype))
        if self.device.type != "meta":
            base.fill(read)
        if any(target.name == site.name for target in self.decision.targets):
            self.starts[site.name] = loftq_start(base, read, self.settings, site.name)

    def encode_dense(self, site: Site, dense: Tensor) -> None:
        rows = as_rows(dense.detach(), site.transposed)
        self.encode(site, lambda start, stop: rows[start:stop])

    def install(self) -> None:
        for site in self.decision.frozen:
            site.install(self.bases[site.name])
