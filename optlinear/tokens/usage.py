"""Which tokens the chat template and the training data use."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from optlinear.errors import ConfigError
from optlinear.tokens.settings import ROLES, text_tokenizer
from optlinear.weight import ranks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from optlinear.layers.state import AnyTokenizer

STREAM_ROWS = 10_000

_BATCH = 256
_MARK = "OPTLINEARCONTENT"
_PROBES = (("system", "user", "assistant", "user"), ("user", "assistant"), ("user", "assistant", "tool"))
ROW_FORMS = "A row must be text, a list of token ids, chat messages, or a dict that holds one of those."


@dataclass
class Usage:
    """The token ids in the template, their counts in the data of all ranks, and what was left unread."""

    template: set[int]
    data: Counter[int] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def ids(self) -> set[int]:
        return self.template | set(self.data)


def measure_usage(tokenizer: "AnyTokenizer", dataset: object = None) -> Usage:
    """Scan the template and the data. With a data set, every rank must call this."""
    templates = chat_templates(tokenizer)
    tokenizer = text_tokenizer(tokenizer)
    usage = Usage(set().union(*(_template_ids(tokenizer, template) for template in templates)))
    if dataset is None:
        return usage
    with ranks.together("Scanning train_dataset for tokens", {}) as task:
        rows = _rows(dataset, usage.notes)
        counts = _count(rows, tokenizer, templates[0] if templates else None)
        for pairs in task.meet(list(counts.items())):
            usage.data.update(dict(pairs))
    return usage


def chat_templates(tokenizer: "AnyTokenizer") -> list[str]:
    """The chat templates, the default first. A processor's own come before its tokenizer's."""
    found = getattr(tokenizer, "chat_template", None) or text_tokenizer(tokenizer).chat_template
    if isinstance(found, Mapping):
        return [found[name] for name in sorted(found, key=lambda name: name != "default")]
    return [found] if found else []


def _template_ids(tokenizer: "PreTrainedTokenizerBase", template: str) -> set[int]:
    """Tokens that the template's source names, and those in sample conversations that it renders."""
    source = re.sub(r"\{#.*?#\}", "", template, flags=re.DOTALL)
    ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.content in source}
    ids |= {
        getattr(tokenizer, f"{role}_token_id") for role in ROLES if re.search(rf"\b{role}_token\b", source)
    }
    for roles in _PROBES:
        for content in (_MARK, [{"type": "text", "text": _MARK}]):
            messages = [{"role": role, "content": content} for role in roles]
            text = _render(tokenizer, template, messages, add_generation_prompt=True)
            if text is not None:
                pieces = _encode(tokenizer, text.split(_MARK))
                ids |= {i for piece in pieces for i in piece} - {tokenizer.unk_token_id}
                break
    return ids - {None}


def _render(
    tokenizer: "PreTrainedTokenizerBase", template: str, messages: list[Any], **options: Any
) -> str | None:
    """None if the template refuses this conversation: many allow only some roles, in some orders."""
    from jinja2 import TemplateError, TemplateSyntaxError

    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is not valid Jinja: {error}. Correct `chat_template`."
        ) from error
    except (TemplateError, TypeError):
        return None


def _encode(tokenizer: "PreTrainedTokenizerBase", texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []


def _rows(dataset: Any, notes: list[str]) -> Iterator[Any]:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    is_single = isinstance(dataset, str | bytes | Mapping) or hasattr(dataset, "iloc")
    if is_single or not (indexed or isinstance(dataset, Iterable)):
        raise ConfigError(
            f"train_dataset is a {type(dataset).__name__}, but must hold one example per row: a `datasets` "
            'set, a list or a stream. Of several splits pass one, such as `dataset["train"]`.'
        )
    if indexed and not isinstance(dataset, IterableDataset):
        yield from dataset if isinstance(dataset, Iterable) else (dataset[i] for i in range(len(dataset)))
        return
    stream = iter(dataset)
    if stream is iter(dataset):
        raise ConfigError(
            f"train_dataset is a {type(dataset).__name__}, which can be read only once, so scanning it for "
            "tokens would use it up. Pass a list of some of its rows, or a stream that can be read again."
        )
    yield from islice(stream, STREAM_ROWS)
    if next(stream, None) is not None:
        notes.append(f"Only the first {STREAM_ROWS:,} rows of the stream were scanned for tokens.")


def _count(rows: Iterator[Any], tokenizer: "PreTrainedTokenizerBase", template: str | None) -> Counter[int]:
    counts: Counter[int] = Counter()
    texts: list[str] = []
    for number, row in enumerate(rows):
        ids = row_ids(row)
        if ids is not None:
            counts.update(ids)
            continue
        found = list(row_texts(row, tokenizer, template))
        if not found and number == 0:
            what = (
                f"has the columns {list(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
            )
            raise ConfigError(f"The first row of train_dataset {what}, with no text or tokens. {ROW_FORMS}")
        texts += found
        if len(texts) >= _BATCH:
            counts.update(i for ids in _encode(tokenizer, texts) for i in ids)
            texts.clear()
    counts.update(i for ids in _encode(tokenizer, texts) for i in ids)
    return counts


def row_ids(row: Any, source: str = "train_dataset") -> list[int] | None:
    """The ids of a tokenized row, without its padding; None for any other row."""
    if not isinstance(row, Mapping):
        return _integers(row)
    columns = [
        key for key in row if re.fullmatch(r"(.*input|prompt|completion|chosen|rejected)_ids", str(key))
    ]
    if not columns:
        return None
    ids: list[int] = []
    for column in columns:
        values = _integers(row[column])
        if values is None:
            raise ConfigError(f"Column {column!r} of {source} holds {row[column]!r:.60}, not token ids.")
        mask = _integers(row.get(column.removesuffix("input_ids") + "attention_mask"))
        ids += [i for i, kept in zip(values, mask, strict=True) if kept] if mask else values
    # Labels usually repeat the inputs, but those of an encoder-decoder are other tokens.
    inputs = set(ids)
    return ids + [i for i in _integers(row.get("labels")) or () if i >= 0 and i not in inputs]


def _integers(value: Any) -> list[int] | None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple) or (value and isinstance(value[0], str | Mapping)):
        return None
    try:
        array = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    return None if array.numel() and array.is_floating_point() else array.flatten().long().tolist()


def row_texts(value: Any, tokenizer: "PreTrainedTokenizerBase", template: str | None) -> Iterator[str]:
    """Every string in a row. Conversations go through the template, where it accepts them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from row_texts(item, tokenizer, template)
    elif isinstance(value, list | tuple):
        is_chat = bool(value) and all(isinstance(item, Mapping) and "role" in item for item in value)
        if is_chat and template and (text := _render(tokenizer, template, list(value))) is not None:
            yield text
        else:
            for item in value:
                yield from row_texts(item, tokenizer, template)
