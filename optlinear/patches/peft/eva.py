"""PEFT's EVA start for our adapters. PEFT finds the directions of the layers' inputs, and we put them in."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from optlinear.adapters.method import InputStart
from optlinear.checkpoint.peft_keys import without_prefix
from optlinear.errors import ConfigError, NonFiniteError
from optlinear.interop.engines import plain_name, unwrap
from optlinear.layers.merge import require_unmerged, resolve_names
from optlinear.layers.overlays import drop_empty_hosts
from optlinear.layers.parameters import parameter_host
from optlinear.layers.sites import Site
from optlinear.layers.state import state_of
from optlinear.log import warn
from optlinear.model.manage import adapters_disabled, require_no_engine
from optlinear.model.refresh import refresh
from optlinear.patches.patch import Function, given_arguments
from optlinear.selection.candidates import adapted_sites

if TYPE_CHECKING:
    from peft import LoraConfig


def _adapted_sites(model: nn.Module, name: str) -> list[Site]:
    resolve_names(model, [name])
    return adapted_sites(model, name)


def _has_inputs(site: Site) -> bool:
    """Whether it is a linear layer. EVA can watch the inputs of nothing else."""
    return site.kind is None and not site.is_experts


def _wishes(model: nn.Module, name: str) -> dict[Site, InputStart]:
    wishes = {site: site.adapters[name].input_start() for site in _adapted_sites(model, name)}
    if not any(wishes.values()):
        raise ConfigError(
            f"The adapter {name!r} was not made for EVA. Give its config init_lora_weights='eva', or "
            "init='eva' in optlinear's LoRAConfig. A loaded adapter has its start already."
        )
    found = {site: wish for site, wish in wishes.items() if wish is not None and _has_inputs(site)}
    if not found:
        raise ConfigError(f"EVA starts linear layers, and the adapter {name!r} is on none.")
    return found


def _config_for(ranks: Mapping[str, int], eva_config: Any) -> "LoraConfig":
    """One that selects just these layers, at these ranks."""
    from peft import LoraConfig

    usual = next(iter(ranks.values()))
    return LoraConfig(
        r=usual,
        target_modules="|".join(map(re.escape, ranks)),
        rank_pattern={f"^{re.escape(path)}": rank for path, rank in ranks.items() if rank != usual},
        init_lora_weights="eva",
        eva_config=eva_config,
    )


def _paths(model: nn.Module) -> dict[nn.Module, str]:
    """As PEFT sees them: inside `as_peft` they begin with its prefix."""
    return {module: path for path, module in model.named_modules()}


def _own_config(model: nn.Module, name: str, given: "LoraConfig | None") -> "LoraConfig":
    """As in PEFT the layers are the adapter's, and a given config brings only ranks and EVA's options."""
    from peft.utils.other import get_pattern_key

    paths = _paths(model)
    if given is None:
        wishes = _wishes(unwrap(model), name)
        ranks = {paths[site.module]: wish.rank for site, wish in wishes.items()}
        return _config_for(ranks, dict(next(iter(wishes.values())).options))
    layers = [paths[site.module] for site in _adapted_sites(unwrap(model), name) if _has_inputs(site)]
    patterns = given.rank_pattern or {}
    ranks = {path: patterns.get(get_pattern_key(patterns.keys(), path), given.r) for path in layers}
    return _config_for(ranks, given.eva_config or {})


def get_state_dict(stock: Function) -> Function:
    def get(model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        given = given_arguments(stock, model, *args, **kwargs)
        config = _own_config(model, given["adapter_name"], given["peft_config"])
        # In an adapter model PEFT looks for its own layers. This module has the same children, and is none.
        bare = nn.Module()
        bare._modules.update(model._modules)
        watched = {m: path for m, path in _paths(model).items() if re.fullmatch(config.target_modules, path)}
        forward = partial(_run_batch, given["forward_fn"], model, watched)
        with _left_as_it_was(model), adapters_disabled(model.eval()):
            return stock(**given | {"model": bare, "peft_config": config, "forward_fn": forward})

    return get


def _run_batch(
    forward: Function, model: nn.Module, unseen: dict[nn.Module, str], bare: nn.Module, batch: object
) -> None:
    """Run the real model. The first batch must reach every layer, as PEFT takes for granted."""

    def note(module: nn.Module, inputs: object) -> None:
        unseen.pop(module, None)

    with ExitStack() as stack:
        for module in unseen:
            stack.enter_context(module.register_forward_pre_hook(note))
        forward(model, batch)
    if unseen:
        raise ConfigError(
            f"EVA needs the inputs of every adapted layer, and the first batch does not reach "
            f"{next(iter(unseen.values()))}. Give it data that does, or leave such layers out of the targets."
        )


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """PEFT leaves its hooks behind if a batch fails, and they would then break every later forward pass."""
    before = {module: (module.training, set(module._forward_hooks)) for module in model.modules()}
    try:
        yield
    finally:
        for module, (is_training, hooks) in before.items():
            module.training = is_training
            for key in module._forward_hooks.keys() - hooks:
                if type(module._forward_hooks[key]).__module__.startswith("peft."):
                    del module._forward_hooks[key]


def initialize(stock: Function) -> Function:
    def initialize_weights(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        from peft import get_eva_state_dict

        given, own = given_arguments(stock, model, *args, **kwargs), unwrap(model)
        name, found = given["adapter_name"], given.pop("eva_state_dict")
        layers = list(_wishes(own, name))
        require_unmerged(own, "start an adapter")
        require_no_engine(own, "start an adapter")
        if found is None and given["dataloader"] is None:
            raise ConfigError("initialize_lora_eva_weights needs a dataloader or an eva_state_dict.")
        directions = _by_site(get_eva_state_dict(**given) if found is None else found, layers)
        passed_over = [site.name for site in _adapted_sites(own, name) if site not in directions]
        _start(own, name, directions)
        if passed_over:
            warn(
                f"EVA has no directions for {len(passed_over)} of the adapter's targets, such as "
                f"{passed_over[0]}. They keep their usual start."
            )

    return initialize_weights


def _by_site(found: Mapping[str, Tensor], layers: list[Site]) -> dict[Site, Tensor]:
    """Check all the directions, before any is used."""
    by_path = {without_prefix(plain_name(key)): value for key, value in found.items()}
    directions = {site: by_path[site.path] for site in layers if site.path in by_path}
    for site, rows in directions.items():
        width = site.shape[2]
        if rows.dim() != 2 or rows.shape[1] != width:
            raise ConfigError(
                f"EVA's directions for {site.name} have shape {tuple(rows.shape)}, but they must be "
                f"[rank, {width}]. They are for another model."
            )
        if not rows.isfinite().all():
            raise NonFiniteError(f"EVA's directions for {site.name} hold NaN or infinite values.")
    if not any(len(rows) for rows in directions.values()):
        raise ConfigError(
            f"eva_state_dict has no directions for any of the adapter's layers, such as {layers[0].name}. "
            "Make it with peft.get_eva_state_dict on this model."
        )
    return directions


def _start(model: nn.Module, name: str, directions: Mapping[Site, Tensor]) -> None:
    for site, rows in directions.items():
        if len(rows):
            site.adapters[name].start_from_inputs(rows)
        else:
            _remove(site, name)
    state_of(model).run.shown_configs.pop(name, None)
    refresh(model)


def _remove(site: Site, name: str) -> None:
    """A layer that gets no rank is no longer a target."""
    hosts = [site.adapter_host]
    if site.adapters[name].config.bias == "lora_only":  # type: ignore[union-attr]
        hosts.append(parameter_host(site.module, "bias"))
    for host in hosts:
        if host is not None and name in host.adapters:
            del host.adapters[name]
            host.select(host.selected)
    drop_empty_hosts(site.module)
