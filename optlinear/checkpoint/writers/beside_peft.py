"""Adding to an adapter that stock PEFT has saved on a frozen base: the record, and what PEFT leaves out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file
from torch import Tensor, nn

from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import read_json, write_json
from optlinear.checkpoint.same_base import mark_edited
from optlinear.checkpoint.writers.own_base import keep_base
from optlinear.checkpoint.writers.peft_adapter import base_notes, named_base, place_notes, write_notes
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.errors import StateError
from optlinear.interop.engines import is_partitioned
from optlinear.interop.stock_peft import stock_configs
from optlinear.layers.sites import packed_sites
from optlinear.layers.unfrozen import changed_buffers, unfrozen_parameters

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def complete_stock_save(
    model: "PreTrainedModel",
    folder: Path,
    adapters: Mapping[str, str | None],
    writes: bool,
    active: Sequence[str] = (),
) -> None:
    """`adapters` has the name of the adapter in each subfolder, and in "", which is the folder itself."""
    mark_edited(model)
    sites = packed_sites(model)
    for place, name in adapters.items() if writes and sites else ():
        notes = base_notes(model, sites, (), has_own_tables=False) | place_notes(model, folder, place)
        notes[names.BY_STOCK_PEFT] = True
        config = read_json(folder / place / names.CONFIG_FILE)
        if config.get("layer_replication"):
            # PEFT repeats those blocks again when it loads the adapter.
            notes.pop(names.BLOCKS, None)
        if not place and name is not None:
            notes[names.GROUP] = names.group_entry(adapters, active)
        with replacing(folder / place, names.CONFIG_FILE) as new:
            keys = _add_unfrozen(model, folder / place, new)
            if keys:
                notes[names.UNFROZEN] = keys
            base = named_base(model)
            if base is not None and config.get("base_model_name_or_path") == model.name_or_path:
                config |= {
                    "base_model_name_or_path": base.name,
                    "revision": config.get("revision") or base.revision,
                }
            write_json(new / names.CONFIG_FILE, config)
            write_notes(notes, new)
    keep_base(model, folder, writes)


def _changed_tensors(model: nn.Module) -> dict[str, Tensor]:
    """By their live keys. Each of PEFT's own tensors has its adapter's name in its key."""
    pefts, seen, found = stock_configs(model).keys(), set(), {}
    for key, tensor in (unfrozen_parameters(model) | changed_buffers(model)).items():
        if pefts.isdisjoint(key.split(".")) and id(tensor) not in seen:
            seen.add(id(tensor))
            found[key] = tensor
    return found


def _add_unfrozen(model: nn.Module, folder: Path, new: Path) -> dict[str, str]:
    """Write PEFT's file into `new` again, with the changed tensors that it lacks. Returns their keys."""
    changed = _changed_tensors(model)
    if not changed:
        return {}
    file = folder / names.WEIGHTS_FILE
    tensors = load_file(file) if file.exists() else {}
    stored = {names.without_wrappers(key) for key in tensors}
    lacking = {key: t for key, t in changed.items() if names.without_wrappers(names.key(key)) not in stored}
    if lacking and (not file.exists() or any(map(is_partitioned, lacking.values()))):
        raise StateError(
            f"PEFT has saved its adapter in {folder}, but without {next(iter(lacking))}, which training has "
            "changed too. Name its module in modules_to_save, or give the adapter's config to Init."
        )
    if lacking:
        write_tensors(
            new / names.WEIGHTS_FILE, tensors | {names.key(k): t.detach() for k, t in lacking.items()}
        )
    return {names.without_wrappers(key): names.key(key) for key in lacking}
