"""A model's config without its weights: from whatever names it, and as an adapter was trained with it."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import read_typed_config
from optlinear.checkpoint.overrides import (
    CONFIG,
    GENERATION,
    apply_changes,
    before_building,
    fields_of,
    set_labels,
)
from optlinear.checkpoint.peft_keys import SET_LATER
from optlinear.errors import CheckpointError, ConfigError
from optlinear.loading.hf.config_limits import check_sizes, check_stored_config, check_stored_fields
from optlinear.loading.hf.inspection import side_settings
from optlinear.tokens.settings import nested_configs


def read_config(source: object, trust_remote_code: bool = False) -> PreTrainedConfig:
    """`source` is a model, a config, a config file, a folder or a hub id."""
    config = getattr(source, "config", source)
    if not isinstance(config, PreTrainedConfig):
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"A {type(source).__name__} is not a model, a config, a path or a hub id.")
        config = _from_path(os.fspath(source), trust_remote_code)
    check_sizes(config.to_dict(), source)
    config = copy.deepcopy(config)
    if isinstance(source, str | os.PathLike) and not hasattr(config, "quantization_config"):
        path = os.fspath(source)
        settings = side_settings(os.path.dirname(path) or "." if os.path.isfile(path) else path)
        if settings is not None:
            config.quantization_config = settings
    for inner in nested_configs(config):
        # `save_pretrained` leaves the dtype's name in place of the dtype.
        if isinstance(inner.dtype, str):
            inner.dtype = getattr(torch, inner.dtype)
    return config


def stored_settings(model: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The fields of the config and the generation config in the files that `model` was just loaded from."""
    where = {name: options[name] for name in ("revision", "subfolder", "cache_dir") if options.get(name)}
    name, found = model.name_or_path, {kind: getattr(model, kind, None) for kind in (CONFIG, GENERATION)}
    for kind, live in found.items() if name else ():
        # Without a usable file there is nothing to differ from. Configs raise exceptions of their own.
        with suppress(Exception):
            found[kind] = live and type(live).from_pretrained(name, local_files_only=True, **where)
    return {kind: fields_of(config) for kind, config in found.items()}


def prepare_config(config: PreTrainedConfig, stored: StoredAdapter) -> None:
    """Before the model is built, give `config` the values with which the adapter was trained."""
    apply_changes(config, before_building(config, stored.changes(CONFIG), stored.notes.get(SET_LATER, ())))
    if stored.changes(CONFIG):
        check_sizes(config.to_dict(), "The adapter")
    has_own_labels = config.id2label != {0: "LABEL_0", 1: "LABEL_1"}
    if stored.notes.get("id2label") and not has_own_labels:
        set_labels(config, stored.notes["id2label"])


def _from_path(path: str, trust_remote_code: bool) -> PreTrainedConfig:
    file = os.path.join(path, "config.json") if os.path.isdir(path) else path
    fields = read_typed_config(file) if os.path.exists(path) or path.endswith(".json") else None
    try:
        if fields is None or trust_remote_code:
            check_stored_config(path)
            return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if not isinstance(kind := fields.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise ValueError(f"model_type={kind!r} is unknown to transformers; it may need trust_remote_code")
        check_stored_fields(fields, path)
        return CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        # Config classes validate with exceptions of their own.
        raise CheckpointError(f"No config can be read from {path}: {error}") from None
