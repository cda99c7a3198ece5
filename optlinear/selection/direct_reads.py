"""Layers whose owner computes with `self.layer.weight`, where stock PEFT would leave an adapter out.

Here such a read includes the adapter, so the saved file would give another model there. No input is at hand
when adapters are made, so this looks for such names in the owners' `forward`.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from torch import nn

from optlinear.interop.architectures import also_reads
from optlinear.layers.sites import Site
from optlinear.selection.names import ancestors

_USE = re.compile(r"\bself\.([\w.]*\w)")
_METADATA = ("dtype", "device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta")


@cache
def _uses(classes: tuple[type, ...]) -> frozenset[str]:
    """Each `a.b` that stands as `self.a.b` in these classes' `forward`, or in a method that it uses."""
    found: set[str] = set()
    methods = ["forward"]
    for name in methods:
        for function in (vars(cls)[name] for cls in classes if inspect.isfunction(vars(cls).get(name))):
            with suppress(OSError):
                found.update(_USE.findall(inspect.getsource(function)))
        methods += [use for use in found if "." not in use and use not in methods]
    return frozenset(use for use in found if use.rpartition(".")[2] not in _METADATA)


def reads(classes: Iterable[type], tensor: str) -> bool:
    """Whether the `forward` of these classes uses the values of `self.<tensor>`."""
    return any(f"{use}.".startswith(f"{tensor}.") for use in _uses(tuple(classes)))


def is_called(site: Site, modules: Mapping[str, nn.Module]) -> bool:
    """Whether a module around this layer uses it as a whole, and not only its weight."""
    return any(name in _uses(type(owner).__mro__) for owner, name in _owners(site, modules))


def _owners(site: Site, modules: Mapping[str, nn.Module]) -> list[tuple[nn.Module, str]]:
    """The modules around a layer, each with its name for it."""
    return [(modules[path], site.path[len(path) :].lstrip(".")) for path in ancestors(site.path)]


def direct_reader(site: Site, modules: Mapping[str, nn.Module], even_if_called: bool = False) -> str | None:
    """A sentence that names the module which reads this layer's weight instead of calling it, or None."""
    may_be_read = even_if_called or not is_called(site, modules)
    for owner, name in _owners(site, modules):
        if also_reads(owner, name) or (may_be_read and reads(type(owner).__mro__, f"{name}.weight")):
            return f"{type(owner).__name__} reads its weight directly"
    return None
