"""Trainable token rows in TRL's fused head, without a gradient or a copy of the whole table.

That head reads `lm_head.weight`, and makes an fp32 gradient for all of it if any part trains. So it is given
a frozen table instead. The trained tokens' logits are appended to the hidden states, and their rows in the
table only pick those out. The logits are the same, and the rows' gradient comes with the hidden states'.

An adapter's dropout and noise reach that head as more columns too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.basics.scoped import scoped
from optlinear.errors import UnsupportedError
from optlinear.interop.engines import is_under_zero3
from optlinear.layers.drawn_weight import COLUMN_MULTIPLE, DrawnWeight
from optlinear.layers.overlays import Overlaid, base_weight
from optlinear.layers.packed_table import table_of
from optlinear.layers.parameters import registered_tensors
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function
from optlinear.patches.trl.packed_head import sweeping_once
from optlinear.routes.deferred import Contents, Deferred

_TILE_WEIGHTS = 1 << 26


@dataclass
class _Rows:
    ids: Tensor
    values: Tensor
    is_used: bool = False


_pending: ContextVar[_Rows | None] = ContextVar("optlinear_head_rows", default=None)


class WidenedTable(Deferred):
    """`source` with more columns. Row `ids[i]` is zero but for a one in new column `i`. Made tile by tile."""

    source: Tensor
    ids: Tensor

    @classmethod
    def of(cls, source: Tensor, ids: Tensor, added: int) -> "WidenedTable":
        contents = Contents(lambda: _tile(source, ids, added, 0, len(source)))
        table = cls(contents, (len(source), source.shape[1] + added), source.dtype, source.device)
        table.source, table.ids = source, ids
        return table

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, slice) or index.step is not None:
            return super().__getitem__(index)
        start, stop, _ = index.indices(len(self))
        return _tile(self.source, self.ids, self.shape[1] - self.source.shape[1], start, stop)


def _tile(source: Tensor, ids: Tensor, added: int, start: int, stop: int) -> Tensor:
    # Ids outside the tile go to a spare row, so that the host need not know which they are.
    tile, width = source.new_zeros(stop - start + 1, source.shape[1] + added), source.shape[1]
    tile[:-1, :width] = source.detach()[start:stop]
    rows = torch.where((start <= ids) & (ids < stop), ids - start, stop - start)
    columns = torch.arange(width, width + len(ids), device=ids.device)
    return tile.index_fill_(0, rows, 0).index_put_((rows, columns), tile.new_ones(()))[:-1]


def _has_only_rows(head: nn.Module) -> bool:
    if torch.compiler.is_compiling() or not isinstance(head, Overlaid) or not head.active:
        return False
    others = head.active_copy() is not None or any(host.active for host in head.added_children().values())
    return not others and not base_weight(head).requires_grad


HAS_ONLY_ROWS = Gate("A frozen head with trained token rows", _has_only_rows, "module")


def with_rows_apart(stock: Function) -> Function:
    """TRL reads and uses the head inside this block."""

    @contextmanager
    def align(module: Overlaid, *args: Any, **kwargs: Any) -> Iterator[None]:
        active = module.active_rows()
        assert active is not None
        rows = _Rows(*active)
        with scoped(_pending, rows), stock(module, *args, **kwargs), registered_tensors():
            yield
        if not rows.is_used:
            raise UnsupportedError(
                "This version of TRL has changed its fused head, which would now leave out the trained token "
                "rows. Upgrade optlinear, or install an earlier trl."
            )

    return align


def projecting(function: type[torch.autograd.Function]) -> Function:
    in_one_sweep = sweeping_once(function)

    def apply(hidden: Tensor, weight: Tensor, *others: Any) -> Any:
        if isinstance(weight, DrawnWeight):
            return function.apply(*weight.joined(hidden), *others)
        rows = None if torch.compiler.is_compiling() else _pending.get()
        stock = function.apply if table_of(weight) is None else in_one_sweep
        if rows is None:
            return stock(hidden, weight, *others)
        rows.is_used = True
        if len(rows.ids) > weight.shape[1]:
            # So many more columns would cost more than the table's gradient does.
            return function.apply(
                hidden, weight.detach().clone().index_copy_(0, rows.ids, rows.values), *others
            )
        values = F.pad(rows.values.to(hidden.dtype), (0, 0, 0, -len(rows.ids) % COLUMN_MULTIPLE))
        table = WidenedTable.of(weight, rows.ids, len(values))
        bias, targets, temperature, chunk, *rest = others
        chunk = min(chunk, 1 << (_TILE_WEIGHTS // weight.shape[1]).bit_length() - 1)
        hidden = torch.cat([hidden, F.linear(hidden, values).to(hidden.dtype)], dim=1)
        # A hook that offloads what is saved for backward would build the whole table.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return stock(hidden, table, bias, targets, temperature, chunk, *rest)

    return apply


def distilling(function: type[torch.autograd.Function]) -> Function:
    def apply(*arguments: Any) -> Any:
        student, student_bias, teacher = arguments[:2], arguments[2], arguments[3:5]
        return function.apply(*_with_draw(*student), student_bias, *_with_draw(*teacher), *arguments[5:])

    return apply


def _with_draw(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight.joined(hidden) if isinstance(weight, DrawnWeight) else (hidden, weight)


def gathering_head(stock: Function) -> Function:
    """Skip TRL's ZeRO-3 gather of the head's weight, which fails if an adapter has gathered it already."""

    def gather(*params: Tensor | None) -> Any:
        held = (p.source if isinstance(p, WidenedTable) else p for p in params)
        return stock(*(p if p is not None and is_under_zero3(p) else None for p in held))

    return gather
