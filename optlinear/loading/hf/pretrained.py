"""A checkpoint as the origin of a load, for a model that `from_pretrained` has built without weights."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.utils.loading_report import log_state_dict_report

from optlinear.adapters.method import method_for
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.checkpoint.readers.reader import Reader
from optlinear.checkpoint.sources import Source, Staging
from optlinear.config import Settings
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.formats import Format, dense_format
from optlinear.interop.architectures import mark_initialized, task_heads, tied_keys
from optlinear.interop.progress import progress_bar
from optlinear.layers.sites import Site, find_sites
from optlinear.loading.hf.as_trained import AsTrained
from optlinear.loading.hf.construction import take_values
from optlinear.loading.hf.inspection import (
    check_finite,
    check_same_format,
    find_missing,
    loading_info,
    missing_error,
    planned_dtype,
    route_checkpoint,
    stored_layout,
)
from optlinear.loading.hf.key_names import in_plain_layout, needed_shape, read_dense, site_rows
from optlinear.loading.hf.stored_tables import StoredTables
from optlinear.loading.hf.unloaded import Filler, Vacancy, seeded_rng, set_tensor, vacancies
from optlinear.loading.pipeline import Load, Origin, Part, Rows, RowsOf
from optlinear.loading.spreading import choose_devices
from optlinear.log import is_first_rank
from optlinear.selection.decision import Decision, decide
from optlinear.selection.names import ancestors
from optlinear.selection.token_tables import unskipped_tables
from optlinear.weight import ranks
from optlinear.weight.placement import offloaded_rows, rows_per_shard
from optlinear.weight.sliced import slice_rows


class Pretrained(Origin):
    """Reads this rank's rows of each frozen weight, and all of the dense rest.

    Attributes:
        config: transformers' own settings for this load.
        trained: How the base was held when the adapter that is being opened was trained.
        info: What `from_pretrained` reports as missing, unexpected and mismatched.
    """

    model: PreTrainedModel

    def __init__(
        self,
        model: PreTrainedModel,
        sources: dict[str, Source],
        reader: Reader | None,
        config: "modeling_utils.LoadStateDictConfig",
        load: Load,
        adapter: StoredAdapter | None = None,
    ) -> None:
        self.model, self.config, self.load = model, config, load
        self.reader = reader if reader is not None and reader.is_quantized else None
        self.filler = Filler(model, take_values(model))
        self.staging = load.uploads or Staging()
        self.expected: Mapping[str, Tensor] = model.state_dict(keep_vars=True)
        self.sites = {site.key: site for site in find_sites(model)}
        self.routes = route_checkpoint(
            model, sources, config.weight_mapping or [], reader, config.sharded_metadata
        )
        self.found, self.info = self.routes.sources(), loading_info(set(), self.routes.unexpected)
        load.layout = stored_layout(model, self.routes, sources)
        self.rows: dict[str, Rows] = {}
        self.trained = AsTrained(model, adapter, load.settings)

    # Deciding

    def decide(self, settings: Settings) -> Decision:
        decision = self._choose_layers(settings)
        self.load.fingerprint = self._fingerprint(decision)
        if settings.spread is not None:
            sizes = self._sizes(decision, settings)
            self.load.elsewhere = choose_devices(self.model, sizes, settings.spread, self.load.device)
        return decision

    def _fingerprint(self, decision: Decision) -> Fingerprint:
        placement, own = self.load.placement, {}
        for site in decision.frozen if placement.shards > 1 else ():
            own[site.key] = [(self.load.share_of(site) or placement).own_rows(site.matrix[0])]
        for site in itertools.chain(*decision.tables) if placement.shards > 1 else ():
            shares = (
                (rows, placement.own_rows(len(rows))) for rows in slice_rows(*site.matrix, is_whole=False)
            )
            own[site.key] = [rows[share.start : share.stop] for rows, share in shares]

        def exchange(share: object) -> list[object]:
            # The first ranks hold one whole copy of the base.
            return ranks.current_task().meet(share)[: placement.shards]

        return Fingerprint.of(self.found, self.sites, self.config.sharded_metadata, own, exchange)

    def _sizes(self, decision: Decision, settings: Settings) -> dict[str, int]:
        """The bytes that each tensor will take on a GPU. An adapter's include gradients and AdamW's state."""
        sizes = {key: tensor.nbytes for key, tensor in self.expected.items() if key in self.found}

        def held(site: Site, fmt: Format) -> int:
            rows, width = site.matrix
            own = rows_per_shard(rows, self.load.placement.shards)
            return (own - offloaded_rows(own, settings.offload_ratio)) * fmt.row_bytes(width)

        for site in decision.frozen:
            sizes[site.key] = held(site, self.rows[site.key].format or settings.format_for(site.dtype))
        for first, *repeats in decision.tables:
            fmt = self.rows[first.key].format or settings.table_format(first.dtype)
            sizes |= {first.key: held(first, fmt)} | {site.key: 0 for site in repeats}
        config = decision.config
        if config is not None:
            for site in decision.targets:
                sizes[f"{site.key}.adapter"] = (
                    16 * method_for(config).size(config, {site.name: site.shape}).parameters
                )
        return sizes

    def _choose_layers(self, settings: Settings) -> Decision:
        heads = self._check()
        if settings.calibration is not None and any(source.is_quantized() for source in self.found.values()):
            raise ConfigError(
                "calibration= needs the original weights, and this checkpoint is quantized already. Leave it "
                "out. A base that save_base wrote is still calibrated."
            )
        if settings.compute_dtype not in (None, self.config.dtype):
            raise ConfigError(
                f"bnb_4bit_compute_dtype is {settings.compute_dtype}, but layers compute in the model's "
                f"dtype, {self.config.dtype}. Pass dtype={settings.compute_dtype} to from_pretrained."
            )
        if not settings.freezes and self.reader is None and not self.trained.specs:
            return Decision()
        keep = {
            site.name: "not in the checkpoint" for key, site in self.sites.items() if key not in self.found
        }
        if self.reader is not None and self.reader.settles_dense:
            unpacked = (
                self.sites[key] for key, s in self.found.items() if key in self.sites and not s.packed()
            )
            keep |= {site.name: "dense in the saved base" for site in unpacked}
        keep = self.trained.dense_sites(self.sites.values(), self.found, self.reader is not None) | keep
        decision = decide(self.model, settings, heads, keep)
        decision.tables = decision.tables or self.trained.tables()
        self.rows = {site.key: self._rows(site, settings) for site in decision.frozen}
        tables = StoredTables(self.model, self.found, self.staging, self.config.dtype_plan)
        keeps_tables = self.reader is not None and self.reader.keeps_tables
        may_stay_packed = unskipped_tables(self.model, settings) if keeps_tables else []
        decision.tables = tables.settle(decision.tables, may_stay_packed)
        self.rows |= {site.key: tables.rows(table, settings) for table in decision.tables for site in table}
        self.rows |= self.trained.in_their_formats(self.rows, decision.tables)
        return decision

    def _check(self) -> tuple[str, ...]:
        """Refuse missing or misshapen tensors, except a task head's. Returns the modules to train whole."""
        heads, found, info = task_heads(self.model), self.found, self.info
        saved_as = self.model.config.architectures or ()
        is_new_task = type(self.model).__name__ not in saved_as

        def head_of(key: str) -> str | None:
            before, pooler, _ = f".{key}".partition(".pooler.")
            return (
                f"{before}.pooler"[1:]
                if pooler
                else next((h for h in heads if key.startswith(f"{h}.")), None)
            )

        for key, source in list(found.items()):
            needed = needed_shape(self.sites.get(key), source, self.expected[key])
            if tuple(source.shape) != needed:
                if not (self.config.ignore_mismatched_sizes and head_of(key)):
                    raise self.routes.misfit(key, source.shape, needed)
                info.mismatched_keys.add((key, found.pop(key).shape, needed))
        _, missing = find_missing(self.model, {*found, *(key for key, _, _ in info.mismatched_keys)})
        fatal = {key for key in missing if not (is_new_task and head_of(key))}
        if fatal:
            raise missing_error(fatal)
        return tuple(dict.fromkeys([*heads, *(str(head_of(key)) for key in sorted(missing))]))

    def _rows(self, site: Site, settings: Settings) -> Rows:
        source = site_rows(site, self.found[site.key])
        packed = source.packed()
        if packed is not None and not packed[0].is_dense:
            check_same_format(site, packed[0], settings)
            return Rows(packed[1].row_reader(self.staging), packed[0], True, self.found[site.key].calibrated)
        if source.is_quantized():
            raise UnsupportedError(
                f"{site.key} is quantized along another axis than this model multiplies by, or is fused from "
                "parts in different formats, so it would be quantized twice. Load the unquantized checkpoint."
            )
        # The checkpoint's author left this layer unquantized on purpose. Fused experts may just have been
        # beyond the quantizer.
        spared = self.reader is not None and packed is None and not site.is_experts
        return Rows(source.row_reader(self.staging), dense_format(site.dtype) if spared else None)

    # Reading

    def read_dense(self, decision: Decision) -> None:
        self.progress = progress_bar("Loading weights", len(self.found))
        for key in self.rows:
            mark_initialized(self.expected[key])
        for key in self.found:
            if key not in self.rows:
                self._load_dense(key)
                self.progress.update(1)
        mismatched = {key for key, _, _ in self.info.mismatched_keys}
        self.info.missing_keys = self.expected.keys() - self.found.keys() - self.rows.keys() - mismatched
        with seeded_rng(self.load.seed, self.load.device):
            self._initialize_the_rest()
        self.model._adjust_missing_and_unexpected_keys(self.info)

    def _load_dense(self, key: str) -> None:
        ranks.current_task().poll()
        like = self.expected[key]
        dtype = planned_dtype(self.config.dtype_plan, key, like)
        source, device, uploads = self.found[key], self.load.device_for(key), self.load.uploads
        values = source.read(dtype, device) if uploads is None else source.upload(dtype, device, uploads)
        tensor = in_plain_layout(self.sites.get(key), source, values)
        # Buffers may hold infinities by design, as masks and clipping bounds do.
        if isinstance(like, nn.Parameter):
            check = check_finite if uploads is None else uploads.checks.add
            check(key, tensor)
        set_tensor(self.model, key, tensor)

    def _initialize_the_rest(self) -> None:
        """Run transformers' own last steps, without its ZeRO-3 and FSDP variants.

        Frozen layers stay on meta.
        """
        model, info, device = self.model, self.info, self.load.device
        model.mark_tied_weights_as_initialized(info)
        unloaded: list[Vacancy] = []
        if self.filler.has_custom_code:
            provided = {*self.rows, *tied_keys(model)}
            unloaded = [v for v in vacancies(model.named_modules()) if v.key not in provided]
            for vacancy in unloaded:
                self.filler.start(vacancy, device)
        else:
            # Given any quantizer object, transformers takes its plain path here whatever the engine.
            missing = info.missing_and_mismatched()
            model._move_missing_keys_from_meta_to_device(
                missing, device_map={"": device}, device_mesh=None, hf_quantizer=self
            )
        model.initialize_weights()
        model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
        for vacancy in unloaded:
            self.filler.complete(vacancy)
        # Code written for transformers 4 initialises a module by writing to everything in it, loaded or not.
        touched = {vacancy.key.rpartition(".")[0] for vacancy in unloaded}
        for key in self.found.keys() - self.rows.keys():
            if touched.intersection(ancestors(key)):
                tensor = model.get_parameter_or_buffer(key).data
                tensor.copy_(read_dense(self.sites.get(key), self.found[key], tensor.dtype, "cpu"))

    @contextmanager
    def read(self, part: Part) -> Iterator[RowsOf]:
        yield lambda site: self.rows[site.key]
        self.progress.update(len(part.sites) + sum(site.key in self.found for t in part.tables for site in t))

    def finish(self, decision: Decision) -> None:
        self.progress.close()
        if self.load.elsewhere:
            self._place_the_rest()
        if is_first_rank():
            log_state_dict_report(
                model=self.model,
                pretrained_model_name_or_path=self.config.pretrained_model_name_or_path,
                ignore_mismatched_sizes=True,
                loading_info=self.info,
                logger=modeling_utils.logger,
            )

    def _place_the_rest(self) -> None:
        """Move what was initialised, and not read, to its block. Trainers look at `hf_device_map`."""
        for key, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if not tensor.is_meta:
                tensor.data = tensor.data.to(self.load.device_for(key))
        places = {"": self.load.device, **self.load.elsewhere}
        self.model.hf_device_map = {path: device.index for path, device in places.items()}
