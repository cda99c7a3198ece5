"""Writing adapter folders, for users and for `Trainer`."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn

from optlinear.adapters.stored import AdapterFiles, Value
from optlinear.basics.checks import unhonoured
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import PathLike, read_header
from optlinear.checkpoint.same_base import mark_edited
from optlinear.checkpoint.writers.adapter_companions import AdapterCompanions
from optlinear.checkpoint.writers.converted_adapter import Converted, converted_layers, forget_base
from optlinear.checkpoint.writers.own_base import keep_base, needs_all_ranks
from optlinear.checkpoint.writers.peft_adapter import export_adapter, place_notes, write_adapter
from optlinear.checkpoint.writers.peft_extras import add_frozen_for_peft, add_unfrozen, hide_from_peft
from optlinear.checkpoint.writers.published_adapter import publish_names
from optlinear.checkpoint.writers.shards import write_tensors
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError, StateError
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import full_shape, is_divided, state_dict_key, unwrap, whole
from optlinear.layers.host import adapter_names, adapter_tensor_ids, hosts, selected_names
from optlinear.layers.merge import resolve_names
from optlinear.layers.ownership import ownership
from optlinear.layers.state import loaded_states, state_of
from optlinear.layers.unfrozen import outer_parameters, was_trained
from optlinear.log import warn
from optlinear.weight import ranks

# Checkpoints of formats 1 and 2 also have the trained tensors in this file, under their live names.
RESUME_FILE = "model.safetensors"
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
    """Save one adapter as a folder in PEFT's format, with all else that training has changed.

    The folder's files are replaced all at once, so a crash leaves the old adapter or the new one. Every rank
    must call this under ZeRO-3 or FSDP2, and for a sharded, calibrated base that has not been saved yet.
    Otherwise any rank may call it.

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
    mark_edited(wrapped_model(model))
    chosen = resolve_names(model, name)
    chosen = chosen or adapter_names(model)
    if len(chosen) != 1:
        raise ConfigError(f"save_adapter writes one adapter, and there are {chosen}. Pass name=.")
    _save(model, Path(path), {"": chosen[0]}, {})


def save_pretrained(
    model: nn.Module,
    save_directory: PathLike,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    selected_adapters: Iterable[str] | None = None,
    path_initial_model_for_weight_conversion: PathLike | None = None,
    **options: object,
) -> None:
    """Write every adapter as PEFT does: "default", or the only one, at the top and others in subfolders."""
    require_savable(model)
    mark_edited(wrapped_model(model))
    refused = unhonoured(options, _MOOT, _HONOURED)
    if refused:
        raise ConfigError(
            f"save_pretrained writes an adapter as safetensors, and cannot honour {refused}. Leave that out."
        )
    known = adapter_names(model) if selected_adapters is None else resolve_names(model, selected_adapters)
    initial = path_initial_model_for_weight_conversion
    converted = {} if initial is None else converted_layers(wrapped_model(model), known, initial)
    # As in PEFT, an adapter that was asked for by name is found in a subfolder of that name.
    top = "default" if "default" in known or selected_adapters is not None else known[0]
    folders = {"" if name == top else name: name for name in known}
    if state_dict is None:
        _save(model, Path(save_directory), folders, converted, writes=is_main_process)
    elif is_main_process:
        _save(model, Path(save_directory), folders, converted, value=given_values(state_dict, model))


def require_savable(model: nn.Module) -> None:
    if ownership(model).has_stock_adapters:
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
    loaded = loaded_states(model)
    if "" in loaded or is_transformers_model(model):
        return model
    count = len(list(hosts(model)))
    inner = filter(is_transformers_model, map(model.get_submodule, loaded))
    return next((m for m in inner if len(list(hosts(m))) == count), model)


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The entries of the state dict that belong to adapters, or are or were being trained."""
    owned = adapter_tensor_ids(model)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {
        state_dict_key(key): tensor
        for key, tensor in named
        if id(tensor) in owned or tensor.requires_grad or was_trained(tensor)
    }


def given_values(state_dict: Mapping[str, Tensor], model: nn.Module) -> Value:
    keys: dict[int, list[str]] = {}
    for key, tensor in trained_state(model).items():
        keys.setdefault(id(tensor), []).append(key)

    def value(parameter: Tensor) -> Tensor:
        own = keys[id(parameter)]
        given = next((state_dict[key] for key in own if key in state_dict), None)
        if given is None or given.shape != full_shape(parameter):
            raise CheckpointError(
                f"The state_dict given to save_pretrained does not hold {own[0]} whole. Under ZeRO-3 or "
                "FSDP2, call save_pretrained on all ranks with no state_dict."
            )
        return whole(given)

    return value


def _save(
    model: nn.Module,
    folder: Path,
    adapters: dict[str, str],
    converted: Converted,
    writes: bool = True,
    value: Value | None = None,
) -> None:
    """`adapters` has the name of the adapter for each subfolder, and for "", which is the folder itself."""
    shared = value is None and any(map(is_divided, trained_state(model).values()))
    inner = wrapped_model(model)
    writes = writes and not (shared and ranks.has_peers() and ranks.rank() != 0)
    with ranks.alone(not shared), ranks.together("Saving an adapter", adapters, seconds=ranks.SAVE_SECONDS):
        exported = {
            place: export_adapter(inner, name, value or whole, converted.get(name))
            for place, name in adapters.items()
        }
        for place, name in adapters.items():
            add_unfrozen(exported[place], inner, name, value or whole)
        outer = {
            key: (value or whole)(p) for key, p in outer_parameters(model, inner).items() if p.requires_grad
        }
        if writes:
            _check_destination(folder)
            _check_values(exported, folder)
            # A killed save must not leave an adapter without its base.
            if not needs_all_ranks(inner):
                keep_base(inner, folder, writes)
            _write(inner, folder, adapters, exported, outer, converted.keys())
    # A sharded base comes last, so that the adapter is safe even if some rank does not take part.
    if needs_all_ranks(inner):
        keep_base(inner, folder, writes)


def _write(
    model: nn.Module,
    folder: Path,
    adapters: dict[str, str],
    exported: dict[str, AdapterFiles],
    outer: dict[str, Tensor],
    for_original_base: Collection[str],
) -> None:
    for place, name in adapters.items():
        if not add_frozen_for_peft(exported[place], model, name):
            hide_from_peft(exported[place])
        if is_transformers_model(model):
            publish_names(exported[place], model)
        exported[place].notes |= place_notes(model, folder, place)
        if name in for_original_base:
            forget_base(exported[place])
    state = state_of(model)
    with replacing(folder, names.CONFIG_FILE, lambda name: name in outdated) as new:
        outdated = _earlier_weights(folder, adapters)
        top = exported.get("")
        if top is not None:
            top.notes[names.GROUP] = names.group_entry(
                adapters, state.references.policy or selected_names(model)
            )
        beside = AdapterCompanions(state, folder)
        described = top or next(iter(exported.values()))
        entries = beside.write(new, described.config, described.notes)
        if top is not None:
            top.notes |= entries
            outdated |= beside.outdated
        for place, files in exported.items():
            write_adapter(files, new / place)
        if outer:
            write_tensors(new / names.WRAPPER_FILE, outer)


def _earlier_weights(folder: Path, places: Iterable[str]) -> set[str]:
    """The files in which the adapters that are being replaced had their tensors, beside the usual one."""
    found = {names.WRAPPER_FILE}
    for place in places:
        if (folder / place / names.CONFIG_FILE).exists():
            found.add(Path(place, names.PICKLED_FILE).as_posix())
    return found | ({RESUME_FILE} if has_resume_file(folder) else set())


def has_resume_file(folder: Path) -> bool:
    with suppress(CheckpointError):
        return any(".adapters." in key for key in read_header(folder / RESUME_FILE)[0])
    return False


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


def _check_destination(folder: Path) -> None:
    is_adapter = (folder / names.CONFIG_FILE).exists()
    has_weights = any(folder.glob("model*.safetensors")) and not has_resume_file(folder)
    if (folder / "config.json").exists() and (has_weights or not is_adapter):
        raise CheckpointError(
            f"{folder} holds a model's config.json. An adapter saved there could be loaded in that model's "
            "place, or on top of it. Choose another folder."
        )
    if (folder / RESUME_FILE).exists() and has_weights:
        raise CheckpointError(
            f"{folder / RESUME_FILE} is not an adapter's, and Trainer would resume from it. Choose another "
            "folder."
        )
