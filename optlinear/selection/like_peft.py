"""The sites that a config with PEFT's `target_modules` selects."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from optlinear.adapters.method import method_for
from optlinear.config import AdapterConfig
from optlinear.errors import ConfigError, NotOursError
from optlinear.foreign import ON_TOP
from optlinear.interop import peft_targets
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site, packed_sites
from optlinear.log import logger
from optlinear.peft_options import ALL_LINEAR, PEFT_DEFAULT
from optlinear.selection.candidates import CONVOLUTIONS, outline
from optlinear.selection.expert_names import halves, names_for
from optlinear.selection.names import near_names, spells_out

# PEFT can adapt these, and optlinear cannot.
_ONLY_IN_PEFT = (*CONVOLUTIONS, nn.MultiheadAttention)


def peft_fields(config: AdapterConfig) -> dict[str, Any]:
    """The config's values under PEFT's names."""
    own = {theirs: getattr(config, ours) for theirs, ours in method_for(config).peft_fields.items()}
    return vars(config) | own


def _default_targets(model: nn.Module, config: AdapterConfig) -> Sequence[str] | str | None:
    targets = peft_targets.default_targets(method_for(config).peft_type, getattr(model, "config", None))
    if targets is not None and not config.target_parameters:
        logger.info(
            "No target_modules were given, so as in PEFT only %s get an adapter. For every projection pass "
            "target_modules='all-linear'.",
            targets,
        )
    return targets


def select_like_peft(
    model: nn.Module, candidates: Sequence[Site], config: AdapterConfig
) -> tuple[list[Site], AdapterConfig] | None:
    """The sites, and the config with PEFT's ranks for them. None if PEFT could not adapt these targets.

    Raises:
        ConfigError: The config names something that would not be trained.
    """
    fields, plain = peft_fields(config), outline(model)
    if config.target_modules == PEFT_DEFAULT:
        fields["target_modules"] = _default_targets(model, config)
    peft_type, model_config = method_for(config).peft_type, getattr(model, "config", None)
    try:
        found = peft_targets.select(peft_type, fields, plain, model_config)
    except ValueError as error:
        raise ConfigError(f"target_modules={config.target_modules!r} does not fit: {error}") from None
    matrices = {site.key for site in (*candidates, *packed_sites(model)) if site.kind != "embedding"}
    _check_parameters(config.target_parameters, plain, matrices)

    layers = [site for site in candidates if site.parameter == "weight" and not site.is_experts]
    others = found.modules - {site.path for site in layers}
    if config.target_modules == ALL_LINEAR:
        # PEFT shortens the linear layers' names, and may then meet namesakes that nobody asked for.
        others.clear()
    _refuse_what_only_peft_adapts(others, plain_modules(model))

    keys = {site.key for site in layers if site.path in found.modules} | (found.parameters & matrices)
    if not config.targets_by_kind:
        keys |= _passed_over([site for site in candidates if site.key not in keys], fields)
    sites = [site for site in candidates if site.key in keys]
    if others or not sites:
        return None
    patterns: dict[str, Any] = {
        name: dict(getattr(config, name)) | added for name, added in found.patterns.items()
    }
    return sites, dataclasses.replace(config, **patterns)


def _check_parameters(
    wanted: Iterable[str], plain: Mapping[str, peft_targets.Outline], matrices: set[str]
) -> None:
    keys = [f"{path}.{name}".lstrip(".") for path, entry in plain.items() for name in entry.parameters]
    for entry in wanted:
        matched = peft_targets.matched_parameters([entry], keys)
        if not matched:
            raise ConfigError(
                f"target_parameters {entry!r} matches no parameter. {near_names(entry, matrices)}"
            )
        others = sorted(matched - matrices)
        if others:
            raise ConfigError(
                f"target_parameters {entry!r} matches {others[0]}, which cannot be adapted as a bare matrix. "
                "Name an embedding in target_modules, and another module in modules_to_save."
            )


def _refuse_what_only_peft_adapts(paths: Iterable[str], modules: Mapping[str, nn.Module]) -> None:
    for path in sorted(paths):
        if isinstance(modules[path], _ONLY_IN_PEFT):
            raise NotOursError(
                f"target_modules selects {path}, a {type(modules[path]).__name__}. Put it in modules_to_save "
                f"to train it whole, or in exclude_modules. Only stock PEFT has an adapter for it. {ON_TOP}"
            )


def _passed_over(rest: Sequence[Site], fields: Mapping[str, Any]) -> set[str]:
    """The keys of the bare parameters that `target_modules` names, and that PEFT would leave untrained.

    It takes `down_proj` to mean fused experts in some types of model, but not in Mixtral or Llama 4.
    """
    wanted = fields["target_modules"]

    def is_named(name: str) -> bool:
        return bool(peft_targets.matched_modules(fields, [name]))

    def is_eligible(site: Site) -> bool:
        # A wildcard that is meant for layers also covers every parameter inside them.
        is_meant = site.is_experts or not isinstance(wanted, str) or spells_out(wanted, site.name)
        not_excluded = peft_targets.matched_modules({**fields, "target_modules": [site.path]}, [site.path])
        return is_meant and bool(not_excluded)

    keys = set()
    for site in (site for site in rest if site.is_parameter and is_eligible(site)):
        if any(map(is_named, names_for(site, is_named))):
            keys.add(site.key)
        elif any(map(is_named, halves(site))):
            raise ConfigError(
                f"target_modules={wanted!r} names one half of {site.name}, which can only be adapted whole. "
                "Name both gate_proj and up_proj, or neither."
            )
    return keys
