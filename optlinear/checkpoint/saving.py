"""Writing adapter folders, for users and for `Trainer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from optlinear.adapters.stored import Value
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.merge import resolve_names
from optlinear.checkpoint.writers.peft_adapter import export_adapter, write_adapter
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.errors import CheckpointError, ConfigError, StateError
from optlinear.integrations.internals.engines import full_shape, is_partitioned, state_dict_key, unwrap, whole
from optlinear.layers.host import adapter_names, adapter_tensor_ids
from optlinear.layers.record import find_state
from optlinear.log import warn
from optlinear.weight import ranks

RESUME_FILE = "model.safetensors"
_NOT_TRAINER: Any = object()


def save_adapter(model: nn.Module, path: PathLike, name: str | None = None) -> None:
    """Write the active adapter, or `name`, as a folder that stock PEFT opens. The save is atomic.

    Under ZeRO-3 or FSDP2 every rank must call this, and rank 0 writes. Otherwise any rank may.
    """
    model = unwrap(model)
    _require_adapters(model)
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
    **options: object,
) -> None:
    """Write every adapter as PEFT does: "default", or the only one, at the top and others in subfolders.

    `Trainer` passes `state_dict`. It resumes from `model.safetensors`, so then that is written too, with
    the trained tensors under their live names.
    """
    _require_adapters(model)
    # An adapter is one small safetensors file, so these ask for nothing that is not done anyway.
    refused = {k: v for k, v in options.items() if k not in ("max_shard_size", "safe_serialization") and v}
    if refused or options.get("safe_serialization") is False:
        raise ConfigError(f"save_pretrained writes an adapter as safetensors, and cannot honour {options}.")
    known = adapter_names(model)
    top = "default" if "default" in known else known[0]
    folders = {"" if name == top else name: name for name in known}
    if state_dict is _NOT_TRAINER:
        _save(model, Path(save_directory), folders, writes=is_main_process)
    elif state_dict is None:
        _save(model, Path(save_directory), folders, writes=is_main_process, resumable=True)
    elif not is_main_process:
        return
    elif state_dict:
        _save(model, Path(save_directory), folders, resumable=True, value=_from(state_dict, model))
    else:
        warn(
            f"No adapter was written to {save_directory}: ZeRO-3 did not gather it. DeepSpeed's own "
            "checkpoint still resumes. Set stage3_gather_16bit_weights_on_model_save, or call save_adapter "
            "on all ranks."
        )


def _require_adapters(model: nn.Module) -> None:
    if not adapter_names(model):
        raise StateError(
            "The model has no adapter to save. For its packed base use optlinear.save_base(model, path); for "
            "a standard checkpoint use merge_and_dequantize_lora(model).save_pretrained(path)."
        )


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The entries of the state dict that belong to adapters or are being trained."""
    owned = adapter_tensor_ids(model)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {
        state_dict_key(key): tensor for key, tensor in named if id(tensor) in owned or tensor.requires_grad
    }


def _from(state_dict: Mapping[str, Tensor], model: nn.Module) -> Value:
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
        exported = {subfolder: export_adapter(model, name, read) for subfolder, name in adapters.items()}
        live = {key: read(tensor).clone() for key, tensor in trained.items()} if resumable else {}
        if not writes or (ranks.has_peers() and ranks.rank() != 0):
            return
        _check_destination(folder)
        owned = adapter_tensor_ids(model)
        if loose := [key for key, p in trained.items() if p.requires_grad and id(p) not in owned]:
            warn(f"{loose[:3]} are trainable but are not saved with the adapter. Use modules_to_save.")
        with replacing(
            folder, names.CONFIG_FILE, lambda f: f.name in (names.PICKLED_FILE, RESUME_FILE)
        ) as new:
            for subfolder, files in exported.items():
                write_adapter(files, new / subfolder)
            if resumable:
                write_tensors(new / RESUME_FILE, live)
            state = find_state(model)
            if state is not None and state.tokenizer is not None:
                state.tokenizer.save_pretrained(new)


def _check_destination(folder: Path) -> None:
    is_adapter = (folder / names.CONFIG_FILE).exists()
    if (folder / "config.json").exists() and ((folder / RESUME_FILE).exists() or not is_adapter):
        raise CheckpointError(
            f"{folder} holds a model's config.json. An adapter saved there could replace that model's "
            "weights, or be loaded in its place. Choose another folder."
        )
    if (folder / RESUME_FILE).exists() and not is_adapter:
        raise CheckpointError(
            f"{folder / RESUME_FILE} is no adapter's, and would be lost. Choose another folder."
        )
