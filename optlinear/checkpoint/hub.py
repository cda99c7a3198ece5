"""Finding files that are either in a local folder or on the Hugging Face hub."""

import os
from collections.abc import Sequence
from pathlib import Path

from optlinear.checkpoint.files import PathLike
from optlinear.errors import CheckpointError


def local_folder(path: PathLike, patterns: Sequence[str]) -> Path:
    """`path` if it is a folder. Otherwise it is a hub id, whose files that match `patterns` are fetched."""
    if os.path.isdir(path):
        return Path(path)
    if not isinstance(path, str) or os.path.exists(path):
        raise CheckpointError(f"{path} is not a folder. Give the folder that holds the files.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(path, allow_patterns=list(patterns)))
    except HFValidationError:
        raise CheckpointError(f"{path} is not a folder. Give the folder that holds the files.") from None
    except OSError as error:
        raise CheckpointError(f"{path} is not a folder, and the hub does not give it: {error}") from None
