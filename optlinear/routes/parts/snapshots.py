"""Noticing, in a few microseconds, any change to a module between two steps of `generate`."""

import copy

from torch import Tensor, nn

from optlinear.kernels.ops import PLAIN
from optlinear.layers.frozen_host import FrozenHost
from optlinear.routes.twins import CONTAINERS, HOOK_TABLES

# Of a module's own tables, only these can change what a call does.
_UNUSED_TABLES = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", *HOOK_TABLES}


class Snapshot:
    """The attributes of a module and of all inside it, and where its tensors are.

    A logits processor, a hook or a subclass may switch adapters between two steps.
    """

    def __init__(self, module: nn.Module) -> None:
        self._live: list[object] = []
        for inner in module.modules():
            own = vars(inner)
            self._live.append(own)
            self._live += [
                v for name, v in own.items() if isinstance(v, CONTAINERS) and name not in _UNUSED_TABLES
            ]
            if isinstance(inner, FrozenHost) and inner.base is not None:
                self._live.append(vars(inner.base))
        self._copies = list(map(copy.copy, self._live))
        self._tensors = [tensor for tensor in module.parameters() if type(tensor) in PLAIN]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        # While this memory is held, no other tensor can get the same address.
        self._held = [tensor.detach() for tensor in self._tensors]

    def is_current(self) -> bool:
        try:
            # Python takes two references to one object as equal without comparing them.
            return self._live == self._copies and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        except RuntimeError:
            # A tensor has been replaced, and was compared with the old one.
            return False
