"""Which token tables `embedding_format` packs."""

from collections.abc import Sequence

from torch import nn

from optlinear.config import Settings
from optlinear.errors import ConfigError
from optlinear.interop.architectures import output_embedding, tied_keys
from optlinear.layers.host import plain_modules
from optlinear.layers.packed_table import packed_table
from optlinear.layers.pending import peek_parameters
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import input_embedding
from optlinear.log import warn
from optlinear.selection.names import first_match

# The weights that are one matrix. The first is the one that the others repeat.
Table = tuple[Site, ...]


def find_tables(model: nn.Module) -> list[Table]:
    """The embedding and the head, each with what is tied to it, whether or not the ties are made yet."""
    weights = {
        f"{path}.{name}": (Site(path, module, name, tuple(p.shape), False, p.dtype), id(p))
        for path, module in plain_modules(model).items()
        for name, p in peek_parameters(module).items()
        if p.dim() == 2 and packed_table(module) is None
    }
    tied, ends, tables = tied_keys(model), (input_embedding(model), output_embedding(model)), {}
    identity = {key: weights.get(tied.get(key, key), own)[1] for key, own in weights.items()}
    for key, (site, _) in weights.items():
        if site.module in ends and site.parameter == "weight":
            keys = sorted(
                (other for other in weights if identity[other] == identity[key]), key=tied.__contains__
            )
            tables[identity[key]] = tuple(weights[other][0] for other in keys)
    return list(tables.values())


def _obstacle(table: Sequence[Site]) -> str | None:
    for site in table:
        if site.parameter != "weight" or not isinstance(site.module, nn.Embedding | nn.Linear):
            return f"{site.key} belongs to a {type(site.module).__name__}"
        if getattr(site.module, "max_norm", None) is not None:
            return f"{site.path} rescales its rows in place, for max_norm"
    return None


def unskipped_tables(model: nn.Module, settings: Settings) -> list[Table]:
    """Those of which `skip_modules` names no part."""
    skipped = settings.skip_modules
    return [
        table for table in find_tables(model) if not any(first_match(site.path, skipped) for site in table)
    ]


def choose_tables(model: nn.Module, settings: Settings) -> list[Table]:
    if settings.embedding_format is None:
        return []
    if not find_tables(model):
        raise ConfigError(
            f"embedding_format is set, but {type(model).__name__} has no token embedding or head that "
            "get_input_embeddings() or get_output_embeddings() returns."
        )
    wanted = unskipped_tables(model, settings)
    for table in wanted:
        why = _obstacle(table)
        if why is not None:
            warn(f"embedding_format leaves {table[0].key} dense, since {why}.")
    return [table for table in wanted if _obstacle(table) is None]
