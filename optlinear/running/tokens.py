"""Repairing the tokens of a script's model, which the script may load before or after its tokenizer."""

import weakref
from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import nn

from optlinear.errors import StateError
from optlinear.layers.state import state_of
from optlinear.model.refresh import refresh
from optlinear.running.options import RunOptions
from optlinear.tokens import repair_tokens
from optlinear.tokens.settings import text_tokenizer
from optlinear.tokens.usage import row_ids
from optlinear.weight import ranks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

_CHECKED_ROWS = 1000
_TOO_EARLY = (
    "The script tokenized it before its tokens were repaired. Add --trained 1, or the number of the trained "
    "model, to repair them as that loads. If the script tokenizes even earlier, it needs Init."
)


class TokenRepairs:
    """Repairs a trained model's tokens as soon as its tokenizer is known, and again when its data is."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self._loaded: list[weakref.ref[PreTrainedTokenizerBase]] = []
        # From the last trainer that was made, until they have been used.
        self._tokenizer: AnyTokenizer | None = None
        self._dataset: object = None

    def note_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._loaded.append(weakref.ref(tokenizer))

    def note_trainer(self, tokenizer: "AnyTokenizer | None", dataset: object) -> None:
        self._tokenizer, self._dataset = tokenizer, dataset

    def repair(self, model: Any) -> list[str]:
        """Returns a sentence for each change so far."""
        if not self.options.changes_tokens:
            return []
        state = state_of(model).tokens
        is_first = state.changes is None
        tokenizer = self._tokenizer or state.tokenizer or self._of_same_name(model)
        if tokenizer is None or not (is_first or self._tokenizer or self._dataset is not None):
            return []
        dataset, self._tokenizer, self._dataset = self._dataset, None, None
        has_new_tokens = not is_first and text_tokenizer(tokenizer) is text_tokenizer(state.tokenizer)
        with ranks.alone(self.options.local):
            repair_tokens(model, tokenizer, () if has_new_tokens else self.options.new_tokens, dataset)
        refresh(model)
        return state.changes or []

    def _of_same_name(self, model: Any) -> "PreTrainedTokenizerBase | None":
        alive = (tokenizer for reference in self._loaded if (tokenizer := reference()) is not None)
        return next((one for one in alive if one.name_or_path == model.name_or_path), None)

    def check(self, model: nn.Module, dataset: Any = None) -> None:
        """Raise if the repairs have not been made, or came too late for the data."""
        if not self.options.changes_tokens:
            return
        state = state_of(model).tokens
        if state.changes is None or state.tokenizer is None:
            raise StateError(
                "The options ask for changes to the tokens, but the script has loaded no tokenizer from the "
                "model's path, and has given its trainer none. Leave them out."
            )
        # A stream is tokenized as it is read, and so never too early.
        if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
            for number in islice(range(len(dataset)), _CHECKED_ROWS):
                self._check_row(text_tokenizer(state.tokenizer), dataset[number], number)

    def _check_row(self, tokenizer: "PreTrainedTokenizerBase", row: Any, number: int) -> None:
        ids = row_ids(row)
        if ids is None:
            return
        text = tokenizer.decode(ids) if self.options.new_tokens else ""
        for token in self.options.new_tokens:
            if token in text and tokenizer.convert_tokens_to_ids(token) not in ids:
                raise StateError(f"Row {number} of the training data has {token!r} in pieces. {_TOO_EARLY}")
        # Without labels, a collator tells the padding by the tokenizer's pad.
        if isinstance(row, Mapping) and "labels" not in row and {"input_ids", "attention_mask"} <= row.keys():
            pairs = zip(row["input_ids"], row["attention_mask"], strict=True)
            if any(not is_kept and i != tokenizer.pad_token_id for i, is_kept in pairs):
                raise StateError(
                    f"Row {number} of the training data is padded with another token than the pad, so that "
                    "would be learned. The script has padded it before its pad was repaired. Leave the token "
                    "options out, or have its collator do the padding."
                )
