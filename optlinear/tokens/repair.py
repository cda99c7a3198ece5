"""All token repairs together, as `Init` runs them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from optlinear.layers.state import note_tokens
from optlinear.tokens.added import plan_addition
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.pad import choose_pad, set_pad
from optlinear.tokens.settings import text_tokenizer
from optlinear.tokens.untrained import needed_ids, reset_untrained, rows_needed
from optlinear.tokens.usage import measure_usage

if TYPE_CHECKING:
    from transformers import AddedToken, PreTrainedModel

    from optlinear.layers.state import AnyTokenizer


def repair_tokens(
    model: "PreTrainedModel",
    tokenizer: "AnyTokenizer",
    new_tokens: Iterable["str | AddedToken"] = (),
    train_dataset: object = None,
) -> None:
    """Add `new_tokens`, settle the pad, and reset the untrained tokens that are in use.

    Everything is checked before the first change. The pad is chosen before any row is reset, while
    untrained tokens can still be recognised, and new tokens get their ids before a new pad does.
    """
    tables, inner = TokenTables(model), text_tokenizer(tokenizer)
    addition = plan_addition(tables, inner, new_tokens)
    usage = measure_usage(tokenizer, train_dataset)
    for i in addition.ids.values():
        usage.data.pop(i, None)
    rows_needed(tables, needed_ids(tables, inner, usage))
    pad = choose_pad(tables, tokenizer, usage.ids | set(addition.ids.values()))

    changes = usage.notes + addition.apply(tables, inner)
    changes += reset_untrained(TokenTables(model), inner, usage)[1]
    changes += set_pad(TokenTables(model), inner, pad)
    note_tokens(model, tokenizer, changes)
