"""A plain, dense model that computes what a live one does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optlinear.adapters.pvera import PVeRA
from optlinear.checkpoint.merge import add_deltas, all_factors
from optlinear.errors import StateError
from optlinear.hf.building import on_meta
from optlinear.hf.methods import remove_methods
from optlinear.hf.scope import suspended
from optlinear.layers.experts import FusedExperts
from optlinear.layers.frozen import as_stored
from optlinear.layers.host import hosts, named_adapters, plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.overlays import Overlaid
from optlinear.layers.sites import Site, find_sites, frozen_weights
from optlinear.layers.state import own_class, set_state, unwrap
from optlinear.training.checkpointing import remove_checkpointing_hooks
from optlinear.training.kl import remove_kl_hooks
from optlinear.weight.frozen import row_chunks
from optlinear.weight.partitioned import is_partitioned, whole


def share_tensors(model: nn.Module) -> Any:
    """A second set of modules around the same parameters, buffers and frozen weights."""
    projections = [adapter.projection for _, _, _, adapter in named_adapters(model, PVeRA)]
    shared = (*model.parameters(), *model.buffers(), *frozen_weights(model), *projections)
    return copy.deepcopy(model, {id(item): item for item in shared})


def _merged_matrix(site: Site) -> Tensor:
    matrix = site.host.base.dense()
    updates = [all_factors(adapter) for adapter in site.host.active_adapters()]
    for start, stop in row_chunks(range(len(matrix) if updates else 0), matrix.shape[1]):
        matrix[start:stop] = add_deltas(matrix[start:stop], start, updates)
    return matrix


class _DenseValues:
    """Own copies of the dense tensors as the adapters leave them. Those that are still equal stay tied."""

    def __init__(self) -> None:
        self.made: dict[Any, Tensor] = {}

    def of(self, module: nn.Module, name: str, original: Tensor) -> Tensor:
        overlays = module.active_adapters() if isinstance(module, Overlaid) and name == "weight" else ()
        key = (id(original), *map(id, overlays))
        if key not in self.made:
            value = whole(getattr(module, name)).clone()
            is_parameter = isinstance(original, nn.Parameter)
            self.made[key] = nn.Parameter(value, value.is_floating_point()) if is_parameter else value
        return self.made[key]

    def copy(self, source: nn.Module, target: nn.Module) -> None:
        for table in ("_parameters", "_buffers"):
            for name, tensor in list(getattr(source, table).items()):
                getattr(target, table)[name] = None if tensor is None else self.of(source, name, tensor)


def _rebuilt(model: Any) -> Any:
    """From the config, so that no engine's or trainer's hooks come along."""
    cls = own_class(model)
    with suspended(), on_meta():
        plain = cls._from_config(copy.deepcopy(model.config), dtype=frozen_weights(model)[0].dtype)
    twins, values = plain_modules(plain), _DenseValues()
    for path, module in plain_modules(model).items():
        if path in twins:
            values.copy(module, twins[path])
    for site in find_sites(model):
        if site.host is not None:
            weight = as_stored(_merged_matrix(site), site.stored_shape, site.transposed)
            setattr(twins[site.path], site.parameter, nn.Parameter(weight))
    for name in ("generation_config", "_weight_conversions"):
        if hasattr(model, name):
            setattr(plain, name, copy.deepcopy(getattr(model, name)))
    if any(tensor.is_meta for tensor in plain.parameters()):
        raise StateError("The model's modules no longer follow its config, so it cannot be rebuilt from it.")
    untie_if_split(plain)
    return plain


def untie_if_split(model: Any) -> None:
    """An adapter that trains its own copy of the head or the embedding has ended their tie."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
                model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _stripped(model: Any) -> Any:
    """For a model built by hand, or one with stock PEFT on top, which then does its own merge."""
    if any(map(is_partitioned, model.parameters())):
        raise StateError(
            "Under ZeRO-3 or FSDP2 save the adapter, and merge it with merge_and_overwrite_lora."
        )
    plain, values = share_tensors(model), _DenseValues()
    sites = [site for site in find_sites(plain) if site.host is not None]
    matrices = [_merged_matrix(site) for site in sites]
    for module in plain_modules(plain).values():
        values.copy(module, module)
    experts: dict[FusedExperts, dict[str, nn.Parameter]] = {}
    for site, matrix in zip(sites, matrices, strict=True):
        if site.is_experts:
            weight = nn.Parameter(as_stored(matrix, site.stored_shape, site.transposed))
            experts.setdefault(site.module, {})[site.parameter] = weight
        else:
            site.module.base = None
            site.module.weight = nn.Parameter(matrix)
    for module, weights in experts.items():
        module.release(weights)
    if hasattr(plain, "peft_config") and hasattr(plain, "merge_and_unload"):
        plain = plain.merge_and_unload()
    for _, host in list(hosts(plain)):
        if isinstance(host, OptimizedLinear):
            host.release(nn.Parameter(host.weight.T.contiguous()) if host.transposed else host.weight)
        else:
            host.stop_hosting(host.original_class)
    remove_checkpointing_hooks(plain)
    for module in plain.modules():
        remove_methods(module)
        remove_kl_hooks(module)
        set_state(module, None)
    return plain


@torch.no_grad()
def merge_and_dequantize_lora(model: nn.Module) -> Any:
    """A new plain model whose dense weights are the decoded base plus the active adapters.

    The live model is unchanged. With a sharded base every rank must call this, and each gets the whole.
    """
    model = unwrap(model)
    if not frozen_weights(model):
        raise StateError("The model has no frozen base to dequantize: it was not made by Init.")
    follows_config = isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config")
    return (_rebuilt if follows_config else _stripped)(model).train(model.training)
