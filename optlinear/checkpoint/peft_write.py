"""A live adapter as the contents of PEFT's files."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from optlinear.adapters.lora import LoRA
from optlinear.adapters.pvera import PVeRA
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import write_json
from optlinear.errors import StateError
from optlinear.layers.host import named_adapters, plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors, token_tables
from optlinear.layers.sites import Site, find_sites
from optlinear.layers.state import find_state, own_class
from optlinear.log import warn
from optlinear.weight.partitioned import full_shape

Value = Callable[[Tensor], Tensor]


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    try:
        save_file(
            {key: t.cpu().contiguous() for key, t in tensors.items()}, path, {"format": "pt", **metadata}
        )
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    # safetensors creates its files readable by their owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)


@dataclass
class AdapterFiles:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: dict[str, Any]

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_tensors(folder / names.WEIGHTS_FILE, self.tensors)
        write_json(folder / names.CONFIG_FILE, self.config)
        write_json(folder / names.NOTES_FILE, self.notes)


def export_adapter(model: Any, name: str, value: Value) -> AdapterFiles:
    """`value(parameter)` gives each parameter whole."""
    sites = find_sites(model)
    targets = [site for site in sites if site.host is not None and name in site.host.adapters]
    adapters = {site.name: site.host.adapters[name] for site in targets}
    if len({type(adapter) for adapter in adapters.values()}) != 1:
        raise StateError(f"Adapter {name!r} must be all LoRA or all PVeRA to be saved in PEFT's format.")
    state = find_state(model)
    files = AdapterFiles(
        config={
            **_targets(model, sites, targets),
            "task_type": _task_type(model, bool(state and state.task_heads)),
            "base_model_name_or_path": getattr(getattr(model, "config", None), "name_or_path", None) or None,
            "revision": None if state is None else state.revision,
            "bias": "none",
            "inference_mode": True,
        },
        tensors={},
        notes=_notes(model, sites),
    )
    prefixes = names.site_prefixes(targets)
    by_prefix = {prefixes[site]: adapter for site, adapter in adapters.items()}
    if isinstance(adapters[targets[0].name], LoRA):
        _add_lora(files, adapters, prefixes, value)
        for site in filter(names.is_flipped, targets):
            keys = [f"{prefixes[site.name]}.lora_{half}.weight" for half in "AB"]
            flipped = names.flip(files.tensors[keys[0]], files.tensors[keys[1]], site.shape[0])
            files.tensors |= zip(keys, flipped, strict=True)
    else:
        _add_pvera(files, by_prefix, value)
    _add_overlays(files, model, name, value)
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


def _task_type(model: Any, has_task_head: bool) -> str | None:
    name = type(model).__name__
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "CAUSAL_LM"
    if name.endswith("ForSequenceClassification") and has_task_head:
        return "SEQ_CLS"
    if name.endswith("ForConditionalGeneration") and model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM" if model.main_input_name == "input_ids" else None
    return None


def _notes(model: Any, sites: Sequence[Site]) -> dict[str, Any]:
    """What merging needs to rebuild the base that training saw."""
    frozen = [site for site in sites if site.host is not None]
    formats = defaultdict(list)
    for site in frozen:
        if not site.host.base.format.is_dense:
            formats[site.host.base.format.spec].append(site.key)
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


def _add_lora(files: AdapterFiles, adapters: dict[str, LoRA], prefixes: dict[str, str], value: Value) -> None:
    config = next(iter(adapters.values())).config
    ranks, alphas = {}, {}
    for site, lora in adapters.items():
        a, b, rank = value(lora.lora_A), value(lora.lora_B), lora.r
        if lora.start is not None:
            # The start only repairs the quantized base. Subtracting it fits the file to the original base.
            a, b = torch.cat([a, lora.start[0].to(a)]), torch.cat([b, -lora.start[1].to(b)], dim=1)
            rank *= 2
            files.notes["loftq"] = True
        files.tensors |= {f"{prefixes[site]}.lora_A.weight": a, f"{prefixes[site]}.lora_B.weight": b}
        unchanged = rank == lora.r and lora.config.use_rslora == config.use_rslora
        ranks[site] = rank
        alphas[site] = (
            lora.alpha if unchanged else lora.scale * (math.sqrt(rank) if config.use_rslora else rank)
        )
    files.config |= {
        "peft_type": "LORA",
        "lora_dropout": config.lora_dropout,
        "use_rslora": config.use_rslora,
    }
    for field, pattern, by_site in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        values = list(by_site.values())
        files.config[field] = usual = max(dict.fromkeys(values), key=values.count)
        files.config[pattern] = {f"^{re.escape(site)}": v for site, v in by_site.items() if v != usual}


def _add_pvera(files: AdapterFiles, adapters: dict[str, PVeRA], value: Value) -> None:
    first = next(iter(adapters.values()))
    if any(adapter.projection is not first.projection for adapter in adapters.values()):
        raise StateError(
            "These PVeRA layers were made one by one and share no projection, which PEFT's format needs. "
            "Build them with delay_lora_init=True and call init_lora(model)."
        )
    for prefix, adapter in adapters.items():
        for vector in ("pvera_lambda_b", "pvera_lambda_d"):
            files.tensors[f"{prefix}.{vector}"] = value(getattr(adapter, vector))
    config = first.config
    if config.save_projection:
        files.tensors |= zip(names.PROJECTION_KEYS, (first.projection.a, first.projection.b), strict=True)
    fields = (
        "r d_initial pvera_dropout projection_prng_key save_projection sample_at_inference generator_seed"
    )
    files.config |= {"peft_type": "PVERA"} | {field: getattr(config, field) for field in fields.split()}
    files.notes["kl_weight"] = config.kl_weight


def _add_overlays(files: AdapterFiles, model: Any, name: str, value: Value) -> None:
    groups: dict[str, None] = {}
    tables: dict[TokenRows, str] = {}
    for path, host, owner, adapter in named_adapters(model, Copy | TokenRows):
        if owner == name and isinstance(adapter, Copy):
            groups |= {} if adapter.group is None else {adapter.group: None}
            for own in own_tensors(adapter):
                files.tensors |= {names.key(path, field): value(t).clone() for field, t in own.items()}
        elif owner == name and (adapter not in tables or host is model.get_input_embeddings()):
            tables[adapter] = path
    files.config["modules_to_save"] = list(groups) or None
    files.tensors |= {names.key(path, names.TOKEN_ROWS): value(t.token_rows) for t, path in tables.items()}
    if not tables:
        return
    indices = {path: list(rows.ids) for rows, path in tables.items()}
    if files.config["peft_type"] == "LORA":
        files.config["trainable_token_indices"] = indices
    else:
        files.notes["trainable_token_indices"] = indices
        warn(
            f"Adapter {name!r} has trained token rows, which PEFT cannot read with PVeRA: it would "
            "leave them out. optlinear's load_adapter and merging read them."
        )
