"""The whole choice for one model: what is frozen, what stays dense, and what is adapted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import nn

from optlinear.config import AdapterConfig, Settings
from optlinear.errors import ConfigError
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site, find_sites
from optlinear.log import warn
from optlinear.selection.names import ancestors, first_match, has_segments
from optlinear.selection.sensitive import TASK_HEAD, sensitive_sites
from optlinear.selection.targets import check_module_names, choose_targets


@dataclass
class Decision:
    frozen: list[Site] = field(default_factory=list)
    targets: list[Site] = field(default_factory=list)
    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()


def decide(
    model: nn.Module,
    settings: Settings,
    task_heads: Iterable[str] = (),
    keep_dense: Mapping[str, str] | None = None,
) -> Decision:
    """Needs no weights, so a wrong target fails before any is read."""
    config, heads = settings.adapter, tuple(task_heads)
    trained = () if config is None else tuple(config.modules_to_save)
    check_module_names(model, "modules_to_save", trained)
    for pattern in settings.skip_modules:
        if not any(has_segments(name, pattern) for name in plain_modules(model)):
            warn(f"skip_modules names {pattern!r}, which matches no module of {type(model).__name__}.")
    sites = [site for site in find_sites(model) if site.host is None]
    dense = {**(keep_dense or {}), **sensitive_sites(model, sites, settings.skip_modules, trained)}
    dense |= {site.name: TASK_HEAD for site in sites if {*ancestors(site.path), site.path} & set(heads)}
    decision = Decision([site for site in sites if site.name not in dense], dense=dense, task_heads=heads)
    if config is not None:
        decision.targets, decision.unadapted = choose_targets(model, sites, dense, config)
    return decision


def copied_modules(model: nn.Module, config: AdapterConfig, task_heads: Iterable[str]) -> dict[str, str]:
    """For each module that an adapter trains whole, the outermost module that was named."""
    check_module_names(model, "modules_to_save", config.modules_to_save)
    heads, groups = set(task_heads), {}
    for path in plain_modules(model):
        named = (p for p in (*ancestors(path), path) if p in heads or first_match(p, config.modules_to_save))
        if (group := next(named, None)) is not None:
            groups[path] = group
    for site in find_sites(model):
        if site.path in groups and site.host is not None:
            raise ConfigError(
                f"modules_to_save covers {site.name}, which is frozen and packed. Name it in Init's "
                "skip_modules, so that it stays dense."
            )
    return groups
