"""Dropout for the adapters on a router, or on experts that stay dense.

Such a module multiplies by its parameter itself, so the adapter never sees an input. It drops inputs in the
weight that the module reads. Any other reader, such as a merge, must get the weight without dropout.
"""

from typing import Any

from optlinear.adapters.method import Adapter
from optlinear.layers.host import extended_class
from optlinear.layers.overlays import Overlaid


class _Owner(Overlaid):
    """Tells its parameters' adapters when it runs. Hooks could not: tiles and Ctrl-C both pass them by."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        active = [adapter for host in self.added_children().values() for adapter in host.active_adapters()]
        dropping = [one for one in active if isinstance(one, Adapter) and one.training and one.dropout]
        try:
            for adapter in dropping:
                adapter.in_owners_call = True
            return super().forward(*args, **kwargs)
        finally:
            for adapter in dropping:
                adapter.in_owners_call = False


def enable_dropout(module: Any) -> None:
    """For a module that has just been given an adapter on a bare parameter."""
    if isinstance(module, Overlaid):
        plain, inserted = module.original_class, module.inserted_mixin
        module.__class__ = extended_class(_Owner, plain, inserted)
