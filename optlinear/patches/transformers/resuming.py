"""Having `Trainer` resume from the adapters in a checkpoint, and checking that it has."""

import json
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import TrainerCallback

from optlinear.basics.scoped import scoped
from optlinear.checkpoint.saving import has_resume_file
from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.interop.engines import Shell, master_copy, unwrap, whole
from optlinear.layers.ownership import ownership
from optlinear.model import checkpoints
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, given_arguments

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments


class _Run(TrainerCallback):
    """One call of `train`.

    Attributes:
        checkpoint: What it resumes from.
        is_loaded: Whether the adapters have been read from there.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.checkpoint: Path | None = None
        self.is_loaded = False

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **_: object
    ) -> None:
        """`Trainer` has loaded its optimizer's state by now."""
        if state.global_step and not self.is_loaded and not _loads_by_itself(self.trainer):
            raise UnsupportedError(
                f"This version of transformers has resumed at step {state.global_step} without loading the "
                "checkpoint's adapters. Upgrade optlinear, or install an earlier transformers."
            )
        if self.checkpoint is not None and checkpoints.is_pefts(self.checkpoint):
            model = unwrap(self.trainer.model)
            checkpoints.follow_pefts_order(model, self.trainer.optimizer.state, self.checkpoint)


_run: ContextVar[_Run | None] = ContextVar("optlinear_run", default=None)


def _loads_by_itself(trainer: "Trainer") -> bool:
    """Whether a subclass of the user's has its own way to load a checkpoint."""
    return not trainer._load_from_checkpoint.__module__.startswith("transformers.")


def _under_engine(trainer: "Trainer") -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def _resume(trainer: "Trainer", checkpoint: Path) -> bool:
    has_adapters = checkpoints.resume(unwrap(trainer.model), checkpoint, trainer.optimizer)
    run = _run.get()
    if run is not None:
        run.is_loaded = True
    return has_adapters


def watched_training(stock: Function) -> Function:
    def train(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        run = _Run(self)
        # First, so that the user's callbacks see the optimizer's state in its right order.
        self.callback_handler.callbacks.insert(0, run)
        try:
            with scoped(_run, run):
                return stock(self, *args, **kwargs)
        finally:
            self.remove_callback(run)

    return train


def load_from_checkpoint(stock: Function) -> Function:
    def load(self: "Trainer", resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        checkpoint, own = Path(resume_from_checkpoint), unwrap(self.model)
        is_ours = ownership(own).is_adapter_model
        if not is_ours and not _under_engine(self):
            checkpoints.check_stock_adapters(own, checkpoint)
        if not is_ours or not checkpoint.is_dir():
            return stock(self, resume_from_checkpoint, model)
        if not _under_engine(self):
            has_adapters = _resume(self, checkpoint)
            # Only the resume file has the weights that the user unfroze.
            if has_adapters and not has_resume_file(checkpoint):
                return None
            if model is None and isinstance(self.model, Shell):
                model = own
        with checkpoints.without_absent_reference(own, checkpoint):
            return stock(self, resume_from_checkpoint, model)

    return load


def load_best_model(stock: Function) -> Function:
    def load(self: "Trainer") -> None:
        checkpoint = Path(self.state.best_model_checkpoint)
        if _under_engine(self) or not checkpoint.is_dir():
            stock(self)
        else:
            checkpoints.load_values(unwrap(self.model), checkpoint, None)

    return load


def before_engine(stock: Function) -> Function:
    """Load the adapters before DeepSpeed or FSDP splits the model, after which its layers cannot change."""

    def train(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, self, *args, **kwargs)["resume_from_checkpoint"]
        if given and Path(given).is_dir():
            run = _run.get()
            if run is not None:
                run.checkpoint = Path(given)
            if _under_engine(self):
                _prepare_for_engine(self, Path(given))
        return stock(self, *args, **kwargs)

    return train


def _prepare_for_engine(trainer: "Trainer", checkpoint: Path) -> None:
    checkpoints.check_stock_adapters(unwrap(trainer.model), checkpoint)
    if not ownership(trainer.model).is_adapter_model:
        return
    if checkpoints.is_pefts(checkpoint) and trainer.is_fsdp_enabled:
        raise CheckpointError(
            f"{checkpoint} is stock PEFT's, and FSDP would need the optimizer's state under optlinear's "
            f"names. {checkpoints.START_ANEW}"
        )
    _resume(trainer, checkpoint)


def deepspeed_load(stock: Function) -> Function:
    def load(
        deepspeed_engine: "DeepSpeedEngine", checkpoint_path: str, load_module_strict: bool = True
    ) -> None:
        own, checkpoint = unwrap(deepspeed_engine), Path(checkpoint_path)
        is_pefts = checkpoints.is_pefts(checkpoint)
        from_file = {p: whole(p).clone() for p in own.parameters() if p.requires_grad and is_pefts}
        with checkpoints.without_absent_reference(own, checkpoint) as is_absent:
            stock(deepspeed_engine, checkpoint_path, load_module_strict and not (is_absent or is_pefts))
        # ZeRO matches its state to the parameters by position. Its copy of their values shows a wrong match.
        for parameter, value in from_file.items():
            if not torch.allclose(master_copy(parameter).to(value), value, rtol=1e-2, atol=1e-6):
                raise CheckpointError(
                    f"ZeRO's state in {checkpoint} does not fit this adapter. {checkpoints.START_ANEW}"
                )

    return load


# sentence-transformers


def _adapter_models(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [unwrap(module) for module in modules if ownership(module).is_adapter_model]


HOLDS_ADAPTER_MODEL = Gate(
    "A model with our adapters", lambda model: bool(_adapter_models(model.modules())), "self.model"
)


def load_sentence_modules(stock: Function) -> Function:
    """Load the other modules ourselves. sentence-transformers would load a second, dense model for that."""

    def load(self: "Trainer", checkpoint_path: str, *args: Any) -> None:
        outer = getattr(self.model, "_orig_mod", self.model)
        for entry in json.loads(Path(checkpoint_path, "modules.json").read_bytes()):
            _load_sentence_module(outer._modules[entry["name"]], Path(checkpoint_path, entry["path"]), self)

    return load


def _load_sentence_module(module: Any, folder: Path, trainer: "Trainer") -> None:
    children = _adapter_models(module.children())
    if children:
        checkpoints.load_values(children[0], folder, trainer.optimizer)
    elif _adapter_models(module.modules()):
        raise CheckpointError(
            f"The adapters are inside a {type(module).__name__}, which cannot be resumed. Load each with "
            "optlinear.load_adapter, and train without resuming."
        )
    elif module.state_dict():
        module.load_state_dict(type(module).load(str(folder)).state_dict())
