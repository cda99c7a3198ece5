"""Where an adapter's base is: recording that, and finding it again after folders have been moved."""

import dataclasses
import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from optlinear.checkpoint.gguf.finding import fetch
from optlinear.checkpoint.gguf.view import View, view_of
from optlinear.checkpoint.hub import local_folder
from optlinear.errors import CheckpointError
from optlinear.layers.state import BaseSource
from optlinear.weight.digests import digest

_COMMIT = re.compile(r"[0-9a-f]{40}")
_STAMP_PLACES, _STAMP_BYTES = 64, 64


def source_of_load(name: str, options: Mapping[str, Any], files: Sequence[str]) -> BaseSource:
    """For a call of `from_pretrained` with these `options`, which has read `files`."""
    source = BaseSource(name, subfolder=options.get("subfolder") or "", variant=options.get("variant"))
    source = dataclasses.replace(source, gguf_file=options.get("gguf_file"))
    if os.path.isdir(name):
        return dataclasses.replace(source, name=os.path.abspath(name), stamp=_stamp(name, source))
    # The hub's cache keeps a commit's files in a folder of that name.
    commit = next((part for file in files[:1] for part in Path(file).parts if _COMMIT.fullmatch(part)), None)
    revision = None if options.get("revision") in (None, "main") else str(options["revision"])
    return dataclasses.replace(source, revision=revision, commit=commit, cache_dir=options.get("cache_dir"))


def _stamp(base: str, source: BaseSource) -> str | None:
    """A quick digest of the weights' files, with which to choose between two folders."""
    folder = Path(base, source.subfolder)
    files = sorted(file for kind in ("*.safetensors", "*.bin") for file in folder.glob(kind))
    files = files if source.gguf_file is None else [folder / source.gguf_file]
    with suppress(OSError, IndexError), files[0].open("rb") as file:
        samples, size = [], files[0].stat().st_size
        for place in range(_STAMP_PLACES):
            file.seek(size * place // _STAMP_PLACES)
            samples.append(file.read(_STAMP_BYTES))
        return f"{digest(b''.join(samples)):x}"
    return None


def source_entry(source: BaseSource, adapter_folder: Path) -> dict[str, Any]:
    """What the notes in `adapter_folder` say of the base, beyond what PEFT's config can."""
    entry = {
        field: getattr(source, field)
        for field in ("name", "revision", "commit", "subfolder", "variant", "gguf_file")
    }
    if os.path.isabs(source.name):
        # Windows has no relative path to another drive.
        with suppress(ValueError):
            entry |= {"beside": Path(os.path.relpath(source.name, adapter_folder)).as_posix()}
        entry["stamp"] = source.stamp
    return {field: value for field, value in entry.items() if value}


def recorded_source(
    fields: Mapping[str, Any], entry: Mapping[str, str], adapter_folder: Path
) -> BaseSource | None:
    """The base that an adapter names. The `entry` of its notes counts only while its config is not edited."""
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not name or not isinstance(name, str):
        return None
    if entry.get("name") != name:
        return BaseSource(name, revision)
    commit = entry.get("commit") if entry.get("revision") == revision else None
    source = BaseSource(name, revision, commit, entry.get("subfolder", ""), entry.get("variant"))
    source = dataclasses.replace(source, gguf_file=entry.get("gguf_file"))
    if "beside" not in entry:
        return source
    # The base has stayed where it was, or it has been moved together with the adapter.
    places = [name, os.path.abspath(adapter_folder / entry["beside"])]
    places = [place for place in places if Path(place, source.subfolder, _key_file(source)).is_file()]
    unchanged = [place for place in places if _stamp(place, source) == entry.get("stamp")]
    return dataclasses.replace(source, name=next(iter([*unchanged, *places]), name), stamp=entry.get("stamp"))


def _key_file(source: BaseSource) -> str:
    return source.gguf_file or "config.json"


def revision_to_load(source: BaseSource, **hub: Any) -> str | None:
    """The commit of training. Where that cannot be had, the branch, whose fingerprint must then agree."""
    if source.commit is not None:
        with suppress(CheckpointError):
            folder = local_folder(
                source.name, [glob.escape(_key_file(source))], source.subfolder, revision=source.commit, **hub
            )
            if (folder / _key_file(source)).exists():
                return source.commit
    return source.revision


def gguf_view(source: BaseSource) -> View:
    hub = {"cache_dir": source.cache_dir}
    return view_of(fetch(source, revision=revision_to_load(source, **hub), **hub))


def as_folder(source: BaseSource) -> BaseSource:
    """The base, or for a GGUF file the folder that stands for it."""
    return source if source.gguf_file is None else BaseSource(str(gguf_view(source).folder))


def files_of(source: BaseSource, patterns: Sequence[str]) -> Path:
    """The base's folder. From the hub, it has at least the files that match."""
    if source.gguf_file is not None:
        return gguf_view(source).with_tokenizer()
    hub = {"cache_dir": source.cache_dir}
    return local_folder(
        source.name, patterns, source.subfolder, revision=revision_to_load(source, **hub), **hub
    )
