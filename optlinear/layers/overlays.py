"""Adapters on dense modules: trainable copies of their parameters, a few token rows, or a method's own.

The frozen originals stay in place, so adapters can be switched, disabled and deleted.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.adapters.rows import TokenRows, patch_embeddings, patch_logits
from optlinear.interop.architectures import is_conv1d
from optlinear.interop.engines import is_under_zero3, unsharded, whole
from optlinear.layers.frozen_host import as_rows, load_rows
from optlinear.layers.host import AdapterHost, DenseHost, extended_class
from optlinear.layers.packed_table import ATTRIBUTE, PackedTable, packed_table, table_of, with_table
from optlinear.layers.parameters import (
    ParameterHost,
    active_host,
    child_name,
    parameter_host,
    registered_tensors,
    wants_registered,
)
from optlinear.layers.pending import peek_parameters
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.sliced import SlicedWeight
from optlinear.weight.view import refuse_write


def trained_dtype(parameter: Tensor) -> torch.dtype:
    """The dtype to train a copy in: at least fp32.

    In 16 bits small steps would be rounded away, and a gradient scaler would refuse the parameter.
    """
    return (
        torch.float32 if parameter.is_floating_point() and parameter.element_size() < 4 else parameter.dtype
    )


class Copy(nn.Module):
    """An adapter's own version of one module's parameters and buffers. What it trains is held in fp32.

    Attributes:
        group: The module in `modules_to_save` that this is part of. None for a table that PEFT stored
            beside an adapter without training it.
    """

    def __init__(self, parameters: dict[str, Tensor], buffers: dict[str, Tensor], group: str | None) -> None:
        super().__init__()
        self.group = group
        for name, value in parameters.items():
            held = value if group is None else value.to(trained_dtype(value))
            self.register_parameter(name, nn.Parameter(held, value.is_floating_point()))
        for name, value in buffers.items():
            self.register_buffer(name, value)

    @classmethod
    def of(cls, module: nn.Module, group: str) -> "Copy":
        parameters, buffers = ({n: whole(t).clone() for n, t in own.items()} for own in own_tensors(module))
        return cls(parameters, buffers, group)

    def forward(self, name: str) -> Tensor:
        return getattr(self, name).clone()

    def read(self, name: str) -> Tensor:
        value = getattr(self, name)
        # ZeRO-3 holds a parameter whole only during the call of the module that owns it.
        return self(name) if is_under_zero3(value) else value


def own_tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the persistent buffers of `module` itself."""
    transient = module._non_persistent_buffers_set
    buffers = {n: b for n, b in module._buffers.items() if b is not None and n not in transient}
    return with_table(module, {n: p for n, p in module._parameters.items() if p is not None}), buffers


class Overlaid(DenseHost):
    """Mixed into a dense module, or a packed table's. Reading a parameter gives the adapter's version."""

    def _registered(self, name: str) -> Any:
        table = packed_table(self) if name == "weight" else None
        return super().__getattr__(name) if table is None else table.view

    def active_copy(self) -> Copy | None:
        return next((a for a in self.active_adapters() if isinstance(a, Copy)), None)

    def active_rows(self) -> tuple[Tensor, Tensor] | None:
        """The ids and values of the trainable rows in use."""
        rows = [a for a in self.active_adapters() if isinstance(a, TokenRows)]
        if not rows:
            return None
        weight = base_weight(self)
        values = [unsharded(row(weight.dtype)) for row in rows]
        return torch.cat([row.index(weight.device) for row in rows]), torch.cat(values)

    def table(self, name: str = "weight") -> Tensor:
        """A parameter or buffer of the module, or the active adapter's copy of it."""
        copy = self.active_copy()
        frozen = self._registered(name)
        return copy.read(name).to(frozen.dtype) if copy is not None and hasattr(copy, name) else frozen

    def with_rows(self, table: Tensor) -> Tensor:
        rows = self.active_rows()
        return table if rows is None else whole(table).index_copy(0, *rows)

    def __getattr__(self, name: str) -> Any:
        value = self._registered(name)
        if not isinstance(value, Tensor):
            return value
        host = active_host(self, name)
        if (host is None and not self.active) or wants_registered():
            return value
        value = self.with_rows(self.table()) if name == "weight" else self.table(name)
        return value if host is None else host.value(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or (table := packed_table(self)) is None:
            super().__setattr__(name, value)
        # This is how weights are tied.
        elif (other := table_of(value)) is not None:
            table.weight = other
        else:
            refuse_write(table.weight.name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        table = packed_table(self)
        if table is not None:
            table.weight.follow(fn)
        return super()._apply(fn, recurse)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with registered_tensors():
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        with registered_tensors():
            super().register_buffer(name, tensor, persistent)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(prefix + name in state_dict for name in with_table(self, self._parameters)):
            self.excuse_absent_adapters(state_dict, prefix)
        table = packed_table(self)
        if table is not None and (key := f"{prefix}weight") in state_dict:
            load_rows(table.weight, key, state_dict.pop(key), tuple(table.view.shape), False, errors=args[-1])
        super()._load_from_state_dict(state_dict, prefix, *args)


class _PatchedEmbedding(nn.Embedding):
    """Inserted just above `nn.Embedding`, so a subclass that scales `super().forward` needs no copy."""

    def forward(self: Any, input: Tensor) -> Tensor:
        rows, host = self.active_rows(), active_host(self, "weight")
        needs_whole = host is not None and not all(a.is_additive for a in host.active_adapters())
        if (rows is None and host is None) or needs_whole or self.max_norm is not None:
            return super().forward(input)
        embedded = F.embedding(input, self.table(), self.padding_idx)
        embedded = embedded if rows is None else patch_embeddings(embedded, input, *rows)
        return embedded if host is None else host.add_to_embeddings(embedded, input)


def _linear_forward(module: Any, x: Tensor, stock: Callable[[Tensor], Tensor], transposed: bool) -> Tensor:
    rows, host = module.active_rows(), active_host(module, "weight")
    if rows is None and host is None:
        return stock(x)
    table, bias = module.table(), module.bias
    y = F.linear(x, as_rows(table, transposed), bias)
    if rows is not None:
        y = patch_logits(y, x, rows[0], rows[1], bias)
    for adapter in () if host is None else host.active_adapters():
        matrix = as_rows(table if adapter.is_additive else module.with_rows(table), transposed)
        y = adapter(x, None if adapter.is_additive else FrozenWeight.over("weight", matrix), bias, y)
    return y


class _PatchedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear_forward(self, input, super().forward, False)


class _PatchedConv1D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _linear_forward(self, x, super().forward, True)


_PATCHED = ((_PatchedEmbedding, nn.Embedding), (_PatchedLinear, nn.Linear))


def _start_overlaying(module: Any) -> None:
    if not isinstance(module, Overlaid):
        inserted = next((pair for pair in _PATCHED if isinstance(module, pair[1])), None)
        inserted = (_PatchedConv1D, type(module)) if is_conv1d(module) else inserted  # type: ignore[assignment]
        module.__class__ = extended_class(Overlaid, type(module), inserted)
        module.start_hosting()


def hold_table(module: Any, weight: SlicedWeight) -> None:
    """Put a packed table in the place of the module's weight."""
    _start_overlaying(module)
    module._parameters = {name: value for name, value in dict.items(module._parameters) if name != "weight"}
    setattr(module, ATTRIBUTE, PackedTable(weight))


def overlay(module: Any, name: str, adapter: nn.Module) -> None:
    """Give adapter `name` a `Copy` of the module, or `TokenRows` in it."""
    _start_overlaying(module)
    held = itertools.chain(peek_parameters(module).values(), module.parameters(), [torch.empty(0)])
    module.adapters[name] = adapter.to(next(held).device)


def adapt_parameter(
    module: Any, parameter: str, name: str, adapter: nn.Module, transposed: bool = False
) -> None:
    """Put an `Adapter` on a dense weight, or an `OwnBias` on a bias."""
    if not isinstance(module, AdapterHost):
        _start_overlaying(module)
    host = parameter_host(module, parameter)
    if host is None:
        module.add_module(child_name(parameter), host := ParameterHost(transposed).train(module.training))
    host.adapters[name] = adapter.to(peek_parameters(module)[parameter].device).train(module.training)


def drop_empty_hosts(module: AdapterHost) -> None:
    """Remove what a module no longer needs, now that an adapter has gone."""
    for name, child in module.added_children().items():
        if not child.adapters:
            del module._modules[name]
    if isinstance(module, Overlaid) and not (
        module.adapters or module.added_children() or packed_table(module)
    ):
        module.stop_hosting(module.original_class)


def identity(adapters: Iterable[nn.Module | None], name: str) -> tuple[int, ...]:
    """A key that is equal for adapters that change the parameter `name` alike, and so keep it tied."""
    found = []
    for adapter in adapters:
        if isinstance(adapter, Copy):
            found += [id(getattr(adapter, name))] if hasattr(adapter, name) else []
        elif adapter is not None and (name == "weight" or not isinstance(adapter, TokenRows)):
            found += map(id, adapter.parameters())
    return tuple(found)


def acting_on(module: nn.Module, name: str) -> list[nn.Module]:
    """The active adapters that may change one dense parameter of `module`."""
    hosts = (module if isinstance(module, Overlaid) else None, parameter_host(module, name))
    return [adapter for host in hosts if host is not None for adapter in host.active_adapters()]


def base_weight(module: nn.Module) -> nn.Parameter:
    """The table itself, without trainable rows or copies."""
    return module._registered("weight") if isinstance(module, Overlaid) else module.weight  # type: ignore[return-value]


def copies(module: nn.Module) -> list[nn.Module]:
    adapters = module.adapters.values() if isinstance(module, Overlaid) else ()
    return [adapter for adapter in adapters if isinstance(adapter, Copy)]
