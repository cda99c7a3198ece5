"""Making single token rows trainable under stock PEFT's adapters, through its trainable tokens."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn

from optlinear.errors import StateError, UnsupportedError
from optlinear.interop.engines import is_partitioned, whole
from optlinear.interop.stock_peft import inner_model, is_adapted_layer, stock_configs


class _OneTable(Protocol):
    """An embedding or a head, as `tokens.embeddings` describes it."""

    @property
    def outer(self) -> nn.Module: ...
    @property
    def copies(self) -> tuple[nn.Module, ...]: ...
    @property
    def weight(self) -> nn.Parameter: ...
    @property
    def size(self) -> int: ...


class _BothTables(Protocol):
    model: Any

    @property
    def tied(self) -> bool: ...
    def __iter__(self) -> Iterator[_OneTable]: ...


def check_trainable(tables: _BothTables) -> None:
    """Raise, before anything has changed, if a PEFT model could not train single rows."""
    configs = stock_configs(tables.model)
    for name, config in configs.items():
        if not hasattr(config, "trainable_token_indices") and not all(table.copies for table in tables):
            raise UnsupportedError(
                f"PEFT adapter {name!r} has a {type(config).__name__}, which can neither train nor save "
                "single token rows. Use PEFT's LoRA or an optlinear adapter, or list the embedding and "
                "head in `modules_to_save`."
            )
    if configs and tables.tied and len({bool(table.copies) for table in tables}) > 1:
        raise UnsupportedError(
            "The embedding and head are tied, but only one is in PEFT's `modules_to_save`, and PEFT cannot "
            "train single rows of the other. List both or neither."
        )
    for table in tables if configs else ():
        if is_adapted_layer(table.outer):
            raise UnsupportedError(
                "PEFT cannot train single rows of an embedding or head that is also in `target_modules`. "
                "Remove it from there."
            )
        if is_partitioned(table.weight) and not table.copies and table.weight.device.type != "cuda":
            raise UnsupportedError(
                f"PEFT trains rows of a partitioned table only on CUDA, and this one is on "
                f"{table.weight.device}. Create the adapter with `optlinear.Init` instead."
            )
    if configs and any(getattr(module, "merged_adapters", None) for module in tables.model.modules()):
        raise StateError("The PEFT adapter is merged. Call `unmerge_adapter()` before changing tokens.")


def train_rows(tables: _BothTables, adapter: str, config: Any, ids: list[int]) -> None:
    """Add these rows to PEFT's adapter of that name and config."""
    from peft.utils.other import TrainableTokensWrapper

    model, root = tables.model, inner_model(tables.model)
    names = {id(module): name for name, module in root.named_modules()}
    wanted = [table for table in tables if adapter not in getattr(table.outer, "modules_to_save", ())]
    shared = tables.tied and len(wanted) == 2
    source = None
    for table in wanted:
        name = names[id(table.outer)]
        wrapper = table.outer
        if not isinstance(wrapper, TrainableTokensWrapper):
            wrapper = TrainableTokensWrapper(wrapper, adapter, [], tied_adapter=source)
            root.set_submodule(name, wrapper.train(table.outer.training))
        if isinstance(wrapper.token_adapter.base_layer, nn.Linear):
            # TRL reads the head's `weight` and `bias`, and PEFT's wrapper passes on only the first.
            vars(wrapper)["bias"] = wrapper.token_adapter.base_layer.bias
        wrapper.update(adapter, token_indices=[], tied_adapter=source)
        rows = _extend(wrapper.token_adapter, adapter, table, ids)
        active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        wrapper.set_adapter([n for n in active if n in wrapper._adapters], config.inference_mode)
        if shared:
            source, config.trainable_token_indices = wrapper.token_adapter, rows
        else:
            earlier = config.trainable_token_indices
            earlier = earlier if isinstance(earlier, dict) else {}
            others = {key: value for key, value in earlier.items() if not f".{name}".endswith(f".{key}")}
            config.trainable_token_indices = {**others, name: rows}


def _extend(layer: Any, adapter: str, table: _OneTable, ids: list[int]) -> list[int]:
    """Add rows to one adapter of a `TrainableTokensLayer`. What it has learned is kept."""
    known = list(layer.token_indices[adapter])
    rows = known + sorted({i for i in ids if i < table.size} - set(known))
    base = whole(table.weight)[rows]
    old, values = layer.trainable_tokens_delta[adapter], base.to(torch.float32, copy=True)
    learned = (old != layer.trainable_tokens_original[adapter]).any(1, keepdim=True)
    values[: len(known)] = torch.where(learned, old.detach().to(values), values[: len(known)])
    if len(rows) > len(known):
        layer.trainable_tokens_delta[adapter] = nn.Parameter(values, requires_grad=old.requires_grad)
    else:
        old.data.copy_(values)
    layer.token_indices[adapter], layer.trainable_tokens_original[adapter] = rows, base
    return rows
