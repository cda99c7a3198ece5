"""A model's config, from whatever names it, without its weights."""

import copy
import os
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from optlinear.checkpoint.files import read_typed_config
from optlinear.errors import CheckpointError, ConfigError

MAX_LAYERS = 4096


def read_config(source: object, trust_remote_code: bool = False) -> PreTrainedConfig:
    """`source` is a model, a config, a config file, a folder or a hub id."""
    config = getattr(source, "config", source)
    if not isinstance(config, PreTrainedConfig):
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"A {type(source).__name__} is no transformers model, config, path or hub id.")
        config = _from_path(os.fspath(source), trust_remote_code)
    _check_depth(config.get_text_config().to_dict(), source)
    return copy.deepcopy(config)


def _check_depth(fields: dict[str, Any], source: object) -> None:
    for key in ("num_hidden_layers", "n_layer", "num_layers"):
        if isinstance(fields.get(key), int) and fields[key] > MAX_LAYERS:
            raise CheckpointError(f"{source} has {key}={fields[key]}, past the limit of {MAX_LAYERS}.")


def _from_path(path: str, trust_remote_code: bool) -> PreTrainedConfig:
    file = os.path.join(path, "config.json") if os.path.isdir(path) else path
    fields = read_typed_config(file) if os.path.exists(path) or path.endswith(".json") else None
    try:
        if fields is None or trust_remote_code:
            return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if not isinstance(kind := fields.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise ValueError(f"model_type={kind!r} is unknown to transformers; it may need trust_remote_code")
        _check_depth(fields, path)
        return CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        # Config classes validate with exceptions of their own.
        raise CheckpointError(f"No config can be read from {path}: {error}") from None
