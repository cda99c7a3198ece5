"""A model's token tables, and the rows of them that an adapter trains."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.adapters.rows import TokenRows
from optlinear.errors import ConfigError
from optlinear.interop.architectures import output_embedding, tied_keys
from optlinear.interop.engines import full_shape, unwrap, whole
from optlinear.layers.host import named_adapters, plain_modules, selected_names
from optlinear.layers.overlays import Copy, Overlaid, base_weight, overlay
from optlinear.layers.packed_table import rows_of
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import find_state

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def input_embedding(model: "PreTrainedModel") -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def token_tables(model: "PreTrainedModel") -> list[list[nn.Module]]:
    """The embedding and the head, each with all the modules that are tied to it."""
    ends = [input_embedding(model), output_embedding(model)]
    tables: dict[nn.Module, int] = {
        m: id(own["weight"])
        for m in model.modules()
        if isinstance(m, nn.Embedding | nn.Linear) and "weight" in (own := peek_parameters(m))
    }
    keys = dict.fromkeys(tables[end] for end in ends if end in tables)
    return [[module for module, own in tables.items() if own == key] for key in keys]


def tied_to_embedding(model: nn.Module) -> list[nn.Module]:
    """The input embedding, then the modules that share its table. Empty if none does."""
    embedding = input_embedding(model)
    tied = next((group for group in token_tables(model) if embedding in group), [])
    if len(tied) == 1 and base_weight(tied[0]).is_meta:
        # A model that is not loaded yet has only declared its ties.
        modules = {f"{path}.weight": module for path, module in plain_modules(model).items()}
        pairs = [[modules.get(key) for key in pair] for pair in tied_keys(model).items()]
        tied = list(
            dict.fromkeys(
                module for pair in pairs if embedding in pair for module in pair if module is not None
            )
        )
    return sorted(tied, key=lambda module: module is not embedding) if len(tied) > 1 else []


def _extend(tied: Sequence[nn.Module], name: str, ids: Sequence[int]) -> None:
    """Give adapter `name` these rows in modules that share a table. Rows that it has keep their values."""
    alike: dict[nn.Module | None, list[nn.Module]] = defaultdict(list)
    for module in tied:
        alike[
            module.adapters[name] if isinstance(module, Overlaid) and name in module.adapters else None
        ] += [module]
    for old, modules in alike.items():
        known = old.ids if isinstance(old, TokenRows) else ()
        has_row = set(known)
        if not isinstance(old, Copy) and (new := [i for i in ids if i not in has_row]):
            values = rows_of(base_weight(modules[0]), new).float()
            values = torch.cat([whole(old.token_rows), values]) if isinstance(old, TokenRows) else values
            rows = TokenRows([*known, *new], values)
            for module in modules:
                overlay(module, name, rows)


def attach_token_rows(model: nn.Module, name: str, ids: Iterable[int]) -> None:
    """Give adapter `name` these rows of the embedding and of the head."""
    for tied in token_tables(model):
        # The head can be shorter than the embedding.
        size = full_shape(base_weight(tied[0]))[0]
        _extend(tied, name, sorted(i for i in set(ids) if i < size))


def named_rows(
    model: nn.Module, by_table: Mapping[str | None, Sequence[int]], must_tie: bool
) -> list[tuple[list[nn.Module], Sequence[int]]]:
    """The modules and rows that PEFT's `trainable_token_indices` stands for.

    The embedding's rows also serve what is tied to it, unless that has rows of its own.
    """
    if not by_table:
        return []
    tables, embedding = [m for tied in token_tables(model) for m in tied], input_embedding(model)
    paths = {module: f".{path}" for path, module in plain_modules(model).items()}
    wanted: dict[nn.Module, Sequence[int]] = {}
    for suffix, ids in by_table.items():
        found = [m for m in tables if (m is embedding if suffix is None else paths[m].endswith(f".{suffix}"))]
        if not found:
            raise ConfigError(
                f"trainable_token_indices is for {suffix or 'the embedding'!r}, but the model's token tables "
                f"are {[paths[m][1:] for m in tables]}."
            )
        wanted |= dict.fromkeys(found, ids)
    tied = tied_to_embedding(model)
    shared = {tuple(wanted[m]) for m in tied if m in wanted}
    if len(shared) > 1 and must_tie:
        raise ConfigError("ensure_weight_tying needs the same trainable_token_indices for the tied tables.")
    if len(shared) == 1 and (embedding in wanted or must_tie):
        return [(tied, shared.pop()), *(([m], ids) for m, ids in wanted.items() if m not in tied)]
    return [([module], ids) for module, ids in wanted.items()]


def attach_named_rows(name: str, rows: Sequence[tuple[list[nn.Module], Sequence[int]]]) -> None:
    """Give adapter `name` what `named_rows` found."""
    check_named_rows(rows)
    for modules, ids in rows:
        _extend(modules, name, ids)


def check_named_rows(rows: Sequence[tuple[list[nn.Module], Sequence[int]]]) -> None:
    for modules, ids in rows:
        if max(ids, default=0) >= (size := full_shape(base_weight(modules[0]))[0]):
            raise ConfigError(
                f"trainable_token_indices has {max(ids)}, but the table has {size} rows. To add tokens, "
                "give Init the tokenizer and new_tokens=."
            )


def train_token_rows(model: nn.Module, ids: Iterable[int]) -> None:
    """Make these rows of the embedding and the head trainable in each of the model's adapters."""
    model, ids = unwrap(model), [int(i) for i in ids]
    state = find_state(model)
    if state is not None:
        state.tokens.ids = tuple(sorted({*state.tokens.ids, *ids}))
    selected = selected_names(model)
    for name in dict.fromkeys(name for _, _, name, _ in named_adapters(model, Adapter)):
        attach_token_rows(model, name, ids)
    for _, host, name, rows in named_adapters(model, TokenRows):
        rows.requires_grad_(name in selected)
        host.select(selected)
