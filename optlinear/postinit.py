"""The post-init step: install the packed base, freeze the rest, and make the adapter."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.pvera import PVeRA
from optlinear.config import AdapterConfig, Settings
from optlinear.layers.fresh import fresh_adapters
from optlinear.layers.frozen import draw_seed, from_first_rank
from optlinear.layers.host import hosts, named_adapters, plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.overlays import Copy, attach_token_rows, overlay, own_tensors
from optlinear.layers.pending import peek_parameters, read_parameter
from optlinear.layers.sites import Site, find_sites, frozen_weights
from optlinear.layers.state import ModelState, set_state, state_of
from optlinear.log import warn
from optlinear.selection.decision import copied_modules, decide
from optlinear.selection.packing import Packing
from optlinear.selection.structure import is_transformers_model
from optlinear.training.checkpointing import requires_grad_for_gradient_checkpointing
from optlinear.training.kl import install_kl_hooks
from optlinear.weight import ranks
from optlinear.weight.placement import Placement, default_device, start_ranks

_MOST_DENSE = 0.1


def finish(model: nn.Module, packing: Packing) -> None:
    """For a model whose frozen weights are all in `packing`."""
    decision, config = packing.decision, packing.settings.adapter
    state = state_of(model) or ModelState()
    state.dense |= decision.dense
    state.unadapted |= decision.unadapted
    state.task_heads = decision.task_heads or state.task_heads
    set_state(model, state)
    if not decision.frozen and not packing.settings.freezes:
        return
    packing.install()
    for module in plain_modules(model).values():
        for parameter in peek_parameters(module).values():
            parameter.requires_grad_(False)
    if config is not None:
        seed = None if packing.device.type == "meta" else packing.seed
        create_adapter(model, "default", config, decision.targets, seed, packing.starts)
        activate(model, ["default"])
    requires_grad_for_gradient_checkpointing(model)
    refresh(model)


def create_adapter(
    model: nn.Module,
    name: str,
    config: AdapterConfig,
    targets: Sequence[Site],
    seed: int | None,
    starts: Mapping[str, tuple[Tensor, Tensor] | None] | None = None,
) -> None:
    state = state_of(model) or ModelState()
    copied, modules = copied_modules(model, config, state.task_heads), plain_modules(model)
    shapes = {site.name: site.shape for site in targets}
    made = fresh_adapters(config, shapes, targets[0].dtype, seed, starts)
    for site in targets:
        attach(site, name, made[site.name])
    for path, group in copied.items():
        if any(own_tensors(modules[path])):
            overlay(modules[path], name, Copy.of(modules[path], group))
    if state.token_ids:
        attach_token_rows(model, name, state.token_ids)


def attach(site: Site, name: str, adapter: nn.Module) -> None:
    site.host.adapters[name] = adapter.to(site.host.base.device).train(site.host.training)


def activate(model: nn.Module, names: Sequence[str]) -> None:
    """These adapters are applied and trained; the others are neither."""
    for _, host in hosts(model):
        host.select(names)
    for _, _, name, adapter in named_adapters(model):
        trains = name in names and not (isinstance(adapter, Copy) and adapter.group is None)
        for parameter in adapter.parameters():
            parameter.requires_grad_(trains and parameter.is_floating_point())


def refresh(model: nn.Module) -> None:
    """Bring the model's hooks and methods in line with its adapters."""
    if next(named_adapters(model, PVeRA), None) is not None:
        install_kl_hooks(model)
    _install_methods(model)


def _install_methods(module: nn.Module) -> None:
    if not is_transformers_model(module):
        for child in module.children():
            _install_methods(child)
    elif frozen_weights(module):
        from optlinear.hf.methods import install_methods

        install_methods(module)


def warn_if_mostly_dense(model: nn.Module) -> None:
    weights, state = frozen_weights(model), state_of(model) or ModelState()
    heads = {name for name, why in state.dense.items() if why in ("task head", "output embedding")}
    heads |= {name for name in state.dense if name.rpartition(".")[2] == "lm_head"}
    modules = plain_modules(model)
    spared = {
        id(p) for n, m in modules.items() if n in heads or isinstance(m, nn.Embedding) for p in m.parameters()
    }
    dense = {
        id(p): (p.numel(), f"{path}.{name}")
        for path, module in modules.items()
        for name, p in peek_parameters(module).items()
        if id(p) not in spared
    }
    count = sum(size for size, _ in dense.values())
    total = count + sum(weight.rows * weight.width for weight in weights)
    if count > _MOST_DENSE * total:
        warn(
            f"{count / total:.0%} of the parameters outside embeddings and heads stay dense: neither "
            f"quantized nor sharded. The largest is {max(dense.values())[1]}. report(model) says why."
        )


def waiting_layers(model: nn.Module) -> dict[str, OptimizedLinear]:
    modules = plain_modules(model).items()
    return {path: m for path, m in modules if isinstance(m, OptimizedLinear) and m.waiting is not None}


@torch.no_grad()
def freeze_existing(model: nn.Module, settings: Settings, left_out: Mapping[str, str], purpose: str) -> None:
    """The post-init step for a model whose dense weights exist. Ranks end with rank 0's weights."""
    sites = [site for site in find_sites(model) if site.host is None]
    real = [
        p for m in model.modules() if not isinstance(m, OptimizedLinear) for p in peek_parameters(m).values()
    ]
    on_meta = any(p.is_meta for p in real) or any(_is_on_meta(site) for site in sites[:1])
    device = torch.device("meta") if on_meta else settings.device or default_device()
    start_ranks(settings, device)
    facts = settings.facts() | {"layers": digest([(site.key, site.stored_shape) for site in sites])}
    with ranks.alone(settings.local), ranks.together(purpose, facts, draw_seed()) as task:
        packing = Packing(settings, device, Placement.create(settings, device), task.seed)
        packing.decision = decision = decide(model, settings, keep_dense=left_out)
        for site in decision.frozen:
            packing.encode_dense(site, from_first_rank(read_parameter(site.module, site.parameter), device))
        task.meet()
        for site in sites:
            if (
                site.name in decision.dense
                and site.name not in left_out
                and isinstance(site.module, OptimizedLinear)
            ):
                site.module.release(site.module.weight)
        frozen = {site.key for site in decision.frozen}
        for path, module in plain_modules(model).items():
            for name, parameter in peek_parameters(module).items():
                if f"{path}.{name}".lstrip(".") not in frozen and not parameter.is_meta:
                    parameter.data = from_first_rank(parameter.data, device).to(device)
        finish(model, packing)
        if not waiting_layers(model) and not on_meta:
            model.to(device)


def _is_on_meta(site: Site) -> bool:
    untouched = getattr(site.module._parameters, "rng_state", None) is not None
    return not untouched and site.module._parameters[site.parameter].is_meta


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
