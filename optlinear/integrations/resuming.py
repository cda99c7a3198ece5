"""Resuming a trainer from a checkpoint that it would not open by itself: PEFT's, or an earlier script's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optlinear import references
from optlinear.adapter_loading import load_stored, warn_of_other_start
from optlinear.adapters.method import Adapter
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter, weights_file
from optlinear.checkpoint.calibrated_base import calibration_notes, check_folders
from optlinear.checkpoint.files import WeightFiles, read_json, write_json
from optlinear.checkpoint.saving import RESUME_FILE
from optlinear.errors import CheckpointError
from optlinear.integrations.internals.engines import Shell, full_shape, master_copy, whole
from optlinear.integrations.patching import Function, Patch, given_arguments
from optlinear.integrations.peft.recognition import adapter_model
from optlinear.integrations.peft.shown import peft_configs
from optlinear.layers.host import adapter_names, named_adapters, selected_names
from optlinear.layers.sites import is_prepared
from optlinear.log import warn
from optlinear.manage import keeping_modes
from optlinear.selection.candidates import find_candidates

# The entries of an optimizer's state that have the parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "state1")
_START_ANEW = (
    "To go on from its adapter, call optlinear.load_adapter(model, checkpoint), and train without resuming."
)


def _live_names(checkpoint: Path) -> set[str] | None:
    """The adapters' keys in the file from which `Trainer` resumes, if the checkpoint has that."""
    if not (checkpoint / RESUME_FILE).exists():
        return None
    with WeightFiles([checkpoint / RESUME_FILE]) as files:
        return {key for key in files.sources if ".adapters." in key}


def _adapter_folders(model: nn.Module, checkpoint: Path) -> dict[str, Path]:
    """The folder of each adapter in the checkpoint, by the name that it has on this model."""
    inner = sorted(folder for folder in checkpoint.iterdir() if folder.is_dir() and weights_file(folder))
    folders = {folder.name: folder for folder in inner}
    if (keys := _live_names(checkpoint)) is not None:
        # An earlier run may have left others in the same place.
        folders = {name: f for name, f in folders.items() if any(f".adapters.{name}." in key for key in keys)}
    if weights_file(checkpoint) is None:
        return folders
    free = [name for name in references.without_copies(model) if name not in folders]
    likely = [name for name in ("default", *selected_names(model), *free) if name in free]
    return {next(iter(likely), "default"): checkpoint} | folders


def _load_adapters(model: nn.Module, folders: dict[str, Path], optimizer: object) -> None:
    """Load the checkpoint's adapters, whatever their shape, but keep the dropout that this script chose."""
    stored = {name: StoredAdapter.open(folder) for name, folder in folders.items()}
    known, shapes = adapter_names(model), _shapes(model)
    with keeping_modes(model):
        replaced = [
            name for name, one in stored.items() if not load_stored(model, one, name, True) and name in known
        ]
    references.adopt(model, [name for name in folders if name not in known])
    if replaced and optimizer is not None:
        raise CheckpointError(
            f"The checkpoint's adapter {replaced[0]!r} has other layers or ranks than the model had, so the "
            "optimizer that was given to the trainer does not fit it. Call optlinear.load_adapter(model, "
            "checkpoint) before you make the optimizer."
        )
    if replaced and shapes != _shapes(model):
        warn(
            f"The checkpoint's adapter {replaced[0]!r} has other layers or ranks than this script gave the "
            "model. Training goes on with the checkpoint's."
        )


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {key: tuple(full_shape(p)) for key, p in model.named_parameters(remove_duplicate=False)}


def _has_other_layers(model: nn.Module, checkpoint: Path) -> bool:
    """Whether a checkpoint of ours has other adapted layers than the model, or a reference that it lacks."""
    stored = _live_names(checkpoint)
    return stored is not None and stored != {key for key in model.state_dict() if ".adapters." in key}


def _needs_adapter_files(model: nn.Module, checkpoint: Path, folders: dict[str, Path]) -> bool:
    """Whether to load the adapter's own files, because `Trainer` would leave something out.

    It restores only the values of layers that the model has, and never an adapter's initial values.
    """
    notes = [read_json(file) for folder in folders.values() if (file := folder / names.NOTES_FILE).exists()]
    has_start = any(one.get("loftq") and names.CALIBRATED_BASE in one for one in notes)
    return has_start or _has_other_layers(model, checkpoint)


def _follow_reference(model: nn.Module, checkpoint: Path, folders: dict[str, Path]) -> None:
    """Drop the reference adapter if the checkpoint has none: that run compared against the bare base."""
    if folders and references.REFERENCE not in folders and references.drop_copies(model):
        warn(f"The run in {checkpoint} used the bare base as its reference, so this run does too.")


def _is_pefts(checkpoint: Path) -> bool:
    is_adapter = any(weights_file(folder) for folder in (checkpoint, *checkpoint.glob("*/")))
    notes = (read_json(file) for file in checkpoint.glob(f"**/{names.NOTES_FILE}"))
    return is_adapter and all(one.get(names.BY_STOCK_PEFT) for one in notes)


def _warn_of_other_settings(model: nn.Module, folders: dict[str, Path]) -> None:
    """Warn where this script's settings differ from the checkpoint's. `Trainer` restores only the values."""
    for name, folder in folders.items():
        if name in selected_names(model):
            stored, live = StoredAdapter.open(folder), peft_configs(model)[name]
            warn_of_other_start(model, stored)
            for field in ("lora_alpha", "use_rslora"):
                if (then := stored.fields.get(field)) != (now := getattr(live, field, None)):
                    warn(
                        f"The checkpoint was trained with {field}={then}, and this script goes on with {now}."
                    )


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
        if (own := adapter_model(self.model)) is None or not checkpoint.is_dir():
            return stock(self, resume_from_checkpoint, model)
        if not _under_engine(self):
            folders = _adapter_folders(own, checkpoint)
            check_folders(own, *folders.values())
            _follow_reference(own, checkpoint, folders)
            if folders and not (checkpoint / RESUME_FILE).exists():
                return _load_adapters(own, folders, self.optimizer)
            if folders and _needs_adapter_files(own, checkpoint, folders):
                _load_adapters(own, folders, self.optimizer)
            _warn_of_other_settings(own, folders)
            model = own if model is None and isinstance(self.model, Shell) else model
        with _without_absent_reference(own, checkpoint):
            return stock(self, resume_from_checkpoint, model)

    return load


def _before_engine(stock: Function) -> Function:
    """Load the adapters before DeepSpeed or FSDP splits the model, after which its layers cannot change."""

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, self, *args, **kwargs)["resume_from_checkpoint"]
        if given and _under_engine(self) and is_prepared(self.model):
            check_folders(self.model, Path(given))
        if given and _under_engine(self) and (own := adapter_model(self.model)) and Path(given).is_dir():
            checkpoint = Path(given)
            if (is_pefts := _is_pefts(checkpoint)) and self.is_fsdp_enabled:
                raise CheckpointError(
                    f"{checkpoint} is stock PEFT's, and FSDP would need the optimizer's state under "
                    f"optlinear's names. {_START_ANEW}"
                )
            folders = _adapter_folders(own, checkpoint)
            _follow_reference(own, checkpoint, folders)
            if is_pefts or (weights_file(checkpoint) and _needs_adapter_files(own, checkpoint, folders)):
                _load_adapters(own, folders, self.optimizer)
            _warn_of_other_settings(own, folders)
        return stock(self, *args, **kwargs)

    return train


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


def _note_base(stock: Function) -> Function:
    """Record the calibrated base in every checkpoint, even an engine's that has no adapter folder."""

    def save(self: Any, output_dir: str) -> None:
        stock(self, output_dir)
        file = Path(output_dir, names.NOTES_FILE)
        if self.args.should_save and not file.exists() and (notes := calibration_notes(self.model)):
            write_json(file, notes)

    return save


def trainer_patches(module: Any) -> list[Patch]:
    return [
        Patch(module.Trainer, "_load_from_checkpoint", "resume_from_checkpoint model", _load_from_checkpoint),
        Patch(module.Trainer, "_inner_training_loop", "resume_from_checkpoint", _before_engine),
        Patch(module.Trainer, "_load_optimizer_and_scheduler", "checkpoint", _load_optimizer),
        Patch(module.Trainer, "_save_optimizer_and_scheduler", "output_dir", _note_base),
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
        _load_adapters(own, _adapter_folders(own, folder), trainer.optimizer)
    elif any(map(adapter_model, module.modules())):
        raise CheckpointError(
            f"The adapters are inside a {type(module).__name__}, which cannot be resumed. Load each with "
            "optlinear.load_adapter, and train without resuming."
        )
    elif module.state_dict():
        module.load_state_dict(type(module).load(str(folder)).state_dict())


def sentence_patches(module: Any) -> list[Patch]:
    return [Patch(module.BaseTrainer, "_load_from_checkpoint", "checkpoint_path", _load_sentence_modules)]
