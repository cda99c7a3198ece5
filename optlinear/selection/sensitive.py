"""The modules that stay dense, each with its reason. They get an adapter only if a config names them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from optlinear.interop import architectures
from optlinear.interop.engines import own_class
from optlinear.interop.expert_forwards import expert_layout
from optlinear.layers.host import plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.overlays import Overlaid
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site
from optlinear.selection.direct_reads import direct_reader, reads
from optlinear.selection.names import ancestors, first_match
from optlinear.selection.structure import block_of, find_blocks, has_parts

SKIP_QUANTIZATION_MODULES = [
    "lm_head",
    "multi_modal_projector",
    "merger",
    "modality_projection",
    "router",
    "mlp.gate",
    "block_sparse_moe.gate",
    "mamba",
]
"""Modules that are never quantized, as whole parts of dotted names. `Init(skip_modules=...)` adds more."""

OUTPUT_EMBEDDING, TASK_HEAD = "output embedding", "task head"
IN_SKIP_MODULES, SPARED = "is in skip_modules", "in llm_int8_skip_modules"
BUILT_OUTSIDE, EMPTY = "built outside this Init", "empty"

ROUTER_NAME = re.compile(r"(.*_)?(gate|gating|wg)")
_PROJECTOR_NAME = re.compile(r"merger|projector|connector|(^|[._])heads?($|\.)")


class _Judge:
    def __init__(self, model: nn.Module, skip_modules: Iterable[str], trained: Iterable[str]) -> None:
        self.modules = plain_modules(model)
        self.skip_modules, self.trained = tuple(skip_modules), tuple(trained)
        self.blocks = find_blocks(model)
        self.users = Counter(id(p) for m in self.modules.values() for p in peek_parameters(m).values())
        self.models = {p: m for p, m in self.modules.items() if architectures.is_transformers_model(m)}
        self.heads = {id(architectures.output_embedding(m)) for m in self.models.values()}
        self.tied = {
            f"{path}.{key}" if path else key
            for path, m in self.models.items()
            for pair in architectures.tied_keys(m).items()
            for key in pair
        }
        self.fp32 = {name for m in self.models.values() for name in architectures.fp32_patterns(m)}

    def reason(self, site: Site) -> str | None:
        # Fused parameters of one module are held alike, so they are judged by the module's path.
        for patterns, why in (
            (self.skip_modules, IN_SKIP_MODULES),
            (self.trained, "is trained whole, in modules_to_save"),
            (SKIP_QUANTIZATION_MODULES, "is in SKIP_QUANTIZATION_MODULES"),
            (self.fp32, "is among the modules that the model keeps in fp32"),
        ):
            pattern = first_match(site.path, patterns)
            if pattern is not None:
                return f"{pattern} {why}"
        if id(site.module) in self.heads:
            return OUTPUT_EMBEDDING
        weight = peek_parameters(site.module).get(site.parameter)
        if site.key in self.tied or (weight is not None and self.users[id(weight)] > 1):
            return "tied weight"
        if 0 in site.stored_shape:
            return EMPTY
        return _own_expert_code(site) if site.is_experts else self._by_structure(site) or self._by_class(site)

    def _by_structure(self, site: Site) -> str | None:
        above = [self.modules[path] for path in ancestors(site.path)]
        if any(map(architectures.is_mamba_mixer, above)):
            return "part of a Mamba mixer"
        change = architectures.in_place_change(site.path, above)
        if change is not None:
            return change
        leaf = site.path.rpartition(".")[2]
        beside_experts = bool(above) and any("expert" in name for name in above[-1]._modules)
        if (
            "router" in site.path
            or (beside_experts and ROUTER_NAME.fullmatch(leaf))
            or any(map(architectures.is_router, (*above[1:], site.module)))
        ):
            return "router"
        if any(path in self.models for path in ancestors(site.path)):
            if block_of(site.path, self.blocks) is None or _PROJECTOR_NAME.search(site.path):
                return "head or projector, outside the repeated blocks"
        return None

    def _by_class(self, site: Site) -> str | None:
        if site.host is not None:
            return None
        if not is_plain_linear(site):
            return f"{type(site.module).__name__} is more than a linear map"
        # A packed Conv1D shows its weight as [out, in], which a reader would not expect.
        return direct_reader(site, self.modules, even_if_called=True) if site.transposed else None


def _own_expert_code(site: Site) -> str | None:
    """A subclass of the experts keeps its `forward`. One that uses the fused weights needs them dense."""
    layout, lineage = expert_layout(site.module), type(site.module).__mro__
    if layout is not None and any(
        reads(lineage[: lineage.index(layout.stock)], p) for p in layout.parameters
    ):
        return f"{type(site.module).__name__} computes with the experts' weights itself"
    return None


@torch.no_grad()
def is_plain_linear(site: Site) -> bool:
    """Whether the layer computes just `x @ W.T + b`, tried on a small copy.

    Only then can it have an adapter.
    """
    module = site.module
    cls = module.original_class if isinstance(module, Overlaid) else own_class(module)
    if set(peek_parameters(module)) - {"weight", "bias"}:
        return False
    if isinstance(module, OptimizedLinear) or cls.forward is nn.Linear.forward:
        return True
    values = torch.arange(64, dtype=torch.float32, device="cpu").sin() * 40
    weight, x = values[:24].view(4, 6), values[24:60].view(2, 3, 6)
    bias = None if module._parameters.get("bias") is None else values[60:]
    twin = object.__new__(cls)
    vars(twin).update(vars(module))
    twin._parameters = {"weight": weight.T if site.transposed else weight, "bias": bias}
    twin.training, twin.out_features, twin.in_features = False, 4, 6
    if site.transposed:
        architectures.set_conv1d_outputs(twin, 4)
    try:
        return not has_parts(module) and torch.allclose(
            cls.forward(twin, x), nn.functional.linear(x, weight, bias), rtol=1e-4, atol=1e-2
        )
    except Exception:
        # A layer that fails with only a weight and a bias is not a plain linear map.
        return False


def dense_obstacle(site: Site, modules: Mapping[str, nn.Module]) -> str | None:
    """Why a dense site cannot have an adapter even if it is named, or None."""
    if 0 in site.stored_shape:
        return EMPTY
    above = [modules[path] for path in ancestors(site.path)]
    return architectures.in_place_change(site.path, above)


def sensitive_sites(
    model: nn.Module, sites: Sequence[Site], skip_modules: Iterable[str] = (), trained: Iterable[str] = ()
) -> dict[str, str]:
    """The reason for each site, by name, that must stay dense."""
    judge = _Judge(model, skip_modules, trained)
    return {site.name: reason for site in sites if (reason := judge.reason(site)) is not None}
