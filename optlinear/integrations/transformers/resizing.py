"""`resize_token_embeddings` on a frozen model: the rows that new tokens get are trained and saved."""

from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from optlinear.checkpoint import companions
from optlinear.checkpoint.base_source import files_of
from optlinear.integrations.patching import Function, given_arguments
from optlinear.layers.overlays import Overlaid
from optlinear.layers.record import ModelState, state_of
from optlinear.layers.token_rows import train_token_rows
from optlinear.loading.scope import suspended
from optlinear.log import warn
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.resize import resizing, set_table_size


def resize(stock: Function, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    given, before = given_arguments(stock, model, *args, **kwargs), TokenTables(model).size
    if any(isinstance(m, Overlaid) for m in (model.get_input_embeddings(), model.get_output_embeddings())):
        # transformers would make new modules, without the adapter's part of the old ones.
        step = given["pad_to_multiple_of"] or 1
        set_table_size(model, -(-(given["new_num_tokens"] or before) // step) * step)
    else:
        with suspended(), resizing(model):
            stock(model, *args, **kwargs)
    after = TokenTables(model).size
    known = before if given["new_num_tokens"] is None else _tokens_of_base(model)
    if known is None and after <= before:
        warn(
            "The base has no tokenizer, so it is not known which rows are spare. If new tokens took such "
            "rows, they are not trained: add them with optlinear.add_new_tokens instead."
        )
    if new := range(min(before, known or before), after):
        train_token_rows(model, new)


def _tokens_of_base(model: PreTrainedModel) -> int | None:
    """The length of the base's own tokenizer. A padded table's rows after those are spare."""
    state = state_of(model) or ModelState()
    if state.source is None:
        return None
    # Tokenizers and the hub raise exceptions of their own. The caller warns where it matters.
    with suppress(Exception):
        folder = files_of(state.source, companions.TOKENIZER)
        if companions.has_tokenizer(companions.tokenizer_files(folder)):
            return len(AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False))
    return None
