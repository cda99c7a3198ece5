"""The token tables that are to be packed, as a checkpoint has them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from optlinear.checkpoint.sources import Source, Staging
from optlinear.config import Settings
from optlinear.errors import ConfigError
from optlinear.formats import QuantizationConfig
from optlinear.interop.architectures import tied_keys
from optlinear.layers.sites import Site
from optlinear.loading.hf.inspection import planned_dtype
from optlinear.loading.pipeline import Rows
from optlinear.log import logger
from optlinear.selection.token_tables import Table
from optlinear.weight.frozen import row_chunks
from optlinear.weight.uploads import Uploads


class StoredTables:
    def __init__(
        self, model: PreTrainedModel, found: Mapping[str, Source], staging: Staging | Uploads, dtype_plan: Any
    ) -> None:
        self.model, self.found, self.staging, self.dtype_plan = model, found, staging, dtype_plan

    def settle(self, tables: list[Table], may_stay_packed: list[Table]) -> list[Table]:
        """`tables` as the files tie them. Those of `may_stay_packed` that are stored so are added."""
        for table in may_stay_packed:
            sources = [self.found[site.key] for site in table if site.key in self.found]
            if table not in tables and any(source.packed() for source in sources):
                tables = [*tables, table]
        return [tuple(map(self._in_its_dtype, own)) for table in tables for own in self._split(table)]

    def _in_its_dtype(self, site: Site) -> Site:
        return dataclasses.replace(
            site, dtype=planned_dtype(self.dtype_plan, site.key, site.without_values())
        )

    def _split(self, table: Table) -> list[Table]:
        """As in transformers, weights that should be tied and are stored with other values stay apart."""
        stored = [site for site in table if site.key in self.found]
        apart = [site for site in stored[1:] if not self._are_equal(stored[0], site)]
        for site in apart:
            logger.info("The config ties %s to %s, but they differ, and stay apart.", site.key, stored[0].key)
            tied_keys(self.model).pop(site.key, None)
        rest = sorted((site for site in table if site not in apart), key=lambda site: site not in stored)
        return [tuple(rest), *((site,) for site in apart)] if stored else []

    def _are_equal(self, first: Site, second: Site) -> bool:
        one, other = (self.found[site.key].row_reader(Staging()) for site in (first, second))
        rows, width = first.matrix
        return all(torch.equal(one(*run), other(*run)) for run in row_chunks(range(rows), width))

    def rows(self, table: Table, settings: Settings) -> Rows:
        source, wanted = self.found[table[0].key], settings.embedding_format
        packed = source.packed()
        if packed is None or packed[0].is_dense:
            return Rows(source.row_reader(self.staging))
        if wanted == "dense" or (
            wanted is not None and not QuantizationConfig(format=wanted).accepts(packed[0])
        ):
            raise ConfigError(
                f"{table[0].key} is stored as {packed[0].name}, but embedding_format={wanted!r}. Leave that "
                "out, or load the unquantized checkpoint."
            )
        return Rows(packed[1].row_reader(self.staging), packed[0], is_packed=True)
