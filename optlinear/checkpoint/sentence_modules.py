"""The files with which sentence-transformers adds pooling and other modules to a model."""

import json
from pathlib import Path

from optlinear.checkpoint.companions import Files, matching
from optlinear.errors import CheckpointError

MODULES_FILE = "modules.json"
CONFIGS = (MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json")


def module_folders(folder: Path) -> list[str]:
    """The subfolders that hold the modules. Empty if `folder` is not sentence-transformers'."""
    file = folder / MODULES_FILE
    if not file.is_file():
        return []
    try:
        paths = [Path(entry["path"]) for entry in json.loads(file.read_bytes())]
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file} is not a list of modules with their paths: {error!r}") from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{file} names the folder {str(path)!r}, which is outside its own.")
    return [path.as_posix() for path in paths if path.parts]


def module_files(folder: Path) -> Files:
    if not (folder / MODULES_FILE).is_file():
        return {}
    inner = (file for name in module_folders(folder) for file in (folder / name).rglob("*") if file.is_file())
    return matching(folder, CONFIGS) | {file.relative_to(folder).as_posix(): file for file in inner}
