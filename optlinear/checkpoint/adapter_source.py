"""An adapter in PEFT's format, in a folder or in memory, before it is matched to a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import PathLike, WeightFiles, check_version, read_json, read_typed_config
from optlinear.checkpoint.hub import local_folder
from optlinear.checkpoint.overrides import check_changes
from optlinear.checkpoint.sources import InMemory, Source
from optlinear.checks import check_int, check_names, check_regex
from optlinear.errors import CheckpointError, ConfigError, NotOursError, NotOursFileError
from optlinear.foreign import from_adapter_file
from optlinear.tokens.settings import generation_configs, text_configs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TRIES = 5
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


@dataclass
class StoredAdapter:
    """The contents of `adapter_config.json` and `optlinear.json`, and the tensors or their file.

    Attributes:
        stamp: The state of the files before the first of them was read.
        has_given_fields: Whether `fields` are the caller's, and not the file's.
    """

    fields: dict[str, Any]
    weights: Path | Mapping[str, Tensor]
    notes: dict[str, Any] = field(default_factory=dict)
    stamp: list[object] | None = None
    has_given_fields: bool = False

    def __post_init__(self) -> None:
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

    @classmethod
    def open(cls, path: PathLike, subfolder: str | None = None, **hub: Any) -> "StoredAdapter":
        folder = local_folder(path, ["adapter_*", "*.json", *companions.TOKENIZER], subfolder, **hub)
        stamp, weights, notes = _stamp(folder), weights_file(folder), {}
        if weights is None or not (folder / names.CONFIG_FILE).exists():
            raise CheckpointError(f"{folder} must hold {names.CONFIG_FILE} and {names.WEIGHTS_FILE}.")
        fields = read_typed_config(folder / names.CONFIG_FILE)
        if (folder / names.NOTES_FILE).exists():
            notes = read_json(folder / names.NOTES_FILE)
            check_version(notes, names.FORMAT_VERSION, folder / names.NOTES_FILE)
        return cls(fields, weights, notes, stamp)

    def replaced(
        self, fields: dict[str, Any] | None, tensors: Mapping[str, Tensor] | None
    ) -> "StoredAdapter":
        """A copy, with the given parts in place of its own."""
        weights = self.weights if tensors is None else tensors
        return StoredAdapter(fields or self.fields, weights, self.notes, self.stamp, fields is not None)

    def consistently(self, read: Callable[["StoredAdapter"], _Result]) -> _Result:
        """Return `read(self)`. If another process saves into the folder meanwhile, read the new files."""
        stored = self
        for _ in range(_TRIES - 1):
            with suppress(OverlapError):
                return read(stored)
            stored = self.open(self.folder).replaced(self.fields if self.has_given_fields else None, None)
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
                    yield files.sources
            finally:
                if self.stamp not in (None, _stamp(self.folder)):
                    raise OverlapError(f"{self.folder} was saved to while it was being read. Try again.")
        else:
            given = self.weights.items()
            yield {k if k.startswith("base_model.") else names.key(k): InMemory(t.detach()) for k, t in given}

    def apply_pad(self, model: "PreTrainedModel") -> None:
        """Give the model the pad id that training used: a classifier finds its last token by it."""
        if (pad := self.notes.get("pad_token_id")) is not None:
            for config in (*text_configs(model), *generation_configs(model)):
                config.pad_token_id = pad

    def changes(self, kind: str) -> dict[str, Any]:
        """How the trained model's config, or its generation config, differed from the base's files."""
        return self.notes.get("overrides", {}).get(kind, {})

    def tokenizer_files(self) -> dict[str, bytes]:
        patterns = companions.TOKENIZER + companions.PROCESSOR
        files = companions.matching(self.folder, patterns) if isinstance(self.weights, Path) else {}
        return {name: file.read_bytes() for name, file in files.items()}

    def trained_formats(self) -> dict[str, str]:
        """The spec of each weight, by key, that was quantized in training."""
        try:
            return {key: spec for spec, keys in self.notes.get("formats", {}).items() for key in keys}
        except (AttributeError, TypeError):
            raise CheckpointError(f"formats in {self.describe(names.NOTES_FILE)} is damaged.") from None
