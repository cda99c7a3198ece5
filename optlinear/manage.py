"""Named adapters on a model: add, load, switch, disable and delete."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from optlinear.adapters.method import method_for
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint.files import PathLike
from optlinear.checkpoint.merge import (
    merge_adapters,
    merged_names,
    require_unmerged,
    resolve_names,
    unmerge_adapters,
)
from optlinear.checkpoint.peft_read import BuiltAdapter, StoredAdapter
from optlinear.config import AdapterConfig, Settings
from optlinear.errors import CheckpointError, ConfigError, StateError
from optlinear.foreign import adapter_config
from optlinear.hooks import refresh
from optlinear.integrations.internals.engines import assign, full_shape, is_partitioned, unwrap
from optlinear.integrations.internals.stock_peft import has_stock_adapters
from optlinear.layers.copying import copy_modules
from optlinear.layers.frozen_host import draw_seed
from optlinear.layers.host import AdapterHost, adapter_names, hosts, plain_modules, selected_names
from optlinear.layers.overlays import Copy, Overlaid, overlay, own_tensors
from optlinear.layers.record import ModelState, state_of
from optlinear.layers.sites import find_sites, frozen_weights
from optlinear.loading import postinit
from optlinear.loading.existing import freeze_existing, waiting_layers
from optlinear.selection.decision import copied_modules
from optlinear.selection.sensitive import sensitive_sites
from optlinear.selection.targets import choose_targets
from optlinear.tokens import resize_tables
from optlinear.weight import ranks
from optlinear.weight.placement import shard_count


def _prepare(model: nn.Module, name: str) -> nn.Module:
    model = unwrap(model)
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or hasattr(nn.ModuleDict(), name):
        raise ConfigError(
            f"{name!r} cannot name an adapter. Use letters, digits, '_' and '-', and no attribute of torch's "
            "modules, such as 'train' or 'eval'."
        )
    if waiting_layers(model):
        raise StateError("The model's layers are not ready. Call init_lora(model) first.")
    if has_stock_adapters(model):
        raise StateError("This model's adapters are stock PEFT's. Use its own add_adapter and load_adapter.")
    return model


def _dense_reasons(model: nn.Module) -> dict[str, str]:
    sites = [site for site in find_sites(model) if site.host is None]
    if not frozen_weights(model):
        return sensitive_sites(model, sites)
    known = (state_of(model) or ModelState()).dense
    return {site.name: known.get(site.name, "not frozen") for site in sites}


def _freeze_if_plain(model: nn.Module, dense: Iterable[str] = ()) -> None:
    """A plain model becomes an unquantized frozen base, where it is."""
    if not frozen_weights(model):
        settings = Settings(device=next(model.parameters()).device, local=True, frozen=True)
        freeze_existing(model, settings, dict.fromkeys(dense, "trained whole"), "Freezing")


def _require_no_engine(model: nn.Module, action: str) -> None:
    if any(map(is_partitioned, model.parameters())):
        raise StateError(f"Cannot {action} once ZeRO-3 or FSDP2 has split the model. Do it before.")


def _require_original_base(model: nn.Module, config: AdapterConfig) -> None:
    method = method_for(config)
    if not method.is_additive:
        require_unmerged(model, f"attach {method.__name__}, which depends on the base's own values,")


def _check_placement(model: nn.Module, config: AdapterConfig) -> None:
    weights = frozen_weights(model)
    shards, ratio = (weights[0].placement.shards, weights[0].placement.offload_ratio) if weights else (1, 0)
    wanted = shard_count(config.base_weight_sharding, ranks.world_size())
    if wanted not in (1, shards) or config.offload_ratio not in (0, ratio):
        raise ConfigError(
            f"The base is in {shards} shard(s) with offload_ratio={ratio}, which add_adapter cannot "
            "change. Set base_weight_sharding and offload in Init."
        )
    if (start := config.start_from_error()) is not None:
        raise ConfigError(f"{start} needs the original weights, so it only works in Init.")


def add_adapter(model: nn.Module, config: object, name: str) -> None:
    """Add a fresh adapter. It becomes active only if none is. On a sharded base all ranks must call."""
    model, checked = _prepare(model, name), adapter_config(config)
    if checked is None:
        raise ConfigError("add_adapter needs a LoRAConfig or a PVeRAConfig, not None.")
    if name in adapter_names(model):
        raise ConfigError(f"There is an adapter {name!r} already. Delete it first, or choose another name.")
    _require_no_engine(model, "add an adapter")
    _require_original_base(model, checked)
    _check_placement(model, checked)
    copied = copied_modules(model, checked, (state_of(model) or ModelState()).task_heads)
    dense = _dense_reasons(model) | dict.fromkeys(copied, "trained whole")
    targets, unadapted = choose_targets(model, find_sites(model), dense, checked)
    _freeze_if_plain(model, copied)
    with ranks.alone(frozen_weights(model)[0].placement.shards == 1):
        seed = ranks.exchange("add_adapter", draw_seed())[0]
    postinit.create_adapter(model, name, checked, targets, seed, {})
    (state_of(model) or ModelState()).unadapted.update(unadapted)
    postinit.activate(model, selected_names(model) or [name])
    refresh(model)


def load_adapter(model: nn.Module, path: PathLike, name: str = "default") -> None:
    """Load an adapter's folder in PEFT's format, replacing any adapter of that name.

    It becomes active if it replaces an active adapter, or if none is active. Where the shapes are the same
    the parameters are filled in place, so optimizers and engines keep them.

    Raises:
        CheckpointError: The files do not fit the model. The model is then as it was.
    """
    model = _prepare(model, name)
    if name in merged_names(model):
        require_unmerged(model, f"replace {name!r}")
    stored = StoredAdapter(path)
    _require_original_base(model, stored.config)
    formats = {site.key: site.base.format.spec for site in find_sites(model) if site.host is not None}
    built = stored.build(model, formats)
    _check_fits(model, built)
    selected = selected_names(model)
    selected = selected if selected and selected != [name] else [name]
    _check_overlays(model, selected, name, built.overlays)
    if not _fill_in_place(model, name, built):
        _require_no_engine(model, "load an adapter of another shape")
        _freeze_if_plain(model, built.overlays)
        if built.vocab_size is not None:
            resize_tables(model, built.vocab_size)
        _remove(model, name)
        modules = plain_modules(model)
        for site in built.targets:
            postinit.attach(site, name, built.linear[site.name])
        for module_path, adapter in built.overlays.items():
            overlay(modules[module_path], name, adapter)
    stored.apply_pad(model)
    postinit.activate(model, selected)
    refresh(model)


def _check_fits(model: nn.Module, built: BuiltAdapter) -> None:
    dense = _dense_reasons(model)
    for site in built.targets:
        if site.name in dense:
            raise CheckpointError(
                f"The adapter targets {site.name}, which stays dense here: {dense[site.name]}."
            )


def _fill_in_place(model: nn.Module, name: str, built: BuiltAdapter) -> bool:
    if built.vocab_size is not None or any(site.host is None for site in built.targets):
        return False
    modules = plain_modules(model)
    new: dict[nn.Module, nn.Module] = {site.frozen_host: built.linear[site.name] for site in built.targets}
    new |= {modules[path]: adapter for path, adapter in built.overlays.items()}
    old = {host: host.adapters[name] for _, host in hosts(model) if name in host.adapters}

    def form(adapter: nn.Module) -> tuple[type, dict[str, torch.Size]]:
        return type(adapter), {key: full_shape(t) for own in own_tensors(adapter) for key, t in own.items()}

    if old.keys() != new.keys() or any(form(old[h]) != form(new[h]) for h in old):
        return False
    for host, adapter in old.items():
        for held, loaded in zip(own_tensors(adapter), own_tensors(new[host]), strict=True):
            for key, tensor in held.items():
                assign(tensor, loaded[key].detach())
        settings = {
            key: value for key, value in vars(new[host]).items() if key[0] != "_" and key != "training"
        }
        vars(adapter).update(settings)
    return True


def _check_overlays(
    model: nn.Module, names: list[str], incoming: str = "", new: Mapping[str, nn.Module] | None = None
) -> None:
    """Two adapters can add to one layer, but cannot both replace one module or one token's row."""
    for path, module in plain_modules(model).items():
        held: dict[str, Any] = dict(module.adapters) if isinstance(module, Overlaid) else {}
        held |= {incoming: (new or {}).get(path)}
        used = {name: held[name] for name in names if held.get(name) is not None}
        ids = [i for adapter in used.values() if isinstance(adapter, TokenRows) for i in adapter.ids]
        if len(used) > 1 and (len(set(ids)) < len(ids) or any(isinstance(a, Copy) for a in used.values())):
            raise ConfigError(
                f"Adapters {list(used)} each train their own {path}, so only one can be active."
            )


def set_adapter(model: nn.Module, names: str | Iterable[str]) -> None:
    """Apply and train these adapters, and no others. Several are applied in this order, as in PEFT."""
    model = unwrap(model)
    chosen = resolve_names(model, names)
    require_unmerged(model, "switch adapters")
    _check_overlays(model, chosen)
    postinit.activate(model, chosen)


def _remove(model: nn.Module, name: str) -> None:
    for _, host in list(hosts(model)):
        if name in host.adapters:
            del host.adapters[name]
            host.select(host.selected)
        if isinstance(host, Overlaid) and not host.adapters:
            host.stop_hosting(host.original_class)


def delete_adapter(model: nn.Module, name: str) -> None:
    """Remove an adapter. No other becomes active in its place."""
    model = unwrap(model)
    resolve_names(model, [name])
    require_unmerged(model, "delete an adapter")
    _require_no_engine(model, "delete an adapter")
    _remove(model, name)
    refresh(model)


def _set_disabled(states: dict[AdapterHost, bool]) -> None:
    for host, disabled in states.items():
        host.disabled = disabled
        host.refresh()


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Inside the block the model is its base. Merged adapters are taken out for that long."""
    model = unwrap(model)
    if has_stock_adapters(model):
        raise StateError("This model's adapters are stock PEFT's. Use its own disable_adapter().")
    before, merged = {host: host.disabled for _, host in hosts(model)}, merged_names(model)
    unmerge_adapters(model)
    _set_disabled(dict.fromkeys(before, True))
    try:
        yield
    finally:
        _set_disabled(before)
        if merged:
            merge_adapters(model, merged)


def reference_model(model: nn.Module) -> nn.Module:
    """The base with no adapters, in eval mode, sharing its tensors with `model`: TRL's `ref_model`."""
    model = _prepare(model, "default")
    if not frozen_weights(model):
        raise StateError("The model's base is not frozen, so a reference that shared it would drift.")
    require_unmerged(model, "make a reference model")
    _require_no_engine(model, "make a reference model")
    reference = copy_modules(model)[model]
    for name in adapter_names(reference):
        _remove(reference, name)
    refresh(reference)
    return reference.eval()
