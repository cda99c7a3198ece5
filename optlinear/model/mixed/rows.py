"""Taking a tensor apart by its rows' adapters, and putting the results back in order."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


class RowGroups:
    """The rows that each adapter has.

    A tensor may have several entries for each row, one after the other, as it does for beams or for flattened
    tokens.
    """

    def __init__(self, names: Sequence[str]) -> None:
        groups = defaultdict(list)
        for row, name in enumerate(names):
            groups[name].append(row)
        self.count, self.names = len(names), tuple(groups)
        self.sizes = [len(rows) for rows in groups.values()]
        self._rows = [row for rows in groups.values() for row in rows]
        self._orders: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def _order(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The rows sorted by adapter, and the way back."""
        if device not in self._orders:
            order = torch.tensor(self._rows, device=device)
            self._orders[device] = order, order.argsort()
        return self._orders[device]

    def split(self, whole: Tensor) -> list[Tensor]:
        by_row = whole.unflatten(0, (self.count, -1))
        groups = self._order(whole.device)[0].split(self.sizes)
        return [by_row.index_select(0, rows).flatten(0, 1) for rows in groups]

    def can_join(self, parts: Sequence[Tensor]) -> bool:
        if not all(part.dim() for part in parts):
            return False
        each = len(parts[0]) // self.sizes[0]
        shapes = [(size * each, *parts[0].shape[1:]) for size in self.sizes]
        return [part.shape for part in parts] == shapes

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        by_row = torch.cat(tuple(parts)).unflatten(0, (self.count, -1))
        return by_row.index_select(0, self._order(by_row.device)[1]).flatten(0, 1)
