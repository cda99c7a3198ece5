"""Writing adapter folders, for users and for `Trainer`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from optlinear.adapters.stored import AdapterFiles, Value
from optlinear.checkpoint import companions
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.calibrated_base import warn_of_unsaved_base
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.writers.peft_adapter import export_adapter, write_adapter
from optlinear.checkpoint.writers.peft_extras import add_frozen_for_peft
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.checks import unhonoured
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError, StateError
from optlinear.integrations.internals.architectures import is_transformers_model
from optlinear.integrations.internals.engines import full_shape, is_partitioned, state_dict_key, unwrap, whole
from optlinear.integrations.internals.stock_peft import has_stock_adapters
from optlinear.layers.host import adapter_names, adapter_tensor_ids, hosts, selected_names
from optlinear.layers.merge import resolve_names
from optlinear.layers.record import ModelState, find_state, state_of
from optlinear.log import warn
from optlinear.weight import ranks

RESUME_FILE = "model.safetensors"
_SERVED = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")
_NOT_TRAINER: Any = object()
# An adapter is one small file, and transformers itself no longer calls a `save_function`.
_MOOT = ("max_shard_size", "save_function", "save_original_format")
_HONOURED = {
    "safe_serialization": (True, None),
    "save_peft_format": (True,),
    "save_embedding_layers": ("auto", False),
}
STACKED = (
    "This model has both optlinear's and stock PEFT's adapters, and no adapter file can hold the two. Save "
    "it whole with optlinear.merge_and_dequantize_lora(model).save_pretrained(path)."
)


def save_adapter(model: nn.Module, path: PathLike, name: str | None = None) -> None:
    """Save one adapter as a folder that stock PEFT can open.

    The folder's files are replaced all at once, so a crash leaves the old adapter or the new one. Under
    ZeRO-3 or FSDP2 every rank must call this, and rank 0 writes. Otherwise any rank may call it.

    Args:
        model: A model with adapters, or a module that wraps one such transformers model.
        path: The folder to write. It is made if it does not exist.
        name: The adapter to save. By default the active one.

    Raises:
        ConfigError: There is no such adapter, or several are active and `name` is None.
        StateError: The model has no adapter, or its adapters are stock PEFT's.
        NonFiniteError: The adapter holds NaN or infinity, and would overwrite another.

    Examples:
        >>> optlinear.save_adapter(model, "adapter")
    """
    model = unwrap(model)
    require_savable(model)
    chosen = resolve_names(model, name)
    chosen = chosen or adapter_names(model)
    if len(chosen) != 1:
        raise ConfigError(f"save_adapter writes one adapter, and there are {chosen}. Pass name=.")
    _save(model, Path(path), {"": chosen[0]})


def save_pretrained(
    model: nn.Module,
    save_directory: PathLike,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = _NOT_TRAINER,
    selected_adapters: Iterable[str] | None = None,
    **options: object,
) -> None:
    """Write every adapter as PEFT does: "default", or the only one, at the top and others in subfolders.

    `Trainer` passes `state_dict`. It resumes from `model.safetensors`, so then that is written too, with
    the trained tensors under their live names.
    """
    require_savable(model)
    if refused := unhonoured(options, _MOOT, _HONOURED):
        raise ConfigError(
            f"save_pretrained writes an adapter as safetensors, and cannot honour {refused}. Leave that out."
        )
    known = adapter_names(model) if selected_adapters is None else resolve_names(model, selected_adapters)
    # As in PEFT, an adapter that was asked for by name is found in a subfolder of that name.
    top = "default" if "default" in known or selected_adapters is not None else known[0]
    folders = {"" if name == top else name: name for name in known}
    if state_dict is _NOT_TRAINER:
        _save(model, Path(save_directory), folders, writes=is_main_process)
    elif state_dict is None:
        _save(model, Path(save_directory), folders, writes=is_main_process, resumable=True)
    elif not is_main_process:
        return
    elif state_dict:
        _save(model, Path(save_directory), folders, resumable=True, value=given_values(state_dict, model))
    else:
        warn(
            f"No adapter was written to {save_directory}: ZeRO-3 did not gather it. DeepSpeed's own "
            "checkpoint still resumes. Set stage3_gather_16bit_weights_on_model_save, or call save_adapter "
            "on all ranks."
        )


def require_savable(model: nn.Module) -> None:
    if has_stock_adapters(model):
        if selected_names(model):
            raise StateError(STACKED)
        raise StateError("This model's adapters are stock PEFT's. Use the PeftModel's own save_pretrained.")
    if not adapter_names(model):
        raise StateError(
            "The model has no adapter to save. For its packed base use optlinear.save_base(model, path); for "
            "a standard checkpoint use merge_and_dequantize_lora(model).save_pretrained(path)."
        )


def wrapped_model(model: nn.Module) -> nn.Module:
    """The one transformers model that holds all of a wrapper's adapters, or else `model` itself."""
    if state_of(model) is not None or is_transformers_model(model):
        return model
    count = len(list(hosts(model)))
    inner = (m for m in model.modules() if is_transformers_model(m) and state_of(m) is not None)
    return next((m for m in inner if len(list(hosts(m))) == count), model)


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The entries of the state dict that belong to adapters or are being trained."""
    owned = adapter_tensor_ids(model)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {
        state_dict_key(key): tensor for key, tensor in named if id(tensor) in owned or tensor.requires_grad
    }


def given_values(state_dict: Mapping[str, Tensor], model: nn.Module) -> Value:
    keys = {id(tensor): key for key, tensor in trained_state(model).items()}

    def value(parameter: Tensor) -> Tensor:
        key = keys[id(parameter)]
        given = state_dict.get(key)
        if given is None or given.shape != full_shape(parameter):
            raise CheckpointError(f"The state_dict given to save_pretrained does not hold {key} whole.")
        return whole(given)

    return value


def _save(
    model: nn.Module,
    folder: Path,
    adapters: dict[str, str],
    writes: bool = True,
    resumable: bool = False,
    value: Value | None = None,
) -> None:
    trained = trained_state(model)
    shared = value is None and any(map(is_partitioned, trained.values()))
    read = value or whole
    with ranks.alone(not shared), ranks.together("Saving an adapter", adapters, seconds=ranks.SAVE_SECONDS):
        inner = wrapped_model(model)
        exported = {subfolder: export_adapter(inner, name, read) for subfolder, name in adapters.items()}
        # Keep `model.safetensors` in a Trainer checkpoint, which resumes from it.
        is_checkpoint = all((folder / file).exists() for file in (RESUME_FILE, "trainer_state.json"))
        resumable = resumable or any(ranks.exchange("Saving into a checkpoint", is_checkpoint))
        live = {key: read(tensor).clone() for key, tensor in trained.items()} if resumable else {}
        if not writes or (ranks.has_peers() and ranks.rank() != 0):
            return
        _check_destination(folder)
        has_rows = [add_frozen_for_peft(exported[place], inner, name) for place, name in adapters.items()]
        if not all(has_rows):
            warn(
                "The adapter has trained token rows, which PEFT cannot read with this method, or beside an "
                "adapter on the same or a tied table: it would leave them out. optlinear's load_adapter and "
                "merging read them."
            )
        owned = adapter_tensor_ids(model)
        if loose := [key for key, p in trained.items() if p.requires_grad and id(p) not in owned]:
            warn(f"{loose[:3]} are trainable but are not saved with the adapter. Use modules_to_save.")
        _check_values(exported, folder)
        _warn_of_servers(exported)
        warn_of_unsaved_base(model)
        state = find_state(model) or ModelState()
        stale = (names.PICKLED_FILE, RESUME_FILE, *(companions.OUTDATED if _renews(state, folder) else ()))
        with replacing(folder, names.CONFIG_FILE, lambda name: companions.is_among(name, stale)) as new:
            for subfolder, files in exported.items():
                write_adapter(files, new / subfolder)
            if resumable:
                write_tensors(new / RESUME_FILE, live)
            if state.tokenizer is not None:
                state.tokenizer.save_pretrained(new)
            elif not companions.matching(folder, companions.TOKENIZER):
                for name, data in state.tokenizer_files.items():
                    (new / name).parent.mkdir(exist_ok=True)
                    (new / name).write_bytes(data)


def _renews(state: ModelState, folder: Path) -> bool:
    """Whether this save replaces the tokenizer of an earlier adapter. A processor's files are always kept."""
    is_adapter = (folder / names.CONFIG_FILE).exists()
    return (
        state.tokenizer is not None and is_adapter and not companions.matching(folder, companions.PROCESSOR)
    )


def _check_values(exported: Mapping[str, AdapterFiles], folder: Path) -> None:
    """Refuse to overwrite an adapter with one that holds NaN or infinity, which could not be loaded."""
    bad = [key for files in exported.values() for key, t in files.tensors.items() if not t.isfinite().all()]
    if bad and any((folder / subfolder / names.CONFIG_FILE).exists() for subfolder in exported):
        raise NonFiniteError(
            f"{bad[0]} holds NaN or infinite values, so the adapter in {folder} was left as it is. To keep "
            "these values for a closer look, save to a new folder."
        )
    if bad:
        warn(f"{bad[0]} holds NaN or infinite values. The adapter is saved in {folder}, but will not load.")


def _warn_of_servers(exported: Mapping[str, AdapterFiles]) -> None:
    keys = (key for files in exported.values() for key in files.tensors)
    if more := next((key for key in keys if not _SERVED.search(key)), None):
        warn(
            f"The adapter holds more than LoRA, such as {more.removeprefix(names.key(''))[1:]}, which "
            "vLLM and llama.cpp reject. For those use `optlinear export`, or `optlinear merge`."
        )


def _check_destination(folder: Path) -> None:
    is_adapter = (folder / names.CONFIG_FILE).exists()
    if (folder / "config.json").exists() and ((folder / RESUME_FILE).exists() or not is_adapter):
        raise CheckpointError(
            f"{folder} holds a model's config.json. An adapter saved there could replace that model's "
            "weights, or be loaded in its place. Choose another folder."
        )
    if (folder / RESUME_FILE).exists() and not is_adapter:
        raise CheckpointError(
            f"{folder / RESUME_FILE} is not an adapter's, and would be overwritten. Choose another folder."
        )
