"""The tokenizer and the model card that are saved beside an adapter, in a folder that may have older ones."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.checkpoint.writers.model_card import CARD_FILE, write_card
from optlinear.errors import CheckpointError
from optlinear.layers.state import ModelState
from optlinear.weight.digests import digest


def file_digest(file: Path) -> str:
    return f"{digest(file.read_bytes()):x}"


def unchanged_files(folder: Path, digests: object) -> set[str]:
    """The names of the files that still have the digests which an adapter's notes give them."""
    if not isinstance(digests, dict):
        return set()
    files = {name: folder / name for name in digests if ".." not in Path(name).parts}
    return {name for name, file in files.items() if file.is_file() and file_digest(file) == digests[name]}


class AdapterCompanions:
    """Decides what a save into `folder` does with the files beside the adapter. It deletes only our own,
    and what is left of a tokenizer that it replaces.

    Attributes:
        outdated: The names of the files to delete, unless they are written again.
    """

    def __init__(self, state: ModelState, folder: Path) -> None:
        self.state, self.folder, self.earlier_notes = state, folder, {}
        with suppress(CheckpointError):
            self.earlier_notes = read_json(folder / names.NOTES_FILE)
        self.outdated = unchanged_files(folder, self.earlier_notes.get(names.WRITTEN))
        present = companions.tokenizer_files(folder) | companions.processor_files(folder)
        self.others = {name: file for name, file in present.items() if name not in self.outdated}
        # What the user has saved there since the model was loaded is meant for this adapter.
        self.has_newer = any(file.stat().st_mtime >= state.base.loaded_at for file in self.others.values())

    def write(self, new: Path, config: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
        """Write them into the empty folder `new`. Returns the entries for the adapter's notes."""
        state, is_adapter = self.state, (self.folder / names.CONFIG_FILE).exists()
        if state.tokens.tokenizer is not None:
            companions.save_tokenizer(state.tokens.tokenizer, new)
        elif not self.others or (is_adapter and not self.has_newer):
            companions.write(state.tokens.files, new)
        has_tokenizer = any(new.iterdir())
        if has_tokenizer and is_adapter and not companions.processor_files(self.folder):
            self.outdated |= companions.matching(self.folder, companions.OUTDATED).keys()
        if self.has_newer and not has_tokenizer:
            # The user's tokenizer may share files with the one that we wrote before.
            self.outdated &= {CARD_FILE}
        if CARD_FILE in self.outdated or not (self.folder / CARD_FILE).exists():
            write_card(new, config)
        written = (file for file in new.rglob("*") if file.is_file())
        entries = {names.WRITTEN: {file.relative_to(new).as_posix(): file_digest(file) for file in written}}
        stale = self._stale(notes) - entries[names.WRITTEN].keys() - self.outdated
        if stale:
            entries[names.STALE] = {name: file_digest(self.folder / name) for name in stale}
        return entries

    def _stale(self, notes: Mapping[str, Any]) -> set[str]:
        """Files that others wrote for an earlier adapter, which had another base or another vocabulary."""
        if self.has_newer or not self.earlier_notes:
            return set()
        before, now = (Fingerprint.stored_in(one, names.NOTES_FILE) for one in (self.earlier_notes, notes))
        if before.differences(now) or self.earlier_notes.get("vocab_size") != notes.get("vocab_size"):
            return set(self.others)
        return unchanged_files(self.folder, self.earlier_notes.get(names.STALE))
