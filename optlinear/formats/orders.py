"""Column orders: which group each column belongs to, where a group's columns are not side by side."""

import hashlib
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from optlinear.errors import ConfigError

_alive: WeakValueDictionary[str, "ColumnOrders"] = WeakValueDictionary()


class ColumnOrders:
    """A table of column orders, from which each row of a weight names one. GPTQ's act-order needs this.

    Equal tables are one object, so weights share its memory, and a traced operation can find it by name.

    Attributes:
        table: int16 `[orders, width]` on the CPU, with the group of each column. It must not be written to.
        groups: One more than the highest group in it.
        kept: What backends have derived from it, which is freed with it.
    """

    table: Tensor
    name: str
    groups: int
    kept: dict[Any, Any]

    def __new__(cls, table: Tensor) -> "ColumnOrders":
        if table.dtype != torch.int16 or table.dim() != 2 or not table.numel() or table.min() < 0:
            raise ConfigError(
                f"The column orders are {table.dtype} {list(table.shape)}, but must be a torch.int16 matrix "
                "that gives each column's group, from 0."
            )
        table = table.cpu().contiguous()
        name = f"{len(table)}x{hashlib.blake2b(table.numpy().data, digest_size=12).hexdigest()}"
        if (orders := _alive.get(name)) is None:
            orders = _alive[name] = super().__new__(cls)
            orders.table, orders.name, orders.groups, orders.kept = table, name, int(table.max()) + 1, {}
        return orders

    @staticmethod
    def named(name: str) -> "ColumnOrders":
        return _alive[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnOrders, (self.table,)

    def __repr__(self) -> str:
        return f"ColumnOrders({self.name})"

    def on(self, device: torch.device) -> Tensor:
        """The table, copied to `device` once."""
        if device not in self.kept:
            self.kept[device] = self.table.to(device)
        return self.kept[device]
