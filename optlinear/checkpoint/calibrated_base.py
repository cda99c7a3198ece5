"""Keeping an adapter with the calibrated base that it was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.peft_keys import CALIBRATED_BASE, FORMAT_VERSION, NOTES_FILE
from optlinear.errors import CheckpointError
from optlinear.layers.record import ModelState, find_state
from optlinear.layers.sites import frozen_weights
from optlinear.log import warn
from optlinear.weight.calibrated import base_digest


def live_digest(model: nn.Module) -> str | None:
    """The digest of the model's base, or None if that is not calibrated."""
    return base_digest(weight.calibrated for weight in frozen_weights(model))


def calibration_notes(model: nn.Module) -> dict[str, Any]:
    """What to record beside anything that was trained on the model's base."""
    found = live_digest(model)
    return {} if found is None else {"format_version": FORMAT_VERSION, CALIBRATED_BASE: found}


def check_calibrated_base(found: str | None, notes: Mapping[str, Any]) -> bool:
    """Return whether the adapter's notes name the calibrated base `found`, or none if that is None.

    Raises:
        CheckpointError: The adapter was trained on a calibrated base, and this is another.
    """
    trained = notes.get(CALIBRATED_BASE)
    if trained not in (None, found):
        raise CheckpointError(
            f"The adapter was trained on the calibrated base {trained}, and this base is "
            f"{'not calibrated' if found is None else f'another, {found}'}. The original weights cannot give "
            "that base again. Use the folder that optlinear.save_base(model, folder) wrote: open it with "
            "from_pretrained inside Init, or give it as the base of a merge or an export. If it was not "
            "saved, calibrating with the same data, settings, software and hardware gives it again. A merge "
            "with weights='original' needs no such base."
        )
    if trained != found and "formats" in notes:
        warn("The adapter was not trained on a calibrated base, and this is one, so its outputs will differ.")
    return trained == found


def check_folders(model: nn.Module, *folders: Path) -> None:
    """`check_calibrated_base` for each folder that has notes."""
    for file in (folder / NOTES_FILE for folder in folders):
        if file.is_file():
            check_calibrated_base(live_digest(model), read_json(file))


def warn_of_unsaved_base(model: nn.Module) -> None:
    if (find_state(model) or ModelState()).has_unsaved_base and live_digest(model) is not None:
        warn(
            "This adapter only fits its calibrated base, which has not been saved. Call "
            "optlinear.save_base(model, folder) once, so that the adapter can be loaded or resumed later."
        )
