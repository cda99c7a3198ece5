"""Keeping an adapter with the calibrated base that it was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from optlinear.checkpoint.peft_keys import CALIBRATED_BASE
from optlinear.errors import CheckpointError
from optlinear.layers.sites import frozen_weights
from optlinear.log import warn
from optlinear.weight.calibrated import base_digest


def live_digest(model: nn.Module) -> str | None:
    """The digest of the model's base, or None if that is not calibrated."""
    return base_digest(weight.calibrated for weight in frozen_weights(model))


def folder_name(digest: object) -> str:
    """What a calibrated base's folder is called, inside an adapter's."""
    return f"calibrated-{digest}"


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is named as `Trainer` names its checkpoints, which share the base above them."""
    stem, _, step = folder.name.rpartition("-")
    return stem == "checkpoint" and step.isdigit()


def check_calibrated_base(
    found: str | None, notes: Mapping[str, Any], allow_other_base: bool = False
) -> bool:
    """Return whether the adapter's notes name the calibrated base `found`, or none if that is None.

    Raises:
        CheckpointError: The adapter was trained on a calibrated base, and this is another.
    """
    trained = notes.get(CALIBRATED_BASE)
    if trained not in (None, found) and not allow_other_base:
        raise CheckpointError(
            f"The adapter was trained on the calibrated base {trained}, and this base is "
            f"{'not calibrated' if found is None else f'another, {found}'}. The original weights cannot give "
            "that base again. Give the adapter's folder to from_pretrained inside Init, or merge it with no "
            f"base: those find it in {folder_name(trained)}/. Otherwise use the folder that save_base wrote, "
            "or calibrate with the same data, settings, software and hardware. To use the adapter on this "
            "base all the same, pass allow_other_base=True (--allow-other-base)."
        )
    if trained is None and found is not None and "formats" in notes:
        warn("The adapter was not trained on a calibrated base, and this is one, so its outputs will differ.")
    return trained == found
