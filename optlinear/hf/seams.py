"""The points inside `from_pretrained` at which a load is taken over. Outside a job each does as before."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, initialization, modeling_utils

from optlinear.checkpoint.files import WeightFiles, check_index, read_header
from optlinear.checkpoint.packed_base import INDEX_FILE, STOP_FILE
from optlinear.checkpoint.sources import InMemory
from optlinear.errors import CheckpointError
from optlinear.hf.loading import Loader, take_quantization
from optlinear.hf.version import moved
from optlinear.selection.packing import Packing


@dataclass
class Job:
    """One `from_pretrained` call inside `Init`, and what its seams found."""

    packing: Packing
    quantization: dict[str, Any] | None = None
    adapter_path: Any = None
    loaded: bool = False


current_job: ContextVar[Job | None] = ContextVar("optlinear_job", default=None)


@contextmanager
def running(job: Job | None) -> Iterator[None]:
    token = current_job.set(job)
    try:
        yield
    finally:
        current_job.reset(token)


def _no_quantizer(job: Job, original: Any, arguments: dict[str, Any]) -> Any:
    job.quantization = take_quantization(arguments["config"])
    return None, arguments["config"], arguments["device_map"]


def _hold_adapter(job: Job, original: Any, arguments: dict[str, Any]) -> Any:
    """Given an adapter's folder, transformers loads its base. The adapter is then ours to load."""
    job.adapter_path, *rest = original()
    return None, *rest


def _check_index(job: Job | None, original: Any, arguments: dict[str, Any]) -> Any:
    if "metadata" not in check_index(arguments["index_filename"]):
        raise CheckpointError(f"{arguments['index_filename']} has no metadata entry.")
    return original()


def _resolve_files(job: Job | None, original: Any, arguments: dict[str, Any]) -> Any:
    if arguments.get("transformers_explicit_filename") == STOP_FILE:
        arguments["transformers_explicit_filename"] = INDEX_FILE
    files, metadata = original()
    for file in files or ():
        if file.endswith(".safetensors"):
            read_header(file)
    return files, metadata


def _meta_context(job: Job, original: Any, arguments: dict[str, Any]) -> Any:
    # For a quantized model transformers builds on meta even under ZeRO-3, and leaves `zero.Init` out.
    arguments["is_quantized"] = True
    return [*original(), initialization.meta_device_safe_creation_ops()]


def _load(job: Job, original: Any, arguments: dict[str, Any]) -> Any:
    model, given = arguments["model"], arguments["state_dict"]
    if getattr(model.config, "transformers_weights", None) == STOP_FILE:
        del model.config.transformers_weights
    with WeightFiles(arguments["checkpoint_files"] if given is None else ()) as files:
        sources = files.sources | {key: InMemory(tensor) for key, tensor in (given or {}).items()}
        info = Loader(model, job.packing, arguments["load_config"], job.quantization).load(sources)
    job.loaded = True
    return info, None


def _already_finalized(job: Job, original: Any, arguments: dict[str, Any]) -> Any:
    return arguments["loading_info"]


# Owner, attribute, the parameters that must still be there, and what runs in its place.
_SEAMS: tuple[tuple[Any, str, str, Callable[..., Any]], ...] = (
    (modeling_utils, "get_hf_quantizer", "config device_map", _no_quantizer),
    (modeling_utils, "maybe_load_adapters", "", _hold_adapter),
    (modeling_utils, "get_checkpoint_shard_files", "index_filename", _check_index),
    (modeling_utils, "_get_resolved_checkpoint_files", "transformers_explicit_filename", _resolve_files),
    (PreTrainedModel, "get_init_context", "is_quantized", _meta_context),
    (PreTrainedModel, "_load_pretrained_model", "model state_dict checkpoint_files load_config", _load),
    (PreTrainedModel, "_finalize_model_loading", "loading_info", _already_finalized),
)


def _gated(function: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def seam(*args: Any, **kwargs: Any) -> Any:
        job = current_job.get()
        if job is None:
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        return replacement(job, lambda: function(*bound.args, **bound.kwargs), bound.arguments)

    return seam


def replacements() -> list[tuple[Any, str, Any]]:
    """`(owner, attribute, new value)` for `Init` to put in place."""
    found = []
    for owner, name, parameters, replacement in _SEAMS:
        held = vars(owner).get(name)
        function = getattr(held, "__func__", held)
        if (
            not callable(function)
            or not {*parameters.split()} <= inspect.signature(function).parameters.keys()
        ):
            raise moved(f"{owner.__name__}.{name}")
        seam = _gated(function, replacement)
        found.append(
            (owner, name, type(held)(seam) if isinstance(held, classmethod | staticmethod) else seam)
        )
    return found


def resolve_files(name: str, config: Any) -> tuple[list[str], Any]:
    """The weight files of a folder or hub id, and its index's metadata, with the checks of a load."""
    arguments = {
        "pretrained_model_name_or_path": name,
        "variant": None,
        "gguf_file": None,
        "use_safetensors": None,
        "user_agent": None,
        "is_remote_code": False,
        "transformers_explicit_filename": vars(config).pop("transformers_weights", None),
    }
    for index in Path(name).glob("*.index.json"):
        check_index(index)
    return _resolve_files(None, lambda: modeling_utils._get_resolved_checkpoint_files(**arguments), arguments)
