"""The names in PEFT's adapter files, and in the file of our own that sits beside them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from optlinear.adapters.stored import Slot
from optlinear.interop.expert_forwards import peft_sees_transposed
from optlinear.layers.sites import Site

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
NOTES_FILE = "optlinear.json"
# The trained parameters of a module that wraps the model.
WRAPPER_FILE = "adapter_wrapper.safetensors"
# Notes are written in the oldest version that holds them, so an earlier release refuses only what it would
# misread. Version 2 adds calibrated bases. Versions 3 to 5 add what `version_for` lists.
FORMAT_VERSION = 5
# In the notes: the digest of that base.
CALIBRATED_BASE = "calibrated_base"
# Set in the notes beside an adapter that stock PEFT has written.
BY_STOCK_PEFT = "by_stock_peft"
# In the notes: the keys of the tensors that only PEFT needs, and whether the token tables lost rows.
FOR_PEFT, SHRUNK = "only_for_peft", "shrunk"

# In the notes: where the base is, and the lists of blocks that the user has rearranged.
SOURCE, BLOCKS = "base", "blocks"
# In the notes: for each tensor of the base that training has changed, its key in the adapter's file.
UNFROZEN = "unfrozen"
# In the notes at the top of a folder: the names of that adapter, those in subfolders, and the active ones.
GROUP = "adapters"
# In the notes: the true values of the config's fields that were changed so that stock PEFT stops.
HIDDEN_FROM_PEFT = "hidden_from_peft"
# In the notes: the digest of each file beside the adapter that we wrote, and of each left from before.
WRITTEN, STALE = "written_files", "stale_files"
# In the notes: the fields of the model's config that were set after the model had been built.
SET_LATER = "set_later"
# In a checkpoint's notes: the folder of the calibrated base that the run's checkpoints share.
SHARED_BASE = "calibrated_base_folder"
# In the notes: for each module that the files name as the published checkpoint does, its path in the model.
OWN_PATHS = "own_paths"
# Set in the notes of a calibrated base whose original checkpoint has more, which a merge must keep.
NEEDS_BASE_FILES = "needs_base_files"

_PREFIX = "base_model.model"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


def key(*parts: str) -> str:
    return ".".join(part for part in (_PREFIX, *parts) if part)


def without_prefix(key: str) -> str:
    """A key of a `PeftModel`, as the model inside it has it."""
    return key.removeprefix(f"{_PREFIX}.")


def without_wrappers(key: str) -> str:
    """A key of a model that stock PEFT has adapted, as the plain model has it."""
    return _WRAPPERS.sub("", key)


def group_entry(adapters: Mapping[str, str | None], in_use: Sequence[str]) -> dict[str, Any]:
    """The notes' `GROUP`. `adapters` has the name of the adapter in each subfolder, and in "", the top."""
    active = [name for name in in_use if name in adapters.values()]
    others = [name for place, name in adapters.items() if place]
    return {"top": adapters[""], "others": others, "active": active or [adapters[""]]}


def version_for(notes: Mapping[str, Any]) -> int:
    source, group = notes.get(SOURCE, {}), notes.get(GROUP)
    if "gguf_file" in source:
        return 5
    if OWN_PATHS in notes:
        return 4
    if "subfolder" in source or "variant" in source or notes.keys() & {BLOCKS, UNFROZEN, HIDDEN_FROM_PEFT}:
        return 3
    if group is not None and group["active"] != [group["top"]]:
        return 3
    return 2 if CALIBRATED_BASE in notes else 1


def slots(targets: Sequence[Site]) -> list[Slot]:
    """The key prefixes in PEFT's file.

    PEFT wraps a module once for each adapted parameter, the first innermost.
    """
    found, later = [], Counter(site.path for site in targets)
    for site in targets:
        later[site.path] -= 1
        prefix = key(site.path, *["base_layer"] * later[site.path])
        flipped = site.is_experts and site.transposed != peft_sees_transposed(site.module)
        found.append(
            Slot(site.name, site.shape, site.dtype, prefix, flipped, False, site.kind == "embedding")
        )
    return found


def wrapped_key(path: str, name: str, targets: Sequence[Site]) -> str:
    """The key of a module's own tensor, which includes each wrapper that PEFT has put around the module."""
    return key(path, *["base_layer" for site in targets if site.path == path], name)
