"""Holding a base as it was held when an adapter was trained, in all that the user leaves unsaid."""

import dataclasses
from collections.abc import Iterable, Mapping

from torch import nn

from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.peft_keys import UNFROZEN
from optlinear.checkpoint.sources import Source
from optlinear.config import Settings
from optlinear.errors import CheckpointError
from optlinear.formats import Format
from optlinear.layers.arrangement import original_key
from optlinear.layers.sites import Site
from optlinear.loading.pipeline import Rows
from optlinear.selection.names import ancestors, ends_with
from optlinear.selection.token_tables import Table, find_tables


def encodable(key: str, spec: str) -> Format:
    """The format in which the weight `key` was trained, for a base that has it unquantized."""
    if spec.endswith("/ordered") or not (fmt := Format.from_spec(spec)).is_encodable:
        raise CheckpointError(
            f"The adapter was trained on a checkpoint that has {key} as {spec}, and this base is not "
            "quantized so. Use that checkpoint as the base. For the weights as they are, give Init "
            "quant_config='none', or merge with weights='original'."
        )
    return fmt


class AsTrained:
    """With no adapter it changes nothing.

    Attributes:
        specs: The format of each weight that was quantized, by its key in the checkpoint.
    """

    def __init__(self, model: nn.Module, adapter: StoredAdapter | None, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.specs: dict[str, str] = {}
        self.saved_modules: set[str] = set()
        self.unfrozen: set[str] = set()
        if adapter is None:
            return
        for key, spec in adapter.trained_formats().items() if not settings.stays_unquantized else ():
            self.specs[original_key(key, adapter.arrangement)] = spec
        for own in (adapter, *adapter.active().values()):
            self.saved_modules |= {*own.config.modules_to_save}
            self.unfrozen |= {original_key(key, own.arrangement) for key in own.notes.get(UNFROZEN, ())}

    def dense_sites(
        self, sites: Iterable[Site], found: Mapping[str, Source], is_quantized: bool
    ) -> dict[str, str]:
        """Why each of these stays dense, by name. `is_quantized` is whether the checkpoint is."""
        tables = {site.key for table in find_tables(self.model) for site in table} if self.specs else set()
        had_format, dense = bool(self.specs.keys() - tables), {}
        for site in sites:
            paths = (*ancestors(site.path), site.path)
            is_saved = any(ends_with(path, name) for path in paths for name in self.saved_modules)
            # What a quantized checkpoint leaves unquantized is frozen as it is.
            is_spared = is_quantized and site.key in found and not found[site.key].is_quantized()
            if site.key in self.specs:
                continue
            if is_saved or site.key in self.unfrozen:
                dense[site.name] = "trained whole by the adapter"
            elif had_format and not is_spared:
                dense[site.name] = "dense when the adapter was trained"
        return dense

    def tables(self) -> list[Table]:
        """The token tables that were quantized."""
        if not self.specs or self.settings.embedding_format is not None:
            return []
        return [table for table in find_tables(self.model) if table[0].key in self.specs]

    def in_their_formats(self, rows: Mapping[str, Rows], tables: Iterable[Table]) -> dict[str, Rows]:
        """Those of `rows` that get their format from the record: the user named none, or the same."""
        table_keys, changed = {site.key for table in tables for site in table}, {}
        for key, own in rows.items():
            if key not in self.specs or own.is_packed:
                continue
            spec, quant = self.specs[key], self.settings.quant
            if key in table_keys:
                is_unsaid = self.settings.embedding_format in (None, spec.partition("/")[0])
            else:
                is_unsaid = quant is None or (
                    quant.format == spec.partition("/")[0] and quant.group_size is None
                )
            if is_unsaid:
                changed[key] = dataclasses.replace(own, format=encodable(key, spec))
        return changed
