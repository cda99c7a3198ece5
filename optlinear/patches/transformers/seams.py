"""The functions inside `from_pretrained` that are patched to take over a load. These are its "seams".

Outside `Init` each behaves as before.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import initialization

from optlinear.basics.scoped import scoped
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
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function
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


IN_LOAD = Gate("This thread is in a load inside `Init`", lambda _: current_job.get() is not None)

# The arguments of a seam by name. What is changed in them reaches the original.
Arguments = dict[str, Any]


def running(job: LoadCall | None) -> AbstractContextManager[None]:
    return scoped(current_job, job)


def _seam(step: Callable[[LoadCall, Callable[[], Any], Arguments], object]) -> Callable[[Function], Function]:
    """Make a patch's `wrap` from `step(job, original, arguments)`."""

    def wrap(stock: Function) -> Function:
        signature = inspect.signature(stock)

        def seam(*args: Any, **kwargs: Any) -> object:
            job, bound = current_job.get(), signature.bind(*args, **kwargs)
            assert job is not None
            return step(job, lambda: stock(*bound.args, **bound.kwargs), bound.arguments)

        return seam

    return wrap


@_seam
def no_quantizer(job: LoadCall, original: Function, arguments: Arguments) -> object:
    check_sizes(arguments["config"].to_dict(), "The model")
    job.reader = take_reader(arguments["config"])
    if job.adapter is not None:
        prepare_config(arguments["config"], job.adapter)
    return None, arguments["config"], arguments["device_map"]


@_seam
def checked_index(job: LoadCall, original: Function, arguments: Arguments) -> object:
    if "metadata" not in check_index(arguments["index_filename"]):
        raise CheckpointError(f"{arguments['index_filename']} has no metadata entry.")
    return original()


@_seam
def checked_files(job: LoadCall, original: Function, arguments: Arguments) -> object:
    return find_checked(original, arguments)


@_seam
def meta_context(job: LoadCall, original: Function, arguments: Arguments) -> object:
    # For a quantized model transformers builds on meta even under ZeRO-3, and leaves `zero.Init` out.
    arguments["is_quantized"] = True
    contexts = [*original(), initialization.meta_device_safe_creation_ops()]
    if not is_custom(arguments["cls"]):
        return contexts
    others = [context for context in contexts if not isinstance(context, torch.device)]
    return [*others, seeded_rng(job.load.seed, torch.device("cpu")), weights_on_meta()]


@_seam
def load_weights(job: LoadCall, original: Function, arguments: Arguments) -> object:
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


@_seam
def already_finalized(job: LoadCall, original: Function, arguments: Arguments) -> object:
    return arguments["loading_info"]


def entering(method: str, stock: Function) -> Function:
    """Pass the call to the block's `method`. Models that it builds meanwhile stay plain."""

    def entry(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        block = current_block()
        with suspended(), running(None), plain_lookups():
            if block is None:
                return stock(cls, *args, **kwargs)
            return getattr(block, method)(stock, cls, *args, **kwargs)

    return entry


def checked_config(stock: Function) -> Function:
    """Not a seam, since the `Auto` classes parse the config before the load begins."""

    def get_config_dict(cls: type, pretrained_model_name_or_path: object, **kwargs: Any) -> Any:
        fields, unused = stock(cls, pretrained_model_name_or_path, **kwargs)
        if current_block() is not None or current_job.get() is not None:
            check_stored_fields(fields, pretrained_model_name_or_path)
            check_sizes(unused, "The call")
        return fields, unused

    return get_config_dict
