"""The modules of a model that may be fused parts, by their structure. Trials then show which are."""

from torch import nn

from optlinear.interop.attention import attends
from optlinear.interop.own_code import home_of
from optlinear.layers.host import plain_modules
from optlinear.routes.parts.layers import layers_of
from optlinear.routes.parts.owners import code_of
from optlinear.routes.token_parts import is_norm
from optlinear.selection.structure import find_blocks


def _is_torchs(module: nn.Module) -> bool:
    """torch's norms are one kernel already, and its containers have no code to keep."""
    return home_of(type(module).forward).startswith("torch.")


def norms_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in plain_modules(model).values() if is_norm(module) and not _is_torchs(module)]


def owners_in(model: nn.Module) -> list[nn.Module]:
    """The attention modules in its blocks, and whatever else in them has two or more frozen layers."""
    inner = (m for block in find_blocks(model).values() for m in block.modules() if m is not block)
    found = (m for m in inner if not _is_torchs(m) and len(layers_of(m)) > (0 if attends(m) else 1))
    return list(dict.fromkeys(found))


def mlps_in(model: nn.Module) -> list[nn.Module]:
    return [owner for owner in owners_in(model) if not attends(owner)]


def attentions_in(model: nn.Module) -> list[nn.Module]:
    return [owner for owner in owners_in(model) if attends(owner)]


def rotating_in(model: nn.Module) -> list[nn.Module]:
    return [owner for owner in owners_in(model) if code_of(owner).rotaries]


def layers_in(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(layer for owner in owners_in(model) for layer in layers_of(owner).values()))
