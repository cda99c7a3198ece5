"""An export's adapter as a PEFT folder, with the names that the base beside it has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from optlinear.adapters.lora import LoRA, LoRAConfig
from optlinear.adapters.stored import AdapterFiles, Slot
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import write_json
from optlinear.checkpoint.writers.peft_adapter import target_fields
from optlinear.checkpoint.writers.published_adapter import as_in_the_whole_model, is_text_part
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.interop.architectures import peft_task_type
from optlinear.interop.old_names import peft_renames
from optlinear.layers.sites import Site
from optlinear.selection.candidates import find_candidates

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Gives a tensor of the model under the keys, and in the parts, that the exported base has.
Renamer = Callable[[str, Tensor], dict[str, Tensor]]


class Term(NamedTuple):
    """What a site's adapter adds: `left [experts, out, rank] @ right [experts, rank, in]`."""

    site: Site
    left: Tensor
    right: Tensor


def write_for_transformers(
    model: "PreTrainedModel", terms: Sequence[Term], folder: Path, publish: Callable[[str], str]
) -> None:
    """Fused experts have one pair of tensors for all, as PEFT holds them. `publish` renames a path."""
    sites = [term.site for term in terms]
    adapters = {
        slot: _lora(slot, right.flatten(0, 1), left.permute(1, 2, 0).flatten(1))
        for slot, (_, left, right) in zip(names.slots(sites), terms, strict=True)
    }
    files = _files(model, adapters, target_fields(model, find_candidates(model), sites))
    if any(is_text_part(site.path, publish(site.path)) for site in sites):
        as_in_the_whole_model(files, publish)
    _write(files, folder)


def write_for_servers(model: "PreTrainedModel", terms: Sequence[Term], folder: Path, rename: Renamer) -> None:
    """Each matrix of the base, and so each expert's, has a pair of tensors under its own name."""
    adapters, paths = {}, defaultdict(list)
    for term in terms:
        for path, left, right in _matrices(term, rename):
            slot = Slot(path, (1, len(left), right.shape[1]), term.site.dtype, names.key(path))
            adapters[slot] = _lora(slot, right.clone(), left)
            paths[term.site].append(path)
    transposed = any(site.transposed for site in paths)
    files = _files(model, adapters, {"fan_in_fan_out": transposed})
    is_alone = any(is_text_part(site.path, published[0]) for site, published in paths.items())
    if peft_renames(model) and _peft_fuses(paths) and not is_alone:
        _target_for_peft(files.config, paths)
    else:
        # PEFT would not find its way from these keys to other names. It stops if it finds no target.
        files.config["target_modules"] = [path for published in paths.values() for path in published]
    _write(files, folder)


def _peft_fuses(sites: Iterable[Site]) -> bool:
    """Whether PEFT would make one adapter of all the experts' own. It does so only for gated experts."""
    parameters = {site.parameter for site in sites if site.is_experts}
    return "up_proj" not in parameters


def _target_for_peft(config: dict[str, Any], paths: Mapping[Site, Sequence[str]]) -> None:
    """Name the layers as the model has them. PEFT renames the keys, and fuses the experts' factors."""
    config["target_modules"] = [site.path for site in paths if not site.is_experts]
    experts = [site for site in paths if site.is_experts]
    if experts:
        config["target_parameters"] = [site.key for site in experts]
    for site in experts:
        # The ranks of a gate and an up projection add up.
        parts = len(paths[site]) // site.shape[0]
        for field in ("rank_pattern", "alpha_pattern") if parts > 1 else ():
            config[field][site.parameter] = parts * config["r"]


def _matrices(term: Term, rename: Renamer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The path and the factors of each matrix that the files have for a site."""
    site, (experts, outputs, _) = term.site, term.site.shape
    # Renaming the rows' numbers shows where each row goes.
    numbers = torch.arange(experts * outputs, device="cpu").view(*site.stored_shape[:-2], outputs, 1)
    for key, part in rename(site.key, numbers).items():
        expert, rows = int(part[0]) // outputs, part.flatten() % outputs
        yield key.removesuffix(".weight"), term.left[expert, rows], term.right[expert]


def _lora(slot: Slot, a: Tensor, b: Tensor) -> LoRA:
    """Its alpha is its rank, since the factors have their scale in them already."""
    experts = slot.shape[0]
    rank = len(a) // experts
    return LoRA(LoRAConfig(rank, rank), slot.name, a, b, experts)


def _files(model: "PreTrainedModel", adapters: dict[Slot, LoRA], targets: dict[str, Any]) -> AdapterFiles:
    config = targets | {
        "peft_type": LoRA.peft_type,
        "task_type": peft_task_type(model, False),
        # Any path would lead nowhere, or to another base, once the export has been moved.
        "base_model_name_or_path": None,
        "inference_mode": True,
        "bias": "none",
    }
    files = AdapterFiles(config, {}, {})
    LoRA.save(adapters, files, Tensor.detach)
    return files


def _write(files: AdapterFiles, folder: Path) -> None:
    folder.mkdir()
    write_tensors(folder / names.WEIGHTS_FILE, files.tensors)
    write_json(folder / names.CONFIG_FILE, files.config)
