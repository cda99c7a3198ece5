"""Adapters on dense modules: trainable copies of their parameters, or of a few token rows.

The frozen originals stay in place, so adapters can be switched, disabled and deleted.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.rows import TokenRows, patch_embeddings, patch_logits
from optlinear.integrations.internals.engines import full_shape, is_under_zero3, unsharded, unwrap, whole
from optlinear.layers.host import AdapterHost, extended_class, named_adapters, selected_names
from optlinear.layers.record import find_state

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_bookkeeping: ContextVar[bool] = ContextVar("optlinear_bookkeeping", default=False)


@contextmanager
def registered_tensors() -> Iterator[None]:
    """Inside the block `module.weight` is the frozen original, for code that ties, shards or looks it up."""
    token = _bookkeeping.set(True)
    try:
        yield
    finally:
        _bookkeeping.reset(token)


class Copy(nn.Module):
    """An adapter's own version of one module's parameters and buffers.

    Attributes:
        group: The module in `modules_to_save` that this is part of. None for a table that PEFT stored
            beside an adapter without training it.
    """

    def __init__(self, parameters: dict[str, Tensor], buffers: dict[str, Tensor], group: str | None) -> None:
        super().__init__()
        self.group = group
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value, value.is_floating_point()))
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
    return {n: p for n, p in module._parameters.items() if p is not None}, buffers


class Overlaid(AdapterHost):
    """Mixed into a dense module. Reading a parameter gives the active adapter's version of it."""

    def refresh(self) -> None:
        # There is nothing to fold in: a merged overlay simply stays on.
        self.active = () if self.disabled else tuple(dict.fromkeys((*self.merged, *self.selected)))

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

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if not isinstance(value, Tensor) or not self.active:
            return value
        if not torch.compiler.is_compiling() and _bookkeeping.get():
            return value
        if (copy := self.active_copy()) is not None:
            return copy.read(name) if hasattr(copy, name) else value
        if name == "weight" and (rows := self.active_rows()) is not None:
            return whole(value).index_copy(0, *rows)
        return value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with registered_tensors():
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        with registered_tensors():
            super().register_buffer(name, tensor, persistent)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(prefix + name in state_dict for name in self._parameters):
            self.excuse_absent_adapters(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _PatchedEmbedding(nn.Embedding):
    """Sits just above torch's class, so a subclass that scales `super().forward` needs no whole copy."""

    def forward(self, input: Tensor) -> Tensor:
        rows = self.active_rows()  # type: ignore[operator]
        if rows is None or self.max_norm is not None:
            return super().forward(input)
        return patch_embeddings(F.embedding(input, base_weight(self), self.padding_idx), input, *rows)


class _PatchedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = self.active_rows()  # type: ignore[operator]
        if rows is None:
            return super().forward(input)
        return patch_logits(F.linear(input, base_weight(self), self.bias), input, rows[0], rows[1], self.bias)


_PATCHED = ((_PatchedEmbedding, nn.Embedding), (_PatchedLinear, nn.Linear))


def overlay(module: Any, name: str, adapter: nn.Module) -> None:
    if not isinstance(module, Overlaid):
        inserted = next((pair for pair in _PATCHED if isinstance(module, pair[1])), None)
        module.__class__ = extended_class(Overlaid, type(module), inserted)
        module.start_hosting()
    module.adapters[name] = adapter.to(next(module.parameters(), torch.empty(0)).device)


def base_weight(module: nn.Module) -> nn.Parameter:
    """The table itself, without trainable rows or copies."""
    return module._parameters["weight"] if isinstance(module, Overlaid) else module.weight  # type: ignore[return-value]


def copies(module: nn.Module) -> list[nn.Module]:
    adapters = module.adapters.values() if isinstance(module, Overlaid) else ()
    return [adapter for adapter in adapters if isinstance(adapter, Copy)]


def token_tables(model: "PreTrainedModel") -> list[list[nn.Module]]:
    """The embedding and the head, each with all the modules that are tied to it."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    weights = {id(base_weight(end)): None for end in ends if end is not None}
    tables: list[nn.Module] = [
        m for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear) and "weight" in m._parameters
    ]
    return [tied for key in weights if (tied := [m for m in tables if id(m._parameters["weight"]) == key])]


def attach_token_rows(model: nn.Module, name: str, ids: Iterable[int]) -> None:
    """Give adapter `name` these rows too. Rows that it has keep their trained values."""
    for tied in token_tables(model):
        held = {m: m.adapters[name] if isinstance(m, Overlaid) and name in m.adapters else None for m in tied}
        modules = [m for m in tied if not isinstance(held[m], Copy)]
        old = next((a for a in held.values() if isinstance(a, TokenRows)), None)
        known = () if old is None else old.ids
        # The head can be shorter than the embedding.
        new = sorted(i for i in set(ids) - set(known) if i < full_shape(base_weight(tied[0]))[0])
        if modules and new:
            values = whole(base_weight(modules[0]))[new].float()
            rows = TokenRows(
                [*known, *new], values if old is None else torch.cat([whole(old.token_rows), values])
            )
            for module in modules:
                overlay(module, name, rows)


def train_token_rows(model: nn.Module, ids: Iterable[int]) -> None:
    """Make these rows of the embedding and the head trainable in each of the model's adapters."""
    model, ids = unwrap(model), [int(i) for i in ids]
    if (state := find_state(model)) is not None:
        state.token_ids = tuple(sorted({*state.token_ids, *ids}))
    selected = selected_names(model)
    for name in dict.fromkeys(name for _, _, name, _ in named_adapters(model, Adapter)):
        attach_token_rows(model, name, ids)
    for _, host, name, rows in named_adapters(model, TokenRows):
        rows.requires_grad_(name in selected)
        host.select(selected)
