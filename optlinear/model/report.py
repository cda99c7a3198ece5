"""What `Init` did to a model."""

import re
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from optlinear import kernels
from optlinear.adapters.method import Adapter
from optlinear.basics.sizes import format_size, format_table
from optlinear.checkpoint.calibrated_base import live_digest
from optlinear.interop.engines import held_bytes, unwrap
from optlinear.layers.host import adapter_names, adapter_tensor_ids, named_adapters, selected_names
from optlinear.layers.sites import find_sites, frozen_weights, packed_sites, packed_tables
from optlinear.layers.state import choices_of, find_state
from optlinear.model.counts import count_parameters
from optlinear.routes.budget import count_kept
from optlinear.routes.summary import RouteUse, route_uses
from optlinear.selection.candidates import adapted_sites


@dataclass(frozen=True)
class Layer:
    """`format` is None for a dense module. `note` says why it is dense, or why it has no adapter."""

    name: str
    format: str | None
    adapters: tuple[str, ...]
    note: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. It prints as a table.

    Byte counts are for this rank, and parameter counts for the whole model.

    Attributes:
        layers: Each linear layer's `name`, `format` and `adapters`, and a `note` on why it lacks either.
        base_bytes: The packed frozen weights, offloaded ones included.
        offloaded_bytes: The part of those that is off the device.
        dense_bytes: The weights that are not packed, such as norms and the embedding.
        adapter_bytes: The adapters' parameters.
        trainable_parameters: How many parameters are trained.
        total_parameters: How many there are, packed ones included.
        shards: How many ranks share one copy of the base.
        kernel: The kernels that serve the model's device.
        adapters: The names of all adapters.
        active_adapters: The names of the active ones.
        token_changes: A sentence for each token repair. None if no tokenizer was given.
        calibration_tokens: The size of the calibration sample, or 0.
        base_digest: What identifies a calibrated base, or None.
        uncalibrated: In such a base, how many of each quantized layer's matrices the sample did not reach.
        routes: For each fast route and class of module: the `route`, the `modules`, whether it `is_taken`,
            and otherwise the `reason` and the `advice`. What depends on a batch shows after a first pass.
        checkpointed_blocks: With an activation budget, how many blocks ran in the last training pass.
        kept_blocks: How many of those kept their activations.
    """

    layers: tuple[Layer, ...]
    base_bytes: int
    offloaded_bytes: int
    dense_bytes: int
    adapter_bytes: int
    trainable_parameters: int
    total_parameters: int
    shards: int
    kernel: str
    adapters: tuple[str, ...]
    active_adapters: tuple[str, ...]
    token_changes: tuple[str, ...] | None
    calibration_tokens: int = 0
    base_digest: str | None = None
    uncalibrated: dict[str, int] = field(default_factory=dict, hash=False)
    routes: tuple[RouteUse, ...] = ()
    checkpointed_blocks: int = 0
    kept_blocks: int = 0

    @property
    def quantized(self) -> list[str]:
        """The names of the quantized layers."""
        return [layer.name for layer in self.layers if layer.format not in (None, "dense")]

    @property
    def adapted(self) -> list[str]:
        """The names of the layers that have an adapter."""
        return [layer.name for layer in self.layers if layer.adapters]

    @property
    def skipped(self) -> dict[str, str]:
        """For each layer that is not frozen and packed, the reason."""
        return {layer.name: layer.note for layer in self.layers if layer.format is None}

    @property
    def trainable_share(self) -> float:
        """The share of all parameters that is trained."""
        return self.trainable_parameters / max(1, self.total_parameters)

    def __repr__(self) -> str:
        held = {None: "skipped", "dense": "frozen, unquantized"}
        groups = Counter(
            (
                re.sub(r"\b\d+\b", "*", layer.name),
                held.get(layer.format, f"quantized, {layer.format}"),
                ", ".join(layer.adapters) or "-",
                layer.note,
            )
            for layer in self.layers
        )
        rows = [(name, count, *rest) for (name, *rest), count in groups.items()]
        placed = f", 1/{self.shards} of the whole" * (self.shards > 1)
        placed += f", {format_size(self.offloaded_bytes)} offloaded" * (self.offloaded_bytes > 0)
        if self.token_changes is None:
            tokens: tuple[str, ...] = ("not checked: no tokenizer was given",)
        else:
            tokens = self.token_changes or ("checked, nothing to change",)
        calibration = f"{self.calibration_tokens:,} tokens, base {self.base_digest}"
        missed = sum(self.uncalibrated.values())
        if missed:
            calibration += f"; {missed:,} layer(s) or expert matrices saw no token, and are not calibrated"
        kept = f"kept by {self.kept_blocks} of {self.checkpointed_blocks} blocks in the last training pass"
        summary = [
            ("Packed base", format_size(self.base_bytes) + placed),
            ("Dense rest", format_size(self.dense_bytes)),
            (
                "Adapters",
                f"{format_size(self.adapter_bytes)}, active: {', '.join(self.active_adapters) or 'none'}",
            ),
            (
                "Trainable",
                f"{self.trainable_parameters:,} of {self.total_parameters:,} ({self.trainable_share:.2%})",
            ),
            *[("Calibration", calibration)] * (self.base_digest is not None),
            *[("Activations", kept)] * bool(self.checkpointed_blocks),
            ("Kernel", self.kernel),
            *(("" if line else "Tokens", change) for line, change in enumerate(tokens)),
        ]
        tables = [format_table([("Layer", "Count", "Base", "Adapters", "Why"), *rows])]
        if self.routes:
            header = ("Route", "For", "Modules", "Count", "Taken")
            tables.append(format_table([header, *map(_route_row, self.routes)]))
        return "\n\n".join([*tables, format_table(summary)])


def _route_row(use: RouteUse) -> tuple[object, ...]:
    verdict = "yes" if use.is_taken else f"no: {use.reason}"
    if use.advice:
        verdict += f". {use.advice}"
    return use.route, use.when, use.kind, len(use.modules), verdict


def _with_tables(layers: tuple[Layer, ...], model: nn.Module) -> tuple[Layer, ...]:
    by_name = {layer.name: layer for layer in layers}
    for key, table in packed_tables(model).items():
        name = key.removesuffix(".weight")
        by_name[name] = Layer(name, table.format.name, by_name[name].adapters if name in by_name else (), "")
    return tuple(by_name.values())


def _uncalibrated(model: nn.Module) -> dict[str, int]:
    counts = {
        site.name: site.base.calibrated.idle_experts if site.base.calibrated else site.shape[0]
        for site in packed_sites(model)
        if not site.base.format.is_dense
    }
    return {name: count for name, count in counts.items() if count}


def report(model: nn.Module) -> Report:
    """Describe what was quantized, adapted and skipped in a model, and why. Print it after each load.

    Args:
        model: Any model, usually one that `Init` made.

    Returns:
        The description, with the fast routes that are taken, the bytes held, the kernels and the token
        repairs. It prints as a table.

    Examples:
        >>> "model.layers.0.mlp.up_proj" in optlinear.report(model).quantized
        True
    """
    routes, model = route_uses(model), unwrap(model)
    digest = live_digest(model)
    state, choices = find_state(model), choices_of(model)
    token_changes = None if state is None else state.tokens.changes
    sites = find_sites(model)
    known = {site.key for site in sites}
    sites += [site for site in adapted_sites(model) if site.key not in known]
    layers = tuple(
        Layer(site.name, None, tuple(site.adapters), choices.dense.get(site.name, "not frozen"))
        if site.host is None
        else Layer(
            site.name,
            site.base.format.name,
            tuple(site.adapters),
            choices.unadapted.get(site.name, ""),
        )
        for site in sites
    )
    layers = _with_tables(layers, model)
    weights, parameters = frozen_weights(model), list(model.parameters())
    owned = adapter_tensor_ids(model)
    shared = {t for _, _, _, adapter in named_adapters(model, Adapter) for t in adapter.shared_tensors()}
    device = next((item.device for item in (*weights, *parameters)), None)
    kept_blocks, checkpointed_blocks = count_kept(model)
    return Report(
        layers=layers,
        base_bytes=sum(weight.nbytes for weight in weights),
        offloaded_bytes=sum(weight.offloaded.nbytes for weight in weights),
        dense_bytes=sum(held_bytes(p) for p in parameters if id(p) not in owned),
        adapter_bytes=sum(held_bytes(p) for p in parameters if id(p) in owned)
        + sum(tensor.nbytes for tensor in shared),
        trainable_parameters=count_parameters(model, only_trainable=True),
        total_parameters=count_parameters(model),
        shards=max((weight.placement.shards for weight in weights), default=1),
        kernel="none" if device is None or device.type == "meta" else kernels.describe(device),
        adapters=tuple(adapter_names(model)),
        active_adapters=tuple(selected_names(model)),
        token_changes=None if token_changes is None else tuple(token_changes),
        calibration_tokens=max((w.calibrated.tokens for w in weights if w.calibrated), default=0),
        base_digest=digest,
        uncalibrated={} if digest is None else _uncalibrated(model),
        routes=routes,
        checkpointed_blocks=checkpointed_blocks,
        kept_blocks=kept_blocks,
    )
