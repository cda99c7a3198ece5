"""The post-init step: freeze what is not packed, and make the adapter."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from optlinear.adapters.method import Target, method_for
from optlinear.adapters.mirror import Mirror
from optlinear.checkpoint.same_base import fingerprint_of_packed
from optlinear.config import AdapterConfig
from optlinear.interop.engines import whole
from optlinear.layers.adapter_moves import move_to_gpus
from optlinear.layers.arrangement import number_blocks
from optlinear.layers.host import AdapterHost, hosts, named_adapters, plain_modules
from optlinear.layers.overlays import Copy, adapt_parameter, overlay, own_tensors
from optlinear.layers.packed_table import packed_table
from optlinear.layers.parameters import OwnBias
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site, frozen_weights
from optlinear.layers.state import choices_of, own_state
from optlinear.layers.token_rows import attach_token_rows, tied_to_embedding
from optlinear.layers.unfrozen import remember_buffers, watch_parameters
from optlinear.loading.pipeline import Load
from optlinear.log import warn
from optlinear.selection.decision import biased_modules, copied_modules
from optlinear.selection.sensitive import OUTPUT_EMBEDDING, TASK_HEAD
from optlinear.selection.structure import find_blocks

_MOST_DENSE = 0.1


def finish(model: nn.Module, load: Load) -> None:
    """For a model whose `load` has run."""
    decision = load.decision
    state = own_state(model)
    state.is_loaded = True
    state.choices.dense |= decision.dense
    state.choices.unadapted |= decision.unadapted
    state.choices.task_heads = decision.task_heads or state.choices.task_heads
    if load.fingerprint.exact:
        state.base.digests.update(load.fingerprint)
        state.base.layout, state.base.needs_files = load.layout, not load.layout.is_plain
    elif decision.frozen and not state.base.digests.sketches:
        state.base.digests.update(fingerprint_of_packed(model))
    if any(not base.format.is_dense for base in load.bases.values()):
        state.base.encoded_dtype = next((site.dtype for site in decision.frozen), state.base.encoded_dtype)
    state.base.allows_other |= load.settings.allow_other_base
    remember_buffers(model, state)
    if not state.base.block_counts:
        number_blocks(model, state, {path.rpartition(".")[0] for path in find_blocks(model)})
    if not decision.frozen and not decision.tables and not load.settings.freezes:
        return
    for module in plain_modules(model).values():
        for parameter in peek_parameters(module).values():
            parameter.requires_grad_(False)
    watch_parameters(model)
    if decision.config is not None:
        seed = None if load.device.type == "meta" else load.seed
        create_adapter(model, "default", decision.config, decision.targets, seed, load.starts)
        activate(model, ["default"])
        if decision.config.inference_mode:
            freeze_adapter(model, "default")


def create_adapter(
    model: nn.Module,
    name: str,
    config: AdapterConfig,
    sites: Sequence[Site],
    seed: int | None,
    starts: Mapping[str, tuple[Tensor, ...] | None],
) -> None:
    copied, modules = copied_modules(model, config, choices_of(model).task_heads), plain_modules(model)
    tied = tied_to_embedding(model) if config.ensure_weight_tying else []
    targets = [
        Target(site.name, site.shape, site.as_frozen(), seed, starts.get(site.name), site.kind == "embedding")
        for site in sites
    ]
    adapters = method_for(config).create(config, targets)
    move_to_gpus(sites, adapters)
    for site, adapter in zip(sites, adapters, strict=True):
        site.attach(name, adapter)
        for module in tied[1:] if site.module in tied else ():
            is_embedding = isinstance(module, nn.Embedding)
            adapt_parameter(
                module, "weight", name, adapter if is_embedding else Mirror(adapter), is_embedding
            )
    copies = {
        modules[p]: Copy.of(modules[p], group) for p, group in copied.items() if any(own_tensors(modules[p]))
    }
    for module, copy in copies.items():
        if module in tied:
            copy.weight = copies[tied[0]].weight
        overlay(module, name, copy)
    biases = biased_modules(model, config, sites, copied)
    own = {id(bias): OwnBias(whole(bias)) for bias in biases.values()}
    for path, bias in biases.items():
        adapt_parameter(modules[path], "bias", name, own[id(bias)])
    token_ids = own_state(model).tokens.ids
    if token_ids:
        attach_token_rows(model, name, token_ids)


def add_task_heads(model: nn.Module, name: str) -> None:
    """A loaded adapter trains the model's task heads too, even if it was made for a model without them."""
    heads, modules = choices_of(model).task_heads, plain_modules(model)
    for path, module in modules.items():
        group = next((head for head in heads if f"{path}.".startswith(f"{head}.")), None)
        is_adapted = isinstance(module, AdapterHost) and any(name in h.adapters for _, h in hosts(module))
        if group is not None and any(own_tensors(module)) and not is_adapted:
            overlay(module, name, Copy.of(module, group))


def activate(model: nn.Module, names: Sequence[str]) -> None:
    """These adapters are applied and trained; the others are neither."""
    for _, host in hosts(model):
        host.select(names)
    for _, _, name, adapter in named_adapters(model, nn.Module):
        trains = name in names and not (isinstance(adapter, Copy) and adapter.group is None)
        for parameter in adapter.parameters():
            parameter.requires_grad_(trains and parameter.is_floating_point())


def freeze_adapter(model: nn.Module, name: str) -> None:
    for _, _, own, adapter in named_adapters(model, nn.Module):
        if own == name:
            adapter.requires_grad_(False)


def warn_if_mostly_dense(model: nn.Module) -> None:
    weights, reasons = frozen_weights(model), choices_of(model).dense
    heads = {name for name, why in reasons.items() if why in (TASK_HEAD, OUTPUT_EMBEDDING)}
    heads |= {name for name in reasons if name.rpartition(".")[2] == "lm_head"}
    modules = plain_modules(model)
    spared = {
        id(p)
        for n, m in modules.items()
        if n in heads or isinstance(m, nn.Embedding) or packed_table(m)
        for p in (*m.parameters(), *peek_parameters(m).values())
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
