"""Putting a stored adapter on a live model."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from optlinear.adapters.method import Adapter, method_for
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint import same_model, trained_rest
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.adapter_tensors import split_key
from optlinear.checkpoint.agreement import config_difference, resume_difference
from optlinear.checkpoint.calibrated_base import check_calibrated_base, live_digest
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.overrides import CONFIG, GENERATION, apply_changes
from optlinear.checkpoint.peft_read import BuiltAdapter, build_adapter
from optlinear.checkpoint.saving import wrapped_model
from optlinear.config import AdapterConfig
from optlinear.errors import CheckpointError, ConfigError
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import assign, full_shape
from optlinear.layers.adapter_moves import move_to_gpus
from optlinear.layers.host import adapter_names, hosts, plain_modules, selected_names
from optlinear.layers.merge import merged_names, require_unmerged
from optlinear.layers.overlays import adapt_parameter, overlay, own_tensors
from optlinear.layers.parameters import parameter_host
from optlinear.layers.sites import packed_sites
from optlinear.layers.state import state_of
from optlinear.layers.token_rows import attach_token_rows
from optlinear.loading import postinit
from optlinear.log import warn
from optlinear.model.manage import (
    changes_nothing,
    check_together,
    freeze_if_plain,
    ready_for,
    remove_adapter,
    require_no_engine,
    require_original_base,
)
from optlinear.model.refresh import refresh
from optlinear.tokens.resize import set_table_size
from optlinear.tokens.settings import text_tokenizer


def load_adapter(
    model: nn.Module,
    path: PathLike,
    name: str = "default",
    *,
    subfolder: str | None = None,
    allow_other_base: bool = False,
    **hub: Any,
) -> None:
    """Load a saved adapter onto a model, in place of any adapter of that name.

    It reads LoRA, DoRA and PVeRA in PEFT's format, whether optlinear or PEFT wrote them, and resizes the
    vocabulary if the adapter needs that. The adapter becomes active if it replaces an active one, or if none
    is active. If others in its folder were active when it was saved, those are loaded too, under their own
    names, and take its place. Where the shapes are the same the parameters are filled in place, so optimizers
    and engines keep working.

    Args:
        model: A model that `Init` made, or a plain one, which is then frozen.
        path: The adapter's folder, or its id on the hub.
        name: The name to give it on the model.
        subfolder: Where the adapter is inside that folder or repository. For a folder with several, the name
            of the one to load.
        allow_other_base: Load it even if it was trained on other weights than the model's.
        **hub: `revision`, `token`, `cache_dir`, `local_files_only` or `force_download`.

    Raises:
        CheckpointError: The files are missing or damaged, do not fit the model, or were trained on another
            base. The model is unchanged.
        StateError: The adapter has trained weights of the base, which the model's other adapters also use.

    Examples:
        >>> optlinear.save_adapter(model, "adapter")
        >>> optlinear.load_adapter(model, "adapter", name="second")
    """
    stored = StoredAdapter.open(path, subfolder, **hub)
    load_active(ready_for(model, name), stored, name, allow_other_base)


def load_active(
    model: nn.Module,
    stored: StoredAdapter,
    name: str,
    allow_other_base: bool = False,
    wanted: AdapterConfig | None = None,
) -> list[str]:
    """The work of `load_adapter`. Returns the names that the folder's active adapters have on the model.

    Args:
        wanted: The user's config for the adapter `name`, with which the stored one must agree.
    """
    group = stored.group
    if group is None or group.active == [group.top]:
        members, active = {name: stored}, [name]
    elif name in ("default", group.top) and name not in group.others:
        members = {name: stored} | {own: stored.member(own) for own in group.active if own != group.top}
        active = [name if own == group.top else own for own in group.active]
    elif name in group.others:
        members, active = {name: stored.member(name)}, [name]
    else:
        raise ConfigError(
            f"{stored.folder} holds the adapters {[group.top, *group.others]}, of which {group.active} were "
            f"active, so it is unclear which to load as {name!r}. Name one with subfolder=."
        )
    loads = [
        read_stored(
            model,
            one,
            own,
            allow_other_base,
            along_with=tuple(members),
            wanted=wanted if own == name else None,
        )
        for own, one in members.items()
    ]
    before = selected_names(model) or [name]
    after = list(dict.fromkeys(new for old in before for new in (active if old == name else [old])))
    for load in loads:
        load.check_fits(after)
    for load in loads:
        load.apply(after)
    return active


def load_stored(model: nn.Module, stored: StoredAdapter, name: str) -> None:
    """Load just this adapter, whichever were active when it was saved."""
    load, selected = read_stored(model, stored, name), selected_names(model) or [name]
    load.check_fits(selected)
    load.apply(selected)


@dataclass
class AdapterLoad:
    """A stored adapter that has been read and checked. The model has not been changed yet.

    Attributes:
        model: The module whose names the file has. It may be inside a wrapper of the user's.
        base_changes, wrapper_values: What else was trained, by its keys in the base and in the wrapper.
        is_resumed: An optimizer's state goes with the adapter, so it must train what it did, and no more.
    """

    model: nn.Module
    stored: StoredAdapter
    built: BuiltAdapter
    name: str
    base_changes: dict[str, Tensor]
    wrapper_values: dict[Tensor, Tensor]
    is_resumed: bool

    def check_fits(self, selected: list[str]) -> None:
        """Raise if it cannot go on the model as that is now, with these adapters active."""
        model, name, built = self.model, self.name, self.built
        if name in merged_names(model):
            require_unmerged(model, f"replace {name!r}")
        require_original_base(model, self.stored.config)
        check_together(
            model, selected, name, built.overlays | {f"{p}.bias": b for p, b in built.biases.items()}
        )
        trained_rest.missing_tokens(state_of(model).tokens.tokenizer, self.stored)

    def apply(self, selected: list[str]) -> bool:
        """Returns whether an adapter of that name was filled in place."""
        model, name, stored = self.model, self.name, self.stored
        in_place = _fill_in_place(model, name, self.built)
        if not in_place:
            require_no_engine(model, "load an adapter of another shape")
            unfrozen = [key.rpartition(".")[0] for key in self.built.unfrozen]
            freeze_if_plain(model, [*self.built.overlays, *unfrozen])
            _replace(model, name, self.built)
        trained_rest.change_base(model, self.base_changes, unfreezes=not self.is_resumed)
        for parameter, value in self.wrapper_values.items():
            assign(parameter, value)
        state = state_of(model)
        state.run.shown_configs.pop(name, None)
        tokens = trained_rest.missing_tokens(state.tokens.tokenizer, stored)
        if tokens:
            text_tokenizer(state.tokens.tokenizer).add_tokens(tokens)
        files = stored.tokenizer_files()
        if files or (stored.address is not None and adapter_names(model) == [name]):
            state.tokens.files = files
        if not self.is_resumed:
            postinit.add_task_heads(model, name)
            attach_token_rows(model, name, state.tokens.ids)
            same_model.warn_of_other_format(model, stored.notes)
        _follow_settings(model, stored)
        postinit.activate(model, selected)
        refresh(model)
        return in_place


def read_stored(
    wrapper: nn.Module,
    stored: StoredAdapter,
    name: str,
    allow_other_base: bool = False,
    is_resumed: bool = False,
    along_with: tuple[str, ...] = (),
    wanted: AdapterConfig | None = None,
) -> AdapterLoad:
    """Read an adapter, and check it against the model.

    Args:
        along_with: The names of the adapters that are being loaded from the same save.
    """
    state = state_of(wrapper)
    allows = (allow_other_base or state.base.allows_other) and not is_resumed
    model, stored, built = stored.consistently(partial(_read, wrapper, allows))
    # Tensors that are given in memory are only an adapter's values.
    is_whole = isinstance(stored.weights, Path)
    changes = trained_rest.base_changes(model, built.unfrozen) if is_whole else built.unfrozen
    if is_resumed:
        same_model.check_resumed_base(model, stored.notes)
        difference = resume_difference(model, name, built)
        if difference is not None:
            raise CheckpointError(f"The checkpoint's adapter {difference}. {same_model.RESUME_ADVICE}")
    elif not allows:
        same_model.check_base(model, stored.notes)
        same_model.check_config(model, stored.notes)
        if is_whole:
            trained_rest.check_untrained_base(model, changes)
    if not is_resumed and changes:
        others = set(adapter_names(model)) - {name, *along_with, *state.references.copies}
        trained_rest.check_shared_base(model, changes, [n for n in others if not changes_nothing(model, [n])])
    if wanted is not None and (difference := config_difference(model, name, wanted, stored.config, built)):
        raise ConfigError(
            f"The adapter in {stored.folder} {difference}. To open it as it is, leave that out of Init's "
            "config. For a new adapter, load the base."
        )
    wrapper_values = trained_rest.read_wrapper(wrapper, model, stored)
    return AdapterLoad(model, stored, built, name, changes, wrapper_values, is_resumed)


def _read(
    model: nn.Module, allows: bool, stored: StoredAdapter
) -> tuple[nn.Module, StoredAdapter, BuiltAdapter]:
    owner = _owner(model, stored)
    is_same = check_calibrated_base(live_digest(owner), stored.notes, allows)
    if not allows:
        same_model.check_blocks(owner, stored.notes, stored.arrangement)
    return owner, stored, build_adapter(stored, owner, _formats(owner) if is_same else {})


def _formats(model: nn.Module) -> dict[str, str]:
    return {site.key: site.base.format.spec for site in packed_sites(model)}


def _follow_settings(model: Any, stored: StoredAdapter) -> None:
    """Give the model the token ids, labels and generation settings that it had in training."""
    generation = getattr(model, GENERATION, None)
    if generation is not None:
        apply_changes(generation, stored.changes(GENERATION))
    changes, later = stored.changes(CONFIG), stored.notes.get(names.SET_LATER, ())
    if is_transformers_model(model) and (left := apply_changes(model.config, changes, True, later)):
        trained = {key: changes[key][1] for key in left}
        warn(
            f"The adapter was trained with other values in the model's config: {trained!r:.200}. To get "
            "them, give its folder to from_pretrained inside Init, and do not override them."
        )
    stored.apply_pad(model)


def _owner(model: nn.Module, stored: StoredAdapter) -> nn.Module:
    """The model inside a wrapper, unless the file has the wrapper's own names."""
    inner = wrapped_model(model)
    if inner is model:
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
