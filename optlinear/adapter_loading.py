"""Putting a stored adapter on a live model."""

from functools import partial
from typing import Any

from torch import nn

from optlinear.adapters.method import Adapter, method_for
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.adapter_tensors import split_key
from optlinear.checkpoint.calibrated_base import check_calibrated_base, live_digest
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.fingerprint import warn_of_other_base
from optlinear.checkpoint.overrides import CONFIG, GENERATION, apply_changes
from optlinear.checkpoint.peft_read import BuiltAdapter, build_adapter
from optlinear.checkpoint.saving import wrapped_model
from optlinear.hooks import refresh
from optlinear.integrations.internals.architectures import is_transformers_model
from optlinear.integrations.internals.engines import assign, full_shape
from optlinear.layers.adapter_moves import move_to_gpus
from optlinear.layers.host import hosts, plain_modules, selected_names
from optlinear.layers.merge import merged_names, require_unmerged
from optlinear.layers.overlays import adapt_parameter, overlay, own_tensors
from optlinear.layers.parameters import parameter_host
from optlinear.layers.record import ModelState, find_state
from optlinear.layers.sites import packed_sites, quantized_formats
from optlinear.loading import postinit
from optlinear.log import warn
from optlinear.manage import (
    check_together,
    freeze_if_plain,
    ready_for,
    remove_adapter,
    require_no_engine,
    require_original_base,
)
from optlinear.tokens.resize import set_table_size


def load_adapter(
    model: nn.Module, path: PathLike, name: str = "default", *, subfolder: str | None = None, **hub: Any
) -> None:
    """Load a saved adapter onto a model, in place of any adapter of that name.

    It reads LoRA, DoRA and PVeRA in PEFT's format, whether optlinear or PEFT wrote them, and resizes the
    vocabulary if the adapter needs that. The adapter becomes active if it replaces an active one, or if none
    is active. Where the shapes are the same the parameters are filled in place, so optimizers and engines
    keep working.

    Args:
        model: A model that `Init` made, or a plain one, which is then frozen.
        path: The adapter's folder, or its id on the hub.
        name: The name to give it on the model.
        subfolder: Where the adapter is inside that folder or repository.
        **hub: `revision`, `token`, `cache_dir`, `local_files_only` or `force_download`.

    Raises:
        CheckpointError: The files are missing or damaged, or do not fit the model. The model is unchanged.

    Examples:
        >>> optlinear.save_adapter(model, "adapter")
        >>> optlinear.load_adapter(model, "adapter", name="second")
    """
    load_stored(ready_for(model, name), StoredAdapter.open(path, subfolder, **hub), name)


def load_stored(model: nn.Module, stored: StoredAdapter, name: str, is_resumed: bool = False) -> bool:
    """The work of `load_adapter`. Returns whether an adapter of that name was filled in place.

    Args:
        is_resumed: An optimizer's state goes with the adapter, so it must train what it did, and no more.
    """
    model, stored, built = stored.consistently(partial(_read, model))
    if name in merged_names(model):
        require_unmerged(model, f"replace {name!r}")
    require_original_base(model, stored.config)
    selected = selected_names(model) or [name]
    check_together(model, selected, name, built.overlays | {f"{p}.bias": b for p, b in built.biases.items()})
    if not (in_place := _fill_in_place(model, name, built)):
        require_no_engine(model, "load an adapter of another shape")
        freeze_if_plain(model, built.overlays)
        _replace(model, name, built)
    state = find_state(model) or ModelState()
    state.shown_configs.pop(name, None)
    state.tokenizer_files = stored.tokenizer_files() or state.tokenizer_files
    if not is_resumed:
        postinit.add_task_heads(model, name)
    _follow_settings(model, stored)
    warn_of_other_start(model, stored)
    postinit.activate(model, selected)
    refresh(model)
    return in_place


def _read(model: nn.Module, stored: StoredAdapter) -> tuple[nn.Module, StoredAdapter, BuiltAdapter]:
    owner = _owner(model, stored)
    is_same = check_calibrated_base(live_digest(owner), stored.notes)
    return owner, stored, build_adapter(stored, owner, _formats(owner) if is_same else {})


def _formats(model: nn.Module) -> dict[str, str]:
    return {site.key: site.base.format.spec for site in packed_sites(model)}


def warn_of_other_start(model: nn.Module, stored: StoredAdapter) -> None:
    """Warn if the model's base, or its format, is not the one that the adapter was trained on."""
    warn_of_other_base((find_state(model) or ModelState()).base_marks, stored.notes, stored.fields)
    trained = stored.trained_formats()
    live = quantized_formats(model)
    # The file of a LoftQ start is made to fit the original weights too.
    if "formats" not in stored.notes or trained == live or (stored.notes.get("loftq") and not live):
        return
    key = next(key for key in (*trained, *live) if trained.get(key) != live.get(key))
    warn(
        f"The adapter was trained with {key} as {trained.get(key, 'unquantized')}, and here that is "
        f"{live.get(key, 'unquantized')}, so its outputs will differ. For the trained model, give Init the "
        "same quant_config and embedding_format."
    )


def _follow_settings(model: Any, stored: StoredAdapter) -> None:
    """Give the model the token ids, labels and generation settings that it had in training."""
    if (generation := getattr(model, GENERATION, None)) is not None:
        apply_changes(generation, stored.changes(GENERATION))
    if is_transformers_model(model) and (left := apply_changes(model.config, stored.changes(CONFIG), True)):
        trained = {key: stored.changes(CONFIG)[key][1] for key in left}
        warn(
            f"The adapter was trained with other values in the model's config: {trained!r:.200}. To get "
            "them, give its folder to from_pretrained inside Init, and do not override them."
        )
    stored.apply_pad(model)


def _owner(model: nn.Module, stored: StoredAdapter) -> nn.Module:
    """The model inside a wrapper, unless the file has the wrapper's own names."""
    if (inner := wrapped_model(model)) is model:
        return model
    method, paths = method_for(stored.config).peft_type.lower(), plain_modules(model).keys() - {""}
    with stored.sources() as sources:
        fits = all(
            split_key(key, method)[0] in paths for key in sources if key.startswith("base_model.model.")
        )
    return model if fits else inner


def _replace(model: nn.Module, name: str, built: BuiltAdapter) -> None:
    if built.vocab_size is not None:
        set_table_size(model, built.vocab_size)
    remove_adapter(model, name)
    modules = plain_modules(model)
    move_to_gpus(built.targets, [built.linear[site.name] for site in built.targets])
    for site in built.targets:
        site.attach(name, built.linear[site.name])
    for path, adapter in built.overlays.items():
        overlay(modules[path], name, adapter)
    for path, bias in built.biases.items():
        adapt_parameter(modules[path], "bias", name, bias)


def _form(adapter: nn.Module) -> list[object]:
    parts = [module for module in adapter.modules() if not isinstance(module, nn.Dropout)]
    return [
        (type(m), {key: full_shape(t) for own in own_tensors(m) for key, t in own.items()}) for m in parts
    ]


def _fill_in_place(model: nn.Module, name: str, built: BuiltAdapter) -> bool:
    modules = plain_modules(model)
    new: dict[Any, nn.Module] = {site.adapter_host: built.linear[site.name] for site in built.targets}
    new |= {modules[path]: adapter for path, adapter in built.overlays.items()}
    new |= {parameter_host(modules[path], "bias"): bias for path, bias in built.biases.items()}
    old = {host: host.adapters[name] for _, host in hosts(model) if name in host.adapters}
    if (
        built.vocab_size is not None
        or old.keys() != new.keys()
        or any(_form(old[h]) != _form(new[h]) for h in old)
    ):
        return False
    pairs = [
        (held, loaded[key])
        for h in old
        for own, loaded in zip(own_tensors(old[h]), own_tensors(new[h]), strict=True)
        for key, held in own.items()
    ]
    # A table also counts as another shape if it is tied in the file and not in the model, or the reverse.
    if (
        not len({id(a) for a, _ in pairs})
        == len({id(b) for _, b in pairs})
        == len({(id(a), id(b)) for a, b in pairs})
    ):
        return False
    for held, loaded in pairs:
        assign(held, loaded.detach())
    for host, adapter in old.items():
        settings = {
            key: value for key, value in vars(new[host]).items() if key[0] != "_" and key != "training"
        }
        vars(adapter).update(settings)
        if isinstance(adapter, Adapter) and adapter.dropout != (dropout := new[host].dropout):
            adapter.dropout = dropout  # type: ignore[assignment]
    return True
