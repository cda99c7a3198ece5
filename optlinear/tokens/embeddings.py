"""A model's input embedding and output head, seen through any adapter wrappers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optlinear.errors import ConfigError, StateError, UnsupportedError
from optlinear.interop.engines import assign, full_shape, has_master_copy, is_partitioned, unwrap, whole
from optlinear.interop.stock_peft import inside_wrappers
from optlinear.layers.overlays import base_weight, copies
from optlinear.layers.packed_table import rows_of, table_of
from optlinear.layers.parameters import parameter_host
from optlinear.layers.state import find_marks, marks_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Table:
    """A `[tokens, width]` matrix: the module that the model calls, the layer in it, and trainable copies."""

    outer: nn.Module
    layer: nn.Module
    copies: tuple[nn.Module, ...]

    @classmethod
    def of(cls, module: nn.Module) -> "Table":
        layer, in_peft = inside_wrappers(module)
        return cls(module, layer, (*copies(module), *in_peft))

    @property
    def weight(self) -> nn.Parameter:
        return base_weight(self.layer)

    @property
    def size(self) -> int:
        return full_shape(self.weight)[0]

    def require_adaptable(self, growing: bool) -> None:
        """Raise if an adapter on the table could not follow a change to its rows, or to their number."""
        host = parameter_host(self.layer, "weight")
        adapters: Any = () if host is None else host.adapters.values()
        for adapter in adapters:
            if not (adapter.can_grow if growing else adapter.is_additive):
                raise UnsupportedError(
                    f"Token rows must change, but the embedding or head has a {type(adapter).__name__} "
                    "adapter that was made for the old ones. Give Init the tokenizer and no adapter, then "
                    "call optlinear.add_adapter."
                )


class TokenTables:
    """The embedding and head of a plain, PEFT or optlinear model. `head` is None if it has none."""

    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model = unwrap(model) if isinstance(model, nn.Module) else model
        try:
            embedding = model.get_input_embeddings()
        except (AttributeError, NotImplementedError):
            embedding = None
        if embedding is None or len(full_shape(Table.of(embedding).weight)) != 2:
            raise ConfigError(
                f"{type(model).__name__} has no token embedding. Pass a model whose "
                "`get_input_embeddings()` returns one."
            )
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        self.embedding = Table.of(embedding)
        self.head = None if head is None else Table.of(head)

    def __iter__(self) -> Iterator[Table]:
        yield self.embedding
        if self.head is not None:
            yield self.head

    @property
    def tied(self) -> bool:
        return self.head is not None and self.head.weight is self.embedding.weight

    @property
    def distinct(self) -> list[Table]:
        return [self.embedding] if self.tied else list(self)

    @property
    def size(self) -> int:
        """How many tokens the model can both read and predict."""
        return min(table.size for table in self)

    @property
    def written(self) -> frozenset[int]:
        """The rows set through `write`. They may resemble each other without needing another repair."""
        marks = find_marks(self.embedding.layer)
        return frozenset() if marks is None else marks.written_rows

    def require_values(self) -> None:
        if any(table.weight.is_meta for table in self):
            raise StateError(
                "The embedding or head is on the meta device, and token repairs read its values. "
                "Load the weights first."
            )

    def write(self, table: Table, ids: list[int], rows: Tensor) -> None:
        """Set rows of `table`, and of each copy of it that has not yet trained them."""
        if not ids:
            return
        sharing = [other for other in self if other.weight is table.weight]
        for other in sharing:
            other.require_adaptable(growing=False)
        before = rows_of(table.weight, ids)
        for copy in (copy for other in sharing for copy in other.copies):
            write_rows(base_weight(copy), ids, rows, only_if=before)
        write_rows(table.weight, ids, rows)
        marks_of(self.embedding.layer).written_rows |= frozenset(ids)


@torch.no_grad()
def write_rows(parameter: Tensor, ids: list[int], rows: Tensor, only_if: Tensor | None = None) -> None:
    """`parameter[ids] = rows`. With `only_if`, a row is replaced only where it rounds to that value."""
    table = table_of(parameter)
    if table is not None:
        table.write(ids, rows)
        return
    values = whole(parameter)
    rows = rows.to(values)
    if only_if is not None:
        present = values[ids]
        rows = torch.where(
            (present.to(only_if) == only_if).all(1, keepdim=True).to(values.device), rows, present
        )
    values[ids] = rows
    if is_partitioned(parameter) or has_master_copy(parameter):
        assign(parameter, values)
