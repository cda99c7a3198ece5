"""Column orders: which group each column belongs to, where a group's columns are not side by side."""

import hashlib
import os
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from optlinear.errors import ConfigError

_alive: WeakValueDictionary[str, "ColumnOrders"] = WeakValueDictionary()
_registering = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registering.acquire, after_in_parent=_registering.release, after_in_child=_registering.release
    )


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
        # A copy: kernels hold its address, and the caller's memory may be reused or moved.
        table = table.to("cpu", copy=True, memory_format=torch.contiguous_format)
        name = f"{len(table)}x{hashlib.blake2b(table.numpy().data, digest_size=12).hexdigest()}"
        orders = super().__new__(cls)
        orders.table, orders.name, orders.groups, orders.kept = table, name, int(table.max()) + 1, {}
        with _registering:
            return _alive.setdefault(name, orders)

    @staticmethod
    def named(name: str) -> "ColumnOrders":
        return _alive[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # torch.multiprocessing moves a tensor that it sends to shared memory, and frees the old address.
        return ColumnOrders, (self.table.clone(),)

    def __repr__(self) -> str:
        return f"ColumnOrders({self.name})"

    def on(self, device: torch.device) -> Tensor:
        """The table, copied to `device` once."""
        if device not in self.kept:
            # Never replaced: another thread may have launched a kernel on the first copy.
            self.kept.setdefault(device, self.table.to(device))
        return self.kept[device]
