"""Which layers get an adapter."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from optlinear.adapters.method import method_for
from optlinear.config import AdapterConfig
from optlinear.errors import ConfigError
from optlinear.integrations.internals.peft_targets import matched_modules
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import tied_to_embedding
from optlinear.log import logger, warn
from optlinear.peft_options import ALL_LINEAR, PEFT_DEFAULT
from optlinear.selection.candidates import find_candidates
from optlinear.selection.direct_reads import direct_reader
from optlinear.selection.like_peft import peft_fields, select_like_peft
from optlinear.selection.names import ends_with, has_segments
from optlinear.selection.regions import Regions
from optlinear.selection.sensitive import IN_SKIP_MODULES, SPARED, dense_obstacle


@dataclass
class Choice:
    """The sites to adapt, and the reason for each frozen target that must go without.

    Attributes:
        config: The one to make the adapters from. PEFT gives fused experts a higher rank.
    """

    targets: list[Site]
    unadapted: dict[str, str]
    config: AdapterConfig


def _near(wanted: str, names: Iterable[str]) -> str:
    tails = sorted({".".join(name.split(".")[-1 - wanted.count(".") :]) for name in names})
    close = difflib.get_close_matches(wanted, tails, n=5, cutoff=0.5)
    return f"Near names: {', '.join(close)}." if close else f"The model has: {', '.join(tails[:20])}."


def check_module_names(model: nn.Module, field: str, patterns: Iterable[str]) -> None:
    names = [name for name, _ in model.named_modules()]
    for pattern in patterns:
        if not any(has_segments(name, pattern) for name in names):
            raise ConfigError(f"{field} names {pattern!r}, which matches no module. {_near(pattern, names)}")


class _Chooser:
    def __init__(
        self, model: nn.Module, sites: Sequence[Site], dense: Mapping[str, str], copied: Collection[str]
    ) -> None:
        self.modules, self.copied, self.unadapted = plain_modules(model), copied, dict[str, str]()
        self.frozen = {site.key for site in sites if site.name not in dense}
        self.reasons = {site.key: dense[site.name] for site in sites if site.name in dense}
        known = {site.key for site in sites}
        self.candidates = [site for site in find_candidates(model) if site.key in known or site.host is None]

    def obstacle(self, site: Site) -> str | None:
        is_dense = site.key not in self.frozen
        if is_dense and site.path in self.copied:
            return "trained whole"
        if is_dense and (site.kind is not None or site.is_experts):
            return dense_obstacle(site, self.modules)
        # Our adapter would take effect in such a read, but PEFT would ignore it when it loads the saved file.
        if (why := direct_reader(site, self.modules, even_if_called=is_dense)) is not None:
            self.unadapted[site.name] = why
        return why or (dense_obstacle(site, self.modules) if is_dense else None)

    def is_ordinary(self, site: Site) -> bool:
        return site.key in self.frozen or self.reasons.get(site.key) == SPARED

    def usable(self, field: str, entry: object, matched: Sequence[Site]) -> list[Site]:
        obstacles = {site.name: self.obstacle(site) for site in matched}
        if not (usable := [site for site in matched if obstacles[site.name] is None]):
            reasons = "; ".join(
                f"{name} ({why})" for why, name in {w: n for n, w in obstacles.items()}.items()
            )
            raise ConfigError(
                f"{field} {entry!r} matches only layers that cannot have an adapter: {reasons}."
            )
        return usable

    def every_projection(self) -> list[Site]:
        linear = [site for site in self.candidates if site.kind is None and not site.is_experts]
        if not (ordinary := list(filter(self.is_ordinary, linear))):
            leaves = {site.path.rpartition(".")[2]: self.reasons.get(site.key) for site in linear}
            raise ConfigError(
                "target_mods=None selects no layer, because all stay dense: "
                + "; ".join(f"{leaf} ({why})" for leaf, why in leaves.items())
                + ". Name those to adapt in target_mods."
            )
        return self.usable("target_mods", None, ordinary)

    def by_own_names(self, field: str, wanted: Sequence[str] | str, lenient: bool) -> list[Site]:
        """An entry selects the frozen layers that it matches, or if there is none, the dense ones."""
        chosen: list[Site] = []
        entries = [wanted] if isinstance(wanted, str) else wanted
        matches = (lambda name, regex: re.fullmatch(regex, name)) if isinstance(wanted, str) else has_segments
        groups = {entry: [s for s in self.candidates if matches(s.name, entry)] for entry in entries}
        for entry, matched in groups.items():
            layers = [site for site in matched if site.kind != "parameter"]
            bare = [site for site in matched if not site.is_experts]
            if matched := list(filter(self.is_ordinary, matched)) or layers or bare:
                chosen += self.usable(field, entry, matched)
            elif not lenient or not any(groups.values()):
                near = _near(entry, (site.name for site in self.candidates))
                raise ConfigError(f"{field} {entry!r} matches no linear layer. {near}")
        return chosen

    def without_skipped(self, sites: Sequence[Site], config: AdapterConfig) -> list[Site]:
        """Remove what `skip_modules` names from PEFT's selection, unless a target matches nothing else."""
        skipped = {site.key for site in sites if self.reasons.get(site.key, "").endswith(IN_SKIP_MODULES)}
        names = () if isinstance(config.target_modules, str) else config.target_modules or ()
        for name in (*names, *config.target_parameters):
            if (keys := {site.key for site in sites if ends_with(site.name, name)}) <= skipped:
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
        ConfigError: A target matches no layer that can have an adapter.
    """
    chooser = _Chooser(model, sites, dense, copied)
    if config.selects_as_peft and (found := select_like_peft(model, chooser.candidates, config)) is not None:
        chosen, config = found
        chosen = chooser.usable(
            "target_modules", config.target_modules, chooser.without_skipped(chosen, config)
        )
    else:
        chosen = _narrowed(_by_own_rules(chooser, config), config)
    keys = {site.key for site in _with_ties(model, chosen, chooser.candidates, config, copied)}
    targets = Regions.of(config).filter([site for site in chooser.candidates if site.key in keys], sites)
    _check_method(targets, config)
    return Choice(targets, chooser.unadapted, config)


def _by_own_rules(chooser: _Chooser, config: AdapterConfig) -> list[Site]:
    if not config.selects_as_peft:
        wanted = config.target_mods
        return (
            chooser.every_projection()
            if wanted is None
            else chooser.by_own_names("target_mods", wanted, False)
        )
    wanted = config.target_modules
    if wanted in (ALL_LINEAR, PEFT_DEFAULT) and not config.target_parameters:
        return chooser.every_projection()
    if not isinstance(wanted, str) or wanted in (ALL_LINEAR, PEFT_DEFAULT):
        wanted = (*(() if isinstance(wanted, str) else wanted or ()), *config.target_parameters)
    chosen = chooser.by_own_names("target_modules", wanted, True)
    logger.warning("PEFT could not adapt target_modules=%r here, so they are read as target_mods.", wanted)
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
    model: nn.Module,
    chosen: list[Site],
    candidates: Sequence[Site],
    config: AdapterConfig,
    copied: Collection[str],
) -> list[Site]:
    """With `ensure_weight_tying`, the embedding stands for all that is tied to it."""
    if not config.ensure_weight_tying:
        return chosen
    tied = tied_to_embedding(model)
    tables = [site for site in candidates if site.module in tied]
    if not any(site.module in tied for site in chosen):
        if not tied or not (config.trainable_token_indices or any(site.path in copied for site in tables)):
            warn("ensure_weight_tying has no effect: the adapter trains no embedding or head that is tied.")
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
                f"{site.name}, which PEFT's format cannot store with {obstacle}. Leave that out of the "
                "targets, or use LoRA without dropout, DoRA, or a LoftQ or residual start."
            )
        if site.kind == "embedding" and not method.adapts_embeddings:
            raise ConfigError(
                f"{method.__name__} cannot adapt the embedding {site.name}. Leave it out of the targets, or "
                "put it in modules_to_save."
            )
