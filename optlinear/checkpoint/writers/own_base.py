"""Putting a calibrated base beside its adapter, since the original weights cannot give it again."""

import shutil
import tempfile
from pathlib import Path

from torch import nn

from optlinear.checkpoint import companions
from optlinear.checkpoint.atomic import link_or_copy, make_folder
from optlinear.checkpoint.calibrated_base import folder_name, is_checkpoint, live_digest
from optlinear.checkpoint.writers.base_files import base_files, save_base, stored_digest
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import is_partitioned
from optlinear.layers.sites import is_sharded
from optlinear.layers.state import own_state
from optlinear.weight import ranks


def place_for_base(model: nn.Module, adapter_folder: Path) -> Path | None:
    """Where an adapter that is saved in this folder keeps its base, or None if it needs none."""
    digest, source = live_digest(model), own_state(model).base.named_source
    if digest is None or not is_transformers_model(model) or (source is not None and source.is_packed_on_hub):
        return None
    folder = adapter_folder.absolute()
    return (folder.parent if is_checkpoint(folder) else folder) / folder_name(digest)


def needs_all_ranks(model: nn.Module) -> bool:
    return is_sharded(model) or any(map(is_partitioned, model.parameters()))


def keep_base(model: nn.Module, adapter_folder: Path, writes: bool) -> None:
    """Put the base in its place. If it is sharded and no file holds it, every rank must call."""
    place, state = place_for_base(model, adapter_folder), own_state(model)
    if place is None:
        return
    digest = live_digest(model)
    if state.base.saved_in is None and needs_all_ranks(model):
        # One rank decides, since the others may look while it is writing.
        seen = ranks.exchange("Saving a calibrated base", stored_digest(place) == digest, ranks.SAVE_SECONDS)
        if not seen[0]:
            save_base(model, place)
    elif writes and stored_digest(place) != digest:
        if state.base.saved_in is not None and stored_digest(state.base.saved_in) == digest:
            _share_files(state.base.saved_in, place)
        else:
            save_base(model, place)
    state.base.saved_in = state.base.saved_in or place


def _share_files(source: Path, target: Path) -> None:
    """Give `target` the same base. Where the file system has hard links, nothing is written again."""
    with tempfile.TemporaryDirectory(prefix=".", dir=make_folder(target.parent)) as scratch:
        for name, file in base_files(source).items():
            if name.endswith(".safetensors"):
                link_or_copy(file, Path(scratch, "base", name))
            else:
                # Small files are copied, since people edit those in place.
                companions.copy({name: file}, Path(scratch, "base"))
        # Another rank may be quicker, and an unfinished save may be in the way.
        if stored_digest(target) is None:
            shutil.rmtree(target, ignore_errors=True)
            Path(scratch, "base").rename(target)
