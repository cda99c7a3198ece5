"""What a run will need on each rank, from a config alone."""

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from optlinear.adapters.method import Size, method_for
from optlinear.basics.checks import check_int
from optlinear.basics.sizes import parse_size
from optlinear.checkpoint.base_source import as_folder
from optlinear.checkpoint.gguf.finding import named_file
from optlinear.config import ActivationConfig, Settings, Sharding
from optlinear.errors import ConfigError
from optlinear.foreign import make_settings
from optlinear.formats import Format, QuantizationConfig, dense_format
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.interop.architectures import task_heads
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import base_weight
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import named_rows
from optlinear.planning.calibration_memory import calibration_bytes
from optlinear.planning.expert_ways import ExpertWays, Way
from optlinear.planning.sizes import Plan
from optlinear.planning.step_memory import Step, StepMemory
from optlinear.routes.spare import USABLE
from optlinear.selection.decision import Decision, biased_modules, copied_modules, decide, require_experts
from optlinear.selection.skip_names import SkipNames
from optlinear.selection.structure import block_of, find_blocks
from optlinear.selection.token_tables import choose_tables, unskipped_tables
from optlinear.tokens.sample import planned_sample
from optlinear.weight.buckets import partition
from optlinear.weight.expert_shares import divide_experts
from optlinear.weight.frozen import CHUNK_ELEMENTS
from optlinear.weight.placement import offloaded_rows, rows_per_shard, shard_count
from optlinear.weight.sliced import slice_rows

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from optlinear.checkpoint.files import PathLike

    ModelSource: TypeAlias = PreTrainedModel | PreTrainedConfig | PathLike

_TOKENS = range(1, 1 << 27)


class Planner:
    """Builds the model on the meta device once, and then works out the memory for any settings."""

    def __init__(
        self,
        model_or_config: "ModelSource",
        settings: Settings,
        world_size: int = 1,
        *,
        dtype: torch.dtype | None = None,
        batch_size: int = 1,
        seq_len: int = 2048,
        gradient_checkpointing: bool = True,
        zero_stage: int = 0,
        trust_remote_code: bool = False,
        memory: int | str | None = None,
        gguf_file: str | None = None,
    ) -> None:
        from optlinear.loading.hf.construction import skeleton
        from optlinear.loading.hf.inspection import check_same_format, planned_formats, take_reader
        from optlinear.loading.hf.model_config import read_config

        self.settings, self.checkpointing = settings, gradient_checkpointing
        self.world_size = check_int("world_size", world_size, 1)
        self.zero_stage = check_int("zero_stage", zero_stage, 0, 3)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.tokens = self.batch_size * check_int("seq_len", seq_len, 1)
        self.memory = None if memory is None else parse_size(memory)
        gguf = named_file(model_or_config, {"gguf_file": gguf_file})
        config = read_config(model_or_config if gguf is None else as_folder(gguf).name, trust_remote_code)
        if gguf is not None:
            config.name_or_path = gguf.gguf_file
        is_nested = getattr(config, "quantization_config", None) is None
        reader = take_reader(config)
        self.reader = reader if reader is not None and reader.is_quantized else None
        stored_dtype = config.dtype or torch.bfloat16
        live = isinstance(model_or_config, nn.Module)
        self.dtype = dtype or getattr(model_or_config if live else config, "dtype", None) or torch.bfloat16
        self.model = skeleton(
            config, self.dtype, type(model_or_config).__name__ if live else None, trust_remote_code
        )
        skipped = SkipNames(settings.skip_modules)
        skipped.note(self.model)
        skipped.check()
        self.decision: Decision = decide(self.model, settings, task_heads(self.model))
        require_experts(settings.expert_parallel, self.decision.frozen)
        adapter = self.settings.adapter
        keeps_inputs = adapter is not None and not method_for(adapter).is_additive
        self.step_memory = StepMemory(self.model, self.decision.frozen, self.dtype, keeps_inputs)
        self.stored_formats: dict[str, Format | None] = {}
        frozen = self.decision.frozen
        if self.reader is not None:
            self.stored_formats = planned_formats(self.model, frozen, self.reader, is_nested, stored_dtype)
        for site in frozen:
            stored = self.stored_formats.get(site.key)
            if stored is not None:
                check_same_format(site, stored, settings)
        self.stored_tables: dict[Site, Format] = {}
        if self.reader is not None and self.reader.keeps_tables:
            tables = [table[0] for table in unskipped_tables(self.model, settings)]
            formats = planned_formats(self.model, tables, self.reader, is_nested, stored_dtype)
            self.stored_tables = {site: fmt for site in tables if (fmt := formats[site.key]) is not None}

    def _tables(self, settings: Settings) -> dict[Site, Format]:
        """The token tables that are packed."""
        stored = {site.key for site in self.stored_tables}
        chosen = [table[0] for table in choose_tables(self.model, settings) if table[0].key not in stored]
        return {site: settings.table_format(site.dtype) for site in chosen} | self.stored_tables

    def _format(self, site: Site, settings: Settings) -> Format:
        """A layer's format.

        As in a load, one that the checkpoint left unquantized stays so, unless it is experts.
        """
        is_spared = self.reader is not None and not site.is_experts
        other = dense_format(site.dtype) if is_spared else settings.format_for(site.dtype)
        return self.stored_formats.get(site.key) or other

    def _adapter_size(self) -> Size:
        """With all that the adapter trains beside its method's own parameters."""
        config, targets = self.decision.config, self.decision.targets
        if config is None:
            return Size(0)
        method = method_for(config)
        size = method.size(config, {site.name: site.shape for site in targets})
        count, layers = size.parameters, [site for site in targets if site.kind != "embedding"]
        if size.shared_bytes and len(layers) < len(targets):
            # An embedding takes no start from the base.
            size = method.size(config, {site.name: site.shape for site in layers})
        modules = plain_modules(self.model)
        paths = copied_modules(self.model, config, self.decision.task_heads)
        copies = [p for path in paths for p in modules[path].parameters(recurse=False)]
        copies = list(dict.fromkeys(copies)) if config.ensure_weight_tying else copies
        count += sum(bias.numel() for bias in {*biased_modules(self.model, config, targets, paths).values()})
        rows = named_rows(self.model, config.tokens_by_table(), config.ensure_weight_tying)
        count += sum(len(ids) * base_weight(tables[0]).shape[1] for tables, ids in rows)
        count += sum(p.numel() for p in copies)
        return size._replace(parameters=count)

    def _experts_parameters(self, shards: int) -> tuple[int, int]:
        """The values of the adapters on frozen experts: all of them, and those of the fullest rank's own."""
        config, frozen = self.decision.config, {site.key for site in self.decision.frozen}
        shapes = {s.name: s.shape for s in self.decision.targets if s.is_experts and s.key in frozen}
        if config is None or not shapes:
            return 0, 0
        own = {name: (_most_experts(experts, shards), *rest) for name, (experts, *rest) in shapes.items()}
        size = method_for(config).size
        return size(config, shapes).parameters, size(config, own).parameters  # type: ignore[arg-type]

    def _gather_buffer_bytes(self, sizes: dict[Site, int]) -> int:
        """A span of buckets, and the bucket that is fetched ahead. `sizes` are the gathered weights'."""
        blocks, by_block = find_blocks(self.model), defaultdict(list)
        for site, size in sizes.items():
            by_block[block_of(site.key, blocks) or site.key].append(size)
        spans = [
            [sum(own[index] for index in bucket) for bucket in span]
            for own in by_block.values()
            for span in partition(own)
        ]
        # Checkpointing enters a block at its first bucket in backward too.
        ahead = (span[0] if self.checkpointing else max(span[0], span[-1]) for span in spans)
        return max(map(sum, spans), default=0) + max(ahead, default=0)

    def _activations(self, settings: Settings) -> ActivationConfig | None:
        if not self.checkpointing:
            if settings.activations is not None:
                raise ConfigError("activations= switches gradient checkpointing on, so that cannot be off.")
            return None
        config = settings.activations or ActivationConfig()
        if config.budget == "auto" and self.memory is None:
            raise ConfigError(
                "budget='auto' depends on the device. Give its size to the plan, as in memory='80GB' or "
                "--memory 80GB."
            )
        return dataclasses.replace(config, tile_tokens=None) if self.zero_stage == 3 else config

    def _calibration_bytes(self, settings: Settings, resident: int) -> int:
        if settings.calibration is None or settings.quant is None:
            return 0
        if self.reader is not None:
            raise ConfigError("Calibration needs the original weights, and this model is quantized already.")
        fmt, hidden = settings.format_for(self.dtype), self.step_memory.hidden * self.dtype.itemsize
        return resident + calibration_bytes(
            self.model, self.decision.frozen, fmt, settings.calibration, hidden
        )

    def price(self, settings: Settings) -> Plan:
        found = self.pricer(settings)(self.tokens)
        return dataclasses.replace(found, expert_ways=self._expert_ways(settings, found.shards))

    def _can_send(self, shards: int) -> bool:
        counts = [site.shape[0] for site in self.decision.frozen if site.is_experts]
        return 1 < shards <= min(counts, default=0) and self.zero_stage < 3

    def _expert_ways(self, settings: Settings, shards: int) -> ExpertWays | None:
        if not self._can_send(shards):
            return None
        gather, send = (
            self.pricer(dataclasses.replace(settings, expert_parallel=on)) for on in (False, True)
        )
        ways = [Way(one.total_bytes, one.traffic_bytes) for one in (gather(self.tokens), send(self.tokens))]
        most = bisect.bisect_left(
            _TOKENS, ways[0].traffic_bytes, key=lambda tokens: send(tokens).traffic_bytes
        )
        return ExpertWays.compare(ways[0], ways[1], most, self.memory and USABLE * self.memory)

    def pricer(self, settings: Settings) -> Callable[[int], Plan]:
        """Return a quick function from the number of tokens in a step to the plan."""
        world, stage, frozen = self.world_size, self.zero_stage, self.decision.frozen
        shards = shard_count(settings.sharding, world)
        ratio = settings.offload_ratio
        formats = [self._format(site, settings) for site in frozen]
        sends = settings.expert_parallel and shards > 1
        if sends and stage == 3:
            raise ConfigError("expert_parallel=True cannot go with ZeRO stage 3. Use stage 1 or 2.")
        own = [
            (_own_rows(s, shards, sends), f.row_bytes(s.matrix[1]))
            for s, f in zip(frozen, formats, strict=True)
        ]
        sizes = {site: rows * size for site, (rows, size) in zip(frozen, own, strict=True)}
        kept = [size for site, size in sizes.items() if sends and site.is_experts]
        gathered = {site: size * shards for site, size in sizes.items() if not (sends and site.is_experts)}
        is_whole = shards == 1 and ratio == 0
        buffers = 0 if is_whole else self._gather_buffer_bytes(gathered)
        if sends and ratio:
            # A block's two projections, of which the experts in use are copied in.
            buffers += 2 * max(kept)
        tables = self._tables(settings)
        own += [
            (rows_per_shard(len(rows), shards), fmt.row_bytes(s.matrix[1]))
            for s, fmt in tables.items()
            for rows in slice_rows(*s.matrix, is_whole)
        ]
        base = sum(rows * size for rows, size in own)
        offloaded = sum(offloaded_rows(rows, ratio) * size for rows, size in own)
        parameters = list(self.model.parameters())
        dense = sum(p.nbytes for p in parameters) - sum(
            math.prod(s.matrix) * s.dtype.itemsize for s in (*frozen, *tables)
        )
        trainable, shared, start = self._adapter_size()
        # No engine splits or averages a rank's own experts. Only their replicas do the latter.
        on_experts, on_own = self._experts_parameters(shards) if sends else (0, 0)
        adapter, replicas = 4 * (trainable - on_experts), world // shards
        in_files = settings.offload_dir is not None

        def split(count: int, from_stage: int) -> int:
            return -(-count // world) if stage >= from_stage else count

        activations = self._activations(settings)
        offloads = activations is not None and activations.offload
        in_host_memory = activations is not None and offloads and activations.offload_dir is None
        fixed = Plan(
            model=self.model.config.name_or_path or type(self.model).__name__,
            format="+".join(dict.fromkeys(f.name for f in formats if not f.is_dense)) or "dense",
            world_size=world,
            shards=shards,
            zero_stage=stage,
            offload_ratio=ratio,
            tokens=self.tokens,
            gradient_checkpointing=self.checkpointing,
            total_parameters=sum(p.numel() for p in parameters) + trainable,
            trainable_parameters=trainable,
            base_bytes=base,
            offloaded_bytes=offloaded,
            dense_bytes=split(dense, 3),
            adapter_bytes=split(adapter, 3) + shared + 4 * on_own,
            gradient_bytes=split(adapter, 2) + 4 * on_own,
            # Two moments, and under ZeRO an fp32 master copy.
            optimizer_bytes=split((3 if stage else 2) * adapter, 1) + 8 * on_own,
            gather_buffer_bytes=buffers,
            activation_bytes=0,
            host_bytes=(0 if in_files else offloaded) + 4 * CHUNK_ELEMENTS,
            gather_traffic_bytes=2 * (shards - 1) * (base - sum(kept)),
            gradient_traffic_bytes=2 * adapter * (world - 1) // world
            + 8 * on_own * (replicas - 1) // replicas,
            embedding_format=settings.embedding_format,
            offloads_checkpoints=offloads,
            calibration_bytes=self._calibration_bytes(settings, base - offloaded + dense),
            blocks=len(self.step_memory.whole_widths),
            has_budget=activations is not None and activations.budget is not None,
            start_bytes=start and start + base - offloaded + dense + buffers,
            expert_parallel=sends,
        )
        step = Step(
            activations,
            is_quantized=not all(f.is_dense for f in formats),
            slices_head=bool(tables) and not is_whole,
            gather_buffers=buffers,
            trained=split(trainable - on_experts, 3) + on_own,
            expert_owners=shards if sends else 1,
            spare=int(USABLE * (self.memory or 0)) - fixed.total_bytes,
        )

        def price(tokens: int) -> Plan:
            blocks = self.step_memory.kept_blocks(step, tokens)
            return dataclasses.replace(
                fixed,
                tokens=tokens,
                activation_bytes=self.step_memory.device_bytes(step, tokens, sum(blocks)),
                host_bytes=fixed.host_bytes + in_host_memory * self.step_memory.checkpoint_bytes(tokens),
                kept_blocks=len(blocks),
                token_traffic_bytes=self.step_memory.token_traffic(step, tokens, len(blocks)),
            )

        return price

    def fitting(self, memory: int | str) -> list[Plan]:
        """For each format, the least sharding that fits in `memory`, or else the least offload."""
        limit, found = USABLE * parse_size(memory), []
        divisors = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0]
        ratios = (0.25, 0.5, 0.75, 1.0) if self.settings.adapter is not None else ()
        placements = [(0.0, n) for n in divisors] + [(ratio, self.world_size) for ratio in ratios]
        if self.settings.expert_parallel:
            placements = [(ratio, n) for ratio, n in placements if n == 1 or self._can_send(n)]
        suggested = [name for name, book in CODEBOOKS.items() if book.suggested and self.reader is None]
        for name in (None, *sorted(suggested, key=lambda name: -CODEBOOKS[name].bits)):
            quant = None if name is None else QuantizationConfig(format=name)
            for ratio, shards in placements:
                placed = {"sharding": shards, "offload_ratio": ratio, "offload_dir": None}
                tried = dataclasses.replace(self.settings, quant=quant, **placed)  # type: ignore[arg-type]
                option = self.pricer(tried)(self.tokens)
                if max(option.total_bytes, option.calibration_bytes, option.start_bytes) <= limit:
                    found.append(option)
                    break
        return found


def _most_experts(experts: int, shards: int) -> int:
    return len(divide_experts(experts, shards)[0])


def _own_rows(site: Site, shards: int, owns_experts: bool) -> int:
    """The fullest rank's."""
    experts, height, _ = site.shape
    if owns_experts and site.is_experts:
        return _most_experts(experts, shards) * height
    return rows_per_shard(experts * height, shards)


def plan(
    model_or_config: "ModelSource",
    lora_config: object = None,
    quant_config: object = None,
    world_size: int = 1,
    *,
    base_weight_sharding: Sharding | None = None,
    skip_modules: Iterable[str] = (),
    activations: ActivationConfig | None = None,
    embedding_format: str | None = None,
    calibration: object = None,
    expert_parallel: bool = False,
    **options: Any,
) -> Plan:
    """Work out the memory and traffic that each rank will need. It reads the model's config, and no weights.

    Args:
        model_or_config: A hub id, a folder, a config file, a GGUF file, a config or a model.
        lora_config: The adapter, as for `Init`. Its `base_weight_sharding` decides how the base is sharded.
        quant_config: The base's format, as for `Init`.
        world_size: The number of ranks.
        base_weight_sharding: For a base with no adapter. By default that is sharded over all ranks.
        skip_modules: As for `Init`.
        activations: As for `Init`.
        embedding_format: As for `Init`.
        calibration: As for `Init`. The data is not read.
        expert_parallel: As for `Init`. With or without it, the plan of sharded experts compares both ways.
        **options: `dtype`, `batch_size` (1), `seq_len` (2048), `gradient_checkpointing` (True), `zero_stage`
            (0), `trust_remote_code` (False), `memory`: the device's size, which `budget="auto"` needs, and
            `gguf_file`, as for `from_pretrained`. From the hub, that file is downloaded.

    Returns:
        The sizes, which print as a table.

    Raises:
        ConfigError: A setting is wrong, or the sharding does not divide `world_size`.
        CheckpointError: No config can be read from `model_or_config`.

    Examples:
        >>> lora = optlinear.LoRAConfig(16, base_weight_sharding=8)
        >>> sizes = optlinear.plan(name, lora, optlinear.QuantizationConfig(format="nf4"), world_size=8)
        >>> sizes.total_bytes < 24e9
        True
    """
    if lora_config is None and base_weight_sharding is None:
        base_weight_sharding = "auto"
    settings = make_settings(
        lora_config,
        quant_config,
        skip_modules,
        base_weight_sharding,
        activations=activations,
        embedding_format=embedding_format,
        calibration=planned_sample(calibration),
        expert_parallel=expert_parallel,
    )
    return Planner(model_or_config, settings, world_size, **options).price(settings)
