"""`add_weighted_adapter`: a new LoRA from what the files of others would hold."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optlinear.adapters.lora import LoRA, LoRAConfig
from optlinear.adapters.method import Adapter
from optlinear.adapters.mirror import Mirror
from optlinear.adapters.stored import AdapterFiles, Slot
from optlinear.adapters.updates import LowRank
from optlinear.basics.checks import check_names, check_number
from optlinear.errors import ConfigError, NonFiniteError
from optlinear.interop.engines import whole
from optlinear.layers.frozen_host import draw_seed
from optlinear.layers.host import adapter_names, named_adapters
from optlinear.layers.merge import resolve_names
from optlinear.layers.sites import Site, is_sharded
from optlinear.log import warn
from optlinear.model import manage
from optlinear.model.refresh import refresh
from optlinear.patches.peft.combining import Combination, MatrixPair, side_by_side
from optlinear.patches.peft.weighted_rest import Shares, combined_rest
from optlinear.selection.candidates import find_candidates
from optlinear.weight import ranks


class _Source(NamedTuple):
    """One adapter on one layer. It is `mirrored` on a head that uses its tied embedding's LoRA."""

    name: str
    lora: LoRA
    weight: float
    mirrored: bool


def _sources(site: Site, shares: Shares) -> list[_Source]:
    found = []
    for name, weight in shares:
        if name not in site.adapters:
            continue
        adapter = site.adapters[name]
        lora = adapter.source if isinstance(adapter, Mirror) else adapter
        if not isinstance(lora, LoRA) or not lora.is_additive:
            raise ConfigError(
                f"add_weighted_adapter combines plain LoRA, as in PEFT, and {name!r} is "
                f"{type(lora).__name__}. To apply such adapters together, give their names to set_adapter."
            )
        found.append(_Source(name, lora, weight, lora is not adapter))
    return found


def _saved(site: Site, source: _Source) -> list[MatrixPair]:
    """Each expert's term as a file holds it, with the ranks that subtract a start."""
    lora, files = source.lora, AdapterFiles({}, {}, {})
    lora.save({Slot(site.name, site.shape, site.dtype, ""): lora}, files, whole)
    a, b = (files.tensors[f".lora_{factor}.weight"].float() for factor in "AB")
    if not (a.isfinite().all() and b.isfinite().all()):
        raise NonFiniteError(f"Adapter {source.name!r} has NaN or infinite values in {site.name}.")
    if source.mirrored:
        a, b = b.T, a.T
    each_a, each_b = a.unflatten(0, (lora.experts, -1)), b.unflatten(1, (-1, lora.experts))
    return list(map(MatrixPair, each_a, each_b.unbind(2)))


def _repair(sources: Sequence[_Source]) -> MatrixPair | None:
    """What a LoftQ or residual start adds to mend the quantized base. A file leaves that out."""
    repairs = (source.lora.repair() for source in sources if not source.mirrored)
    repair = next((found for found in repairs if isinstance(found, LowRank)), None)
    return None if repair is None else MatrixPair(repair.factors[0][1], repair.factors[0][0])


class _Combiner:
    """Makes the new adapter's layers, and changes nothing on the model."""

    def __init__(self, sources: dict[Site, list[_Source]], how: Combination) -> None:
        self.sources, self.how = sources, how
        self.repairs = {site: _repair(own) for site, own in sources.items()}
        self.repairs_base = any(repair is not None for repair in self.repairs.values())
        self.largest_rank = 0
        for site, own in sources.items():
            self._check(site, own)

    def _check(self, site: Site, sources: list[_Source]) -> None:
        if self.repairs_base and site.is_experts:
            raise ConfigError(
                f"An adapter on {site.name} cannot be combined with one that has a LoftQ or residual start, "
                "since no file could hold the result. Give both names to set_adapter."
            )
        saved_ranks = {source.name: source.lora.saved_rank for source in sources}
        self.largest_rank = max(self.largest_rank, *saved_ranks.values())
        if self.how.needs_equal_ranks and len(set(saved_ranks.values())) > 1:
            raise ConfigError(
                f"combination_type={self.how.kind!r} needs equal ranks, but in {site.name} the saved ranks "
                f"are {saved_ranks}. Use 'cat', or a type with 'svd'."
            )

    def layers(self, config: LoRAConfig) -> dict[Site, Adapter]:
        made: dict[Site, Adapter] = {}
        # Tied tables that share their sources also share the result.
        shared: dict[tuple[int, ...], LoRA] = {}
        for site in sorted(self.sources, key=lambda site: any(s.mirrored for s in self.sources[site])):
            sources = self.sources[site]
            key = tuple(id(source.lora) for source in sources)
            if key in shared:
                made[site] = Mirror(shared[key]) if sources[0].mirrored else shared[key]
            else:
                made[site] = shared[key] = self._layer(site, config)
        return made

    def _layer(self, site: Site, config: LoRAConfig) -> LoRA:
        sources = self.sources[site]
        scales, weights = [s.lora.scale for s in sources], [s.weight for s in sources]
        by_expert = zip(*(_saved(site, source) for source in sources), strict=True)
        kept = self.how.svd_rank or self.largest_rank
        terms = [self.how.of(own, scales, weights, kept) for own in by_expert]
        start = None
        if self.repairs_base:
            terms[0], start = _with_repair(terms[0], self.repairs[site])
        rank = len(terms[0].a)
        a = torch.cat([term.a for term in terms])
        b = torch.stack([term.b for term in terms], dim=2).flatten(1)
        own = dataclasses.replace(config, lora_r=rank, lora_alpha=rank)
        lora = LoRA(own, site.name, a.contiguous(), b.contiguous(), len(terms))
        lora.start = start
        return lora


def _with_repair(term: MatrixPair, repair: MatrixPair | None) -> tuple[MatrixPair, tuple[Tensor, Tensor]]:
    """The term with the repair added once, and the start that a save subtracts to leave the term alone."""
    nothing = MatrixPair(torch.zeros_like(term.a), torch.zeros_like(term.b))
    more = [] if repair is None else [MatrixPair(repair.a.to(term.a), repair.b.to(term.b))]
    start = side_by_side([nothing, *more])
    return side_by_side([term, *more]), (start.a.cpu(), start.b.cpu())


def _shares(model: nn.Module, adapters: Sequence[str], weights: Sequence[float]) -> Shares:
    names = check_names("adapters", adapters)
    resolve_names(model, names)
    weights = weights.tolist() if isinstance(weights, Tensor) else list(weights)
    if not names or len(weights) != len(names):
        raise ConfigError(
            f"add_weighted_adapter needs at least one adapter and a weight for each, but got {list(names)} "
            f"and {weights}."
        )
    for weight in weights:
        check_number("weights", weight)
    return list(zip(names, map(float, weights), strict=True))


@torch.no_grad()
def add_combined(
    model: nn.Module, adapters: Sequence[str], weights: Sequence[float], name: str, how: Combination
) -> None:
    """Add the frozen adapter `name`. On a sharded base every rank must call this."""
    model = manage.ready_for(model, name)
    if name in adapter_names(model):
        raise ConfigError(f"There is an adapter {name!r} already. Delete it first, or choose another name.")
    manage.require_no_engine(model, "combine adapters")
    shares = _shares(model, adapters, weights)
    if len(shares) == 1:
        if (how.svd_rank, how.svd_clamp, how.density) != (None, None, None):
            warn("As in PEFT, add_weighted_adapter only scales a lone adapter. It is neither pruned nor cut.")
        how = Combination("linear")
    how.check_density()
    sources = {site: own for site in find_candidates(model) if (own := _sources(site, shares))}
    combiner = _Combiner(sources, how)
    rest = combined_rest(model, shares, list(sources))
    first = next(lora for _, _, own, lora in named_adapters(model, LoRA) if own == shares[0][0])
    with ranks.alone(not is_sharded(model)):
        seed = ranks.exchange("add_weighted_adapter", draw_seed())[0]
    with torch.random.fork_rng(devices=[]), torch.autocast(first.lora_A.device.type, enabled=False):
        torch.default_generator.manual_seed(seed)
        layers = combiner.layers(LoRAConfig(lora_dropout=first.config.lora_dropout))
    for site, layer in layers.items():
        site.attach(name, layer.requires_grad_(False))
    rest.attach(name)
    refresh(model)
