"""What an embedding or head holds in place of its weight, once `embedding_format` has packed that."""

import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.interop.engines import whole
from optlinear.weight.sliced import SlicedWeight
from optlinear.weight.view import WeightView

ATTRIBUTE = "packed_table"


class TableView(WeightView):
    """`F.embedding`, and indexing by rows, read only the slices or the rows that they need."""

    base: SlicedWeight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            given = dict(zip(("input", "weight", "padding_idx", "max_norm"), args, strict=False)) | (
                kwargs or {}
            )
            if isinstance(given["weight"], cls) and given.get("max_norm") is None:
                return given["weight"].base.lookup(given["input"])
        if func is Tensor.__getitem__ and isinstance(args[0], cls):
            table, index = args[0].base, args[1]
            if isinstance(index, list) and index and all(type(i) is int and i >= 0 for i in index):
                return table.lookup(torch.tensor(index, device="cpu"))
            if isinstance(index, slice) and index.step is None:
                start, stop, _ = index.indices(table.rows)
                like = args[0]._meta()[index]
                return WeightView(table, like, lambda: table.decoded_rows(start, stop))
        return WeightView.__torch_function__(func, types, args, kwargs)


class PackedTable:
    """One module's reference to a packed table. Tied modules share the `weight` and its `view`."""

    def __init__(self, weight: SlicedWeight) -> None:
        self.weight = weight
        self._view: TableView | None = None

    @property
    @torch.compiler.disable
    def view(self) -> TableView:
        weight = self.weight
        view = cast(TableView | None, weight.shown and weight.shown())
        if view is None or (len(view), view.dtype, view.device) != (weight.rows, weight.dtype, weight.device):
            with torch.inference_mode(False):
                view = cast(TableView, TableView.of(weight))
            weight.shown = weakref.ref(view)
        self._view = view
        return view

    def __reduce__(self) -> tuple[type, tuple[SlicedWeight]]:
        return PackedTable, (self.weight,)


def packed_table(module: nn.Module) -> PackedTable | None:
    return module.__dict__.get(ATTRIBUTE)


def with_table(module: nn.Module, parameters: dict[str, Any]) -> dict[str, Any]:
    """The module's `parameters`, and its packed table where the plain module has its weight."""
    table = packed_table(module)
    return parameters if table is None else {"weight": table.view, **parameters}


def table_of(weight: Tensor) -> SlicedWeight | None:
    return weight.base if isinstance(weight, TableView) else None


def rows_of(weight: Tensor, ids: Sequence[int]) -> Tensor:
    """These rows of a table, however it is held. Every rank must call this."""
    table = table_of(weight)
    return (
        whole(weight)[list(ids)]
        if table is None
        else table.lookup(torch.tensor(ids, dtype=torch.long, device="cpu"))
    )


def readable(weight: Tensor) -> Tensor:
    """The whole table, for a search of its rows. A packed one is decoded into host memory."""
    table = table_of(weight)
    return whole(weight) if table is None else table.dense("cpu")
