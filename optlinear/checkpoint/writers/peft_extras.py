"""Tensors of the base in an adapter's file: those that training changed, and those that only PEFT needs."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from optlinear.adapters.rows import TokenRows
from optlinear.adapters.stored import AdapterFiles, Value
from optlinear.checkpoint import peft_keys as names
from optlinear.interop.engines import is_partitioned, whole
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors
from optlinear.layers.packed_table import table_of
from optlinear.layers.token_rows import tied_to_embedding
from optlinear.layers.unfrozen import changed_buffers, unfrozen_parameters
from optlinear.selection.candidates import adapted_sites
from optlinear.selection.names import ancestors, ends_with

if TYPE_CHECKING:
    from transformers import PreTrainedModel


# PEFT finds no module of this name, and shows it in its error.
_STOP_TARGET = "this-adapter-has-token-rows-that-PEFT-cannot-read--load-it-inside-optlinear-Init"


def add_unfrozen(files: AdapterFiles, model: nn.Module, name: str, value: Value) -> None:
    """Add the base's tensors that training has changed, under the keys by which PEFT loads them too."""
    parameters = unfrozen_parameters(model)
    tensors = parameters | changed_buffers(model)
    targets = adapted_sites(model, name) if tensors else []
    keys, seen = {}, set()
    for key, tensor in tensors.items():
        path, _, own_name = key.rpartition(".")
        in_file = names.wrapped_key(path, own_name, targets)
        # A key is taken if the adapter has its own copy of that tensor.
        if in_file not in files.tensors and id(tensor) not in seen:
            seen.add(id(tensor))
            keys[key] = in_file
            files.tensors[in_file] = (value(tensor) if key in parameters else tensor).clone()
    if keys:
        files.notes[names.UNFROZEN] = keys


def hide_from_peft(files: AdapterFiles) -> None:
    """Make stock PEFT fail on an adapter of which it would leave a part out."""
    fields = ("target_modules", "target_parameters")
    files.notes[names.HIDDEN_FROM_PEFT] = {field: files.config.pop(field, None) for field in fields}
    files.config["target_modules"] = [_STOP_TARGET]


def has_rows_beside_a_copy(model: nn.Module, name: str) -> bool:
    """Whether the adapter has rows in the embedding, and a whole copy of the head that is tied to it."""
    own = [getattr(module, "adapters", {}) for module in tied_to_embedding(model)]
    kinds = [type(adapters[name]) if name in adapters else None for adapters in own]
    return kinds[:1] == [TokenRows] and Copy in kinds


def add_frozen_for_peft(files: AdapterFiles, model: "PreTrainedModel", name: str) -> bool:
    """Add the frozen values without which PEFT cannot open the adapter. Returns whether it gets all rows."""
    unfrozen = {
        names.key(key.rpartition(".")[0], names.TOKEN_ROWS) for key in files.notes.get(names.UNFROZEN, ())
    }
    if unfrozen & files.tensors.keys():
        # PEFT would look for that table inside its wrapper for the rows.
        return False
    table = _table_with_rows(files, model, name)
    more = table | _namesakes(files, model)
    if more:
        files.tensors |= more
        files.notes[names.FOR_PEFT] = list(more)
    return bool(table) or "trainable_token_indices" not in files.notes


def _is_split(tensor: Tensor) -> bool:
    """Whether the tensor is split across ranks, which may not all be calling now to gather it."""
    table = table_of(tensor)
    return is_partitioned(tensor) or (table is not None and table.placement.shards > 1)


def _table_with_rows(files: AdapterFiles, model: "PreTrainedModel", name: str) -> dict[str, Tensor]:
    """The embedding with the trained rows written in. PEFT cannot load rows beside a copy of a tied head."""
    if not has_rows_beside_a_copy(model, name):
        return {}
    embedding = model.get_input_embeddings()
    path = next(path for path, module in plain_modules(model).items() if module is embedding)
    is_target = any(key.startswith(f"{names.key(path)}.lora_") for key in files.tensors)
    if is_target or _is_split(weight := base_weight(embedding)):
        return {}
    table, rows = whole(weight).to("cpu", copy=True), files.tensors[names.key(path, names.TOKEN_ROWS)]
    table[list(embedding.adapters[name].ids)] = rows.to(table)
    return {names.key(path, "weight"): table}


def _namesakes(files: AdapterFiles, model: nn.Module) -> dict[str, Tensor]:
    """Other modules with a saved module's name.

    PEFT takes `norm` to mean all of them, and needs their values.
    """
    saved = files.config["modules_to_save"] or ()
    return {
        key: whole(tensor).to("cpu", copy=True)
        for path, module in plain_modules(model).items()
        if any(ends_with(outer, entry) for outer in (*ancestors(path), path) for entry in saved)
        for own in own_tensors(module)
        for field, tensor in own.items()
        if (key := names.key(path, field)) not in files.tensors and not _is_split(tensor)
    }
