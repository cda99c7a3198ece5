"""Named adapters on a model: add, switch, disable and delete."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from optlinear.adapters.method import Adapter, method_for
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint.same_base import live_fingerprint
from optlinear.config import AdapterConfig, Settings
from optlinear.errors import ConfigError, StateError
from optlinear.foreign import adapter_config
from optlinear.interop.engines import is_divided, is_partitioned, unwrap
from optlinear.layers.frozen_host import draw_seed
from optlinear.layers.host import (
    AdapterHost,
    adapter_names,
    hosts,
    named_adapters,
    plain_modules,
    selected_names,
)
from optlinear.layers.merge import (
    merge_adapters,
    merged_names,
    require_unmerged,
    resolve_names,
    unmerge_adapters,
)
from optlinear.layers.overlays import Copy, Overlaid, base_weight, drop_empty_hosts, own_tensors
from optlinear.layers.ownership import ownership
from optlinear.layers.parameters import OwnBias, parameter_host
from optlinear.layers.sites import find_sites, frozen_weights, is_sharded
from optlinear.layers.state import choices_of, own_state, state_of
from optlinear.layers.token_rows import attach_named_rows, check_named_rows, named_rows
from optlinear.loading import postinit
from optlinear.loading.existing import freeze_existing, waiting_layers
from optlinear.model.refresh import refresh
from optlinear.selection.decision import copied_modules
from optlinear.selection.sensitive import sensitive_sites
from optlinear.selection.targets import choose_targets
from optlinear.weight import ranks
from optlinear.weight.placement import shard_count


def ready_for(model: nn.Module, name: str) -> nn.Module:
    """Unwrap the model, and check that it can take an adapter of that name."""
    model = unwrap(model)
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or hasattr(nn.ModuleDict(), name):
        raise ConfigError(
            f"{name!r} cannot name an adapter. Use letters, digits, '_' and '-', and no attribute of torch's "
            "modules, such as 'train' or 'eval'."
        )
    if waiting_layers(model):
        raise StateError("The model's layers are not ready. Call init_lora(model) first.")
    if ownership(model).has_stock_adapters:
        raise StateError("This model's adapters are stock PEFT's. Use its own add_adapter and load_adapter.")
    return model


def _dense_reasons(model: nn.Module) -> dict[str, str]:
    sites = [site for site in find_sites(model) if site.host is None]
    if not ownership(model).has_base:
        return sensitive_sites(model, sites)
    known = choices_of(model).dense
    return {site.name: known.get(site.name, "not frozen") for site in sites}


def freeze_if_plain(model: nn.Module, dense: Iterable[str] = ()) -> None:
    """Turn a plain model into an unquantized frozen base, on the device where it is."""
    if not ownership(model).has_base:
        settings = Settings(device=next(model.parameters()).device, local=True, frozen=True)
        fingerprint = live_fingerprint(model)
        freeze_existing(model, settings, dict.fromkeys(dense, "trained whole"), "Freezing")
        state_of(model).base.digests.update(fingerprint)


def require_no_engine(model: nn.Module, action: str) -> None:
    if any(map(is_partitioned, model.parameters())):
        raise StateError(f"Cannot {action} once ZeRO-3 or FSDP2 has split the model. Do it before.")


def require_original_base(model: nn.Module, config: AdapterConfig) -> None:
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
    start = config.start_from_error()
    if start is not None:
        raise ConfigError(f"{start} needs the original weights, so it only works in Init.")


def add_adapter(model: nn.Module, config: object, name: str) -> None:
    """Add a new, untrained adapter. It becomes active only if no other is.

    On a sharded base every rank must call this. Under ZeRO-3 or FSDP2, call it before the engine starts.

    Args:
        model: A model that `Init` made, or a plain one, which is then frozen.
        config: A `LoRAConfig` or `PVeRAConfig`, or DeepSpeed's or PEFT's equivalent.
        name: The adapter's name: letters, digits, "_" and "-".

    Raises:
        ConfigError: The name is taken, a target matches no layer, or the config would change the base.
        StateError: An engine has already split the model, or its adapters are stock PEFT's.

    Examples:
        >>> optlinear.add_adapter(model, optlinear.LoRAConfig(8), "second")
    """
    model, checked = ready_for(model, name), adapter_config(config)
    if checked is None:
        raise ConfigError("add_adapter needs a LoRAConfig or a PVeRAConfig, not None.")
    if name in adapter_names(model):
        raise ConfigError(f"There is an adapter {name!r} already. Delete it first, or choose another name.")
    require_no_engine(model, "add an adapter")
    require_original_base(model, checked)
    _check_placement(model, checked)
    copied = copied_modules(model, checked, choices_of(model).task_heads)
    dense = _dense_reasons(model) | dict.fromkeys(copied, "trained whole")
    choice = choose_targets(model, find_sites(model), dense, checked, copied)
    rows = named_rows(model, checked.tokens_by_table(), checked.ensure_weight_tying)
    check_named_rows(rows)
    freeze_if_plain(model, copied)
    facts = {"init": repr(getattr(checked, "init", None))}
    # A start may be worked out by all ranks, and then must fail on all if it fails on one.
    with ranks.alone(not is_sharded(model)), ranks.together("add_adapter", facts, draw_seed()) as task:
        postinit.create_adapter(model, name, choice.config, choice.targets, task.seed, {})
    attach_named_rows(name, rows)
    own_state(model).choices.unadapted.update(choice.unadapted)
    postinit.activate(model, selected_names(model) or [name])
    if checked.inference_mode:
        postinit.freeze_adapter(model, name)
    refresh(model)


def check_together(
    model: nn.Module, names: list[str], incoming: str = "", new: Mapping[str, nn.Module] | None = None
) -> None:
    """Refuse adapters that cannot be active together: both would replace one module, bias or token row.

    Args:
        new: What the adapter `incoming` is about to hold, by the module's path or the bias's key.
    """
    for path, module in plain_modules(model).items() if len(names) > 1 else ():
        places = {
            path: module if isinstance(module, Overlaid) else None,
            f"{path}.bias": parameter_host(module, "bias"),
        }
        for place, host in places.items():
            held: dict[str, Any] = {
                **({} if host is None else host.adapters),
                incoming: (new or {}).get(place),
            }
            used = {name: held[name] for name in names if held.get(name) is not None}
            ids = [i for adapter in used.values() if isinstance(adapter, TokenRows) for i in adapter.ids]
            replaces = any(isinstance(adapter, Copy | OwnBias) for adapter in used.values())
            if len(used) > 1 and (len(set(ids)) < len(ids) or replaces):
                raise ConfigError(
                    f"Adapters {list(used)} each train their own {place}, so only one can be active."
                )


def set_adapter(model: nn.Module, names: str | Iterable[str]) -> None:
    """Choose the active adapters. Only those are applied and trained.

    Args:
        model: A model with adapters.
        names: One name, or several, which are applied in this order as in PEFT.

    Raises:
        ConfigError: A name is unknown, or two of the adapters replace the same module, bias or token row.
        StateError: Adapters are merged.

    Examples:
        >>> optlinear.add_adapter(model, optlinear.LoRAConfig(8), "second")
        >>> optlinear.set_adapter(model, ["default", "second"])
    """
    model = unwrap(model)
    chosen = resolve_names(model, names)
    require_unmerged(model, "switch adapters")
    check_together(model, chosen)
    state_of(model).references.policy = ()
    postinit.activate(model, chosen)


@torch.no_grad()
def changes_nothing(model: nn.Module, names: Collection[str]) -> bool:
    """Whether the model is known to compute the same with these adapters as without them."""
    if merged_names(model) or any(is_divided(p) or p.is_meta for p in model.parameters()):
        return False
    modules = plain_modules(model)
    for path, host, name, part in named_adapters(model, nn.Module):
        if name not in names:
            continue
        if isinstance(part, Adapter):
            is_same = part.is_neutral()
        elif isinstance(part, TokenRows):
            table = base_weight(host)
            is_same = torch.equal(part(table.dtype), table[list(part.ids)])
        else:
            module = modules[path.rpartition(".")[0]] if host.is_added else host
            frozen = {key: value for own in own_tensors(module) for key, value in own.items()}
            is_same = all(torch.equal(t.to(frozen[key]), frozen[key]) for key, t in part.state_dict().items())
        if not is_same:
            return False
    return True


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """After the block the same adapters are on, the same parameters train, and dropout is as it was."""
    selected, trains = selected_names(model), {p: p.requires_grad for p in model.parameters()}
    disabled = {host: host.disabled for _, host in hosts(model)}
    dropout = {name: adapter.dropout for _, _, name, adapter in named_adapters(model, Adapter)}
    try:
        yield
    finally:
        for _, host in hosts(model):
            host.disabled = disabled.get(host, any(disabled.values()))
            host.select(selected)
        for parameter in model.parameters():
            parameter.requires_grad_(trains.get(parameter, parameter.requires_grad))
        for _, _, name, adapter in named_adapters(model, Adapter):
            if adapter.dropout != dropout.get(name, adapter.dropout):
                adapter.dropout = dropout[name]


def remove_adapter(model: nn.Module, name: str) -> None:
    everywhere = [host for _, host in hosts(model)]
    for host in everywhere:
        if name in host.adapters:
            del host.adapters[name]
            host.select(host.selected)
    for host in everywhere:
        drop_empty_hosts(host)
    state_of(model).run.shown_configs.pop(name, None)


def delete_adapter(model: nn.Module, name: str) -> None:
    """Remove an adapter. No other becomes active in its place.

    Args:
        model: A model with adapters.
        name: The adapter to remove.

    Raises:
        ConfigError: The model has no adapter of that name.
        StateError: Adapters are merged, or ZeRO-3 or FSDP2 has split the model.

    Examples:
        >>> optlinear.delete_adapter(model, "default")
    """
    model = unwrap(model)
    resolve_names(model, [name])
    require_unmerged(model, "delete an adapter")
    require_no_engine(model, "delete an adapter")
    remove_adapter(model, name)
    state_of(model).references.copies.pop(name, None)
    refresh(model)


def set_disabled(states: dict[AdapterHost, bool]) -> None:
    for host, disabled in states.items():
        host.disabled = disabled
        host.refresh()


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """A `with` block in which the model runs without its adapters, merged ones included.

    Args:
        model: A model with optlinear's adapters.

    Yields:
        Nothing. The adapters are restored when the block ends.

    Raises:
        StateError: The model's adapters are stock PEFT's.

    Examples:
        >>> with optlinear.adapters_disabled(model):
        ...     base_logits = model(ids).logits
    """
    model = unwrap(model)
    if ownership(model).has_stock_adapters:
        raise StateError("This model's adapters are stock PEFT's. Disable them with its own methods.")
    before, merged = {host: host.disabled for _, host in hosts(model)}, merged_names(model)
    unmerge_adapters(model)
    set_disabled(dict.fromkeys(before, True))
    try:
        yield
    finally:
        set_disabled(before)
        if merged:
            merge_adapters(model, merged)
