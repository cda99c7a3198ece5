"""An adapter in PEFT's format, in a folder or in memory, before it is matched to a model."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor

from optlinear.basics.checks import check_int, check_names, check_regex
from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.base_source import recorded_source
from optlinear.checkpoint.calibrated_base import folder_name
from optlinear.checkpoint.files import PathLike, WeightFiles, check_version, read_json, read_typed_config
from optlinear.checkpoint.hub import local_folder
from optlinear.checkpoint.overrides import check_changes
from optlinear.checkpoint.readers.packed_base import INDEX_FILE
from optlinear.checkpoint.renaming import renamed_fields, renamed_key
from optlinear.checkpoint.same_model import trained_formats
from optlinear.checkpoint.sources import InMemory, Source
from optlinear.checkpoint.writers.adapter_companions import unchanged_files
from optlinear.errors import CheckpointError, ConfigError, NotOursError, NotOursFileError
from optlinear.foreign import from_adapter_file
from optlinear.layers.arrangement import Arrangement, BlockPlace
from optlinear.layers.state import BaseSource
from optlinear.tokens.settings import generation_configs, text_configs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TRIES = 5
MAX_BLOCKS = 4096
_Result = TypeVar("_Result")


def weights_file(folder: Path) -> Path | None:
    return next((folder / f for f in (names.WEIGHTS_FILE, names.PICKLED_FILE) if (folder / f).exists()), None)


class OverlapError(CheckpointError):
    """The files were replaced while they were being read."""


def _stamp(folder: Path) -> list[object]:
    """A value that changes whenever one of the adapter's files is replaced."""
    stamps: list[object] = []
    for name in (names.CONFIG_FILE, names.NOTES_FILE, names.WEIGHTS_FILE, names.PICKLED_FILE):
        with suppress(OSError):
            status = (folder / name).stat()
            stamps.append((name, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps


class Address(NamedTuple):
    """Where an adapter was opened: a folder or a hub id, a subfolder of that, and the hub's options."""

    path: PathLike
    subfolder: str
    hub: dict[str, Any]

    def fetch(self, patterns: Sequence[str], inner: str = "") -> Path:
        subfolder = "/".join(filter(None, (self.subfolder, inner)))
        return local_folder(self.path, patterns, subfolder, **self.hub)


class Group(NamedTuple):
    """The adapters that were saved together, by name: at the top, in subfolders, and those that were on."""

    top: str
    others: list[str]
    active: list[str]


@dataclass
class StoredAdapter:
    """The contents of `adapter_config.json` and `optlinear.json`, and the tensors or their file.

    Attributes:
        stamp: The state of the files before the first of them was read.
        has_given_fields: Whether `fields` are the caller's, and not the file's.
        group: Set if it is at the top of a folder that says which adapters were active.
        own_paths: The model's path of each module that the files name otherwise. `fields` and `sources`
            have the model's.
        arrangement: The lists of blocks that were not as the checkpoint has them.
    """

    fields: dict[str, Any]
    weights: Path | Mapping[str, Tensor]
    notes: dict[str, Any] = field(default_factory=dict)
    stamp: list[object] | None = None
    has_given_fields: bool = False
    address: Address | None = None

    def __post_init__(self) -> None:
        self.own_paths = self.notes.get(names.OWN_PATHS, {})
        if not isinstance(self.own_paths, dict) or not all(
            isinstance(p, str) for p in self.own_paths.values()
        ):
            raise CheckpointError(f"{names.OWN_PATHS} in {self.describe(names.NOTES_FILE)} is damaged.")
        if self.own_paths:
            self.fields = renamed_fields(self.fields, self.own_paths)
        try:
            for name in ("vocab_size", "pad_token_id"):
                check_int(name, self.notes.get(name) or 0, 0)
            check_names(names.FOR_PEFT, self.notes.get(names.FOR_PEFT) or ())
            self.config = from_adapter_file(self.fields, self.notes)
            for name in ("target_modules", "target_parameters", "exclude_modules"):
                value = self.fields.get(name) or ()
                if value != [""]:
                    (check_regex if isinstance(value, str) else check_names)(name, value)
        except ConfigError as error:
            kind = NotOursFileError if isinstance(error, NotOursError) else CheckpointError
            raise kind(f"{self.describe(names.CONFIG_FILE)}: {error}") from error
        check_changes(self.notes.get("overrides", {}), self.describe(names.NOTES_FILE))
        self.group, self.arrangement = read_group(self.notes), read_arrangement(self.notes)
        try:
            check_names(
                names.UNFROZEN, [n for pair in self.notes.get(names.UNFROZEN, {}).items() for n in pair]
            )
            check_names(names.SET_LATER, self.notes.get(names.SET_LATER, ()))
            check_names(names.SOURCE, self.notes.get(names.SOURCE, {}).values())
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self.describe(names.NOTES_FILE)} is damaged: {error}") from None

    @classmethod
    def open(cls, path: PathLike, subfolder: str | None = None, **hub: Any) -> "StoredAdapter":
        """The adapter at the top of a folder may also be asked for by its name, as if it had a subfolder."""
        address = Address(path, subfolder or "", hub)
        folder = address.fetch(["adapter_*", *companions.TOKENIZER])
        if subfolder and not weights_file(folder) and (top := cls._top_called(address)) is not None:
            return top
        stamp, weights, notes = _stamp(folder), weights_file(folder), {}
        if weights is None or not (folder / names.CONFIG_FILE).exists():
            raise CheckpointError(f"{folder} must hold {names.CONFIG_FILE} and {names.WEIGHTS_FILE}.")
        fields = read_typed_config(folder / names.CONFIG_FILE)
        if (folder / names.NOTES_FILE).exists():
            notes = read_json(folder / names.NOTES_FILE)
            check_version(notes, names.FORMAT_VERSION, folder / names.NOTES_FILE)
        hidden = notes.get(names.HIDDEN_FROM_PEFT)
        return cls(
            fields | (hidden if isinstance(hidden, dict) else {}), weights, notes, stamp, address=address
        )

    @classmethod
    def _top_called(cls, address: Address) -> "StoredAdapter | None":
        above, _, name = address.subfolder.rpartition("/")
        with suppress(CheckpointError):
            top = cls.open(address.path, above, **address.hub)
            if top.group is not None and top.group.top == name:
                top.group, top.address = None, address
                return top
        return None

    def replaced(
        self, fields: dict[str, Any] | None, tensors: Mapping[str, Tensor] | None
    ) -> "StoredAdapter":
        """A copy, with the given parts in place of its own."""
        weights = self.weights if tensors is None else tensors
        changed = dataclasses.replace(
            self, fields=fields or self.fields, weights=weights, has_given_fields=fields is not None
        )
        changed.group = self.group if tensors is None else None
        return changed

    def active(self) -> dict[str, "StoredAdapter"]:
        """The adapters that were active when the folder was saved, by name. That may be just this one."""
        if self.group is None or self.address is None:
            return {"default": self}
        return {name: self.member(name) for name in self.group.active}

    def member(self, name: str) -> "StoredAdapter":
        """One of the `group`."""
        assert self.group is not None and self.address is not None
        if name == self.group.top:
            return self
        path, subfolder, hub = self.address
        return self.open(path, f"{subfolder}/{name}".lstrip("/"), **hub)

    def consistently(self, read: Callable[["StoredAdapter"], _Result]) -> _Result:
        """Return `read(self)`. If another process saves into the folder meanwhile, read the new files."""
        stored = self
        for _ in range(_TRIES - 1):
            with suppress(OverlapError):
                return read(stored)
            assert self.address is not None
            path, subfolder, hub = self.address
            stored = self.open(path, subfolder, **hub).replaced(
                self.fields if self.has_given_fields else None, None
            )
        return read(stored)

    @property
    def folder(self) -> Path:
        assert isinstance(self.weights, Path)
        return self.weights.parent

    def describe(self, file: str | None = None) -> str:
        """Name one of the adapter's files in an error message. The default is the file with the tensors."""
        if not isinstance(self.weights, Path):
            return "The given config" if file else "the given state dict"
        return str(self.weights if file is None else self.folder / file)

    @contextmanager
    def sources(self) -> Iterator[dict[str, Source]]:
        """Its tensors, unread, by their keys in a file."""
        if isinstance(self.weights, Path):
            try:
                with WeightFiles([self.weights]) as files:
                    yield {renamed_key(key, self.own_paths): source for key, source in files.sources.items()}
            finally:
                if self.stamp not in (None, _stamp(self.folder)):
                    raise OverlapError(f"{self.folder} was saved to while it was being read. Try again.")
        else:
            given = {k if k.startswith("base_model.") else names.key(k): t for k, t in self.weights.items()}
            yield {renamed_key(key, self.own_paths): InMemory(t.detach()) for key, t in given.items()}

    def apply_pad(self, model: "PreTrainedModel") -> None:
        """Give the model the pad id that training used: a classifier finds its last token by it."""
        pad = self.notes.get("pad_token_id")
        if pad is not None:
            for config in (*text_configs(model), *generation_configs(model)):
                config.pad_token_id = pad

    def changes(self, kind: str) -> dict[str, Any]:
        """How the trained model's config, or its generation config, differed from the base's files."""
        return self.notes.get("overrides", {}).get(kind, {})

    def beside(self, find: Callable[[Path], companions.Files]) -> companions.Files:
        """The files beside the adapter that `find` gives, less those that an earlier adapter left there."""
        if not isinstance(self.weights, Path):
            return {}
        stale = unchanged_files(self.folder, self.notes.get(names.STALE))
        return {name: file for name, file in find(self.folder).items() if name not in stale}

    def tokenizer_files(self) -> dict[str, bytes]:
        files = self.beside(companions.tokenizer_files) | self.beside(companions.processor_files)
        return {name: file.read_bytes() for name, file in files.items()}

    def named_base(self) -> BaseSource | None:
        """As in transformers, a model that lies in the adapter's own folder is its base."""
        folder = self.folder.absolute()
        if self.address is not None and os.path.isdir(self.address.path) and _holds_model(folder):
            return BaseSource(str(folder))
        return recorded_source(self.fields, self.notes.get(names.SOURCE, {}), folder)

    def own_base(self) -> Path | None:
        """The folder of the calibrated base that was saved with the adapter, if it is still there."""
        digest = self.notes.get(names.CALIBRATED_BASE)
        if digest is None or self.address is None:
            return None
        path, subfolder, hub = self.address
        name = folder_name(digest)
        if os.path.isdir(path):
            # The adapter may be in a subfolder of a checkpoint.
            folder = self.folder.absolute()
            places = [above / name for above in (folder, *folder.parents[:2])]
            places.append(Path(str(self.notes.get(names.SHARED_BASE, places[0]))))
        else:
            outer = (above.as_posix().strip(".") for above in (Path(subfolder), *Path(subfolder).parents))
            places = [Address(path, above, hub).fetch(["*"], name) for above in outer]
        return next((place for place in places if (place / INDEX_FILE).exists()), None)

    def trained_formats(self) -> dict[str, str]:
        """The spec of each weight, by key, that was quantized in training."""
        return trained_formats(self.notes)


def _holds_model(folder: Path) -> bool:
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return has_weights and (folder / "config.json").exists()


def read_group(notes: Mapping[str, Any]) -> Group | None:
    entry = notes.get(names.GROUP)
    if entry is None:
        return None
    with suppress(TypeError):
        group = Group(**entry)
        # The names become paths.
        is_safe = all(re.fullmatch(r"[\w-]+", name) for name in (group.top, *group.others))
        if is_safe and group.active and {*group.active} <= {group.top, *group.others}:
            return group
    raise CheckpointError(f"{names.GROUP} in the adapter's {names.NOTES_FILE} is damaged: {entry!r:.100}")


def read_arrangement(notes: Mapping[str, Any]) -> Arrangement:
    try:
        found = {
            path: [BlockPlace(*place) for place in own] for path, own in notes.get(names.BLOCKS, {}).items()
        }
        for places in found.values():
            check_int("The number of blocks", len(places), 0, MAX_BLOCKS)
            for place in places:
                check_int("A block's place", place.first_place, 0, len(places))
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{names.BLOCKS} in the adapter's {names.NOTES_FILE} is damaged: {error}"
        ) from None
    return found
