"""The places in a model where a matrix can be frozen and adapted, whether or not it has been yet."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.interop.architectures import is_conv1d
from optlinear.interop.engines import full_shape, whole
from optlinear.interop.expert_forwards import expert_layout
from optlinear.layers.bare_parameters import enable_dropout
from optlinear.layers.experts import FusedExperts, adopt_experts
from optlinear.layers.frozen_host import FrozenHost, as_rows
from optlinear.layers.host import AdapterHost, plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.overlays import adapt_parameter
from optlinear.layers.packed_table import packed_table
from optlinear.layers.parameters import parameter_host
from optlinear.layers.pending import peek_parameters
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import Matrix
from optlinear.weight.sliced import SlicedWeight


@dataclass(frozen=True)
class Site:
    """A place that holds a weight matrix: a linear layer, or one fused parameter of an experts module.

    Other dense matrices count too, but only as targets for adapters.

    Attributes:
        path: The module's dotted name.
        stored_shape: As in a plain state dict: `[out, in]`, `[experts, out, in]`, or `transposed`.
        kind: Set for a matrix that can have an adapter but is never frozen.
    """

    path: str
    module: Any
    parameter: str
    stored_shape: tuple[int, ...]
    transposed: bool
    dtype: torch.dtype
    kind: Literal["embedding", "parameter"] | None = None

    @property
    def is_experts(self) -> bool:
        return len(self.stored_shape) == 3

    @property
    def is_parameter(self) -> bool:
        """Whether PEFT knows it by the parameter's name, and not by its module's."""
        return self.is_experts or self.kind == "parameter"

    @property
    def key(self) -> str:
        return f"{self.path}.{self.parameter}" if self.path else self.parameter

    @property
    def name(self) -> str:
        """What targets are matched against."""
        return self.key if self.is_parameter else self.path

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(experts, out, in)`, with one expert for a linear layer."""
        *stack, first, second = self.stored_shape
        return (stack or [1])[0], *((second, first) if self.transposed else (first, second))

    @property
    def matrix(self) -> tuple[int, int]:
        experts, out_features, in_features = self.shape
        return experts * out_features, in_features

    @property
    def host(self) -> FrozenHost | None:
        """The module that holds the frozen weight, or None if this site is dense."""
        if isinstance(self.module, FusedExperts):
            return self.module.projections._modules.get(self.parameter)
        return self.module if isinstance(self.module, FrozenHost) and self.module.base is not None else None

    @property
    def frozen_host(self) -> FrozenHost:
        """`host`, for a site that is known to be frozen."""
        host = self.host
        assert host is not None
        return host

    @property
    def base(self) -> FrozenWeight:
        """The packed weight of a frozen site."""
        base = self.frozen_host.base
        assert base is not None
        return base

    @property
    def adapter_host(self) -> AdapterHost | None:
        return parameter_host(self.module, self.parameter) if self.host is None else self.host

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        host = self.adapter_host
        return {} if host is None else cast(Mapping[str, Adapter], host.adapters)

    def without_values(self) -> torch.Tensor:
        return torch.empty(self.stored_shape, dtype=self.dtype, device="meta")

    def as_frozen(self) -> FrozenWeight:
        """`base`, or for a dense site its present values in that form."""
        if self.host is not None:
            return self.base
        dense = whole(peek_parameters(self.module)[self.parameter])
        return FrozenWeight.over(self.key, as_rows(dense, self.transposed))

    def attach(self, name: str, adapter: Adapter) -> None:
        host = self.host
        if host is None:
            adapt_parameter(self.module, self.parameter, name, adapter, self.transposed)
            if self.is_parameter:
                enable_dropout(self.module)
        else:
            adapter.keep_own_experts(self.base.share)
            host.adapters[name] = adapter.to(self.base.device).train(host.training)

    def install(self, base: FrozenWeight) -> None:
        """Replace the dense parameter with `base`."""
        if self.is_experts:
            host: FrozenHost = adopt_experts(self.module, self.parameter)
        else:
            host = OptimizedLinear.adopt(self.module)
        host.hold(base, self.stored_shape, self.transposed)


def _frozen_site(path: str, module: nn.Module, parameter: str, host: FrozenHost) -> Site:
    assert host.base is not None
    return Site(path, module, parameter, host.stored_shape, host.transposed, host.base.dtype)


def find_sites(model: nn.Module) -> list[Site]:
    sites = []
    names: tuple[str, ...]
    for path, module in plain_modules(model).items():
        if isinstance(module, FusedExperts):
            sites += [_frozen_site(path, module, name, host) for name, host in module.projections.items()]
        elif isinstance(module, OptimizedLinear) and module.base is not None:
            sites.append(_frozen_site(path, module, "weight", module))
        else:
            own = peek_parameters(module)
            if (isinstance(module, nn.Linear) or is_conv1d(module)) and "weight" in own:
                names, transposed = ("weight",), is_conv1d(module)
            elif layout := expert_layout(module):
                names, transposed = layout.parameters, layout.transposed
            else:
                continue
            sites += [
                Site(path, module, n, tuple(full_shape(own[n])), transposed, own[n].dtype) for n in names
            ]
    return sites


def packed_sites(model: nn.Module) -> list[Site]:
    return [site for site in find_sites(model) if site.host is not None]


def frozen_weights(model: nn.Module) -> list[FrozenWeight]:
    """The layers' weights, and then the slices of the packed tables. A shared one comes once."""
    modules = list(model.modules())
    tables = dict.fromkeys(table.weight for table in map(packed_table, modules) if table is not None)
    layers = dict.fromkeys(m.base for m in modules if isinstance(m, FrozenHost) and m.base is not None)
    return [*layers, *(weight for table in tables for _, weight in table.slices)]


def is_sharded(model: nn.Module) -> bool:
    """Whether other ranks hold a part of the model's base."""
    return any(weight.placement.shards > 1 for weight in frozen_weights(model))


def packed_tables(model: nn.Module) -> dict[str, SlicedWeight]:
    """By the key of each weight that it stands for. A tied table has several."""
    found = ((path, packed_table(module)) for path, module in plain_modules(model).items())
    return {f"{path}.weight".lstrip("."): table.weight for path, table in found if table is not None}


def quantized_formats(model: nn.Module) -> dict[str, str]:
    """The spec of each quantized weight, by key."""
    weights: dict[str, Matrix] = {
        **{site.key: site.base for site in packed_sites(model)},
        **packed_tables(model),
    }
    return {key: weight.format.spec for key, weight in weights.items() if not weight.format.is_dense}
