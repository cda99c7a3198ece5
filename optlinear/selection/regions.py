"""Choosing layers by where they are: vision or language, attention or MLP."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from optlinear.basics.checks import check_names
from optlinear.config import AdapterConfig
from optlinear.errors import ConfigError
from optlinear.interop.engines import unwrap
from optlinear.layers.host import plain_modules
from optlinear.layers.sites import Site, find_sites
from optlinear.layers.state import choices_of
from optlinear.selection.direct_reads import direct_reader
from optlinear.selection.names import has_segments
from optlinear.selection.sensitive import sensitive_sites
from optlinear.selection.structure import block_of, find_blocks

VISION_TAGS = ("vision", "image", "visual", "patch")
LANGUAGE_TAGS = ("language", "text")
ATTENTION_TAGS = ("self_attn", "attention", "attn")
MLP_TAGS = ("mlp", "feed_forward", "ffn", "dense")


def _tagged(name: str, tags: Iterable[str]) -> bool:
    return any(tag.lower() in name.lower() for tag in tags)


@dataclass(frozen=True)
class Regions:
    vision: bool
    language: bool
    attention: bool
    mlp: bool
    vision_tags: Sequence[str] = VISION_TAGS
    language_tags: Sequence[str] = LANGUAGE_TAGS
    attention_tags: Sequence[str] = ATTENTION_TAGS
    mlp_tags: Sequence[str] = MLP_TAGS

    @classmethod
    def of(cls, config: AdapterConfig) -> "Regions":
        return cls(
            config.finetune_vision_layers,
            config.finetune_language_layers,
            config.finetune_attention_modules,
            config.finetune_mlp_modules,
        )

    def filter(self, candidates: Sequence[Site], everything: Sequence[Site]) -> list[Site]:
        """Select by the switches.

        If no layer has a language tag, all but the vision layers count as language. Likewise, with no MLP
        tag, all but attention counts as MLP.
        """

        def side(name: str, first: Sequence[str], second: Sequence[str], want: tuple[bool, bool]) -> bool:
            if all(want) or _tagged(name, first):
                return want[0]
            return want[1] and (_tagged(name, second) or not tagged_somewhere[id(second)])

        tagged_somewhere = {
            id(second): any(_tagged(s.name, second) and not _tagged(s.name, first) for s in everything)
            for first, second in (
                (self.vision_tags, self.language_tags),
                (self.attention_tags, self.mlp_tags),
            )
        }
        kept = [
            site
            for site in candidates
            if side(site.name, self.vision_tags, self.language_tags, (self.vision, self.language))
            and side(site.name, self.attention_tags, self.mlp_tags, (self.attention, self.mlp))
        ]
        if not kept:
            raise ConfigError(
                f"No layer is selected with finetune_vision_layers={self.vision}, finetune_language_layers="
                f"{self.language}, finetune_attention_modules={self.attention} and finetune_mlp_modules="
                f"{self.mlp}. Candidates were: {', '.join(site.name for site in candidates[:4]) or 'none'}."
            )
        return kept


def get_peft_regex(
    model: nn.Module,
    finetune_vision_layers: bool = True,
    finetune_language_layers: bool = True,
    finetune_attention_modules: bool = True,
    finetune_mlp_modules: bool = True,
    target_modules: Iterable[str] | None = None,
    vision_tags: Iterable[str] = VISION_TAGS,
    language_tags: Iterable[str] = LANGUAGE_TAGS,
    attention_tags: Iterable[str] = ATTENTION_TAGS,
    mlp_tags: Iterable[str] = MLP_TAGS,
) -> str:
    """Make a regex that selects layers by where they are: vision or language, attention or MLP.

    Sensitive modules, heads and projectors are never selected. A text-only model counts as language.

    Args:
        model: The model whose layers to choose from.
        finetune_vision_layers: Whether to select layers in the vision tower.
        finetune_language_layers: Whether to select layers in the language model.
        finetune_attention_modules: Whether to select attention's layers.
        finetune_mlp_modules: Whether to select the MLPs' layers.
        target_modules: Select only layers whose names have one of these parts, such as "q_proj".
        vision_tags: Parts of module names that mark the vision tower.
        language_tags: The same for the language model.
        attention_tags: The same for attention.
        mlp_tags: The same for an MLP.

    Returns:
        A regex that works both as `target_mods` and as PEFT's `target_modules`.

    Raises:
        ConfigError: Nothing is selected, or an entry of `target_modules` matches no layer.

    Examples:
        >>> attention = optlinear.get_peft_regex(model, finetune_mlp_modules=False)
        >>> optlinear.add_adapter(model, optlinear.LoRAConfig(8, target_mods=attention), "attention")
    """
    model = unwrap(model)
    sites = [site for site in find_sites(model) if not site.is_experts]
    dense = sensitive_sites(model, sites) | choices_of(model).dense
    modules, blocks = plain_modules(model), find_blocks(model)
    uses = Counter(site.path.rpartition(".")[2] for site in sites)
    candidates = [
        site
        for site in sites
        if site.name not in dense
        and direct_reader(site, modules) is None
        and (uses[site.path.rpartition(".")[2]] > 1 or block_of(site.path, blocks))
    ]
    if target_modules is not None:
        wanted = check_names("target_modules", target_modules)
        for entry in wanted:
            if not any(has_segments(site.name, entry) for site in candidates):
                raise ConfigError(
                    f"target_modules {entry!r} matches no layer. The model has: {sorted(uses)}."
                )
        candidates = [site for site in candidates if any(has_segments(site.name, e) for e in wanted)]
    switches = (
        finetune_vision_layers,
        finetune_language_layers,
        finetune_attention_modules,
        finetune_mlp_modules,
    )
    tags = [check_names("tags", tags) for tags in (vision_tags, language_tags, attention_tags, mlp_tags)]
    chosen = Regions(*switches, *tags).filter(candidates, sites)
    return _regex_for({site.name for site in chosen}, [name for name, _ in model.named_modules()])


def _regex_for(chosen: set[str], everything: Sequence[str]) -> str:
    """Layer numbers become `\\d+` wherever that selects nothing more."""

    def general(name: str) -> str:
        return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))

    too_wide = {general(name) for name in everything if name not in chosen}
    return "|".join(sorted({re.escape(n) if general(n) in too_wide else general(n) for n in chosen}))
