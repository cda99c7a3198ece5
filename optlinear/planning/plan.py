"""What a run will need on each rank, from a config alone."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from optlinear.adapters.method import Size, method_for
from optlinear.basics.checks import check_int
from optlinear.basics.sizes import format_size, format_table, parse_size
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
from optlinear.planning.step_memory import Step, StepMemory
from optlinear.routes.spare import USABLE
from optlinear.selection.decision import Decision, biased_modules, copied_modules, decide
from optlinear.selection.skip_names import SkipNames
from optlinear.selection.structure import block_of, find_blocks
from optlinear.selection.token_tables import choose_tables
from optlinear.tokens.sample import planned_sample
from optlinear.weight.buckets import partition
from optlinear.weight.frozen import CHUNK_ELEMENTS
from optlinear.weight.placement import offloaded_rows, rows_per_shard, shard_count
from optlinear.weight.sliced import slice_rows

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from optlinear.checkpoint.files import PathLike

    ModelSource: TypeAlias = PreTrainedModel | PreTrainedConfig | PathLike


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` returns: the bytes that the fullest rank needs. It prints as a table.

    `activation_bytes`, `calibration_bytes` and `start_bytes` are estimates. The other sizes are exact.

    Attributes:
        model: The model's class.
        format: The format of the base. Several are joined, as in "fp8+nvfp4".
        world_size: The number of ranks.
        shards: How many ranks share one copy of the base.
        zero_stage: DeepSpeed's ZeRO stage, or 0.
        offload_ratio: The share of the base that is offloaded.
        tokens: The tokens in one step on each rank.
        gradient_checkpointing: Whether that is on.
        total_parameters: The whole model's parameters.
        trainable_parameters: Those that are trained.
        base_bytes: The packed frozen weights, offloaded ones included.
        offloaded_bytes: The part of those that is off the device.
        dense_bytes: The weights that are not packed, such as norms and the embedding.
        adapter_bytes: The adapter's parameters and frozen tensors, such as a PiSSA or OLoRA start.
        gradient_bytes: The parameters' gradients.
        optimizer_bytes: AdamW's state.
        gather_buffer_bytes: The buffers into which sharded or offloaded weights are fetched.
        activation_bytes: The activations at the peak of a step.
        host_bytes: What is kept in host memory.
        gather_traffic_bytes: The base's bytes that are received in one forward and backward pass.
        gradient_traffic_bytes: The same for gradients.
        embedding_format: The format of the embedding and the head, if they are packed.
        offloads_checkpoints: Whether checkpointed inputs are kept off the device.
        calibration_bytes: The most on the device while calibrating, the model included. Otherwise 0.
        blocks: How many blocks the model has.
        kept_blocks: How many of them keep their activations under `ActivationConfig`'s budget.
        has_budget: Whether there is such a budget.
        start_bytes: The most on the device while PiSSA's exact SVD runs, the model included. Otherwise 0.
    """

    model: str
    format: str
    world_size: int
    shards: int
    zero_stage: int
    offload_ratio: float
    tokens: int
    gradient_checkpointing: bool
    total_parameters: int
    trainable_parameters: int
    base_bytes: int
    offloaded_bytes: int
    dense_bytes: int
    adapter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    gather_buffer_bytes: int
    activation_bytes: int
    host_bytes: int
    gather_traffic_bytes: int
    gradient_traffic_bytes: int
    embedding_format: str | None = None
    offloads_checkpoints: bool = False
    calibration_bytes: int = 0
    blocks: int = 0
    kept_blocks: int = 0
    has_budget: bool = False
    start_bytes: int = 0

    @property
    def resident_bytes(self) -> int:
        """The bytes on the device after loading."""
        return self.base_bytes - self.offloaded_bytes + self.dense_bytes + self.adapter_bytes

    @property
    def total_bytes(self) -> int:
        """The bytes on the device at the peak of a training step."""
        training = (
            self.gradient_bytes + self.optimizer_bytes + self.gather_buffer_bytes + self.activation_bytes
        )
        return self.resident_bytes + training

    def to_dict(self) -> dict[str, Any]:
        """All fields and the two totals, ready for JSON."""
        return dataclasses.asdict(self) | {
            "resident_bytes": self.resident_bytes,
            "total_bytes": self.total_bytes,
        }

    def __repr__(self) -> str:
        checkpointing = (
            ", checkpointed" * self.gradient_checkpointing + ", offloaded" * self.offloads_checkpoints
        )
        rows = {
            "Packed base": self.base_bytes - self.offloaded_bytes,
            "Dense rest": self.dense_bytes,
            "Adapters": self.adapter_bytes,
            "Gradients and optimizer (AdamW)": self.gradient_bytes + self.optimizer_bytes,
            "Gather buffers": self.gather_buffer_bytes,
            f"Activations (estimate, {self.tokens} tokens{checkpointing})": self.activation_bytes,
            "Total on the device": self.total_bytes,
            **({"While calibrating (estimate)": self.calibration_bytes} if self.calibration_bytes else {}),
            **({"While finding the start (estimate)": self.start_bytes} if self.start_bytes else {}),
            "Host memory": self.host_bytes,
            "Traffic per step: base": self.gather_traffic_bytes,
            "Traffic per step: gradients": self.gradient_traffic_bytes,
        }
        tables = f", {self.embedding_format} embedding and head" if self.embedding_format else ""
        title = (
            f"{self.model}: {self.total_parameters:,} parameters, {self.trainable_parameters:,} trainable\n"
            f"{self.format} base in {self.shards} shard(s) on {self.world_size} rank(s), "
            f"ZeRO stage {self.zero_stage}{tables}"
        )
        if self.has_budget:
            title += f"\n{self.kept_blocks} of {self.blocks} blocks keep their activations (estimate)"
        return f"{title}\n\n" + format_table(
            [("Per rank", "Size"), *((k, format_size(v)) for k, v in rows.items())]
        )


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
        config = read_config(model_or_config, trust_remote_code)
        is_nested = getattr(config, "quantization_config", None) is None
        self.reader = take_reader(config)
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

    def _gather_buffer_bytes(self, sizes: list[int]) -> int:
        """A span of buckets, and the bucket that is fetched ahead. `sizes` are the frozen weights'."""
        blocks, by_block = find_blocks(self.model), defaultdict(list)
        for site, size in zip(self.decision.frozen, sizes, strict=True):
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
        return self.pricer(settings)(self.tokens)

    def pricer(self, settings: Settings) -> Callable[[int], Plan]:
        """Return a quick function from the number of tokens in a step to the plan."""
        world, stage, frozen = self.world_size, self.zero_stage, self.decision.frozen
        shards = shard_count(settings.sharding, world)
        ratio = settings.offload_ratio
        formats = [self._format(site, settings) for site in frozen]
        own = [
            (rows_per_shard(s.matrix[0], shards), f.row_bytes(s.matrix[1]))
            for s, f in zip(frozen, formats, strict=True)
        ]
        is_whole = shards == 1 and ratio == 0
        buffers = 0 if is_whole else self._gather_buffer_bytes([rows * size * shards for rows, size in own])
        tables = [table[0] for table in choose_tables(self.model, settings)]
        own += [
            (rows_per_shard(len(rows), shards), settings.table_format(s.dtype).row_bytes(s.matrix[1]))
            for s in tables
            for rows in slice_rows(*s.matrix, is_whole)
        ]
        base = sum(rows * size for rows, size in own)
        offloaded = sum(offloaded_rows(rows, ratio) * size for rows, size in own)
        parameters = list(self.model.parameters())
        dense = sum(p.nbytes for p in parameters) - sum(
            math.prod(s.matrix) * s.dtype.itemsize for s in (*frozen, *tables)
        )
        trainable, shared, start = self._adapter_size()
        adapter = 4 * trainable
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
            adapter_bytes=split(adapter, 3) + shared,
            gradient_bytes=split(adapter, 2),
            # Two moments, and under ZeRO an fp32 master copy.
            optimizer_bytes=split((12 if stage else 8) * trainable, 1),
            gather_buffer_bytes=buffers,
            activation_bytes=0,
            host_bytes=(0 if in_files else offloaded) + 4 * CHUNK_ELEMENTS,
            gather_traffic_bytes=2 * (shards - 1) * base,
            gradient_traffic_bytes=2 * adapter * (world - 1) // world,
            embedding_format=settings.embedding_format,
            offloads_checkpoints=offloads,
            calibration_bytes=self._calibration_bytes(settings, base - offloaded + dense),
            blocks=len(self.step_memory.whole_widths),
            has_budget=activations is not None and activations.budget is not None,
            start_bytes=start and start + base - offloaded + dense + buffers,
        )
        step = Step(
            activations,
            is_quantized=not all(f.is_dense for f in formats),
            slices_head=bool(tables) and not is_whole,
            gather_buffers=buffers,
            trained=split(trainable, 3),
            spare=int(USABLE * (self.memory or 0)) - fixed.total_bytes,
        )

        def price(tokens: int) -> Plan:
            kept = self.step_memory.kept_blocks(step, tokens)
            return dataclasses.replace(
                fixed,
                tokens=tokens,
                activation_bytes=self.step_memory.device_bytes(step, tokens, sum(kept)),
                host_bytes=fixed.host_bytes + in_host_memory * self.step_memory.checkpoint_bytes(tokens),
                kept_blocks=len(kept),
            )

        return price

    def fitting(self, memory: int | str) -> list[Plan]:
        """For each format, the least sharding that fits in `memory`, or else the least offload."""
        limit, found = USABLE * parse_size(memory), []
        divisors = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0]
        ratios = (0.25, 0.5, 0.75, 1.0) if self.settings.adapter is not None else ()
        placements = [(0.0, n) for n in divisors] + [(ratio, self.world_size) for ratio in ratios]
        suggested = [name for name, book in CODEBOOKS.items() if book.suggested and self.reader is None]
        for name in (None, *sorted(suggested, key=lambda name: -CODEBOOKS[name].bits)):
            quant = None if name is None else QuantizationConfig(format=name)
            for ratio, shards in placements:
                placed = {"sharding": shards, "offload_ratio": ratio, "offload_dir": None}
                option = self.price(dataclasses.replace(self.settings, quant=quant, **placed))  # type: ignore[arg-type]
                if max(option.total_bytes, option.calibration_bytes, option.start_bytes) <= limit:
                    found.append(option)
                    break
        return found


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
    **options: Any,
) -> Plan:
    """Work out the memory and traffic that each rank will need. It reads the model's config, and no weights.

    Args:
        model_or_config: A hub id, a folder, a config file, a config or a model.
        lora_config: The adapter, as for `Init`. Its `base_weight_sharding` decides how the base is sharded.
        quant_config: The base's format, as for `Init`.
        world_size: The number of ranks.
        base_weight_sharding: For a base with no adapter. By default that is sharded over all ranks.
        skip_modules: As for `Init`.
        activations: As for `Init`.
        embedding_format: As for `Init`.
        calibration: As for `Init`. The data is not read.
        **options: `dtype`, `batch_size` (1), `seq_len` (2048), `gradient_checkpointing` (True), `zero_stage`
            (0), `trust_remote_code` (False), and `memory`: the device's size, which `budget="auto"` needs.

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
    )
    return Planner(model_or_config, settings, world_size, **options).price(settings)
