"""Finding and checking the files that hold a base's weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, modeling_utils

from optlinear.checkpoint.files import check_index, read_header
from optlinear.checkpoint.readers.compressed_tensors import SERVERS_ONLY_FILE
from optlinear.checkpoint.readers.packed_base import INDEX_FILE, STOP_FILE
from optlinear.layers.state import BaseSource

# The weight files, and their index's metadata.
Found = tuple[list[str], dict[str, Any] | None]


def find_checked(find: Callable[[], Found], arguments: dict[str, Any]) -> Found:
    """Run transformers' search, `find`, which reads `arguments`, and check each file's header."""
    # These two names are in a config only to stop transformers, and no such file exists.
    if arguments.get("transformers_explicit_filename") == STOP_FILE:
        arguments["transformers_explicit_filename"] = INDEX_FILE
    elif arguments.get("transformers_explicit_filename") == SERVERS_ONLY_FILE:
        arguments["transformers_explicit_filename"] = None
    files, metadata = find()
    for file in files or ():
        if file.endswith(".safetensors"):
            read_header(file)
    return files, metadata


def resolve_files(source: BaseSource, revision: str | None, config: PreTrainedConfig) -> Found:
    """A base's weight files, and its index's metadata, with the checks of a load."""
    arguments = {
        "pretrained_model_name_or_path": source.name,
        "variant": source.variant,
        "gguf_file": None,
        "use_safetensors": None,
        "user_agent": None,
        "is_remote_code": False,
        "download_kwargs": {
            "revision": revision,
            "subfolder": source.subfolder,
            "cache_dir": source.cache_dir,
        },
        "transformers_explicit_filename": vars(config).pop("transformers_weights", None),
    }
    for index in Path(source.name, source.subfolder).glob("*.index*.json"):
        check_index(index)
    return find_checked(lambda: modeling_utils._get_resolved_checkpoint_files(**arguments), arguments)
