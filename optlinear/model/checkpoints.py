"""Putting a trainer's checkpoint on a live model, whether optlinear or PEFT wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from optlinear.adapters.method import Adapter
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter, weights_file
from optlinear.checkpoint.files import WeightFiles, read_json, read_typed_config
from optlinear.checkpoint.same_model import RESUME_ADVICE, check_resumed_base
from optlinear.checkpoint.saving import RESUME_FILE, has_resume_file, wrapped_model
from optlinear.errors import CheckpointError
from optlinear.interop.engines import full_shape
from optlinear.interop.stock_peft import inner_model, stock_configs
from optlinear.layers.host import adapter_names, named_adapters, selected_names
from optlinear.layers.ownership import ownership
from optlinear.log import warn
from optlinear.model import references
from optlinear.model.adapter_loading import AdapterLoad, read_stored
from optlinear.model.manage import keeping_modes
from optlinear.selection.candidates import find_candidates

# The entries of an optimizer's state that have the parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "state1")
START_ANEW = (
    "To go on from its adapter, call optlinear.load_adapter(model, checkpoint), and train without resuming."
)


def _notes(folder: Path) -> dict[str, Any]:
    file = folder / names.NOTES_FILE
    return read_json(file) if file.is_file() else {}


def _saved_names(checkpoint: Path) -> set[str] | None:
    """The names of the adapters that the run saved, if that is known. An earlier run may have left others."""
    group = StoredAdapter.open(checkpoint).group if weights_file(checkpoint) else None
    if group is not None:
        return {group.top, *group.others}
    if not has_resume_file(checkpoint):
        return None
    with WeightFiles([checkpoint / RESUME_FILE]) as files:
        return {key.partition(".adapters.")[2].partition(".")[0] for key in files.sources}


def _adapter_folders(model: nn.Module, checkpoint: Path) -> dict[str, Path]:
    """The folder of each adapter in the checkpoint, by the name that it has on this model."""
    inner = sorted(folder for folder in checkpoint.iterdir() if folder.is_dir() and weights_file(folder))
    saved = _saved_names(checkpoint)
    folders = {folder.name: folder for folder in inner if saved is None or folder.name in saved}
    if weights_file(checkpoint) is None:
        return folders
    free = [name for name in references.without_copies(model) if name not in folders]
    likely = [name for name in (*(saved or ()), "default", *selected_names(model), *free) if name in free]
    return {next(iter(likely), "default"): checkpoint} | folders


def _read_adapters(model: nn.Module, folders: dict[str, Path]) -> list[AdapterLoad]:
    """Raises `CheckpointError` if the script has another base, format, rank or alpha than the checkpoint."""
    loads = [read_stored(model, StoredAdapter.open(f), name, is_resumed=True) for name, f in folders.items()]
    for load in loads:
        group, live = load.stored.group, selected_names(model)
        active = [load.name if name == group.top else name for name in group.active] if group else live
        if live and active != live:
            raise CheckpointError(
                f"The checkpoint was training the adapters {active}, and this script has {live} active. "
                f"{RESUME_ADVICE}"
            )
    return loads


def _load_adapters(model: nn.Module, loads: list[AdapterLoad], optimizer: Optimizer | None) -> None:
    """Load the checkpoint's adapters, whatever their layers, but keep the dropout that this script chose."""
    known, shapes, replaced = adapter_names(model), _shapes(model), []
    with keeping_modes(model):
        for load in loads:
            selected = selected_names(model) or [load.name]
            load.check_fits(selected)
            filled_in_place = load.apply(selected)
            if load.name in known and not filled_in_place:
                replaced.append(load.name)
    references.adopt(model, [load.name for load in loads if load.name not in known])
    if replaced and optimizer is not None:
        raise CheckpointError(
            f"The checkpoint's adapter {replaced[0]!r} has other layers than the model had, so the optimizer "
            "that was given to the trainer does not fit it. Call optlinear.load_adapter(model, checkpoint) "
            "before you make the optimizer."
        )
    if replaced and shapes != _shapes(model):
        warn(
            f"The checkpoint's adapter {replaced[0]!r} has other layers than this script gave the model. "
            "Training goes on with the checkpoint's."
        )


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {key: tuple(full_shape(p)) for key, p in model.named_parameters(remove_duplicate=False)}


def check_stock_adapters(model: nn.Module, checkpoint: Path) -> None:
    """For a frozen base under stock PEFT, which would go on with the script's alpha, or under a wrapper."""
    if not ownership(model).has_base:
        return
    notes = _notes(checkpoint)
    if notes:
        check_resumed_base(wrapped_model(inner_model(model)), notes)
    for name, live in stock_configs(model).items():
        file = checkpoint / ("" if name == "default" else name) / names.CONFIG_FILE
        stored = read_typed_config(file) if file.is_file() else {}
        for field in stored.keys() & {"r", "lora_alpha", "use_rslora"}:
            if stored[field] != getattr(live, field, stored[field]):
                raise CheckpointError(
                    f"The checkpoint has {field}={stored[field]}, and this script has "
                    f"{getattr(live, field)}. Resume with the settings of that run."
                )


def load_values(model: nn.Module, checkpoint: Path, optimizer: Optimizer | None) -> None:
    """Load the checkpoint's adapters, and leave the reference as it is."""
    _load_adapters(model, _read_adapters(model, _adapter_folders(model, checkpoint)), optimizer)


def resume(model: nn.Module, checkpoint: Path, optimizer: Optimizer | None) -> bool:
    """Give the model the adapters and the reference of that run. Returns whether it had any adapter."""
    folders = _adapter_folders(model, checkpoint)
    loads = _read_adapters(model, folders)
    if folders and references.REFERENCE not in folders:
        had_copies = references.drop_copies(model)
        if had_copies:
            warn(f"The run in {checkpoint} used the bare base as its reference, so this run does too.")
    _load_adapters(model, loads, optimizer)
    return bool(loads)


def is_pefts(checkpoint: Path) -> bool:
    is_adapter = any(weights_file(folder) for folder in (checkpoint, *checkpoint.glob("*/")))
    notes = (read_json(file) for file in checkpoint.glob(f"**/{names.NOTES_FILE}"))
    return is_adapter and all(one.get(names.BY_STOCK_PEFT) for one in notes)


@contextmanager
def without_absent_reference(model: nn.Module, checkpoint: Path) -> Iterator[bool]:
    """Keep the trainer's own reference adapter if an engine's checkpoint has none."""
    is_absent = (
        references.REFERENCE in adapter_names(model) and not (checkpoint / references.REFERENCE).is_dir()
    )
    with references.hidden(model) if is_absent else nullcontext():
        yield is_absent


def follow_pefts_order(model: nn.Module, state: dict[Tensor, Any], checkpoint: Path) -> None:
    """Reorder the saved optimizer state, which is matched by position, from PEFT's order to ours."""
    for _, _, _, adapter in named_adapters(model, Adapter):
        theirs = [getattr(adapter, name) for name in adapter.peft_order]
        ours = [p for p in adapter.parameters() if any(p is other for other in theirs)]
        if all(p in state for p in ours):
            state.update(zip(theirs, [state[p] for p in ours], strict=True))
    trained = [site for site in find_candidates(model) if {*site.adapters} & {*selected_names(model)}]
    unfit = [slot.name for slot in names.slots(trained) if slot.flipped and state]
    for key, parameter in model.named_parameters():
        moments = [value for name, value in state.get(parameter, {}).items() if name in _MOMENTS]
        unfit += [key for moment in moments if moment is not None and moment.shape != parameter.shape]
    if unfit:
        raise CheckpointError(f"The optimizer's state in {checkpoint} does not fit {unfit[0]}. {START_ANEW}")
