"""Resuming a trainer from the adapters in a checkpoint, whether optlinear or PEFT wrote it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter, weights_file
from optlinear.checkpoint.files import WeightFiles, read_json, read_typed_config
from optlinear.checkpoint.same_model import RESUME_ADVICE, check_resumed_base
from optlinear.checkpoint.saving import RESUME_FILE, has_resume_file, wrapped_model
from optlinear.errors import CheckpointError
from optlinear.interop.engines import Shell, full_shape, master_copy, unwrap, whole
from optlinear.interop.stock_peft import inner_model, stock_configs
from optlinear.layers.host import adapter_names, named_adapters, selected_names
from optlinear.layers.sites import is_prepared
from optlinear.log import warn
from optlinear.model import references
from optlinear.model.adapter_loading import AdapterLoad, read_stored
from optlinear.model.manage import keeping_modes
from optlinear.patches.patching import Function, Patch, given_arguments
from optlinear.patches.peft.recognition import adapter_model
from optlinear.selection.candidates import find_candidates

# The entries of an optimizer's state that have the parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "state1")
_START_ANEW = (
    "To go on from its adapter, call optlinear.load_adapter(model, checkpoint), and train without resuming."
)


def _notes(folder: Path) -> dict[str, Any]:
    file = folder / names.NOTES_FILE
    return read_json(file) if file.is_file() else {}


def _saved_names(checkpoint: Path) -> set[str] | None:
    """The names of the adapters that the run saved, if that is known. An earlier run may have left others."""
    if weights_file(checkpoint) and (group := StoredAdapter.open(checkpoint).group) is not None:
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


def _load_adapters(model: nn.Module, loads: list[AdapterLoad], optimizer: object) -> None:
    """Load the checkpoint's adapters, whatever their layers, but keep the dropout that this script chose."""
    known, shapes, replaced = adapter_names(model), _shapes(model), []
    with keeping_modes(model):
        for load in loads:
            selected = selected_names(model) or [load.name]
            load.check_fits(selected)
            if not load.apply(selected) and load.name in known:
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


def _check_stock_adapters(model: nn.Module, checkpoint: Path) -> None:
    """For a frozen base under stock PEFT, which would go on with the script's alpha, or under a wrapper."""
    if (notes := _notes(checkpoint)) and is_prepared(model):
        check_resumed_base(wrapped_model(inner_model(model)), notes)
    for name, live in stock_configs(model).items() if is_prepared(model) else ():
        file = checkpoint / ("" if name == "default" else name) / names.CONFIG_FILE
        stored = read_typed_config(file) if file.is_file() else {}
        for field in stored.keys() & {"r", "lora_alpha", "use_rslora"}:
            if stored[field] != getattr(live, field, stored[field]):
                raise CheckpointError(
                    f"The checkpoint has {field}={stored[field]}, and this script has "
                    f"{getattr(live, field)}. Resume with the settings of that run."
                )


def _follow_reference(model: nn.Module, checkpoint: Path, folders: dict[str, Path]) -> None:
    """Drop the reference adapter if the checkpoint has none: that run compared against the bare base."""
    if folders and references.REFERENCE not in folders and references.drop_copies(model):
        warn(f"The run in {checkpoint} used the bare base as its reference, so this run does too.")


def _is_pefts(checkpoint: Path) -> bool:
    is_adapter = any(weights_file(folder) for folder in (checkpoint, *checkpoint.glob("*/")))
    notes = (read_json(file) for file in checkpoint.glob(f"**/{names.NOTES_FILE}"))
    return is_adapter and all(one.get(names.BY_STOCK_PEFT) for one in notes)


def _under_engine(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


@contextmanager
def _without_absent_reference(model: nn.Module, checkpoint: Path) -> Iterator[bool]:
    """Keep the trainer's own reference adapter if an engine's checkpoint has none."""
    is_absent = (
        references.REFERENCE in adapter_names(model) and not (checkpoint / references.REFERENCE).is_dir()
    )
    with references.hidden(model) if is_absent else nullcontext():
        yield is_absent


def _load_from_checkpoint(stock: Function) -> Function:
    def load(self: Any, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        checkpoint = Path(resume_from_checkpoint)
        own = adapter_model(self.model)
        if own is None and not _under_engine(self):
            _check_stock_adapters(unwrap(self.model), checkpoint)
        if own is None or not checkpoint.is_dir():
            return stock(self, resume_from_checkpoint, model)
        if not _under_engine(self):
            folders = _adapter_folders(own, checkpoint)
            loads = _read_adapters(own, folders)
            _follow_reference(own, checkpoint, folders)
            _load_adapters(own, loads, self.optimizer)
            if loads and not has_resume_file(checkpoint):
                return None
            # Only that file has the weights that the user unfroze.
            model = own if model is None and isinstance(self.model, Shell) else model
        with _without_absent_reference(own, checkpoint):
            return stock(self, resume_from_checkpoint, model)

    return load


def _load_best_model(stock: Function) -> Function:
    def load(self: Any) -> None:
        own, checkpoint = adapter_model(self.model), Path(self.state.best_model_checkpoint)
        if own is None or _under_engine(self) or not checkpoint.is_dir():
            return stock(self)
        _load_adapters(own, _read_adapters(own, _adapter_folders(own, checkpoint)), None)
        return None

    return load


def _before_engine(stock: Function) -> Function:
    """Load the adapters before DeepSpeed or FSDP splits the model, after which its layers cannot change."""

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, self, *args, **kwargs)["resume_from_checkpoint"]
        if given and _under_engine(self) and Path(given).is_dir():
            _prepare_for_engine(self, Path(given))
        return stock(self, *args, **kwargs)

    return train


def _prepare_for_engine(trainer: Any, checkpoint: Path) -> None:
    _check_stock_adapters(unwrap(trainer.model), checkpoint)
    if (own := adapter_model(trainer.model)) is None:
        return
    if _is_pefts(checkpoint) and trainer.is_fsdp_enabled:
        raise CheckpointError(
            f"{checkpoint} is stock PEFT's, and FSDP would need the optimizer's state under optlinear's "
            f"names. {_START_ANEW}"
        )
    folders = _adapter_folders(own, checkpoint)
    loads = _read_adapters(own, folders)
    _follow_reference(own, checkpoint, folders)
    _load_adapters(own, loads, trainer.optimizer)


def _deepspeed_load(stock: Function) -> Function:
    def load(deepspeed_engine: Any, checkpoint_path: str, load_module_strict: bool = True) -> None:
        if (own := adapter_model(deepspeed_engine)) is None:
            return stock(deepspeed_engine, checkpoint_path, load_module_strict)
        checkpoint = Path(checkpoint_path)
        is_pefts = _is_pefts(checkpoint)
        from_file = {p: whole(p).clone() for p in own.parameters() if p.requires_grad and is_pefts}
        with _without_absent_reference(own, checkpoint) as is_absent:
            stock(deepspeed_engine, checkpoint_path, load_module_strict and not (is_absent or is_pefts))
        # ZeRO matches its state to the parameters by position. Comparing its copy of their values checks that
        # match.
        for parameter, value in from_file.items():
            if not torch.allclose(master_copy(parameter).to(value), value, rtol=1e-2, atol=1e-6):
                raise CheckpointError(
                    f"ZeRO's state in {checkpoint} does not fit this adapter. {_START_ANEW}"
                )

    return load


def _follow_pefts_order(model: nn.Module, state: dict[Tensor, Any], checkpoint: Path) -> None:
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
        raise CheckpointError(f"The optimizer's state in {checkpoint} does not fit {unfit[0]}. {_START_ANEW}")


def _load_optimizer(stock: Function) -> Function:
    def load(self: Any, checkpoint: str | None) -> None:
        stock(self, checkpoint)
        if checkpoint and (own := adapter_model(self.model)) is not None and _is_pefts(Path(checkpoint)):
            _follow_pefts_order(own, self.optimizer.state, Path(checkpoint))

    return load


def trainer_patches(module: Any) -> list[Patch]:
    return [
        Patch(module.Trainer, "_load_from_checkpoint", "resume_from_checkpoint model", _load_from_checkpoint),
        Patch(module.Trainer, "_inner_training_loop", "resume_from_checkpoint", _before_engine),
        Patch(module.Trainer, "_load_optimizer_and_scheduler", "checkpoint", _load_optimizer),
        Patch(module.Trainer, "_load_best_model", "self", _load_best_model),
        Patch(module, "deepspeed_load_checkpoint", "checkpoint_path load_module_strict", _deepspeed_load),
    ]


def _load_sentence_modules(stock: Function) -> Function:
    """Load the other modules ourselves. sentence-transformers would load a second, dense model for that."""

    def load(self: Any, checkpoint_path: str, *args: Any) -> None:
        if not any(map(adapter_model, self.model.modules())):
            return stock(self, checkpoint_path, *args)
        outer = getattr(self.model, "_orig_mod", self.model)
        for entry in json.loads(Path(checkpoint_path, "modules.json").read_text()):
            _load_sentence_module(outer._modules[entry["name"]], Path(checkpoint_path, entry["path"]), self)

    return load


def _load_sentence_module(module: Any, folder: Path, trainer: Any) -> None:
    if (own := next(filter(None, map(adapter_model, module.children())), None)) is not None:
        _load_adapters(own, _read_adapters(own, _adapter_folders(own, folder)), trainer.optimizer)
    elif any(map(adapter_model, module.modules())):
        raise CheckpointError(
            f"The adapters are inside a {type(module).__name__}, which cannot be resumed. Load each with "
            "optlinear.load_adapter, and train without resuming."
        )
    elif module.state_dict():
        module.load_state_dict(type(module).load(str(folder)).state_dict())


def sentence_patches(module: Any) -> list[Patch]:
    return [Patch(module.BaseTrainer, "_load_from_checkpoint", "checkpoint_path", _load_sentence_modules)]
