"""Finding the GGUF file that a call or an adapter names, in a folder or on the hub."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optlinear.checkpoint.gguf.container import part_names
from optlinear.checkpoint.hub import local_folder
from optlinear.errors import CheckpointError, ConfigError
from optlinear.layers.state import BaseSource


def named_file(path: object, options: Mapping[str, Any]) -> BaseSource | None:
    """For `from_pretrained(path, **options)`. `path` may be the file itself. None if no GGUF is named."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    file, subfolder = options.get("gguf_file"), options.get("subfolder") or ""
    if file and not isinstance(file, str | os.PathLike):
        raise ConfigError(f"gguf_file={file!r}, but the name of a file is needed.")
    if not file and (not name.endswith(".gguf") or os.path.isdir(name)):
        return None
    if not file or not name or os.path.isabs(file):
        name, file = os.path.split(os.path.abspath(file or name))
        subfolder = ""
    return BaseSource(
        os.path.abspath(name) if os.path.isdir(name) else name,
        None if options.get("revision") in (None, "main") else str(options["revision"]),
        subfolder=subfolder,
        cache_dir=options.get("cache_dir"),
        gguf_file=part_names(Path(file).as_posix())[0],
    )


def fetch(source: BaseSource, **hub: Any) -> Path:
    """The path of the first part. From the hub, all the parts are downloaded."""
    names = part_names(str(source.gguf_file))
    folder = local_folder(source.name, [glob.escape(name) for name in names], source.subfolder, **hub)
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        others = sorted(file.name for file in folder.glob("*.gguf"))
        listed = f" It has {', '.join(others)}." if others and os.path.isdir(source.name) else ""
        raise CheckpointError(f"{Path(source.name, source.subfolder)} has no file {missing[0]}.{listed}")
    return (folder / names[0]).absolute()
