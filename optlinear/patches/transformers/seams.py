"""The functions inside `from_pretrained` that are patched to take over a load. These are its "seams".

Outside `Init` each behaves as before.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, initialization, modeling_utils

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import WeightFiles, check_index
from optlinear.checkpoint.readers.compressed_tensors import SERVERS_ONLY_FILE
from optlinear.checkpoint.readers.packed_base import STOP_FILE
from optlinear.checkpoint.readers.reader import Reader
from optlinear.checkpoint.sources import InMemory
from optlinear.errors import CheckpointError
from optlinear.loading.hf.config_limits import check_sizes, check_stored_fields
from optlinear.loading.hf.construction import is_custom, weights_on_meta
from optlinear.loading.hf.inspection import reader_without_config, take_reader
from optlinear.loading.hf.model_config import prepare_config
from optlinear.loading.hf.pretrained import Pretrained
from optlinear.loading.hf.unloaded import seeded_rng
from optlinear.loading.hf.weight_files import find_checked
from optlinear.loading.pipeline import Load
from optlinear.loading.scope import current_block, suspended
from optlinear.model.hf.marking import mark_models
from optlinear.patches.patching import Function, Patch
from optlinear.patches.transformers.adapter_folders import plain_lookups


@dataclass
class LoadCall:
    """One `from_pretrained` call inside `Init`, and what its seams found."""

    load: Load
    adapter: StoredAdapter | None = None
    reader: Reader | None = None
    files: Sequence[str] = ()
    loaded: bool = False


current_job: ContextVar[LoadCall | None] = ContextVar("optlinear_job", default=None)


@contextmanager
def running(job: LoadCall | None) -> Iterator[None]:
    token = current_job.set(job)
    try:
        yield
    finally:
        current_job.reset(token)


def _no_quantizer(job: LoadCall, original: Function, arguments: dict[str, Any]) -> Any:
    check_sizes(arguments["config"].to_dict(), "The model")
    job.reader = take_reader(arguments["config"])
    if job.adapter is not None:
        prepare_config(arguments["config"], job.adapter)
    return None, arguments["config"], arguments["device_map"]


def _check_index(job: LoadCall | None, original: Function, arguments: dict[str, Any]) -> Any:
    if "metadata" not in check_index(arguments["index_filename"]):
        raise CheckpointError(f"{arguments['index_filename']} has no metadata entry.")
    return original()


def _resolve_files(job: LoadCall, original: Function, arguments: dict[str, Any]) -> Any:
    return find_checked(original, arguments)


def _meta_context(job: LoadCall, original: Function, arguments: dict[str, Any]) -> Any:
    # For a quantized model transformers builds on meta even under ZeRO-3, and leaves `zero.Init` out.
    arguments["is_quantized"] = True
    contexts = [*original(), initialization.meta_device_safe_creation_ops()]
    if not is_custom(arguments["cls"]):
        return contexts
    others = [context for context in contexts if not isinstance(context, torch.device)]
    return [*others, seeded_rng(job.load.seed, torch.device("cpu")), weights_on_meta()]


def _load(job: LoadCall, original: Function, arguments: dict[str, Any]) -> Any:
    model, given = arguments["model"], arguments["state_dict"]
    if getattr(model.config, "transformers_weights", None) in (STOP_FILE, SERVERS_ONLY_FILE):
        del model.config.transformers_weights
    with WeightFiles(arguments["checkpoint_files"] if given is None else ()) as files:
        sources = files.sources | {key: InMemory(tensor) for key, tensor in (given or {}).items()}
        config = arguments["load_config"]
        if job.reader is None:
            where = config.download_kwargs or {}
            job.reader = reader_without_config(sources, config.pretrained_model_name_or_path, **where)
        origin = Pretrained(model, sources, job.reader, config, job.load, job.adapter)
        job.load.run(origin)
    job.files = arguments["checkpoint_files"] or ()
    mark_models(model)
    job.loaded = True
    return origin.info, None


def _already_finalized(job: LoadCall, original: Function, arguments: dict[str, Any]) -> Any:
    return arguments["loading_info"]


def _seam(owner: object, name: str, parameters: str, replacement: Function) -> Patch:
    """Make a patch that calls `replacement(job, original, arguments)` during a load inside `Init`."""

    def wrap(function: Function) -> Function:
        signature = inspect.signature(function)

        def seam(*args: Any, **kwargs: Any) -> Any:
            job = current_job.get()
            if job is None:
                return function(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            return replacement(job, lambda: function(*bound.args, **bound.kwargs), bound.arguments)

        return seam

    return Patch(owner, name, parameters, wrap)


def _entry(method: str, stock: Function) -> Function:
    """Inside `Init`, pass the call to that block's `method`. Models that it builds meanwhile stay plain."""

    def entry(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        block = current_block()
        with suspended(), running(None), plain_lookups():
            return (
                stock(cls, *args, **kwargs)
                if block is None
                else getattr(block, method)(stock, cls, *args, **kwargs)
            )

    return entry


def _checked_config(stock: Function) -> Function:
    """Not a seam, since the `Auto` classes parse the config before the load begins."""

    def get_config_dict(cls: type, pretrained_model_name_or_path: object, **kwargs: Any) -> Any:
        fields, unused = stock(cls, pretrained_model_name_or_path, **kwargs)
        if current_block() is not None or current_job.get() is not None:
            check_stored_fields(fields, pretrained_model_name_or_path)
            check_sizes(unused, "The call")
        return fields, unused

    return get_config_dict


PATCHES = (
    Patch(PreTrainedConfig, "get_config_dict", "pretrained_model_name_or_path", _checked_config),
    Patch(
        PreTrainedModel,
        "from_pretrained",
        "pretrained_model_name_or_path",
        partial(_entry, "_from_pretrained"),
    ),
    Patch(PreTrainedModel, "_from_config", "config", partial(_entry, "_from_config")),
    _seam(modeling_utils, "get_hf_quantizer", "config device_map", _no_quantizer),
    _seam(modeling_utils, "get_checkpoint_shard_files", "index_filename", _check_index),
    _seam(modeling_utils, "_get_resolved_checkpoint_files", "transformers_explicit_filename", _resolve_files),
    _seam(PreTrainedModel, "get_init_context", "cls is_quantized", _meta_context),
    _seam(PreTrainedModel, "_load_pretrained_model", "model state_dict checkpoint_files load_config", _load),
    _seam(PreTrainedModel, "_finalize_model_loading", "loading_info", _already_finalized),
)
