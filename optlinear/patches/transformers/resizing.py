"""`resize_token_embeddings` on a frozen model: the rows that new tokens get are trained and saved."""

import math
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from optlinear.checkpoint import companions
from optlinear.checkpoint.base_source import files_of
from optlinear.layers.overlays import Overlaid
from optlinear.layers.state import state_of
from optlinear.layers.token_rows import train_token_rows
from optlinear.loading.scope import suspended
from optlinear.model.hf.marking import prepare_models
from optlinear.patches.patch import Function, given_arguments
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.resize import resizing, set_table_size
from optlinear.tokens.untrained import unused_tail


def resize_token_embeddings(stock: Function) -> Function:
    def resize(self: PreTrainedModel, *args: Any, **kwargs: Any) -> nn.Module:
        _resize(stock, self, *args, **kwargs)
        prepare_models(self)
        return self.get_input_embeddings()

    return resize


def _resize(stock: Function, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    given, before = given_arguments(stock, model, *args, **kwargs), TokenTables(model).size
    first_spare = before if given["new_num_tokens"] is None else _first_spare_row(model)
    if any(isinstance(m, Overlaid) for m in (model.get_input_embeddings(), model.get_output_embeddings())):
        # transformers would make new modules, without the adapter's part of the old ones.
        step = given["pad_to_multiple_of"] or 1
        wanted = given["new_num_tokens"] or before
        set_table_size(model, math.ceil(wanted / step) * step)
    else:
        with suspended(), resizing(model):
            stock(model, *args, **kwargs)
    new = range(min(before, first_spare), TokenTables(model).size)
    if new:
        train_token_rows(model, new)


def _first_spare_row(model: PreTrainedModel) -> int:
    """By the base's own tokenizer, or if it has none, by the values of the rows."""
    tables, known = TokenTables(model), _tokens_of_base(model)
    if known is not None:
        return known
    return tables.size if any(table.weight.is_meta for table in tables) else unused_tail(tables)


def _tokens_of_base(model: PreTrainedModel) -> int | None:
    """The length of the base's own tokenizer. A padded table's rows after those are spare."""
    state = state_of(model)
    if state.base.source is None:
        return None
    # Tokenizers and the hub raise exceptions of their own.
    with suppress(Exception):
        folder = files_of(state.base.source, companions.TOKENIZER)
        if companions.has_tokenizer(companions.tokenizer_files(folder)):
            return len(AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False))
    return None
