"""Which layers get an adapter."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from optlinear.adapters.method import method_for
from optlinear.config import LLAMA_TARGETS, AdapterConfig
from optlinear.errors import ConfigError
from optlinear.interop.peft_targets import matched_modules, matched_parameters
from optlinear.layers.host import plain_modules
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import tied_to_embedding
from optlinear.log import logger
from optlinear.peft_options import ALL_LINEAR
from optlinear.selection.candidates import find_candidates
from optlinear.selection.direct_reads import direct_reader, is_called
from optlinear.selection.expert_names import halves, names_for
from optlinear.selection.like_peft import peft_fields, select_like_peft
from optlinear.selection.names import ends_with, has_segments, last_segment, near_names, spells_out
from optlinear.selection.regions import Regions
from optlinear.selection.sensitive import BUILT_OUTSIDE, EMPTY, IN_SKIP_MODULES, SPARED, dense_obstacle

_TRAINED_WHOLE = "trained whole"
# A target with one of these obstacles goes without an adapter, and yet nothing in it is left untrained.
_HARMLESS = (_TRAINED_WHOLE, EMPTY)


@dataclass
class Choice:
    """The sites to adapt, and the reason for each frozen target that must go without.

    Attributes:
        config: The one to make the adapters from. PEFT gives fused experts a higher rank.
    """

    targets: list[Site]
    unadapted: dict[str, str]
    config: AdapterConfig


def _matches(name: str, entry: str, is_regex: bool) -> bool:
    return bool(re.fullmatch(entry, name)) if is_regex else has_segments(name, entry)


class _Chooser:
    def __init__(
        self, model: nn.Module, sites: Sequence[Site], dense: Mapping[str, str], copied: Collection[str]
    ) -> None:
        self.modules, self.copied, self.unadapted = plain_modules(model), copied, dict[str, str]()
        self.frozen = {site.key for site in sites if site.name not in dense}
        self.reasons = {site.key: dense[site.name] for site in sites if site.name in dense}
        known = {site.key for site in sites}
        everything = find_candidates(model)
        self.candidates = [site for site in everything if site.key in known or site.host is None]
        self.with_matrices = {site.path for site in everything}

    def obstacle(self, site: Site) -> str | None:
        is_dense = site.key not in self.frozen
        if is_dense and site.path in self.copied:
            return _TRAINED_WHOLE
        if is_dense and (site.kind is not None or site.is_experts):
            return dense_obstacle(site, self.modules)
        # Our adapter would take effect in such a read, but PEFT would ignore it when it loads the saved file.
        why = direct_reader(site, self.modules, even_if_called=is_dense)
        if why is not None:
            self.unadapted[site.name] = why
        return why or (dense_obstacle(site, self.modules) if is_dense else None)

    def is_ordinary(self, site: Site) -> bool:
        return site.key in self.frozen or self.reasons.get(site.key) == SPARED

    def is_left_alone(self, site: Site) -> bool:
        return self.reasons.get(site.key, "").endswith((IN_SKIP_MODULES, BUILT_OUTSIDE))

    def usable(self, field: str, entry: object, matched: Sequence[Site], by_kind: bool) -> list[Site]:
        """Leave out what cannot have an adapter. What was named stays in, for `require_trained` to refuse."""
        obstacles = {site.name: self.obstacle(site) for site in matched}
        usable = [site for site in matched if obstacles[site.name] is None]
        if not usable:
            reasons = "; ".join(
                f"{name} ({why})" for why, name in {w: n for n, w in obstacles.items()}.items()
            )
            raise ConfigError(
                f"{field} {entry!r} matches only layers that cannot have an adapter: {reasons}."
            )
        return usable if by_kind else [site for site in matched if obstacles[site.name] not in _HARMLESS]

    def require_trained(self, targets: Sequence[Site]) -> None:
        for site in targets:
            why = self.obstacle(site)
            if why not in (None, *_HARMLESS):
                ending = ".".join(site.name.split(".")[-2:])
                raise ConfigError(
                    f"The targets name {site.name}, which cannot have an adapter: {why}. Leave it out, as "
                    f"with exclude_modules=[{ending!r}], or train it whole in modules_to_save."
                )

    def every_projection(self) -> list[Site]:
        linear = [site for site in self.candidates if site.kind is None and not site.is_experts]
        ordinary = list(filter(self.is_ordinary, linear))
        if not ordinary:
            leaves = {site.path.rpartition(".")[2]: self.reasons.get(site.key) for site in linear}
            raise ConfigError(
                "target_mods=None selects no layer, because all stay dense: "
                + "; ".join(f"{leaf} ({why})" for leaf, why in leaves.items())
                + ". Name those to adapt in target_mods."
            )
        return self.usable("target_mods", None, ordinary, by_kind=True)

    def matching(self, wanted: Sequence[str] | str) -> dict[str, list[Site]]:
        """The candidates that each entry of a list matches, or that the one regex does."""
        entries, is_regex = ([wanted], True) if isinstance(wanted, str) else (wanted, False)

        def is_named(name: str) -> bool:
            return any(_matches(name, entry, is_regex) for entry in entries)

        names = [(site, names_for(site, is_named)) for site in self.candidates]
        return {
            entry: [site for site, own in names if any(_matches(name, entry, is_regex) for name in own)]
            for entry in entries
        }

    def by_own_names(self, field: str, wanted: Sequence[str] | str, lenient: bool) -> list[Site]:
        """With `lenient`, an entry may name what the model lacks."""
        chosen: list[Site] = []
        groups = self.matching(wanted)
        for entry, matched in groups.items():
            meant = self._meant(entry, matched)
            if meant:
                chosen += self.usable(field, entry, meant, by_kind=False)
            elif not lenient or not any(groups.values()):
                near = near_names(entry, (site.name for site in self.candidates))
                raise ConfigError(f"{field} {entry!r} matches no linear layer. {near}")
            self._refuse_other_modules(field, entry, isinstance(wanted, str), meant)
        return chosen

    def _meant(self, entry: str, matched: Sequence[Site]) -> list[Site]:
        """The frozen layers, and the dense ones whose own name is in the entry. So "mlp" means no router.

        If no frozen layer matches, the entry can only mean the dense ones.
        """
        layers = [site for site in matched if site.kind != "parameter"]
        if not any(map(self.is_ordinary, matched)):
            return layers or [site for site in matched if not site.is_experts]
        named = {site.key for site in layers if spells_out(entry, site.name) and not self.is_left_alone(site)}
        return [site for site in matched if self.is_ordinary(site) or site.key in named]

    def _refuse_other_modules(self, field: str, entry: str, is_regex: bool, meant: Sequence[Site]) -> None:
        """Refuse a name in the entry that stands only for modules such as norms or convolutions."""
        served = {segment for site in meant for segment in site.name.split(".")}
        for path, module in self.modules.items():
            is_named = _matches(path, entry, is_regex) and spells_out(entry, path)
            is_served = last_segment(path) in served or path in self.with_matrices or path in self.copied
            if is_named and not is_served and peek_parameters(module):
                raise ConfigError(
                    f"{field} {entry!r} names {path}, a {type(module).__name__}, which cannot have an "
                    "adapter. Leave it out, or train it whole in modules_to_save."
                )

    def without_skipped(self, sites: Sequence[Site], config: AdapterConfig) -> list[Site]:
        """Remove what `skip_modules` names from PEFT's selection, unless a target matches nothing else."""
        skipped = {site.key for site in sites if self.reasons.get(site.key, "").endswith(IN_SKIP_MODULES)}
        names = () if isinstance(config.target_modules, str) else config.target_modules or ()
        for name in (*names, *config.target_parameters):
            keys = {s.key for s in sites if any(ends_with(own, name) for own in (s.name, *halves(s)))}
            if keys <= skipped:
                skipped -= keys
        return [site for site in sites if site.key not in skipped] or list(sites)


def choose_targets(
    model: nn.Module,
    sites: Sequence[Site],
    dense: Mapping[str, str],
    config: AdapterConfig,
    copied: Collection[str],
) -> Choice:
    """Choose among `sites`, of which some stay `dense`, and the model's other matrices.

    Args:
        copied: The modules that the adapter trains whole.

    Raises:
        ConfigError: The targets select nothing, or name a layer that would not be trained.
    """
    chooser = _Chooser(model, sites, dense, copied)
    if config.selects_as_peft and (found := select_like_peft(model, chooser.candidates, config)) is not None:
        chosen, config = found
        chosen = chooser.without_skipped(chosen, config)
        chosen = chooser.usable("target_modules", config.target_modules, chosen, config.targets_by_kind)
    else:
        chosen = _narrowed(_by_own_rules(chooser, config), config)
    keys = {site.key for site in _with_ties(model, chosen, chooser.candidates, config)}
    targets = Regions.of(config).filter([site for site in chooser.candidates if site.key in keys], sites)
    chooser.require_trained(targets)
    _check_method(targets, config)
    _check_tables_run(model, targets, config)
    return Choice(targets, chooser.unadapted, config)


def _by_own_rules(chooser: _Chooser, config: AdapterConfig) -> list[Site]:
    if config.selects_as_peft:
        return _in_place_of_peft(chooser, config)
    wanted = config.target_mods
    if wanted is None:
        return chooser.every_projection()
    if set(wanted) != LLAMA_TARGETS:
        return chooser.by_own_names("target_mods", wanted, lenient=False)
    # These stand for every projection, whatever the model calls them. They name the experts' too.
    named = [site for matched in chooser.matching(wanted).values() for site in matched]
    return chooser.every_projection() + [s for s in named if s.is_experts and not chooser.is_left_alone(s)]


def _in_place_of_peft(chooser: _Chooser, config: AdapterConfig) -> list[Site]:
    """PEFT could not adapt these targets, so they are read as `target_mods`."""
    wanted, chosen = config.target_modules, []
    if config.target_parameters:
        keys = matched_parameters(config.target_parameters, (site.key for site in chooser.candidates))
        chosen = [site for site in chooser.candidates if site.key in keys]
    if wanted == ALL_LINEAR or (config.targets_by_kind and not chosen):
        return chosen + chooser.every_projection()
    if wanted and not config.targets_by_kind:
        chosen += chooser.by_own_names("target_modules", wanted, lenient=True)
        logger.info("PEFT could not adapt target_modules=%r here, so they are read as target_mods.", wanted)
    return chosen


def _narrowed(sites: list[Site], config: AdapterConfig) -> list[Site]:
    if not config.exclude_modules and not config.layers_to_transform:
        return sites
    leaves = list({site.name.rpartition(".")[2] for site in sites})
    kept = matched_modules(peft_fields(config) | {"target_modules": leaves}, (site.name for site in sites))
    if not kept:
        raise ConfigError(
            f"exclude_modules={config.exclude_modules!r} and layers_to_transform="
            f"{config.layers_to_transform!r} leave none of the targets, such as {sites[0].name}."
        )
    return [site for site in sites if site.name in kept]


def _with_ties(
    model: nn.Module, chosen: list[Site], candidates: Sequence[Site], config: AdapterConfig
) -> list[Site]:
    """With `ensure_weight_tying`, the embedding stands for all that is tied to it."""
    if not config.ensure_weight_tying:
        return chosen
    tied = tied_to_embedding(model)
    tables = [site for site in candidates if site.module in tied]
    if not any(site.module in tied for site in chosen):
        return chosen
    if not method_for(config).is_additive:
        raise ConfigError(
            f"ensure_weight_tying cannot share {method_for(config).__name__} between the embedding and the "
            "head. Use plain LoRA, or put both in modules_to_save and not in the targets."
        )
    return [site for site in chosen if site.module not in tied] + [s for s in tables if s.module is tied[0]]


def _check_method(targets: Sequence[Site], config: AdapterConfig) -> None:
    method = method_for(config)
    for site in targets:
        if site.is_parameter and (obstacle := config.experts_obstacle()) is not None:
            raise ConfigError(
                f"The targets select the {'fused experts' if site.is_experts else 'bare parameter'} "
                f"{site.name}, which PEFT's format cannot store with {obstacle}. Use plain LoRA, or name "
                "only other layers. With no targets, optlinear's own configs select all other projections."
            )
        if site.kind == "embedding" and not method.adapts_embeddings:
            raise ConfigError(
                f"{method.__name__} cannot adapt the embedding {site.name}. Leave it out of the targets, or "
                "put it in modules_to_save."
            )


def _check_tables_run(model: nn.Module, targets: Sequence[Site], config: AdapterConfig) -> None:
    """An encoder-decoder model may keep its table in a module that it never calls, as BART does."""
    tables = [module for module in tied_to_embedding(model) if isinstance(module, nn.Embedding)]
    if config.ensure_weight_tying or len(tables) < 2:
        return
    for site in targets:
        if site.module is tables[0] and not is_called(site, plain_modules(model)):
            raise ConfigError(
                f"The targets name {site.name}, which only holds the table for other embeddings, so an "
                "adapter there would never train. Name those embeddings, or set ensure_weight_tying=True."
            )
