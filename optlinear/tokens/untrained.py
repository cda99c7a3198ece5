"""Finding the tokens that pretraining never updated, and giving them a start."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optlinear.errors import ConfigError
from optlinear.interop.peft_tokens import check_trainable
from optlinear.layers.state import note_tokens
from optlinear.tokens.embeddings import TokenTables
from optlinear.tokens.resize import check_growth, resize_tables
from optlinear.tokens.settings import added_ids, configured_ids, listed, role_ids, text_tokenizer
from optlinear.tokens.survey import EPS, Survey
from optlinear.tokens.trainable import describe_training, train_rows
from optlinear.tokens.usage import Usage, measure_usage

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

_MOST_SPARE = 4096


def find_untrained_tokens(model: "PreTrainedModel", tokenizer: "AnyTokenizer", eps: float = EPS) -> list[int]:
    """Find the tokens whose row in the embedding or the head was never trained.

    A row counts as untrained if it is zero. So does that of an added or special token, if it is almost
    parallel to at least three other such rows or spare rows: their cosine, after the mean is subtracted,
    exceeds 0.98. A row that is at the mean counts as repaired. One that still holds its random initial value
    is not found.

    Args:
        model: A plain, PEFT or optlinear model.
        tokenizer: Its tokenizer or processor.
        eps: A row counts as zero if none of its values is larger than this.

    Returns:
        The tokens' ids, sorted.

    Raises:
        ConfigError: The model has no token embedding, or an argument is wrong.

    Examples:
        >>> untrained = tokenizer.convert_ids_to_tokens(optlinear.find_untrained_tokens(model, tokenizer))
    """
    tokenizer, tables = text_tokenizer(tokenizer), TokenTables(model)
    return sorted(set().union(*(untrained_in(s, tables, tokenizer) for s in surveys(tables, eps))))


def mean_of_trained_tokens(model: "PreTrainedModel", eps: float = EPS) -> tuple[Tensor, Tensor | None]:
    """Compute the mean of the trained rows of the embedding, and of the head.

    Args:
        model: A plain, PEFT or optlinear model.
        eps: Rows with no value larger than this are left out, as are those almost parallel to three others.

    Returns:
        The two means in fp32. The second is None if the model has no head.

    Raises:
        ConfigError: The model has no token embedding.
        StateError: No row of the table is trained.

    Examples:
        >>> embedding_mean, head_mean = optlinear.mean_of_trained_tokens(model)
    """
    tables = TokenTables(model)
    means = [survey.mean for survey in surveys(tables, eps)]
    return means[0], None if tables.head is None else means[-1].clone()


def fix_untrained_tokens(
    model: "PreTrainedModel",
    tokenizer: "AnyTokenizer",
    train_dataset: object = None,
    ignored_tokenizer_names: Iterable[str] = (),
    eps: float = EPS,
    scale_by_frequency: bool = False,
    *,
    IGNORED_TOKENIZER_NAMES: Iterable[str] = (),
) -> list[int]:
    """Reset the untrained tokens that the chat template or the data uses, and make their rows trainable.

    `Init` does this when it is given a tokenizer. Each such row becomes the mean of its table's trained rows.
    With a data set, call this on all ranks.

    Args:
        model: A plain, PEFT or optlinear model.
        tokenizer: Its tokenizer or processor.
        train_dataset: The training data. Without it only the chat template's tokens are repaired.
        ignored_tokenizer_names: Do nothing if the tokenizer's or the model's `name_or_path` is among these.
        eps: As for `find_untrained_tokens`.
        scale_by_frequency: Multiply each new row by its token's count in the data, over the highest count
            among the repaired tokens. A token that occurs only in the template is not scaled.
        IGNORED_TOKENIZER_NAMES: Another spelling of `ignored_tokenizer_names`.

    Returns:
        The sorted ids that were reset or newly made trainable. A second call returns none.

    Raises:
        ConfigError: An argument is wrong, or the data holds ids that the tokenizer lacks.

    Examples:
        >>> repaired = optlinear.fix_untrained_tokens(model, tokenizer, ["Some training text."])
    """
    name, tables = text_tokenizer(tokenizer).name_or_path, TokenTables(model)
    _check_eps(eps)
    if scale_by_frequency and train_dataset is None:
        raise ConfigError("scale_by_frequency=True needs token counts. Pass `train_dataset`.")
    lists = (ignored_tokenizer_names, IGNORED_TOKENIZER_NAMES)
    ignored = [entry for names in lists for entry in ([names] if isinstance(names, str) else names)]
    for kind, own in (("tokenizer", name), ("model", getattr(tables.model, "name_or_path", None))):
        if own in ignored:
            note_tokens(model, tokenizer, [f"Untrained tokens were left alone: {kind} {own!r} is ignored."])
            return []
    usage = measure_usage(tokenizer, train_dataset)
    ids, changes = reset_untrained(tables, text_tokenizer(tokenizer), usage, eps, scale_by_frequency)
    note_tokens(model, tokenizer, usage.notes + changes)
    return ids


def reset_untrained(
    tables: TokenTables,
    tokenizer: "PreTrainedTokenizerBase",
    usage: Usage,
    eps: float = EPS,
    scale_by_frequency: bool = False,
) -> tuple[list[int], list[str]]:
    """The work of `fix_untrained_tokens`: its ids, and a sentence for each change."""
    needed = needed_ids(tables, tokenizer, usage)
    size = rows_needed(tables, needed)
    found = surveys(tables, eps) if needed else []
    added = needed & added_ids(tokenizer)
    resets = [
        sorted(needed & untrained_in(survey, tables, tokenizer).union(range(survey.table.size, size)))
        for survey in found
    ]
    reset = sorted(set().union(*resets))
    # A row that an earlier call or a resize initialised keeps its value, but must still be learned.
    waiting = sorted(tables.written.union(reset, *(survey.at_mean(added) for survey in found)))
    if not waiting:
        return [], []
    check_trainable(tables)
    means = [survey.mean for survey in found]
    resize_tables(tables.model, size)
    highest = max((usage.data[i] for i in reset), default=0)
    for survey, mean, ids in zip(found, means, resets, strict=True):
        shares = [usage.data[i] / highest if scale_by_frequency and usage.data[i] else 1.0 for i in ids]
        tables.write(survey.table, ids, torch.tensor(shares).to(mean)[:, None] * mean)
    grew = train_rows(tables, waiting)

    changes = []
    if reset:
        names = listed(tokenizer.convert_ids_to_tokens(reset))
        changes.append(f"Reset untrained {names} to the trained mean{describe_training(tables, grew)}.")
    if grew and not reset:
        changes.append(f"Made the rows of {listed(tokenizer.convert_ids_to_tokens(waiting))} trainable.")
    return (waiting if grew and not reset else reset), changes


def needed_ids(tables: TokenTables, tokenizer: "PreTrainedTokenizerBase", usage: Usage) -> set[int]:
    """The tokens that must be learned. A special token counts only if it is an eos or is in the template."""
    strangers = sorted(i for i in usage.data if not 0 <= i < max(len(tokenizer), tables.embedding.size))
    if strangers:
        raise ConfigError(
            f"train_dataset holds token id {strangers[-1]}, but the tokenizer has {len(tokenizer):,} tokens. "
            "Tokenize the data with this tokenizer."
        )
    eos = role_ids(tokenizer, ["eos"]) | configured_ids(tables.model, "eos_token_id")
    return usage.template | (set(usage.data) - (role_ids(tokenizer) - eos))


def rows_needed(tables: TokenTables, ids: set[int]) -> int:
    """The size that gives each token a row. A head may lack tokens that are only ever read."""
    size = max((i + 1 for i in ids if i >= tables.embedding.size), default=0)
    check_growth(tables, size)
    return size


def surveys(tables: TokenTables, eps: float = EPS) -> list[Survey]:
    _check_eps(eps)
    tables.require_values()
    return [Survey(table, eps) for table in tables.distinct]


def untrained_in(survey: Survey, tables: TokenTables, tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    return survey.untrained(added_ids(tokenizer) - tables.written, len(tokenizer))


def unused_tail(tables: TokenTables) -> int:
    """The first of the rows that end the tables and look untrained, as the spare rows of padding do."""
    last = range(max(0, tables.size - _MOST_SPARE), tables.size)
    unused: set[int] = set()
    for survey in surveys(tables):
        unused |= survey.untrained(last, tables.size) | survey.at_mean(last)
    return next((i + 1 for i in reversed(last) if i not in unused), last.start)


def _check_eps(eps: float) -> None:
    if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise ConfigError(f"eps={eps!r} must be a finite number, zero or more.")
