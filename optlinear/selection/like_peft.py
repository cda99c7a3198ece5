"""The sites that a config with PEFT's `target_modules` selects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from optlinear.adapters.method import method_for
from optlinear.config import AdapterConfig
from optlinear.integrations.internals import peft_targets
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site
from optlinear.log import logger, warn
from optlinear.peft_options import PEFT_DEFAULT
from optlinear.selection.candidates import CONVOLUTIONS, outline
from optlinear.selection.names import ends_with

# PEFT can adapt these, and optlinear cannot.
_ONLY_IN_PEFT = (*CONVOLUTIONS, nn.MultiheadAttention)


def peft_fields(config: AdapterConfig) -> dict[str, Any]:
    """The config's values under PEFT's names."""
    own = {theirs: getattr(config, ours) for theirs, ours in method_for(config).peft_fields.items()}
    return vars(config) | own


def _default_targets(model: nn.Module, config: AdapterConfig) -> Sequence[str] | str | None:
    targets = peft_targets.default_targets(method_for(config).peft_type, getattr(model, "config", None))
    if targets is not None and not config.target_parameters:
        logger.warning(
            "No target_modules were given, so as in PEFT only %s get an adapter. For every projection pass "
            "target_modules='all-linear'.",
            targets,
        )
    return targets


def select_like_peft(
    model: nn.Module, candidates: Sequence[Site], config: AdapterConfig
) -> tuple[list[Site], AdapterConfig] | None:
    """The sites, and the config with PEFT's ranks for them. None if PEFT would refuse these targets."""
    fields = peft_fields(config)
    if config.target_modules == PEFT_DEFAULT:
        fields["target_modules"] = _default_targets(model, config)
    modules = plain_modules(model)
    for name in config.modules_to_save:
        if name not in peft_targets.TASK_HEAD_NAMES and not any(ends_with(path, name) for path in modules):
            warn(f"modules_to_save names {name!r}, which matches no module of {type(model).__name__}.")
    peft_type, model_config = method_for(config).peft_type, getattr(model, "config", None)
    try:
        found = peft_targets.select(peft_type, fields, outline(model), model_config)
    except ValueError:
        return None
    others = found.modules - {site.path for site in candidates if not site.is_experts}
    sites = [
        site
        for site in candidates
        if (site.key in found.parameters and site.kind != "embedding")
        or (site.path in found.modules and site.parameter == "weight" and not site.is_experts)
    ]
    if not sites or not all(isinstance(modules[path], _ONLY_IN_PEFT) for path in others):
        return None
    if left := sorted(others | found.parameters - {site.key for site in sites}):
        warn(
            f"{left[0]} gets no adapter, though PEFT would give it one: only matrices can. There are "
            f"{len(left)} like it."
        )
    patterns: dict[str, Any] = {
        name: dict(getattr(config, name)) | added for name, added in found.patterns.items()
    }
    return _without_impossible(sites, config), dataclasses.replace(config, **patterns)


def _without_impossible(sites: list[Site], config: AdapterConfig) -> list[Site]:
    """Leave out the experts and routers that PEFT added to the targets, if the method cannot go on them."""
    named = peft_targets.matched_parameters(config.target_parameters, (site.key for site in sites))
    rest = [site for site in sites if not site.is_parameter or site.key in named]
    if (obstacle := config.experts_obstacle()) is None or not rest or len(rest) == len(sites):
        return sites
    first = next(site.name for site in sites if site.is_parameter and site.key not in named)
    warn(
        f"Experts and routers, such as {first}, get no adapter: PEFT's format cannot store them with "
        f"{obstacle}."
    )
    return rest
