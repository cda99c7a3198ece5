"""Whether a live model is the one that a stored adapter was trained on. Nothing here changes the model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.calibrated_base import check_calibrated_base, live_digest
from optlinear.checkpoint.fingerprint import SKETCHES
from optlinear.checkpoint.overrides import CONFIG, too_late
from optlinear.checkpoint.same_base import (
    OTHER_BASE,
    base_dtype,
    check_same_base,
    format_difference,
    live_fingerprint,
)
from optlinear.errors import CheckpointError
from optlinear.interop.architectures import is_transformers_model
from optlinear.layers.arrangement import Arrangement, arrangement_of, describe_arrangement
from optlinear.layers.sites import find_sites, packed_sites, quantized_formats
from optlinear.log import warn

Notes = Mapping[str, Any]
RESUME_ADVICE = (
    "Resume with the settings of that run. To go on from its adapter with others, call "
    "optlinear.load_adapter(model, checkpoint), and train without resuming."
)


def check_base(model: nn.Module, notes: Notes, advice: str = OTHER_BASE) -> None:
    """Raise `CheckpointError` if the model's weights are known not to be those of training."""
    if names.CALIBRATED_BASE in notes:
        check_calibrated_base(live_digest(model), notes)
    trained_on = notes.get(names.SOURCE, {}).get("name")
    check_same_base(live_fingerprint(model), notes, trained_on, getattr(model, "name_or_path", None), advice)


def check_blocks(model: nn.Module, notes: Notes, trained: Arrangement) -> None:
    if SKETCHES not in notes or names.CALIBRATED_BASE in notes:
        return
    then, now = describe_arrangement(trained), describe_arrangement(arrangement_of(model))
    if then != now:
        raise CheckpointError(
            f"The adapter was trained with {then}, and this model has {now}. Give the adapter's folder to "
            f"from_pretrained inside Init, or arrange the blocks as in training. {OTHER_BASE}"
        )


def check_config(model: Any, notes: Notes) -> None:
    """Raise if the model was built without an override that training had, which is too late to make now."""
    if names.SET_LATER not in notes or not is_transformers_model(model):
        return
    changes = notes.get("overrides", {}).get(CONFIG, {})
    missed = too_late(model.config, changes, notes[names.SET_LATER])
    if missed:
        raise CheckpointError(
            f"The adapter was trained on a model that was built with {missed!r:.200}, and this one was not. "
            f"Give the adapter's folder to from_pretrained inside Init, or pass those there. {OTHER_BASE}"
        )


def trained_formats(notes: Notes) -> dict[str, str]:
    """The spec of each weight, by key, that was quantized in training."""
    try:
        return {key: spec for spec, keys in notes.get("formats", {}).items() for key in keys}
    except (AttributeError, TypeError):
        raise CheckpointError(f"formats in the adapter's {names.NOTES_FILE} is damaged.") from None


def check_resumed_base(model: nn.Module, notes: Notes) -> None:
    check_base(model, notes, RESUME_ADVICE)
    difference = format_difference(model, trained_formats(notes)) if "formats" in notes else None
    if difference is None and "formats" in notes and live_digest(model) != notes.get(names.CALIBRATED_BASE):
        difference = "was trained on a base that was not calibrated, and this one is"
    if difference is not None:
        raise CheckpointError(f"The checkpoint {difference}. {RESUME_ADVICE}")


def warn_of_other_format(model: nn.Module, notes: Notes) -> None:
    """The user has built the model, or asked for it, in another format or dtype than that of training."""
    if "formats" not in notes:
        return
    # The file of a LoftQ start is made to fit the original weights too.
    fits = notes.get("loftq") and not quantized_formats(model)
    if not fits and (difference := format_difference(model, trained_formats(notes))) is not None:
        warn(
            f"The adapter {difference}, so its outputs will differ. For the trained model, give its folder "
            "to from_pretrained inside an Init that names no format."
        )
    for site in (packed_sites(model) or find_sites(model))[:1]:
        live = base_dtype(model, site)
        if notes.get("dtype", live) != live:
            warn(f"The adapter was trained on a base in {notes['dtype']}, and this one is {live}.")
