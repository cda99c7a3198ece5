"""Everything in a model that can have an adapter: its sites, and its other dense matrices."""

import dataclasses

from torch import nn

from optlinear.interop.architectures import is_conv1d, is_transformers_model, output_embedding
from optlinear.interop.engines import full_shape
from optlinear.interop.expert_forwards import peft_sees_transposed
from optlinear.interop.peft_targets import Outline
from optlinear.layers.experts import FusedExperts
from optlinear.layers.host import plain_modules
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site, find_sites
from optlinear.selection.sensitive import is_plain_linear

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _other_matrices(path: str, module: nn.Module) -> list[Site]:
    own = {n: p for n, p in peek_parameters(module).items() if p.is_floating_point()}
    if isinstance(module, nn.Embedding) and "weight" in own:
        table = own["weight"]
        return [Site(path, module, "weight", tuple(full_shape(table)), True, table.dtype, "embedding")]
    shapes = {name: tuple(full_shape(p)) for name, p in own.items() if not isinstance(module, CONVOLUTIONS)}
    return [
        Site(
            path,
            module,
            name,
            shape,
            len(shape) == 3 and peft_sees_transposed(module),
            own[name].dtype,
            "parameter",
        )
        for name, shape in shapes.items()
        if path and len(shape) in (2, 3)
    ]


def find_candidates(model: nn.Module) -> list[Site]:
    """In the model's order. A layer that is more than a linear map can only have its weight adapted."""
    sites: dict[str, list[Site]] = {}
    for site in find_sites(model):
        is_bare = site.host is None and not site.is_experts and not is_plain_linear(site)
        sites.setdefault(site.path, []).append(
            dataclasses.replace(site, kind="parameter") if is_bare else site
        )
    modules = plain_modules(model).items()
    return [site for path, module in modules for site in sites.get(path) or _other_matrices(path, module)]


def adapted_sites(model: nn.Module, name: str | None = None) -> list[Site]:
    """Those that have the adapter `name`, or by default any."""
    return [s for s in find_candidates(model) if (s.adapters if name is None else name in s.adapters)]


def outline(model: nn.Module) -> dict[str, Outline]:
    """The plain model's modules and parameters, whatever has been packed since."""
    modules = plain_modules(model)
    ours = {id(m) for e in modules.values() if isinstance(e, FusedExperts) for m in e.projections.modules()}
    head = output_embedding(model) if is_transformers_model(model) else None
    weights: dict[str, list[str]] = {}
    for site in find_sites(model):
        weights.setdefault(site.path, []).append(site.parameter)
    return {
        path: Outline(
            (isinstance(module, nn.Linear) or is_conv1d(module)) and module is not head,
            list(dict.fromkeys([*weights.get(path, ()), *peek_parameters(module)])),
        )
        for path, module in modules.items()
        if id(module) not in ours
    }
