"""What `plan` returns, and how it prints."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from optlinear.basics.sizes import format_size, format_table
from optlinear.planning.expert_ways import ExpertWays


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
        expert_parallel: Whether each rank owns whole experts.
        token_traffic_bytes: The tokens' bytes that it then receives in a step, if routing is even.
        expert_ways: For sharded experts: `gathering` and `sending`, each with its `total_bytes` and
            `traffic_bytes`, the name of the `better`, and the `most_tokens` for which sending moves less.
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
    expert_parallel: bool = False
    token_traffic_bytes: int = 0
    expert_ways: ExpertWays | None = None

    @property
    def traffic_bytes(self) -> int:
        """All the bytes that are received in a step."""
        return self.gather_traffic_bytes + self.gradient_traffic_bytes + self.token_traffic_bytes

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
        """All fields and the totals, ready for JSON."""
        return dataclasses.asdict(self) | {
            "resident_bytes": self.resident_bytes,
            "total_bytes": self.total_bytes,
            "traffic_bytes": self.traffic_bytes,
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
            **({"Traffic per step: tokens": self.token_traffic_bytes} if self.expert_parallel else {}),
        }
        tables = f", {self.embedding_format} embedding and head" if self.embedding_format else ""
        title = (
            f"{self.model}: {self.total_parameters:,} parameters, {self.trainable_parameters:,} trainable\n"
            f"{self.format} base in {self.shards} shard(s) on {self.world_size} rank(s), "
            f"ZeRO stage {self.zero_stage}{tables}"
        )
        title += ", expert parallelism" * self.expert_parallel
        if self.has_budget:
            title += f"\n{self.kept_blocks} of {self.blocks} blocks keep their activations (estimate)"
        table = format_table([("Per rank", "Size"), *((k, format_size(v)) for k, v in rows.items())])
        return "\n\n".join(str(part) for part in (title, table, self.expert_ways) if part is not None)
