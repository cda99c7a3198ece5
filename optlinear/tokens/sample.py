"""From the user's calibration data to batches of token ids."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from optlinear.config import LEAST_SAMPLE, CalibrationConfig, Sample
from optlinear.errors import ConfigError
from optlinear.tokens.settings import text_tokenizer
from optlinear.tokens.usage import ROW_FORMS, chat_templates, row_ids, row_texts
from optlinear.weight.digests import digest

if TYPE_CHECKING:
    from optlinear.layers.state import AnyTokenizer

_TOKENS, _SEQ_LEN, _BATCH_TOKENS = 8192, 512, 2048
# Reading ends after this many rows for each token that is wanted, so that a stream of empty rows ends too.
_ROWS_A_TOKEN = 4
# A row that has one of these columns is read from that alone.
_MAIN_COLUMNS = ("messages", "text")


def _settle(value: object) -> tuple[CalibrationConfig, int, int]:
    """Return the config, the number of tokens to take, and the longest sequence."""
    config = value if isinstance(value, CalibrationConfig) else CalibrationConfig(value)
    ids = config.data.get("input_ids") if isinstance(config.data, Mapping) else config.data
    shape: Any = getattr(ids, "shape", ()) if hasattr(ids, "tolist") else ()
    tokens, length = (shape[0] * shape[1], shape[1]) if len(shape) == 2 else (_TOKENS, _SEQ_LEN)
    return config, config.max_tokens or tokens, config.seq_len or max(2, length)


def planned_sample(value: object) -> Sample | None:
    """A sample of the greatest size that `value` may give. Its data is not read."""
    if value is None:
        return None
    config, tokens, length = _settle(value)
    ids = torch.empty(-(-tokens // length), min(length, tokens), device="meta")
    return Sample(ids.split(max(1, _BATCH_TOKENS // length)), config.max_columns)


def take_sample(value: object, tokenizer: "AnyTokenizer | None") -> Sample | None:
    """Turn the user's data into batches of token ids. The same data always gives the same sample."""
    if value is None:
        return None
    config, tokens, length = _settle(value)
    rows = (_ids(row, tokenizer) for row in _rows(config.data, _ROWS_A_TOKEN * tokens))
    first = None if tokenizer is None else text_tokenizer(tokenizer).bos_token_id
    by_length = defaultdict(list)
    for sequence in _joined(_pieces(rows, length, tokens, first), length, tokens):
        by_length[len(sequence)].append(sequence)
    batches = tuple(
        batch
        for size, sequences in by_length.items()
        for batch in torch.tensor(sequences, device="cpu").split(max(1, _BATCH_TOKENS // size))
    )
    shapes = [tuple(batch.shape) for batch in batches]
    sample = Sample(batches, config.max_columns, f"{digest(*batches, shapes, config.max_columns):x}")
    if sample.tokens < LEAST_SAMPLE:
        raise ConfigError(
            f"The calibration data gives {sample.tokens} tokens, but at least {LEAST_SAMPLE} are needed, and "
            f"{_TOKENS:,} are usual. Pass the texts or token ids themselves, not a name or a path."
        )
    return sample


def _rows(data: Any, most: int) -> Iterator[Any]:
    """A stream's first rows. Other data is shuffled in a fixed way, since it may be sorted by topic."""
    if isinstance(data, Mapping) and "input_ids" in data:
        columns = {name: data[name] for name in ("input_ids", "attention_mask") if name in data}
        is_single = not len(ids := data["input_ids"]) or _is_id(ids[0])
        rows = zip(*columns.values(), strict=True)
        data = [columns] if is_single else [dict(zip(columns, row, strict=True)) for row in rows]
    if isinstance(data, str):
        return iter([data])
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if (
        isinstance(data, bytes | Mapping)
        or hasattr(data, "iloc")
        or not (is_indexed or isinstance(data, Iterable))
    ):
        raise ConfigError(
            f"calibration is a {type(data).__name__}, but must be a list of texts, token ids, or a data set. "
            'Of several splits pass one, such as `dataset["train"]`.'
        )
    if not is_indexed or isinstance(data, IterableDataset):
        return islice(data, most)
    if len(data) and _is_id(data[0]):
        return iter([data])
    return (data[index] for index in random.Random(0).sample(range(len(data)), min(len(data), most)))


def _is_id(value: object) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", None) == 0


def _ids(row: Any, tokenizer: "AnyTokenizer | None") -> list[int]:
    if isinstance(row, Mapping) and "input_ids" in row:
        row = {name: row[name] for name in ("input_ids", "attention_mask") if name in row}
    ids = row_ids(row, "the calibration data")
    if ids is not None:
        if min(ids, default=0) < 0:
            raise ConfigError(f"The calibration data has the token id {min(ids)}. Pass inputs, not labels.")
        return ids
    if isinstance(row, Mapping):
        row = next(({name: row[name]} for name in _MAIN_COLUMNS if name in row), row)
    own: Any = None if tokenizer is None else text_tokenizer(tokenizer)
    template = None if tokenizer is None else next(iter(chat_templates(tokenizer)), None)
    texts = list(row_texts(row, own, template))
    if not texts:
        # Data sets have None where a text is missing.
        if isinstance(row, Mapping) and None in row.values():
            return []
        raise ConfigError(f"A row of the calibration data has no text or tokens: {row!r:.80}. {ROW_FORMS}")
    if own is None:
        raise ConfigError("The calibration data is text, so Init needs tokenizer=. Or pass token ids.")
    if not (text := "\n".join(texts)).strip():
        return []
    has_start = own.bos_token is not None and text.startswith(own.bos_token)
    return own(text, add_special_tokens=not has_start, verbose=False)["input_ids"]


def _pieces(rows: Iterable[list[int]], length: int, wanted: int, first: int | None) -> Iterator[list[int]]:
    """The start of every row, and then the rest of the long ones. Each piece repeats a start token."""
    later: list[list[int]] = []
    for ids in rows:
        yield ids[:length]
        head = ids[:1] if ids[:1] == [first] else []
        step = length - len(head)
        starts = range(length, len(ids), step)[: max(0, wanted // step + 1 - len(later))]
        later += [head + ids[start : start + step] for start in starts]
    yield from later


def _joined(pieces: Iterable[list[int]], length: int, wanted: int) -> Iterator[list[int]]:
    """Sequences of whole pieces, with at most `wanted` tokens in all."""
    sequence: list[int] = []
    for piece in pieces:
        piece = piece[:wanted]
        if len(sequence) + len(piece) > length:
            yield sequence
            sequence = []
        sequence += piece
        wanted = wanted - len(piece)
        if not wanted:
            break
    if sequence:
        yield sequence
