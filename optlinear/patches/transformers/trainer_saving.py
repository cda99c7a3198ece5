"""Making `Trainer` save and push all that it takes to get the model back, under every engine."""

from pathlib import Path
from typing import Any

from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import read_group
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.saving import trained_state, wrapped_model
from optlinear.checkpoint.writers.model_card import CARD_FILE
from optlinear.checkpoint.writers.own_base import keep_base
from optlinear.interop.engines import is_partitioned, unwrap, whole
from optlinear.interop.stock_peft import inner_model
from optlinear.layers.sites import is_prepared
from optlinear.patches.patching import Function, Patch
from optlinear.patches.peft.recognition import adapter_model


def _save_model(stock: Function) -> Function:
    """Every rank calls this, but only those that write go on to the model's `save_pretrained`."""

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not is_prepared(self.model):
            return stock(self, output_dir, _internal_call)
        folder = self.args.output_dir if output_dir is None else output_dir
        keep_base(wrapped_model(inner_model(unwrap(self.model))), Path(folder), self.args.should_save)
        own = adapter_model(self.model)
        if own is None or not any(map(is_partitioned, own.parameters())):
            return stock(self, output_dir, _internal_call)
        # By default ZeRO-3 and FSDP2 gather nothing for a save, and otherwise they gather the dense base too.
        self._save(
            folder, state_dict={key: whole(tensor).cpu() for key, tensor in trained_state(own).items()}
        )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    return save_model


def _push_from_checkpoint(stock: Function) -> Function:
    """`Trainer` copies PEFT's two files from the checkpoint into the folder that it pushes."""

    def push(self: Any, checkpoint_folder: str) -> None:
        checkpoint = Path(checkpoint_folder)
        pushes = self.is_world_process_zero() and self.args.hub_strategy != "end"
        if pushes and is_prepared(self.model) and (checkpoint / names.NOTES_FILE).exists():
            notes = read_json(checkpoint / names.NOTES_FILE)
            group = read_group(notes)
            others = [f"{name}/*" for name in group.others] if group else []
            beside = [name for name in notes.get(names.WRITTEN, ()) if name != CARD_FILE]
            files = companions.matching(checkpoint, (names.NOTES_FILE, *beside, *others))
            companions.copy(files, Path(self.args.output_dir))
        stock(self, checkpoint_folder)

    return push


def patches(module: Any) -> list[Patch]:
    return [
        Patch(module.Trainer, "save_model", "output_dir _internal_call", _save_model),
        Patch(module.Trainer, "_push_from_checkpoint", "checkpoint_folder", _push_from_checkpoint),
    ]
