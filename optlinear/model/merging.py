"""A plain, dense model that computes what an adapted one does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import merge_into
from optlinear.errors import StateError
from optlinear.interop.architectures import break_ties, is_transformers_model, tied_keys
from optlinear.interop.engines import own_class, unwrap, whole
from optlinear.interop.stock_peft import merged_by_peft
from optlinear.layers.copying import copy_modules
from optlinear.layers.host import AdapterHost, hosts, plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.ownership import ownership
from optlinear.layers.packed_table import ATTRIBUTE, with_table
from optlinear.layers.plain_tensors import merged_weight, plain_tensors, tie_key
from optlinear.layers.sites import packed_sites
from optlinear.layers.state import drop_marks, find_marks
from optlinear.training.hand_over import connect_devices


class _DenseValues:
    """Own copies of the dense tensors as the adapters leave them. Those that are still equal stay tied."""

    def __init__(self) -> None:
        self.made: dict[tuple[int, ...], Tensor] = {}

    def of(self, module: nn.Module, name: str, original: Tensor) -> Tensor:
        key = tie_key(module, name, original)
        if key not in self.made:
            value = whole(getattr(module, name)).clone()
            is_parameter = isinstance(original, nn.Parameter)
            self.made[key] = nn.Parameter(value, value.is_floating_point()) if is_parameter else value
        return self.made[key]


def _entries(module: nn.Module, table: str) -> dict[str, Any]:
    return with_table(module, module._parameters) if table == "_parameters" else module._buffers


def _dense_twins(model: nn.Module) -> dict[nn.Module, Any]:
    """A twin for each module, with its own copy of every tensor that is not packed."""
    values = _DenseValues()
    slots = [
        (module, table, name, tensor, values.of(module, name, tensor))
        for module in plain_modules(model).values()
        for table in ("_parameters", "_buffers")
        for name, tensor in list(_entries(module, table).items())
        if tensor is not None
    ]
    twins = copy_modules(model, {id(old): new for _, _, _, old, new in slots})
    # Tied tensors may now differ, so they are assigned to each module separately.
    for module, table, name, _, new in slots:
        getattr(twins[module], table)[name] = new
    for twin in twins.values():
        if vars(twin).pop(ATTRIBUTE, None) is not None:
            twin._parameters = {"weight": twin._parameters["weight"], **twin._parameters}
        for name in twin.added_children() if isinstance(twin, AdapterHost) else ():
            del twin._modules[name]
    return twins


def _unpack(model: nn.Module, twins: dict[nn.Module, Any]) -> None:
    """Give the twins dense weights. Linear layers keep their class, and `[out, in]`, for PEFT's own merge."""
    experts: dict[nn.Module, dict[str, nn.Parameter]] = {}
    for site in packed_sites(model):
        if site.is_experts:
            experts.setdefault(site.module, {})[site.parameter] = nn.Parameter(merged_weight(site))
        else:
            matrix = merge_into(site.base.dense(), site.frozen_host.active_adapters())
            twins[site.module].base = None
            twins[site.module].weight = nn.Parameter(matrix)
    for module, weights in experts.items():
        twins[module].release(weights)


def _settle_ties(model: Any) -> None:
    """An adapter that changes the head or the embedding alone has ended their tie."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    pairs = [
        (key, source) for key, source in tied_keys(model).items() if key in tensors and source in tensors
    ]
    broken = [key for key, source in pairs if tensors[key] is not tensors[source]]
    seen = set()
    for key in broken:
        # transformers cannot save a tie that it does not know.
        if id(tensors[key]) in seen:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, nn.Parameter(tensors[key].clone()))
        seen.add(id(tensors[key]))
    break_ties(model, broken)


def _make_plain(model: nn.Module) -> None:
    for _, host in list(hosts(model)):
        if isinstance(host, OptimizedLinear):
            host.release(nn.Parameter(host.weight.T.contiguous()) if host.transposed else host.weight)
        else:
            host.stop_hosting(host.original_class)
            host.__class__ = own_class(host)  # type: ignore[assignment]
    module: Any
    for module in model.modules():
        if is_transformers_model(module) and (marks := find_marks(module)) and marks.role == "whole":
            from optlinear.routes.hf.forwards import restore_loss

            restore_loss(module)
            _settle_ties(module)
    for module in model.modules():
        drop_marks(module)


@torch.no_grad()
def merge_and_dequantize_lora(model: nn.Module) -> Any:
    """Make a plain, unquantized model from the base and the active adapters. The original is unchanged.

    The result needs the memory of the whole dense model. With a sharded or partitioned model every rank must
    call this, and each gets the whole.

    Args:
        model: A model that `Init` made, or a `PeftModel` on top of one.

    Returns:
        A new model of the same class, with the same logits. It keeps the modules, attributes and hooks that
        you changed or added, and nothing that a trainer or an engine did.

    Raises:
        StateError: The model has no frozen base.

    Examples:
        >>> plain = optlinear.merge_and_dequantize_lora(model)
        >>> plain.save_pretrained("merged")
    """
    model = unwrap(model)
    if not ownership(model).has_base:
        raise StateError("The model has no frozen base to dequantize: it was not made by Init.")
    twins = _dense_twins(model)
    _unpack(model, twins)
    plain = merged_by_peft(twins[model])
    _make_plain(plain)
    connect_devices(plain)
    return plain.train(model.training)


@torch.no_grad()
def merged_tensors(
    model: nn.Module, buffers: bool = False, values: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """The parameters that `merge_and_dequantize_lora` would give, by name, made one at a time.

    With a sharded or partitioned model every rank must go through all of them.

    Args:
        buffers: Also give the buffers that a state dict has.
        values: With False, give meta tensors. No other rank is then involved.
    """
    for key, like, read, _ in plain_tensors(unwrap(model), buffers):
        yield key, read() if values else like
