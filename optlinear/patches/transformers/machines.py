"""Checking before `Trainer`'s first step that its checkpoints will work where ranks do not share a disk."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.saving import wrapped_model
from optlinear.checkpoint.shared_folders import require_shared
from optlinear.checkpoint.writers.own_base import needs_all_ranks, place_for_base
from optlinear.errors import CheckpointError
from optlinear.interop.engines import unwrap
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import state_of
from optlinear.log import warn
from optlinear.patches.patch import Function, given_arguments
from optlinear.weight import ranks
from optlinear.weight.digests import digest

if TYPE_CHECKING:
    from transformers import Trainer

# `Trainer` writes this file of a checkpoint last.
_STATE_FILE = "trainer_state.json"


def checked_training(stock: Function) -> Function:
    def train(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, self, *args, **kwargs)
        is_alone, patience = self.accelerator.num_processes == 1, self.args.ddp_timeout
        with ranks.alone(is_alone), ranks.together("Trainer.train", {}, seconds=patience):
            if ranks.has_peers():
                _check_output(self)
                given["resume_from_checkpoint"] = _agreed_checkpoint(self, given["resume_from_checkpoint"])
        return stock(given.pop("self"), **given)

    return train


def _check_output(trainer: "Trainer") -> None:
    args, model = trainer.args, wrapped_model(unwrap(trainer.model))
    folder, everyone = Path(args.output_dir), range(ranks.world_size())
    if args.save_strategy == "no":
        return
    is_unsaved = place_for_base(model, folder) is not None and state_of(model).base.saved_in is None
    if is_unsaved and needs_all_ranks(model):
        shards = max(weight.placement.shards for weight in frozen_weights(model))
        users = everyone if args.save_on_each_node else range(shards)
        require_shared(folder, users, "each rank saves its own rows of the calibrated base")
    if trainer.is_fsdp_enabled and not args.save_only_model:
        if trainer.accelerator.state.fsdp_plugin.state_dict_type.name != "FULL_STATE_DICT":
            require_shared(folder, everyone, "each rank saves a part of FSDP's checkpoints")
    # Even with `save_on_each_node`, DeepSpeed resumes only where it sees every rank's file.
    if trainer.is_deepspeed_enabled and (args.load_best_model_at_end or not args.save_only_model):
        advice = ", or pass save_only_model=True to save adapters that cannot be resumed"
        require_shared(folder, everyone, "each rank saves a part of ZeRO's checkpoints", advice)
    elif args.load_best_model_at_end and not args.save_on_each_node:
        advice = ", or pass save_on_each_node=True"
        require_shared(folder, everyone, "every rank loads the best checkpoint at the end", advice)


def _mark(checkpoint: Path) -> int | None:
    """The same for all copies of one checkpoint. None if it is missing, or was not saved to its end."""
    try:
        state = read_json(checkpoint / _STATE_FILE)
    except (CheckpointError, OSError):
        return None
    return digest(state.get("global_step"), [entry.get("loss") for entry in state.get("log_history", ())])


def _agreed_checkpoint(trainer: "Trainer", asked: str | bool | None) -> str | bool | None:
    """A rank that found no checkpoint, or another, would go on from another step than the rest."""
    meet, folder = ranks.current_task().meet, Path(trainer.args.output_dir)
    if all(meet(asked is True)):
        return _latest_on_all(folder)
    is_path = not isinstance(asked, bool | None)
    marks = meet(_mark(Path(str(asked))) if is_path else str(bool(asked)))
    if len(set(marks)) > 1:
        raise _not_everywhere(folder, [rank for rank, mark in enumerate(marks) if mark != marks[0]])
    return asked


def _latest_on_all(folder: Path) -> str | bool:
    """A machine that was killed may lack the last checkpoint, or have a part of it."""
    steps = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    own = {step: _mark(path) for step, path in steps.items() if step.isdecimal()}
    found = ranks.current_task().meet({step: mark for step, mark in own.items() if mark is not None})
    common = [step for step in found[0] if all(other.get(step) == found[0][step] for other in found)]
    if not any(found):
        # `Trainer` says that there is none.
        return True
    if not common:
        raise _not_everywhere(folder, [rank for rank, other in enumerate(found) if other != found[0]])
    latest = max(common, key=int)
    if any(int(step) > int(latest) for step in own):
        warn(f"Resuming from checkpoint-{latest}, the latest that every rank has whole in {folder}.")
    return str(steps[latest])


def _not_everywhere(folder: Path, others: list[int]) -> CheckpointError:
    return CheckpointError(
        f"Ranks {others} do not have the checkpoint of rank 0 to resume from. The folder {folder} must be "
        "shared, or the checkpoint copied to every machine. With save_on_each_node=True each machine saves "
        "its own, and resume_from_checkpoint=True takes the latest that all have."
    )
