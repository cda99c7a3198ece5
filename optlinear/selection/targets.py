"""Which frozen layers get an adapter."""

import difflib
import re
from collections.abc import Iterable, Sequence

from torch import nn

from optlinear.config import AdapterConfig
from optlinear.errors import ConfigError
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site
from optlinear.selection.direct_reads import direct_reader
from optlinear.selection.names import has_segments
from optlinear.selection.regions import Regions


def _near(wanted: str, names: Iterable[str]) -> str:
    tails = sorted({".".join(name.split(".")[-1 - wanted.count(".") :]) for name in names})
    close = difflib.get_close_matches(wanted, tails, n=5, cutoff=0.5)
    return f"Near names: {', '.join(close)}." if close else f"The model has: {', '.join(tails[:20])}."


def check_module_names(model: nn.Module, field: str, patterns: Iterable[str]) -> None:
    names = [name for name, _ in model.named_modules()]
    for pattern in patterns:
        if not any(has_segments(name, pattern) for name in names):
            raise ConfigError(f"{field} names {pattern!r}, which matches no module. {_near(pattern, names)}")


def choose_targets(
    model: nn.Module, sites: Sequence[Site], dense: dict[str, str], config: AdapterConfig
) -> tuple[list[Site], dict[str, str]]:
    """The sites to adapt, and the reason for each frozen target that must go without.

    Raises:
        ConfigError: A target matches no layer that can have an adapter.
    """
    wanted = config.target_mods
    groups: dict[str, list[Site]]
    if wanted is None:
        groups = {"None": [site for site in sites if not site.is_experts]}
    elif isinstance(wanted, str):
        groups = {wanted: [site for site in sites if re.fullmatch(wanted, site.name)]}
    else:
        groups = {entry: [site for site in sites if has_segments(site.name, entry)] for entry in wanted}

    modules, regions = plain_modules(model), Regions.of(config)
    chosen: set[str] = set()
    unadapted: dict[str, str] = {}
    for entry, matched in groups.items():
        if not matched:
            near = _near(entry, (site.name for site in sites))
            raise ConfigError(f"target_mods {entry!r} matches no linear layer. {near}")
        frozen = [site for site in matched if site.name not in dense]
        unadapted |= {site.name: why for site in frozen if (why := direct_reader(site, modules)) is not None}
        usable = {site.name for site in frozen if site.name not in unadapted}
        if not usable:
            reasons = {(dense | unadapted)[site.name]: site.name for site in reversed(matched)}
            raise ConfigError(
                f"target_mods {entry!r} matches only layers that cannot have an adapter: "
                + "; ".join(f"{name} ({why})" for why, name in reasons.items())
                + ". To train a dense module whole, put it in modules_to_save."
            )
        chosen |= usable
    targets = regions.filter([site for site in sites if site.name in chosen], sites)
    _check_experts(targets, config)
    return targets, unadapted


def _check_experts(targets: Sequence[Site], config: AdapterConfig) -> None:
    experts = next((site for site in targets if site.is_experts), None)
    if experts is not None and (obstacle := config.experts_obstacle()) is not None:
        raise ConfigError(
            f"target_mods selects the fused experts {experts.name}, and PEFT's format cannot store those "
            f"with {obstacle}. Leave the experts out, or use plain LoRA."
        )
