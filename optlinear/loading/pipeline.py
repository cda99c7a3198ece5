"""The steps of every load, whether the weights come from a checkpoint, a random start or memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from optlinear.adapters.method import method_for
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.config import Settings
from optlinear.formats import Format
from optlinear.kernels import compute_dtype
from optlinear.layers.frozen_host import as_rows, draw_seed
from optlinear.layers.overlays import hold_table
from optlinear.layers.sites import Site
from optlinear.log import warn
from optlinear.selection.decision import Decision
from optlinear.selection.names import ancestors
from optlinear.selection.structure import block_of, find_blocks
from optlinear.selection.token_tables import Table
from optlinear.weight import ranks
from optlinear.weight.buckets import assign_buckets
from optlinear.weight.devices import has_own_memory
from optlinear.weight.digests import digest
from optlinear.weight.frozen import FrozenWeight, RowReader
from optlinear.weight.matmul import Matrix
from optlinear.weight.placement import Placement, start_ranks
from optlinear.weight.sliced import SlicedWeight


@dataclass(frozen=True)
class Rows:
    """One site's weight, not yet read.

    Attributes:
        format: The format to hold it in, if its origin has settled that.
        is_packed: `read` gives rows that are in that format already.
    """

    read: RowReader
    format: Format | None = None
    is_packed: bool = False

    @classmethod
    def of(cls, site: Site, dense: Tensor) -> "Rows":
        """For a tensor in the layout of the plain model."""
        rows = as_rows(dense.detach(), site.transposed)
        return cls(lambda start, stop: rows[start:stop])


@dataclass(frozen=True)
class Part:
    """One repeated block and what to freeze in it. The path "" stands for all outside the blocks."""

    path: str
    module: nn.Module
    sites: list[Site]
    tables: list[Table] = field(default_factory=list)


RowsOf = Callable[[Site], Rows]
# Comes between reading a part and encoding it, and may give other rows. The part's dense tensors are in
# place, so with its rows a step can run it on sample inputs.
Step = Callable[[Part, RowsOf], RowsOf]


class Origin:
    """Where a model's weights come from. `Load.run` calls these in the order in which they stand."""

    model: nn.Module

    def decide(self, settings: Settings) -> Decision:
        """What to freeze and adapt. All that can be found wrong without reading a weight is raised here."""
        raise NotImplementedError

    def read_dense(self, decision: Decision) -> None:
        """Put in place the tensors that are not to be frozen, if they can be had before any part."""

    def read(self, part: Part) -> AbstractContextManager[RowsOf]:
        """The rows of the part's sites, which can be read until the block ends."""
        raise NotImplementedError

    def finish(self, decision: Decision) -> None:
        """Complete the dense rest, now that nothing can fail."""


@dataclass
class Load:
    """One model's packed weights. They are installed together, so a failure leaves the model as it was.

    Attributes:
        seed: Equal on all ranks that load together.
        starts: For each target, what its adapter method kept from the original weight.
        elsewhere: The device of each block that is not on `device`.
        fingerprint: That of the checkpoint, if the weights come from one.
    """

    settings: Settings
    device: torch.device
    placement: Placement
    seed: int
    steps: Sequence[Step] = ()
    decision: Decision = field(default_factory=Decision)
    bases: dict[str, FrozenWeight] = field(default_factory=dict)
    tables: dict[str, SlicedWeight] = field(default_factory=dict)
    starts: dict[str, tuple[Tensor, ...] | None] = field(default_factory=dict)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    elsewhere: dict[str, torch.device] = field(default_factory=dict)

    def device_for(self, key: str) -> torch.device:
        above = ancestors(key) if self.elsewhere else ()
        return next((self.elsewhere[path] for path in above if path in self.elsewhere), self.device)

    def run(self, origin: Origin) -> None:
        self.decision = origin.decide(self.settings)
        self.starts = dict.fromkeys(site.name for site in self.decision.targets)
        self._warn_of_emulation()
        origin.read_dense(self.decision)
        for part in _parts(origin.model, self.decision):
            self._encode_part(origin, part)
        self._agree()
        origin.finish(self.decision)
        for site in self.decision.frozen:
            site.install(self.bases[site.name])
        for table in self.decision.tables:
            for site in table:
                hold_table(site.module, self.tables[table[0].key])

    def _warn_of_emulation(self) -> None:
        is_bf16 = has_own_memory(self.device) and any(s.dtype == torch.bfloat16 for s in self.decision.frozen)
        if is_bf16 and compute_dtype(self.device, torch.bfloat16) != torch.bfloat16:
            warn(
                f"{self.device} has no bfloat16, so the layers multiply in float32, several times slower. "
                "Load the model with dtype=torch.float16, and train with fp16=True."
            )

    def _encode_part(self, origin: Origin, part: Part) -> None:
        with origin.read(part) as rows_of:
            for step in self.steps:
                rows_of = step(part, rows_of)
            for site in part.sites:
                self._encode(site, rows_of(site))
            for first, *_ in part.tables:
                self._encode_table(first, rows_of(first))
        if part.path:
            apart = self.placement.reads_busy_experts
            assign_buckets([self.bases[site.name] for site in part.sites if not (apart and site.is_experts)])

    def _encode_table(self, site: Site, rows: Rows) -> None:
        ranks.current_task().poll()
        fmt, device = rows.format or self.settings.table_format(site.dtype), self.device_for(site.key)
        table = self.tables[site.key] = SlicedWeight(
            site.key, site.matrix, fmt, site.dtype, device, self.placement
        )
        if device.type != "meta":
            (table.fill_packed if rows.is_packed else table.fill)(rows.read)

    def _encode(self, site: Site, rows: Rows) -> None:
        ranks.current_task().poll()
        fmt, config = rows.format or self.settings.format_for(site.dtype), self.decision.config
        base = FrozenWeight(site.key, site.matrix, fmt, site.dtype, self.device_for(site.key), self.placement)
        self.bases[site.name] = base
        if rows.is_packed:
            base.fill_packed(rows.read)
        elif self.device.type != "meta":
            base.fill(rows.read)
            if config is not None and site.name in self.starts:
                self.starts[site.name] = method_for(config).study(config, site.name, base, rows.read)

    def _agree(self) -> None:
        bases: list[Matrix] = [*self.bases.values(), *self.tables.values()]
        layout = [(base.name, base.rows, base.width, base.format.spec) for base in bases]
        facts = ranks.current_task().meet({"the model's layers and formats": f"{digest(layout):x}"})
        ranks.require_equal("the loaded model", facts)
        ranks.require_same_weights(ranks.current_task().meet, self.fingerprint.exact)


@contextmanager
def loading(
    purpose: str,
    settings: Settings,
    device: torch.device,
    together: bool,
    steps: Sequence[Step] = (),
    **facts: str,
) -> Iterator[Load]:
    """A load that, if `together`, needs equal settings and `facts` on all ranks and fails on all or none."""
    start_ranks(settings, device)
    with ranks.alone(not together), ranks.together(purpose, settings.facts() | facts, draw_seed()) as task:
        yield Load(settings, device, Placement.create(settings, device), task.seed, steps)


def _parts(model: nn.Module, decision: Decision) -> list[Part]:
    blocks = find_blocks(model)
    parts = {path: Part(path, module, []) for path, module in {"": model, **blocks}.items()}
    for site in decision.frozen:
        parts[block_of(site.key, blocks) or ""].sites.append(site)
    for table in decision.tables:
        parts[block_of(table[0].key, blocks) or ""].tables.append(table)
    return list(parts.values())
