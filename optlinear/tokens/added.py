"""Adding tokens to a tokenizer, and rows for them to a model."""

import copy
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from optlinear.errors import ConfigError
from optlinear.interop.peft_tokens import check_trainable
from optlinear.layers.state import note_tokens
from optlinear.log import logger
from optlinear.tokens.decoding import plan_protection, protect
from optlinear.tokens.earlier import earlier_additions
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.resize import MAX_NEW_TOKENS, check_growth, resize_tables
from optlinear.tokens.settings import added_ids, listed, role_ids, text_tokenizer
from optlinear.tokens.survey import Survey
from optlinear.tokens.trainable import describe_training, train_rows
from optlinear.tokens.untrained import surveys, untrained_in

if TYPE_CHECKING:
    from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

METHODS = ("mean", "interpolation")


def add_new_tokens(
    model: "PreTrainedModel",
    tokenizer: "AnyTokenizer",
    new_tokens: Iterable["str | AddedToken"],
    method: str = "mean",
    interpolation: float = 0.5,
) -> list[int]:
    """Add tokens to the tokenizer, and give each a trainable row in the embedding and the head.

    Spare rows of a padded vocabulary are used before a table grows. An added token that the tokenizer has
    already gets a row if its own is missing or untrained, and otherwise its row is made trainable as it is.
    Other known tokens, and repeated ones, are skipped with a warning. Call this before you build the
    optimizer.

    Args:
        model: A plain, PEFT or optlinear model.
        tokenizer: Its tokenizer or processor, which is changed in place.
        new_tokens: A list of at most 100,000 strings or `AddedToken`s.
        method: With "mean" a new row starts at the mean of the trained rows. With "interpolation" it starts
            between that mean and the mean row of the pieces into which the token used to be split.
        interpolation: The weight of those pieces, from 0 to 1.

    Returns:
        The ids that got a row.

    Raises:
        ConfigError: An argument is wrong, or a token cannot be made to decode to its own text. Neither the
            model nor the tokenizer is changed.
        StateError: The tables must grow, but a training engine already manages them.
        UnsupportedError: The tables must grow, but stock PEFT has an adapter on one.

    Examples:
        >>> len(optlinear.add_new_tokens(model, tokenizer, ["<tool>", "</tool>"]))
        2
    """
    if method not in METHODS:
        raise ConfigError(f"method={method!r} is unknown. Use 'mean' or 'interpolation'.")
    if not isinstance(interpolation, int | float) or not 0 <= interpolation <= 1:
        raise ConfigError(f"interpolation={interpolation!r} must be a number from 0 to 1.")
    tables, inner = TokenTables(model), text_tokenizer(tokenizer)
    addition = plan_addition(tables, inner, new_tokens)
    changes = addition.apply(tables, inner, interpolation if method == "interpolation" else 0.0)
    note_tokens(model, tokenizer, changes)
    return list(addition.ids.values())


@dataclass(frozen=True)
class Addition:
    """A checked plan.

    Attributes:
        tokens: Those to add to the tokenizer.
        garbled: Those of them that must be protected from its decoder.
        ids: The id of each token that needs a row.
        kept: The id of each token whose row may have been learned, and so is trained from where it is.
    """

    tokens: list["str | AddedToken"]
    garbled: list[str]
    ids: dict[str, int]
    kept: dict[str, int]
    skipped: list[str]
    surveys: list[Survey]

    def apply(
        self, tables: TokenTables, tokenizer: "PreTrainedTokenizerBase", share: float = 0.0
    ) -> list[str]:
        """Carry it out, with `share` as the weight of the pieces. Returns a sentence for each change."""
        if self.skipped:
            logger.warning("Skipped new tokens that are known or repeated: %s.", listed(self.skipped))
        changes = self._add(tables, tokenizer, share) if self.ids else []
        if self.kept and train_rows(TokenTables(tables.model), list(self.kept.values())):
            changes.append(f"Made the rows of {listed(self.kept)} trainable.")
        return changes

    def _add(self, tables: TokenTables, tokenizer: "PreTrainedTokenizerBase", share: float) -> list[str]:
        ids, old_size = list(self.ids.values()), tables.size
        rows = [self._rows(survey, tokenizer, share) for survey in self.surveys]
        earlier_additions(tokenizer).note_spare(self.surveys, ids)
        tokenizer.add_tokens(self.tokens)
        protect(tokenizer, self.garbled)
        resize_tables(tables.model, max(ids) + 1)
        for survey, values in zip(self.surveys, rows, strict=True):
            tables.write(survey.table, ids, values)
        place = f"growing the vocabulary to {tables.size:,}" if tables.size > old_size else "in existing rows"
        training = describe_training(tables, train_rows(tables, ids))
        return [f"Added {listed(self.ids)}, {place}{training}."]

    def _rows(self, survey: Survey, tokenizer: "PreTrainedTokenizerBase", share: float) -> torch.Tensor:
        rows = survey.mean.repeat(len(self.ids), 1)
        splits = earlier_additions(tokenizer).pieces
        for row, (text, own) in zip(rows, self.ids.items(), strict=True) if share else ():
            if text not in splits:
                splits[text] = tokenizer.encode(text, add_special_tokens=False)
            pieces = [i for i in splits[text] if i != own and i < len(survey.values)]
            if pieces:
                row.lerp_(survey.values[pieces].float().mean(0), share)
        return rows


def plan_addition(
    tables: TokenTables, tokenizer: "PreTrainedTokenizerBase", new_tokens: Iterable["str | AddedToken"]
) -> Addition:
    """Check everything that could stop the addition, and change nothing."""
    tokens = _checked(new_tokens)
    if not tokens:
        return Addition([], [], {}, {}, [], [])
    vocabulary, found = tokenizer.get_vocab(), surveys(tables)
    # A tokenizer that was extended for another model knows tokens that this one has no trained row for.
    bare = set(range(tables.embedding.size, len(tokenizer)))
    known = {vocabulary[str(token)] for token in tokens if str(token) in vocabulary} - bare
    if known:
        bare |= added_ids(tokenizer) & set().union(*(untrained_in(s, tables, tokenizer) for s in found))
        bare |= {i for i in known - tables.written if earlier_additions(tokenizer).is_still_spare(found, i)}
    # Nothing tells a learned row from a spare one with random values, so these are trained and not reset.
    unsure = added_ids(tokenizer) - role_ids(tokenizer) - tables.written
    wanted: dict[str, Any] = {}
    kept: dict[str, int] = {}
    skipped = []
    for token in tokens:
        text = str(token)
        if text in wanted or text in kept:
            skipped.append(text)
        elif text not in vocabulary or vocabulary[text] in bare:
            wanted[text] = token
        elif vocabulary[text] in unsure:
            kept[text] = vocabulary[text]
        else:
            skipped.append(text)
    unknown = [token for text, token in wanted.items() if text not in vocabulary]
    extended, garbled = _trial(tokenizer, unknown) if unknown else (vocabulary, [])
    ids = {text: extended[text] for text in wanted}
    if ids:
        check_growth(tables, max(ids.values()) + 1)
    if ids or kept:
        check_trainable(tables)
    return Addition(unknown, garbled, ids, kept, skipped, found)


def lacks_row(tables: TokenTables, tokenizer: "PreTrainedTokenizerBase", token: str) -> bool:
    """Whether the token is unknown, lies beyond the table, or has a spare row that a load has yet to set."""
    i, earlier = tokenizer.get_vocab().get(token), earlier_additions(tokenizer)
    if i is None or i >= tables.embedding.size:
        return True
    return i in earlier.spare_rows and i not in tables.written and earlier.is_still_spare(surveys(tables), i)


def _checked(new_tokens: object) -> list["str | AddedToken"]:
    if isinstance(new_tokens, str | bytes | Set | Mapping) or not isinstance(new_tokens, Iterable):
        raise ConfigError(
            f"new_tokens is a {type(new_tokens).__name__}, but must be a list, whose order gives the ids. "
            'Write it like `["<tool>", "</tool>"]`.'
        )
    tokens = list(islice(new_tokens, MAX_NEW_TOKENS + 1))
    if len(tokens) > MAX_NEW_TOKENS:
        raise ConfigError(f"new_tokens has more than {MAX_NEW_TOKENS:,} entries, the most that can be added.")
    for position, token in enumerate(tokens):
        text = getattr(token, "content", token)
        if not isinstance(text, str) or not text:
            raise ConfigError(
                f"new_tokens[{position}] is {token!r}, but must be a non-empty string or `AddedToken`."
            )
    return tokens


def _trial(
    tokenizer: "PreTrainedTokenizerBase", tokens: list["str | AddedToken"]
) -> tuple[dict[str, int], list[str]]:
    """Try the addition on a copy, since it cannot be undone. Returns the ids, and the tokens to protect."""
    trial, taken = copy.deepcopy(tokenizer), set(tokenizer.get_vocab().values())
    trial.add_tokens(copy.deepcopy(tokens))
    vocabulary = trial.get_vocab()
    lost = [
        str(token) for token in tokens if vocabulary.get(str(token)) in taken or str(token) not in vocabulary
    ]
    if lost:
        raise ConfigError(
            f"This tokenizer gives {listed(lost)} no id of its own. If it normalises text, pass the "
            "normalised spelling or `AddedToken(text, normalized=False)`."
        )
    return vocabulary, plan_protection(trial, [str(token) for token in tokens])
