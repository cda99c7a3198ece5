"""Writing a packed base: each rank's rows as they are held, plus the dense rest."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optlinear.checkpoint import companions
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.base_source import files_of
from optlinear.checkpoint.calibrated_base import live_digest
from optlinear.checkpoint.files import PathLike, check_index, write_json
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.checkpoint.peft_keys import CONFIG_FILE, without_wrappers
from optlinear.checkpoint.readers.packed_base import (
    CALIBRATED,
    FORMAT_VERSION,
    INDEX_FILE,
    ORDERS,
    STOP_FILE,
    PackedBase,
)
from optlinear.checkpoint.shared_folders import require_shared
from optlinear.checkpoint.writers.shards import write_shards
from optlinear.errors import CheckpointError, StateError
from optlinear.interop.architectures import copy_model_code, tied_keys
from optlinear.interop.engines import is_partitioned, own_class, unwrap, whole
from optlinear.interop.stock_peft import stock_configs
from optlinear.layers.host import plain_modules
from optlinear.layers.merge import require_unmerged
from optlinear.layers.overlays import own_tensors
from optlinear.layers.packed_table import table_of
from optlinear.layers.sites import packed_sites, packed_tables
from optlinear.layers.state import own_state
from optlinear.layers.unfrozen import changed_buffers, unfrozen_parameters
from optlinear.weight import ranks
from optlinear.weight.calibrated import Calibrated, base_digest
from optlinear.weight.peers import changed_apart
from optlinear.weight.sliced import SlicedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FILE_BYTES = 1 << 30


def dense_rest(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The frozen parameters and persistent buffers, with one name for each that is tied."""
    tied, pefts = tied_keys(model), stock_configs(model).keys()
    found = {
        without_wrappers(f"{path}.{name}").lstrip("."): tensor
        for path, module in plain_modules(model).items()
        for own in own_tensors(module)
        for name, tensor in own.items()
        # Each of stock PEFT's own tensors has its adapter's name in its key.
        if table_of(tensor) is None and pefts.isdisjoint(f"{path}.{name}".split("."))
    }
    return ((key, t) for key, t in found.items() if key not in tied or found.get(tied[key]) is not t)


def save_base(model: nn.Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Save the packed base, without adapters, so that it can be loaded again without quantizing.

    Open the folder with `from_pretrained` inside `Init`, on any number of ranks. A calibrated base also gets
    the original's tokenizer, processor and licence. With a sharded or partitioned model every rank must call
    this.

    Args:
        model: A transformers model that `Init` made.
        path: The folder to write, which the ranks that hold the first copy of the base must share.
        overwrite: Replace another calibrated base in that folder, without which its adapters may be lost.

    Raises:
        StateError: The model has no frozen base, or has merged adapters.
        CheckpointError: The folder holds another model, calibrated base or adapter, or a rank cannot see it.

    Examples:
        >>> optlinear.save_base(model, "packed")
        >>> with optlinear.Init(optlinear.LoRAConfig(16)):
        ...     model = AutoModelForCausalLM.from_pretrained("packed")
    """
    model = unwrap(model)
    sites = [dataclasses.replace(s, path=without_wrappers(s.path)) for s in packed_sites(model)]
    if not sites or not hasattr(model, "config"):
        raise StateError("save_base needs a transformers model with a frozen base, as Init makes.")
    require_unmerged(model, "save the base")
    placement = sites[0].base.placement
    shared = placement.shards > 1 or any(map(is_partitioned, model.parameters()))
    with ranks.alone(not shared), ExitStack() as stack:
        task = stack.enter_context(ranks.together("save_base", {}, seconds=ranks.SAVE_SECONDS))
        if placement.shards > 1:
            require_shared(Path(path), range(placement.shards), "each rank saves its own rows of the base")
        editions = task.meet([site.base.edition for site in sites])
        for site, *by_rank in zip(sites, *editions, strict=True):
            if len(set(by_rank)) > 1:
                raise changed_apart(site.key)
        tables = _tables(model)
        own_tables = [(key, _own_part(table)) for key, table in tables.items()]
        leads = not ranks.has_peers() or ranks.rank() == 0
        rest = {key: value.cpu() for key, t in dense_rest(model) if (value := whole(t)) is not None and leads}
        orders = {s.key: table for s in sites if (table := s.base.format.orders)}
        orders |= {key: t.format.orders for key, t in tables.items() if t.format.orders}
        rest |= {f"{ORDERS}:{own.name}": own.table for own in orders.values()}
        folder = stack.enter_context(_replacing_base(model, Path(path), overwrite)) if leads else None
        folder = Path(task.meet(str(folder))[0])
        files = write_shards(folder, "packed_base-dense", _unshared(rest), _FILE_BYTES) if leads else {}
        if leads or ranks.rank() < placement.shards:
            rows = itertools.chain(((s.key, s.base.own_packed()) for s in sites), own_tables)
            own = ((f"{key}:{placement.index}", packed) for key, packed in rows)
            files |= write_shards(folder, f"packed_base-part{placement.index}", own, _FILE_BYTES)
        parts = task.meet(files)
        if leads:
            weights = {s.key: [s.base.format.spec, *s.matrix] for s in sites}
            weights |= {key: [t.format.spec, t.rows, t.width] for key, t in tables.items()}
            metadata: dict[str, Any] = {"shards": placement.shards, "packed": weights}
            if orders:
                metadata[ORDERS] = {key: f"{ORDERS}:{own.name}" for key, own in orders.items()}
            records = {site.key: site.base.calibrated for site in sites if site.base.calibrated}
            if records:
                metadata[CALIBRATED] = records
            _write_description(model, folder, metadata, parts)
    own_state(model).base.saved_in = Path(path).absolute()


def stored_digest(folder: Path) -> str | None:
    """The digest of the calibrated base in `folder`, or None if it holds none."""
    with suppress(AttributeError, CheckpointError, KeyError, TypeError):
        records = check_index(folder / INDEX_FILE)["metadata"][CALIBRATED].values()
        return (
            base_digest(Calibrated(*record) for record in records)
            if (folder / "config.json").exists()
            else None
        )
    return None


def base_files(folder: Path) -> companions.Files:
    """The files of the packed base in `folder`."""
    own = companions.matching(folder, ("config.json", *_weight_files(folder)))
    return own | companions.of_model(folder) | companions.model_code(folder)


def _weight_files(folder: Path) -> set[str]:
    with suppress(CheckpointError):
        return {INDEX_FILE, *check_index(folder / INDEX_FILE)["weight_map"].values()}
    return set()


def _tables(model: nn.Module) -> dict[str, SlicedWeight]:
    """The packed tables, with one key for each that is tied."""
    found, tied = packed_tables(model), tied_keys(model)
    return {key: table for key, table in found.items() if found.get(tied.get(key, "")) is not table}


def _own_part(table: SlicedWeight) -> Tensor:
    """The rows of a table that this rank writes. Every rank must call this.

    In memory a rank holds some rows of each slice, but its file must hold consecutive rows.
    """
    wanted, parts = table.placement.own_rows(table.rows), []
    for own, _ in table.slices:
        rows = table.packed_rows(own.start, own.stop)
        parts.append(
            rows[max(0, wanted.start - own.start) : max(0, wanted.stop - own.start)].to("cpu", copy=True)
        )
    return torch.cat(parts)


def _unshared(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    seen = set()
    for key, tensor in tensors.items():
        yield key, tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())


@contextmanager
def _replacing_base(model: nn.Module, folder: Path, overwrite: bool) -> Iterator[Path]:
    has_base = (folder / INDEX_FILE).exists()
    if ((folder / "config.json").exists() and not has_base) or (folder / CONFIG_FILE).exists():
        raise CheckpointError(f"{folder} holds another model or an adapter. Give save_base its own folder.")
    earlier = stored_digest(folder)
    if earlier not in (None, live_digest(model)) and not overwrite:
        raise CheckpointError(
            f"{folder} holds another calibrated base, {earlier}, which its adapters may not be able to do "
            "without. Choose another folder, or pass overwrite=True."
        )
    files = _original_companions(model, folder)
    stale = (*_weight_files(folder), *(companions.OUTDATED if files and has_base else ()))
    with replacing(folder, "config.json", lambda name: companions.is_among(name, stale)) as new:
        companions.copy(files, new)
        yield new


def _original_companions(model: nn.Module, folder: Path) -> companions.Files:
    """The original's tokenizer and related files, which merges and exports of a calibrated base need."""
    has_users = companions.tokenizer_files(folder) and not (folder / INDEX_FILE).exists()
    source = own_state(model).base.source
    if live_digest(model) is not None and source is not None and not has_users:
        # The files may have gone.
        with suppress(CheckpointError):
            original = files_of(source, companions.ALL)
            if companions.tokenizer_files(original) or companions.processor_files(original):
                return companions.of_model(original)
    return {}


def _write_description(
    model: "PreTrainedModel",
    folder: Path,
    metadata: dict[str, Any],
    parts: list[dict[str, str]],
) -> None:
    weight_map = {key: name for part in parts for key, name in part.items()}
    config = model.config.to_diff_dict()
    config["architectures"] = [own_class(model).__name__]
    config["transformers_weights"] = STOP_FILE
    version = FORMAT_VERSION if CALIBRATED in metadata else 1
    config["quantization_config"] = {"quant_method": PackedBase.method, "format_version": version}
    state = own_state(model)
    # What training has changed is no longer the original's.
    trained = unfrozen_parameters(model) | changed_buffers(model)
    metadata |= Fingerprint(marks=state.base.digests.marks, sketches=state.base.digests.sketches).entries(
        without=trained
    )
    write_json(folder / INDEX_FILE, {"metadata": metadata, "weight_map": weight_map})
    write_json(folder / "config.json", config)
    if config.get("auto_map"):
        copy_model_code(model, folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
