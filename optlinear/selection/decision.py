"""The whole choice for one model: what is frozen, what stays dense, and what is adapted."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from optlinear.config import AdapterConfig, Settings
from optlinear.errors import ConfigError, NotOursError
from optlinear.interop.architectures import is_spared, is_transformers_model, output_embedding
from optlinear.interop.peft_targets import TASK_HEAD_NAMES
from optlinear.layers.host import plain_modules
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site, find_sites
from optlinear.layers.token_rows import input_embedding, tied_to_embedding
from optlinear.selection.candidates import outline
from optlinear.selection.names import ancestors, first_match, has_segments, near_names
from optlinear.selection.sensitive import SPARED, TASK_HEAD, sensitive_sites
from optlinear.selection.targets import choose_targets
from optlinear.selection.token_tables import Table, choose_tables


@dataclass
class Decision:
    """`config` is the one to make the adapter from."""

    frozen: list[Site] = field(default_factory=list)
    targets: list[Site] = field(default_factory=list)
    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()
    config: AdapterConfig | None = None
    tables: list[Table] = field(default_factory=list)

    @property
    def packed_keys(self) -> set[str]:
        return {site.key for sites in (self.frozen, *self.tables) for site in sites}


def decide(
    model: nn.Module,
    settings: Settings,
    task_heads: Iterable[str] = (),
    keep_dense: Mapping[str, str] | None = None,
) -> Decision:
    """Decide what is frozen and adapted.

    This needs no weights, so a wrong target fails before any is read.
    """
    config, heads = settings.adapter, tuple(task_heads)
    sites = [site for site in find_sites(model) if site.host is None]
    trained = () if config is None else config.modules_to_save
    dense = {site.name: SPARED for site in sites if _is_in_skip_list(site, settings.unquantized)}
    dense |= {**(keep_dense or {}), **sensitive_sites(model, sites, settings.skip_modules, trained)}
    dense |= {site.name: TASK_HEAD for site in sites if {*ancestors(site.path), site.path} & set(heads)}
    decision = Decision([site for site in sites if site.name not in dense], dense=dense, task_heads=heads)
    decision.tables = [
        t for t in choose_tables(model, settings) if not decision.packed_keys & {s.key for s in t}
    ]
    if config is not None:
        choice = choose_targets(model, sites, dense, config, copied_modules(model, config, heads))
        decision.targets, decision.unadapted, decision.config = (
            choice.targets,
            choice.unadapted,
            choice.config,
        )
    return decision


def _is_in_skip_list(site: Site, skip_list: Sequence[str]) -> bool:
    return bool(skip_list) and (
        first_match(site.path, skip_list) is not None or is_spared(site.path, skip_list)
    )


def _unmatched(model: nn.Module, names: Sequence[str]) -> list[str]:
    paths = outline(model) if names else {}
    return [name for name in names if not any(has_segments(path, name) for path in paths)]


def _table_meant_by(name: str, model: nn.Module, config: AdapterConfig) -> nn.Module | None:
    """For a name in `modules_to_save` that no module has. None if it can be passed over without loss."""
    finders = {"embed_tokens": input_embedding, "lm_head": output_embedding}
    means_table = name in finders and is_transformers_model(model)
    table = finders[name](model) if means_table else None
    if isinstance(table, nn.Embedding | nn.Linear):
        return table
    # PEFT's configs go from model to model, and this one has no such part under any name.
    if config.selects_as_peft and (means_table or name in TASK_HEAD_NAMES):
        return None
    raise ConfigError(
        f"modules_to_save names {name!r}, which matches no module. {near_names(name, outline(model))}"
    )


def copied_modules(model: nn.Module, config: AdapterConfig, task_heads: Iterable[str]) -> dict[str, str]:
    """For each module that an adapter trains whole, the outermost module that was named."""
    heads, groups, modules = set(task_heads), {}, plain_modules(model)
    tables = [_table_meant_by(name, model, config) for name in _unmatched(model, config.modules_to_save)]
    heads |= {path for path, module in modules.items() if module in tables}
    for path in modules:
        named = (p for p in (*ancestors(path), path) if p in heads or first_match(p, config.modules_to_save))
        group = next(named, None)
        if group is not None:
            groups[path] = group
    tied = tied_to_embedding(model) if config.ensure_weight_tying else []
    if any(modules[path] in tied for path in groups):
        groups = {path: path for path, module in modules.items() if module in tied} | groups
    for site in find_sites(model):
        if site.path in groups and site.host is not None:
            raise NotOursError(
                f"modules_to_save covers {site.name}, which is frozen and packed. Name it in Init's "
                "skip_modules, so that it stays dense."
            )
    return groups


def biased_modules(
    model: nn.Module, config: AdapterConfig, targets: Iterable[Site], copied: Collection[str]
) -> dict[str, nn.Parameter]:
    """The biases that an adapter trains its own version of, by their modules' paths."""
    if config.bias == "none":
        return {}
    adapted = {site.path for site in targets}
    return {
        path: bias
        for path, module in plain_modules(model).items()
        if (bias := peek_parameters(module).get("bias")) is not None
        and path not in copied
        and (config.bias == "all" or path in adapted)
    }


def require_experts(expert_parallel: bool, frozen: Iterable[Site]) -> None:
    if expert_parallel and not any(site.is_experts for site in frozen):
        raise ConfigError(
            "expert_parallel=True needs a mixture of experts whose experts are fused and frozen, and this "
            "model has none. Leave it out, or take the experts out of skip_modules and modules_to_save."
        )
