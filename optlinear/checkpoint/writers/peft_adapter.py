"""A live adapter as the contents of PEFT's files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.rows import TokenRows
from optlinear.adapters.stored import AdapterFiles, Value
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import write_json
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.errors import StateError
from optlinear.integrations.internals.architectures import peft_task_type
from optlinear.integrations.internals.engines import full_shape, own_class
from optlinear.layers.host import named_adapters, plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors, token_tables
from optlinear.layers.record import find_state
from optlinear.layers.sites import Site, find_sites
from optlinear.log import warn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def write_adapter(files: AdapterFiles, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    write_tensors(folder / names.WEIGHTS_FILE, files.tensors)
    write_json(folder / names.CONFIG_FILE, files.config)
    write_json(folder / names.NOTES_FILE, files.notes)


def export_adapter(model: "PreTrainedModel", name: str, value: Value) -> AdapterFiles:
    """`value(parameter)` gives each parameter whole."""
    sites = find_sites(model)
    targets = [site for site in sites if name in site.adapters]
    adapters = {slot: site.adapters[name] for slot, site in zip(names.slots(targets), targets, strict=True)}
    methods: set[type[Adapter]] = {type(adapter) for adapter in adapters.values()}
    if len(methods) != 1:
        raise StateError(f"Adapter {name!r} must use one method throughout to be saved in PEFT's format.")
    (method,) = methods
    state = find_state(model)
    files = AdapterFiles(
        config={
            **_targets(model, sites, targets),
            "peft_type": method.peft_type,
            "task_type": peft_task_type(model, bool(state and state.task_heads)),
            "base_model_name_or_path": getattr(getattr(model, "config", None), "name_or_path", None) or None,
            "revision": None if state is None else state.revision,
            "bias": "none",
            "inference_mode": True,
        },
        tensors={},
        notes=_notes(model, sites),
    )
    method.save(adapters, files, value)
    _add_overlays(files, model, name, value, method)
    return files


def _targets(model: nn.Module, sites: Sequence[Site], targets: Sequence[Site]) -> dict[str, Any]:
    modules = [site.name for site in targets if not site.is_experts]
    leaves = {name.rpartition(".")[2] for name in modules}
    matched = [name for name in plain_modules(model) if name.rpartition(".")[2] in leaves]
    # In a model with fused experts PEFT takes a short name such as down_proj to mean the experts too.
    short = matched == modules and not any(site.is_experts for site in sites)
    fields = {
        "target_modules": sorted(leaves) if short else modules,
        "fan_in_fan_out": any(site.transposed and not site.is_experts for site in targets),
    }
    parameters = [site.name for site in targets if site.is_experts]
    return fields | ({"target_parameters": parameters} if parameters else {})


def _notes(model: "PreTrainedModel", sites: Sequence[Site]) -> dict[str, Any]:
    """What merging needs to rebuild the base that training saw."""
    frozen = [site for site in sites if site.host is not None]
    formats = defaultdict(list)
    for site in frozen:
        if not site.base.format.is_dense:
            formats[site.base.format.spec].append(site.key)
    notes = {
        "format_version": names.FORMAT_VERSION,
        "dtype": str(frozen[0].dtype).removeprefix("torch."),
        "formats": formats,
        "model_class": own_class(model).__name__,
    }
    state = find_state(model)
    if state is not None and state.token_changes:
        notes["vocab_size"] = min(full_shape(base_weight(tied[0]))[0] for tied in token_tables(model))
        notes["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    if state is not None and state.task_heads:
        notes["id2label"] = model.config.id2label
        notes["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    return notes


def _add_overlays(
    files: AdapterFiles, model: "PreTrainedModel", name: str, value: Value, method: type[Adapter]
) -> None:
    groups: dict[str, None] = {}
    tables: dict[TokenRows, str] = {}
    for path, host, owner, adapter in named_adapters(model, nn.Module):
        if owner == name and isinstance(adapter, Copy):
            groups |= {} if adapter.group is None else {adapter.group: None}
            for own in own_tensors(adapter):
                files.tensors |= {names.key(path, field): value(t).clone() for field, t in own.items()}
        elif owner == name and isinstance(adapter, TokenRows):
            if adapter not in tables or host is model.get_input_embeddings():
                tables[adapter] = path
    files.config["modules_to_save"] = list(groups) or None
    files.tensors |= {names.key(path, names.TOKEN_ROWS): value(t.token_rows) for t, path in tables.items()}
    if not tables:
        return
    indices = {path: list(rows.ids) for rows, path in tables.items()}
    if method.peft_reads_token_rows:
        files.config["trainable_token_indices"] = indices
    else:
        files.notes["trainable_token_indices"] = indices
        warn(
            f"Adapter {name!r} has trained token rows, which PEFT cannot read with {method.__name__}: it "
            "would leave them out. optlinear's load_adapter and merging read them."
        )
