"""Noticing, in a few microseconds, any change to a module between two steps of `generate`."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from optlinear.kernels.ops import PLAIN
from optlinear.layers.frozen_host import FrozenHost
from optlinear.routes.twins import CONTAINERS, HOOK_TABLES

# Of a module's own tables, only these can change what a call does.
_UNUSED_TABLES = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", *HOOK_TABLES}


def _copy_of(table: Any) -> Any:
    # ZeRO-3's table of parameters cannot copy itself, and gathers one that is looked up.
    is_custom = isinstance(table, dict) and type(table) not in (dict, OrderedDict)
    return dict(dict.items(table)) if is_custom else table.copy()


class Snapshot:
    """The attributes of a module and of all inside it, and where its tensors are.

    A logits processor, a hook or a subclass may switch adapters between two steps.
    """

    def __init__(self, module: nn.Module) -> None:
        tables: list[Any] = []
        tensors: list[Any] = []
        for inner in module.modules():
            own = vars(inner)
            tables.append(own)
            tables += [own[name] for name in own.keys() - _UNUSED_TABLES if isinstance(own[name], CONTAINERS)]
            if hasattr(own.get("config"), "__dict__"):
                tables.append(vars(own["config"]))
            if isinstance(inner, FrozenHost) and inner.base is not None:
                tables.append(vars(inner.base))
            tensors += [tensor for tensor in inner._parameters.values() if type(tensor) in PLAIN]
        self._empty = [table for table in tables if not table]
        self._live = [table for table in tables if table]
        self._copies = list(map(_copy_of, self._live))
        self.tensors, self._addresses = tensors, list(map(Tensor.data_ptr, tensors))
        # While this memory is held, no other tensor can get the same address.
        self._held = list(map(Tensor.detach, tensors))

    def is_current(self) -> bool:
        if any(self._empty) or list(map(Tensor.data_ptr, self.tensors)) != self._addresses:
            return False
        try:
            # Python takes two references to one object as equal without comparing them.
            return self._live == self._copies
        except RuntimeError:
            # A tensor has been replaced, and was compared with the old one.
            return False
