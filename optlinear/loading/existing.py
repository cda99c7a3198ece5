"""Freezing a model whose dense weights are in memory: one built by hand, or loaded outside `Init`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from optlinear.config import Settings
from optlinear.layers.frozen_host import from_first_rank
from optlinear.layers.host import plain_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.pending import peek_parameters, read_parameter
from optlinear.layers.sites import Site, find_sites, packed_tables
from optlinear.loading import postinit
from optlinear.loading.pipeline import Origin, Part, Rows, RowsOf, loading
from optlinear.selection.decision import Decision, decide
from optlinear.weight.devices import default_device
from optlinear.weight.digests import digest


class _InMemory(Origin):
    """Ranks end with rank 0's weights."""

    def __init__(self, model: nn.Module, device: torch.device, left_out: Mapping[str, str]) -> None:
        self.model, self.device, self.left_out = model, device, left_out

    def decide(self, settings: Settings) -> Decision:
        return decide(self.model, settings, keep_dense=self.left_out)

    @contextmanager
    def read(self, part: Part) -> Iterator[RowsOf]:
        yield lambda site: Rows.of(site, self.settled(read_parameter(site.module, site.parameter)))

    def settled(self, tensor: Tensor) -> Tensor:
        return from_first_rank(tensor, self.device)

    def finish(self, decision: Decision) -> None:
        for site in find_sites(self.model):
            stays_dense = site.name in decision.dense and site.name not in self.left_out
            if stays_dense and site.host is None and isinstance(site.module, OptimizedLinear):
                site.module.release(site.module.weight)
        frozen = decision.packed_keys | packed_tables(self.model).keys()
        for path, module in plain_modules(self.model).items():
            for name, parameter in peek_parameters(module).items():
                if f"{path}.{name}".lstrip(".") not in frozen and not parameter.is_meta:
                    parameter.data = self.settled(parameter.data).to(self.device)


@torch.no_grad()
def freeze_existing(model: nn.Module, settings: Settings, left_out: Mapping[str, str], purpose: str) -> None:
    """Load `model` from its own weights. `left_out` gives the reason for each site that is not touched."""
    sites = [site for site in find_sites(model) if site.host is None]
    real = [
        p for m in model.modules() if not isinstance(m, OptimizedLinear) for p in peek_parameters(m).values()
    ]
    on_meta = any(p.is_meta for p in real) or any(_is_on_meta(site) for site in sites[:1])
    device = torch.device("meta") if on_meta else settings.device or default_device()
    layers = f"{digest([(site.key, site.stored_shape) for site in sites]):x}"
    with loading(purpose, settings, device, not settings.local, layers=layers) as load:
        load.run(_InMemory(model, device, left_out))
        postinit.finish(model, load)
        if not waiting_layers(model) and not on_meta:
            model.to(device)


def waiting_layers(model: nn.Module) -> dict[str, OptimizedLinear]:
    modules = plain_modules(model).items()
    return {path: m for path, m in modules if isinstance(m, OptimizedLinear) and m.waiting is not None}


def _is_on_meta(site: Site) -> bool:
    untouched = getattr(site.module._parameters, "rng_state", None) is not None
    return not untouched and site.module._parameters[site.parameter].is_meta
