"""A live adapter as the contents of PEFT's files."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.mirror import Mirror
from optlinear.adapters.rows import TokenRows
from optlinear.adapters.stored import AdapterFiles, Slot, Value
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.base_source import source_entry
from optlinear.checkpoint.calibrated_base import is_checkpoint, live_digest
from optlinear.checkpoint.files import write_json
from optlinear.checkpoint.overrides import changes_of, set_later
from optlinear.checkpoint.same_base import base_dtype, live_fingerprint
from optlinear.checkpoint.writers.own_base import place_for_base
from optlinear.checkpoint.writers.peft_extras import has_rows_beside_a_copy
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.errors import StateError
from optlinear.interop.architectures import peft_task_type
from optlinear.interop.engines import full_shape, own_class
from optlinear.layers.arrangement import arrangement_of
from optlinear.layers.host import named_adapters, plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors
from optlinear.layers.parameters import OwnBias
from optlinear.layers.sites import Site, quantized_formats
from optlinear.layers.state import BaseSource, ShownConfig, state_of
from optlinear.layers.token_rows import token_tables
from optlinear.log import warn
from optlinear.selection.candidates import find_candidates

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The config fields that say what an adapter is for, and not what it computes.
DESCRIPTIVE = ("base_model_name_or_path", "revision", "task_type")


def write_adapter(files: AdapterFiles, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Tied tables share an adapter, and safetensors refuses tensors that share memory.
    write_tensors(
        folder / names.WEIGHTS_FILE,
        {key: tensor.clone() for key, tensor in files.tensors.items()}
        if files.config.get("ensure_weight_tying")
        else files.tensors,
    )
    write_json(folder / names.CONFIG_FILE, files.config)
    write_notes(files.notes, folder)


def write_notes(notes: dict[str, Any], folder: Path) -> None:
    write_json(folder / names.NOTES_FILE, notes | {"format_version": names.version_for(notes)})


def named_base(model: nn.Module) -> BaseSource | None:
    """The base that the model's adapters name."""
    base, name = state_of(model).base, getattr(getattr(model, "config", None), "name_or_path", "")
    if base.named_source is not None and name == base.loaded_name:
        return base.named_source
    return BaseSource(os.path.abspath(name) if os.path.isdir(name) else name) if name else None


def place_notes(model: nn.Module, folder: Path, subfolder: str = "") -> dict[str, Any]:
    """The notes that say where the base is, for an adapter that is saved in `folder / subfolder`."""
    notes: dict[str, Any] = {}
    source = named_base(model)
    if source is not None:
        notes[names.SOURCE] = source_entry(source, folder / subfolder)
    if is_checkpoint(folder) and (shared := place_for_base(model, folder)) is not None:
        notes[names.SHARED_BASE] = str(shared)
    return notes


def export_adapter(
    model: "PreTrainedModel", name: str, value: Value, instead: Mapping[str, Adapter] | None = None
) -> AdapterFiles:
    """The contents of PEFT's files for one adapter.

    Args:
        value: Gathers a parameter.
        instead: Layers to save in place of the live ones, by their sites' names.
    """
    sites = find_candidates(model)
    targets = [site for site in sites if name in site.adapters]
    adapters: dict[Slot, Adapter] = {}
    for slot, site in zip(names.slots(targets), targets, strict=True):
        adapter = (instead or {}).get(site.name, site.adapters[name])
        if isinstance(adapter, Mirror):
            slot, adapter = dataclasses.replace(slot, flipped=True), adapter.source
        adapters[slot] = adapter
    methods: set[type[Adapter]] = {type(adapter) for adapter in adapters.values()}
    if len(methods) != 1:
        raise StateError(f"Adapter {name!r} must use one method throughout to be saved in PEFT's format.")
    (method,) = methods
    state, base = state_of(model), named_base(model)
    files = AdapterFiles(
        config={
            **target_fields(model, sites, targets),
            "peft_type": method.peft_type,
            "task_type": peft_task_type(model, bool(state.choices.task_heads)),
            "base_model_name_or_path": base and base.name,
            "revision": base and base.revision,
            "inference_mode": True,
        },
        tensors={},
        notes=base_notes(model, sites, targets),
    )
    shown = state.run.shown_configs.get(name)
    if shown is not None:
        files.config |= _users_changes(shown, name)
    method.save(adapters, files, value)
    is_tied = _add_copies(files, model, name, value) or len(set(adapters.values())) < len(adapters)
    files.config |= {"ensure_weight_tying": True} if is_tied else {}
    _add_biases(files, model, name, value, method, targets)
    _add_rows(files, model, name, value, method, targets)
    return files


def _users_changes(shown: ShownConfig, name: str) -> dict[str, Any]:
    """The fields that the user has set on `model.peft_config`, and that a save can write."""
    changed = {
        field: value for field, value in vars(shown.config).items() if value != shown.fields.get(field)
    }
    ignored = sorted(changed.keys() - {*DESCRIPTIVE, "inference_mode"})
    if ignored:
        warn(f"{ignored} were set on the PEFT config of {name!r}. That has no effect on the adapter.")
    return {field: changed[field] for field in DESCRIPTIVE if field in changed}


def target_fields(model: nn.Module, sites: Sequence[Site], targets: Sequence[Site]) -> dict[str, Any]:
    """The fields of PEFT's config that choose `targets` from among `sites`."""
    modules = [site.name for site in targets if not site.is_parameter]
    leaves = {name.rpartition(".")[2] for name in modules}
    matched = [name for name in plain_modules(model) if name.rpartition(".")[2] in leaves]
    # In a model with fused experts PEFT takes a short name such as down_proj to mean the experts too.
    short = matched == modules and not any(site.is_experts and site.kind is None for site in sites)
    fields = {
        "target_modules": sorted(leaves) if short else modules,
        "fan_in_fan_out": any(site.transposed and not site.is_experts and not site.kind for site in targets),
    }
    parameters = [site.name for site in targets if site.is_parameter]
    return fields | ({"target_parameters": parameters} if parameters else {})


def base_notes(
    model: "PreTrainedModel", sites: Sequence[Site], targets: Sequence[Site], has_own_tables: bool = True
) -> dict[str, Any]:
    """What merging needs to rebuild the base that training saw. Stock PEFT saves grown tables itself."""
    frozen = [site for site in sites if site.host is not None]
    formats = defaultdict(list)
    for key, spec in quantized_formats(model).items():
        formats[spec].append(names.without_wrappers(key))
    notes = {
        "format_version": 1,
        "dtype": base_dtype(model, (frozen or targets)[0]),
        "formats": formats,
        "model_class": own_class(model).__name__,
    }
    state = state_of(model)
    calibrated = live_digest(model)
    if calibrated is not None:
        notes[names.CALIBRATED_BASE] = calibrated
        notes |= {names.NEEDS_BASE_FILES: True} if state.base.needs_files else {}
    elif arrangement := arrangement_of(model):
        # A calibrated base is saved with its blocks as they are.
        notes[names.BLOCKS] = arrangement
    if state.base.digests.sketches:
        notes |= live_fingerprint(model).entries()
    changes = changes_of(model, state.base.stored_settings)
    if changes:
        notes["overrides"] = changes
        notes[names.SET_LATER] = set_later(model.config, state.base.built_settings)
    if has_own_tables and (state.tokens.changes or state.tokens.is_resized):
        notes["vocab_size"] = min(full_shape(base_weight(tied[0]))[0] for tied in token_tables(model))
        notes |= {names.SHRUNK: True} if state.tokens.has_shrunk else {}
    if state.tokens.changes:
        notes["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    if state.choices.task_heads:
        notes["id2label"] = model.config.id2label
        notes["pad_token_id"] = getattr(model.config.get_text_config(), "pad_token_id", None)
    return notes


def _add_copies(files: AdapterFiles, model: nn.Module, name: str, value: Value) -> bool:
    """Returns whether two trained copies share a weight."""
    copies = {path: copy for path, _, owner, copy in named_adapters(model, Copy) if owner == name}
    for path, copy in copies.items():
        for own in own_tensors(copy):
            files.tensors |= {names.key(path, field): value(t).clone() for field, t in own.items()}
    trained = [copy for copy in copies.values() if copy.group is not None]
    files.config["modules_to_save"] = list(dict.fromkeys(copy.group for copy in trained)) or None
    weights = [id(copy.weight) for copy in trained if hasattr(copy, "weight")]
    return len(set(weights)) < len(weights)


def _add_biases(
    files: AdapterFiles,
    model: nn.Module,
    name: str,
    value: Value,
    method: type[Adapter],
    targets: Sequence[Site],
) -> None:
    biases = {
        path.rpartition(".")[0]: own
        for path, _, owner, own in named_adapters(model, OwnBias)
        if owner == name
    }
    files.tensors |= {
        names.wrapped_key(path, "bias", targets): value(own.bias).clone() for path, own in biases.items()
    }
    only_adapted = biases.keys() <= {site.path for site in targets}
    files.config["bias"] = (
        "none" if not biases else f"{method.peft_type.lower()}_only" if only_adapted else "all"
    )


def _add_rows(
    files: AdapterFiles,
    model: "PreTrainedModel",
    name: str,
    value: Value,
    method: type[Adapter],
    targets: Sequence[Site],
) -> None:
    held = [
        (path, host, rows) for path, host, owner, rows in named_adapters(model, TokenRows) if owner == name
    ]
    tables: dict[TokenRows, str] = {}
    for path, host, rows in held:
        if rows not in tables or host is model.get_input_embeddings():
            tables[rows] = path
    files.tensors |= {names.key(path, names.TOKEN_ROWS): value(t.token_rows) for t, path in tables.items()}
    on_a_target = {path for path, _, _ in held} & {site.path for site in targets}
    if tables:
        peft_reads = (
            method.peft_reads_token_rows and not on_a_target and not has_rows_beside_a_copy(model, name)
        )
        place = files.config if peft_reads else files.notes
        place["trainable_token_indices"] = {path: list(rows.ids) for rows, path in tables.items()}
