"""Making `Trainer` save and push all that it takes to get the model back, under every engine."""

from pathlib import Path
from typing import TYPE_CHECKING

from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import read_group
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.saving import trained_state, wrapped_model
from optlinear.checkpoint.writers.model_card import CARD_FILE
from optlinear.checkpoint.writers.own_base import keep_base
from optlinear.interop.engines import is_divided, unwrap, whole
from optlinear.interop.stock_peft import inner_model
from optlinear.layers.ownership import ownership
from optlinear.patches.patch import Function

if TYPE_CHECKING:
    from transformers import Trainer


def save_model(stock: Function) -> Function:
    """Every rank calls this, but only those that write go on to the model's `save_pretrained`."""

    def save(self: "Trainer", output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = self.args.output_dir if output_dir is None else output_dir
        keep_base(wrapped_model(inner_model(unwrap(self.model))), Path(folder), self.args.should_save)
        own = unwrap(self.model)
        if not ownership(own).is_adapter_model or not any(map(is_divided, own.parameters())):
            return stock(self, output_dir, _internal_call)
        # By default ZeRO-3 and FSDP2 gather nothing for a save, and otherwise they gather the dense base too.
        gathered = {key: whole(tensor).cpu() for key, tensor in trained_state(own).items()}
        self._save(folder, state_dict=gathered)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    return save


def push_from_checkpoint(stock: Function) -> Function:
    """`Trainer` copies PEFT's two files from the checkpoint into the folder that it pushes."""

    def push(self: "Trainer", checkpoint_folder: str) -> None:
        checkpoint = Path(checkpoint_folder)
        pushes = self.is_world_process_zero() and self.args.hub_strategy != "end"
        if pushes and (checkpoint / names.NOTES_FILE).exists():
            notes = read_json(checkpoint / names.NOTES_FILE)
            group = read_group(notes)
            others = [f"{name}/*" for name in group.others] if group else []
            beside = [name for name in notes.get(names.WRITTEN, ()) if name != CARD_FILE]
            files = companions.matching(checkpoint, (names.NOTES_FILE, *beside, *others))
            companions.copy(files, Path(self.args.output_dir))
        stock(self, checkpoint_folder)

    return push
