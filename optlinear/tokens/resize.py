"""Changing the size of the embedding and head in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optlinear.adapters.rows import TokenRows
from optlinear.errors import ConfigError, StateError, UnsupportedError
from optlinear.interop.architectures import PER_LAYER_TABLE, PER_LAYER_VOCAB_SIZE, logits_bias
from optlinear.interop.engines import is_dtensor, is_under_zero3, succeed, whole
from optlinear.interop.stock_peft import is_adapted_layer
from optlinear.layers.host import named_adapters
from optlinear.layers.overlays import base_weight
from optlinear.layers.packed_table import readable, table_of
from optlinear.layers.parameters import OwnBias, parameter_host
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import find_state
from optlinear.tokens.embeddings import Table, TokenTables, write_rows
from optlinear.tokens.settings import nested_configs, text_configs
from optlinear.tokens.survey import mean_of_rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MAX_NEW_TOKENS = 100_000


def resize_tables(model: "PreTrainedModel", size: int) -> None:
    """Grow the embedding and head until both have `size` rows. Larger tables are left as they are.

    New rows are the mean of the old ones, and new bias entries the mean bias. Modules, ties and
    `requires_grad` are kept. Tables of different sizes keep their difference, since the architecture
    derives both from one `vocab_size`.
    """
    tables = TokenTables(model)
    extra = check_growth(tables, size)
    if extra:
        with resizing(model):
            _change(tables, extra)


def set_table_size(model: "PreTrainedModel", size: int) -> None:
    """As `resize_tables`, but larger tables lose their last rows."""
    tables = TokenTables(model)
    if size >= tables.size:
        return resize_tables(model, size)
    change = f"shrink from {tables.size:,} to {size:,} tokens"
    for _, _, name, rows in named_adapters(model, TokenRows):
        if max(rows.ids) >= size:
            raise StateError(f"The vocabulary cannot {change}: adapter {name!r} trains row {max(rows.ids)}.")
    _check_resizable(tables, change)
    with resizing(model):
        return _change(tables, size - tables.size)


@contextmanager
def resizing(model: "PreTrainedModel") -> Iterator[None]:
    """Record the resize that happens inside the block.

    New bias entries are not trained, so they get the values that reloading the adapter would give them.
    """
    state, before = find_state(model), TokenTables(model).size
    if state is not None and not state.tokens.base_biases:
        state.tokens.base_biases = {
            name: whole(bias).flatten().clone() for name, bias in _biases(model).items()
        }
    yield
    if state is None or not (extra := TokenTables(model).size - before):
        return
    state.tokens.is_resized, state.tokens.has_shrunk = True, state.tokens.has_shrunk or extra < 0
    for name, bias in _biases(model).items() if extra > 0 else ():
        base, size = state.tokens.base_biases[name], TokenTables(model).head.size  # type: ignore[union-attr]
        values = with_mean_rows(base, size - len(base))[-extra:].to(bias.device)
        if isinstance(bias, nn.Parameter):
            write_rows(bias, list(range(size - extra, size)), values)
        else:
            bias.data = torch.cat([bias[0, : size - extra], values.to(bias)])[None]


def _biases(model: "PreTrainedModel") -> dict[str, Tensor]:
    """What the model adds to each token's logit."""
    head = TokenTables(model).head
    if head is None:
        return {}
    own = [("head", head.layer._parameters.get("bias")), *filter(None, map(logits_bias, model.modules()))]
    return {name: bias for name, bias in own if bias is not None and not bias.is_meta}


def _change(tables: TokenTables, extra: int) -> None:
    old_sizes = {table.size for table in tables}
    per_layer = _per_layer_table(tables)
    weights = {id(base_weight(m)) for table in [*tables, *per_layer] for m in (table.layer, *table.copies)}
    holders = [m for m in tables.model.modules() if weights & {id(p) for p in peek_parameters(m).values()}]
    parameters = [p for layer in holders for p in (base_weight(layer), layer._parameters.get("bias"))]
    for parameter in {id(p): p for p in parameters if p is not None}.values():
        _grow(tables.model, parameter, extra)

    _grow_adapters(tables.model, holders, extra)
    for layer in holders:
        _bump(layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", extra)
    configs = text_configs(tables.model)
    sizes = old_sizes | {vars(config).get("vocab_size") for config in configs} - {None}
    for module in tables.model.modules():
        if vars(module).get("vocab_size") in old_sizes:
            _bump(module, "vocab_size", extra)
        found = logits_bias(module)
        if found is not None:
            module._buffers[found[0]] = with_mean_rows(found[1][0], extra)[None]
        # A submodel may hold a copy of its config, not the one nested in the root's.
        if hasattr(vars(module).get("config"), "get_text_config"):
            configs += nested_configs(module.config)
    for config in {id(config): config for config in configs}.values():
        for name in ["vocab_size"] + [PER_LAYER_VOCAB_SIZE] * len(per_layer):
            if vars(config).get(name) in sizes:
                _bump(config, name, extra)


def check_growth(tables: TokenTables, size: int) -> int:
    """The number of rows that `size` tokens need beyond the present ones. Raises if they cannot be added."""
    if not isinstance(size, int) or isinstance(size, bool) or size < 0:
        raise ConfigError(f"size={size!r} must be a whole number of tokens.")
    extra = max(0, size - tables.size)
    if not extra:
        return 0
    growth = f"grow from {tables.size:,} to {size:,} tokens"
    if extra > MAX_NEW_TOKENS:
        raise ConfigError(
            f"The vocabulary would {growth}, but at most {MAX_NEW_TOKENS:,} can be added at once. "
            "Check that the tokenizer or adapter belongs to this model."
        )
    _check_resizable(tables, growth)
    return extra


def _check_resizable(tables: TokenTables, change: str) -> None:
    for table in tables:
        table.require_adaptable(growing=True)
        if is_dtensor(table.weight) or is_under_zero3(table.layer):
            raise StateError(
                f"The vocabulary must {change}, but a training engine already manages its tables. "
                "Add tokens and load adapters before `deepspeed.initialize`, `fully_shard` or `train()`."
            )
        if is_adapted_layer(table.outer):
            raise UnsupportedError(
                f"The vocabulary must {change}, but a PEFT adapter on the embedding or head is sized "
                "for the old one. Add the tokens before calling `get_peft_model`."
            )


def _grow_adapters(model: nn.Module, tables: list[nn.Module], extra: int) -> None:
    """The adapters on the tables' weights, and the adapters' own versions of their biases."""
    hosts = [host for table in tables for name in ("weight", "bias") if (host := parameter_host(table, name))]
    adapters: dict[Any, bool] = {a: host.transposed for host in hosts for a in host.adapters.values()}
    for adapter, is_embedding in adapters.items():
        if isinstance(adapter, OwnBias):
            _grow(model, adapter.bias, extra)
        else:
            adapter.grow(*((0, extra) if is_embedding else (extra, 0)))


def _per_layer_table(tables: TokenTables) -> list[Table]:
    """The second table, if any, in which the model looks each token up."""
    for name, module in tables.model.named_modules():
        if name.endswith(PER_LAYER_TABLE) and Table.of(module).size == tables.embedding.size:
            return [Table.of(module)]
    return []


def _bump(holder: object, name: str, extra: int) -> None:
    if hasattr(holder, name):
        setattr(holder, name, getattr(holder, name) + extra)


def with_mean_rows(values: Tensor, extra: int) -> Tensor:
    """`values` with `extra` more rows, or without its last ones if that is negative."""
    if extra < 0:
        return values[:extra].clone()
    shape = (extra, *values.shape[1:])
    if values.is_meta:
        return torch.cat([values, values.new_empty(shape)])
    mean = mean_of_rows(values.reshape(len(values), -1)).to(values.dtype)
    return torch.cat([values, mean.reshape(shape[1:]).expand(shape)])


def _grow(model: nn.Module, parameter: nn.Parameter, extra: int) -> None:
    table = table_of(parameter)
    if table is not None:
        needs_mean = extra > 0 and not parameter.is_meta
        table.resize(table.rows + extra, mean_of_rows(readable(parameter)) if needs_mean else None)
        return
    # A new parameter, since autograd and ZeRO-3 both remember the shape of the old one.
    grown = nn.Parameter(with_mean_rows(whole(parameter), extra), requires_grad=parameter.requires_grad)
    succeed(parameter, grown)
    for module in model.modules():
        module._parameters.update({name: grown for name, p in module._parameters.items() if p is parameter})
