"""Finding files that are either in a local folder or on the Hugging Face hub."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optlinear.checkpoint.files import PathLike
from optlinear.errors import CheckpointError, ConfigError

HUB_OPTIONS = {"revision", "token", "cache_dir", "local_files_only", "force_download"}


def place_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a call's keywords that say where its files are."""
    return {name: keywords[name] for name in (*HUB_OPTIONS, "subfolder") if keywords.get(name)}


def local_folder(path: PathLike, patterns: Sequence[str], subfolder: str | None = None, **hub: Any) -> Path:
    """`path` if it is a folder. Otherwise it is a hub id, whose files that match `patterns` are fetched.

    Args:
        hub: Arguments of `snapshot_download`, such as `revision` and `token`.
    """
    unknown = sorted(hub.keys() - HUB_OPTIONS)
    if unknown:
        raise ConfigError(
            f"{unknown[0]}= is not an option for finding files. These are: {sorted(HUB_OPTIONS)}."
        )
    if os.path.isdir(path):
        return Path(path, subfolder or "")
    if not isinstance(path, str) or os.path.exists(path):
        raise CheckpointError(f"{path} is not a folder. Give the folder that holds the files.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    patterns = [f"{subfolder.strip('/')}/{pattern}" if subfolder else pattern for pattern in patterns]
    try:
        return Path(snapshot_download(path, allow_patterns=patterns, **hub), subfolder or "")
    except HFValidationError:
        raise CheckpointError(f"{path} is not a folder. Give the folder that holds the files.") from None
    except OSError as error:
        raise CheckpointError(f"{path} is not a folder, and the hub does not give it: {error}") from None
