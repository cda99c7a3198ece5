"""The steps of every load, whether the weights come from a checkpoint, a random start or memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from optlinear.adapters.method import method_for
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.config import Sample, Settings
from optlinear.errors import ConfigError
from optlinear.formats import Format
from optlinear.interop.progress import progress_bar
from optlinear.kernels import compute_dtype
from optlinear.layers.frozen_host import as_rows, draw_seed
from optlinear.layers.overlays import hold_table
from optlinear.layers.sites import Site
from optlinear.layers.state import StoredLayout
from optlinear.loading.calibration import Fitted, calibrate_block
from optlinear.loading.rehearsal import Rehearsal
from optlinear.log import warn
from optlinear.selection.decision import Decision, require_experts
from optlinear.selection.names import ancestors
from optlinear.selection.structure import block_of, find_blocks
from optlinear.selection.token_tables import Table
from optlinear.weight import ranks
from optlinear.weight.buckets import assign_buckets
from optlinear.weight.calibrated import Calibrated
from optlinear.weight.devices import has_own_memory
from optlinear.weight.digests import digest
from optlinear.weight.expert_shares import ExpertShare
from optlinear.weight.frozen import FrozenWeight, RowReader
from optlinear.weight.matmul import Matrix
from optlinear.weight.placement import Placement, start_ranks
from optlinear.weight.sliced import SlicedWeight
from optlinear.weight.uploads import Uploads


@dataclass(frozen=True)
class Rows:
    """One site's weight, not yet read.

    Attributes:
        format: The format to hold it in, if its origin has settled that.
        is_packed: `read` gives rows that are in that format already.
        calibrated: Set if calibration chose those rows.
        original: Reads the weight that they were made from, if the adapter's start is still to be found.
    """

    read: RowReader
    format: Format | None = None
    is_packed: bool = False
    calibrated: Calibrated | None = None
    original: RowReader | None = None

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

    def settled(self, tensor: Tensor) -> Tensor:
        """The final values of a dense parameter in the part that is being read."""
        return tensor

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
        layout: That of the checkpoint too.
        uploads: The route of the weights, if they go to a GPU.
    """

    settings: Settings
    device: torch.device
    placement: Placement
    seed: int
    decision: Decision = field(default_factory=Decision)
    bases: dict[str, FrozenWeight] = field(default_factory=dict)
    tables: dict[str, SlicedWeight] = field(default_factory=dict)
    starts: dict[str, tuple[Tensor, ...] | None] = field(default_factory=dict)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    layout: StoredLayout = field(default_factory=StoredLayout)
    elsewhere: dict[str, torch.device] = field(default_factory=dict)
    uploads: Uploads | None = field(init=False)

    def __post_init__(self) -> None:
        self.uploads = Uploads() if has_own_memory(self.device) else None

    def device_for(self, key: str) -> torch.device:
        above = ancestors(key) if self.elsewhere else ()
        return next((self.elsewhere[path] for path in above if path in self.elsewhere), self.device)

    def share_of(self, site: Site) -> ExpertShare | None:
        return self.placement.share_of(site.shape[0]) if site.is_experts else None

    def run(self, origin: Origin) -> None:
        self.decision = origin.decide(self.settings)
        # A model that is only frozen beside the trained one, such as a reward model, may well be dense.
        if not self.settings.frozen or self.settings.adapter is not None:
            require_experts(self.settings.expert_parallel, self.decision.frozen)
        self.starts = dict.fromkeys(site.name for site in self.decision.targets)
        self._warn_of_emulation()
        with nullcontext() if self.uploads is None else self.uploads.running():
            self._read(origin)
        self._check_calibrated()
        self._agree()
        origin.finish(self.decision)
        for site in self.decision.frozen:
            site.install(self.bases[site.name])
        self.placement.gatherer.make_room_for_counts(self.bases.values())
        for table in self.decision.tables:
            for site in table:
                hold_table(site.module, self.tables[table[0].key])

    def _read(self, origin: Origin) -> None:
        origin.read_dense(self.decision)
        parts = _parts(origin.model, self.decision)
        if self.settings.calibration is not None and self.device.type != "meta":
            self._calibrate(origin, parts, self.settings.calibration)
        for part in parts.values():
            with origin.read(part) as rows_of:
                self._encode_part(part, rows_of)
        self._settle()

    def _settle(self) -> None:
        """Wait until the weights so far can be used, and raise if one is not finite."""
        if self.uploads is not None:
            self.uploads.settle()

    def _warn_of_emulation(self) -> None:
        is_bf16 = has_own_memory(self.device) and any(s.dtype == torch.bfloat16 for s in self.decision.frozen)
        if is_bf16 and compute_dtype(self.device, torch.bfloat16) != torch.bfloat16:
            warn(
                f"{self.device} has no bfloat16, so the layers multiply in float32, several times slower. "
                "Load the model with dtype=torch.float16, and train with fp16=True."
            )

    def _check_calibrated(self) -> None:
        missed = [name for name, base in self.bases.items() if base.calibrated is None]
        if not missed or self.settings.calibration is None or self.device.type == "meta":
            return
        why = "they are outside the blocks, or the sample does not reach them"
        if len(missed) == len(self.bases):
            raise ConfigError(
                f"calibration= would change none of the {len(missed)} layers, such as {missed[0]}: {why}. "
                "Leave it out."
            )
        warn(
            f"{len(missed)} of {len(self.bases)} layers, such as {missed[0]}, are quantized without "
            f"calibration: {why}."
        )

    def _calibrate(self, origin: Origin, parts: dict[str, Part], sample: Sample) -> None:
        """Encode the parts that the sample reaches, in the order in which it does, and remove them."""
        rehearsal = Rehearsal(origin.model, sample.batches, self.device_for, self.decision.packed_keys)
        progress = progress_bar("Calibrating", len(parts) - 1)
        # Close the rehearsal first. Unwinding its paused `forward` calls may reset torch's modes, such as
        # no_grad.
        with progress, torch.no_grad(), torch.autocast(self.device.type, enabled=False), closing(rehearsal):
            with origin.read(part := parts.pop("")) as rows_of:
                rehearsal.take_dense("", origin.settled)
                self._encode_part(part, rows_of)
            self._hand_over(part, rehearsal)
            for path in rehearsal.stops():
                # The last part's whole weights were kept until the sample had passed through it. They can go
                # now.
                self._hand_over(part, rehearsal)
                with origin.read(part := parts.pop(path)) as rows_of:
                    rehearsal.take_dense(path, origin.settled)
                    self._fit_block(part, rows_of, rehearsal, sample)
                progress.update()
            progress.update(len(parts))

    def _hand_over(self, part: Part, rehearsal: Rehearsal) -> None:
        self._settle()
        for site in part.sites:
            rehearsal.hold(site, self.bases[site.name])
        for table in part.tables:
            for site in table:
                rehearsal.hold_table(site, self.tables[table[0].key])

    def _fit_block(self, part: Part, rows_of: RowsOf, rehearsal: Rehearsal, sample: Sample) -> None:
        config, layers = self.decision.config, {}
        for site in part.sites:
            rank = config.repair_rank(site.name) if config is not None and site.name in self.starts else None
            fmt, device = self.settings.format_for(site.dtype), self.device_for(site.key)
            layers[site.key] = Fitted.read(site, rows_of(site).read, fmt, device, rank)
        calibrate_block(rehearsal, sample, list(layers.values()))
        self._encode_part(part, lambda site: _rows(layers[site.key]) if site.key in layers else rows_of(site))
        for layer in layers.values():
            self.starts |= (
                {} if layer.start is None else {layer.site.name: tuple(t.cpu() for t in layer.start)}
            )

    def _encode_part(self, part: Part, rows_of: RowsOf) -> None:
        for site in part.sites:
            self._encode(site, rows_of(site))
        for first, *_ in part.tables:
            self._encode_table(first, rows_of(first))
        if self.uploads is not None:
            self.uploads.checks.end_batch()
        if part.path:
            apart = self.placement.reads_busy_experts or self.placement.expert_groups is not None
            assign_buckets([self.bases[site.name] for site in part.sites if not (apart and site.is_experts)])

    def _encode_table(self, site: Site, rows: Rows) -> None:
        ranks.current_task().poll()
        fmt, device = rows.format or self.settings.table_format(site.dtype), self.device_for(site.key)
        table = self.tables[site.key] = SlicedWeight(
            site.key, site.matrix, fmt, site.dtype, device, self.placement
        )
        if device.type != "meta":
            (table.fill_packed if rows.is_packed else table.fill)(rows.read, self.uploads)

    def _encode(self, site: Site, rows: Rows) -> None:
        ranks.current_task().poll()
        fmt, config = rows.format or self.settings.format_for(site.dtype), self.decision.config
        device, share = self.device_for(site.key), self.share_of(site)
        base = FrozenWeight(site.key, site.matrix, fmt, site.dtype, device, self.placement, share)
        self.bases[site.name] = base
        if rows.is_packed:
            base.fill_packed(rows.read, self.uploads)
            base.calibrated = rows.calibrated
        elif self.device.type != "meta":
            base.fill(rows.read, self.uploads)
        if self.device.type != "meta" and config is not None and site.name in self.starts:
            original = rows.original if rows.is_packed else rows.read
            if original is not None:
                if config.start_from_error() is not None:
                    # Such a start reads the packed rows, and cannot be fitted to NaN.
                    self._settle()
                self.starts[site.name] = method_for(config).study(config, site.name, base, original)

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
    **facts: str,
) -> Iterator[Load]:
    """Start a load. With `together`, all ranks need equal settings and `facts`, and fail together."""
    start_ranks(settings, device)
    with ranks.alone(not together), ranks.together(purpose, settings.facts() | facts, draw_seed()) as task:
        yield Load(settings, device, Placement.create(settings, device), task.seed)


def _rows(layer: Fitted) -> Rows:
    packed, original = layer.packed, layer.read_original if layer.start is None else None
    return Rows(packed.own_packed, packed.format, True, packed.calibrated, original)


def _parts(model: nn.Module, decision: Decision) -> dict[str, Part]:
    blocks = find_blocks(model)
    parts = {path: Part(path, module, []) for path, module in {"": model, **blocks}.items()}
    for site in decision.frozen:
        parts[block_of(site.key, blocks) or ""].sites.append(site)
    for table in decision.tables:
        parts[block_of(table[0].key, blocks) or ""].tables.append(table)
    return parts
