"""Reading training examples from JSONL, JSON, CSV or text files, as people save them."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset

DEFAULT_DATA = Path(__file__).parent / "data" / "questions.jsonl"
KNOWN_COLUMNS = (
    ("messages",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("text",),
)
ROLES = ("system", "developer", "user", "assistant", "tool")

Row = tuple[str, dict[str, Any]]  # Where in the file it is, and its values by column.

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING = r'("(?:[^"\\]|\\.)*+")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])", re.DOTALL)
_GAP = re.compile(r"[\s,]*")


class DataError(ValueError):
    """The file cannot be read without guessing."""


def read_examples(path: str | Path, columns: Sequence[str] = (), encoding: str | None = None) -> Dataset:
    """A data set with the column `messages`, the column `text`, or the columns `prompt` and `completion`.

    `columns` names one column of chats or text, or a prompt and a completion column. By default the first
    of KNOWN_COLUMNS that the file has is used. Names ignore case and surrounding spaces.
    """
    path, choices = Path(path), [tuple(map(_name, columns))] if columns else KNOWN_COLUMNS
    suffix = path.suffix.lower()
    try:
        if len(columns) > 2:
            raise DataError(f"--columns takes one or two names, but got {len(columns)}.")
        if suffix in (".json", ".jsonl", ".ndjson"):
            rows = list(_json_rows(_decode(path, encoding)))
        elif suffix in (".csv", ".tsv"):
            rows = list(_table_rows(_decode(path, encoding), choices))
        elif suffix in (".txt", ".text"):
            lines = enumerate(_decode(path, encoding).split("\n"), 1)
            rows = [(f"line {number}", {"text": line}) for number, line in lines if line.strip()]
        else:
            raise DataError("its name must end in .jsonl, .json, .csv, .tsv or .txt.")
        if not rows:
            raise DataError("it holds no examples.")
        chosen = _choose(list(dict.fromkeys(name for _, row in rows for name in row)), choices)
        examples = [_example(row, chosen) for row in rows]
        for (place, _), example in zip(rows, examples, strict=True):
            if example.keys() != examples[0].keys():
                raise DataError(f"{place} and {rows[0][0]} mix chats with plain text. Use one or the other.")
    except (DataError, OSError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    return Dataset.from_list(examples)


def as_chat(example: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    """A prompt and its completion as the turns of a user and an assistant."""
    return {
        "prompt": [{"role": "user", "content": example["prompt"]}],
        "completion": [{"role": "assistant", "content": example["completion"]}],
    }


def _decode(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    encoding = encoding or next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    advice = "Save it as UTF-8, or pass its encoding, such as `--encoding cp1252` for Western Windows."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"line {line} is not {encoding}. {advice}") from None
    except LookupError:
        raise DataError(f"the encoding {encoding!r} is unknown. {advice}") from None
    if "\0" in text:
        raise DataError(f"it holds zero bytes, as UTF-16 does. {advice}")
    # Files that were joined have a byte-order mark where each began.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")
    if not text.strip():
        raise DataError("it is empty.")
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _name(column: str) -> str:
    return column.strip().casefold()


def _choose(names: list[str], choices: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    for choice in choices:
        if set(choice) <= set(names):
            return choice
    wanted = ", or ".join(" and ".join(map(repr, choice)) for choice in choices)
    raise DataError(f"its columns are {names}, but it needs {wanted}. Name yours with `--columns`.")


def _json_rows(text: str) -> Iterator[Row]:
    """Objects one after another, in a list, or in the one list of an enclosing object."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    decoder = json.JSONDecoder(strict=False, parse_float=str, parse_int=str, object_pairs_hook=_json_object)
    values, position = [], 0
    while (position := _GAP.match(text, position).end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise DataError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}.") from None
        except RecursionError:
            raise DataError("its brackets are nested too deeply to be examples.") from None
        values.append(value)
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        values = lists if len(lists) == 1 and not _is_chat(lists[0]) else values
    if len(values) == 1 and isinstance(values[0], list) and not _is_chat(values[0]):
        values = values[0]
    for number, value in enumerate(values, 1):
        column = "messages" if isinstance(value, list) else "text"
        row = value if isinstance(value, dict) else {column: value}
        yield f"example {number}", {_name(key): item for key, item in row.items()}


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(_name(key) for key, _ in pairs).items():
        if count > 1:
            raise DataError(f"an object has the key {name!r} {count} times. Keep one.")
    return dict(pairs)


def _table_rows(text: str, choices: Sequence[tuple[str, ...]]) -> Iterator[Row]:
    """The rows under the header, which is the first line that names the wanted columns."""
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n")
    headers = [
        (start, delimiter, [_name(cell) for cell in _cells(line, delimiter)])
        for start, line in enumerate(lines[:50])
        for delimiter in ",;\t|"
    ]
    fitting = [header for header in headers if any(set(choice) <= set(header[2]) for choice in choices)]
    start, delimiter, names = fitting[0] if fitting else max(headers[:20], key=lambda header: len(header[2]))
    for name in _choose(names, choices):
        if names.count(name) > 1:
            raise DataError(f"the column {name!r} occurs {names.count(name)} times. Rename the others.")
    body = io.StringIO("\n".join(lines[start + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    if text.count('"') % 2 and re.search(f'(?m)(^|[{delimiter}]) *"', text):
        raise DataError('a quoted cell is never closed. Write a quote inside a cell as "".')
    for cells in reader:
        place = f"line {start + 1 + reader.line_num}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DataError(
                f"{place} has {len(cells)} cells under a header of {len(names)}. Put quotes around text "
                f"that contains {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and [_name(cell) for cell in cells] != names:
            yield place, dict(zip(names, cells, strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _role(role: Any, place: str) -> str:
    # A template passes an unknown role through, or drops the turn, without an error.
    if _name(str(role)) not in ROLES:
        raise DataError(f"{place} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    return _name(role)


def _example(row: Row, columns: tuple[str, ...]) -> dict[str, Any]:
    place, values = row
    first = values.get(columns[0])
    if columns == ("messages",) and isinstance(first, str):
        try:
            first = json.loads(first, strict=False)
        except json.JSONDecodeError as error:
            raise DataError(f"'messages' in {place} is not a JSON list: {error.msg}.") from None
    if columns == ("messages",) or (len(columns) == 1 and isinstance(first, list)):
        if not _is_chat(first) or not all(isinstance(message.get("content"), str) for message in first):
            raise DataError(
                f"{columns[0]!r} in {place} must list messages, each with a 'role' and 'content'."
            )
        return {"messages": [{**message, "role": _role(message["role"], place)} for message in first]}
    texts = [values.get(column) for column in columns]
    for column, text in zip(columns, texts, strict=True):
        if not isinstance(text, str) or not text.strip():
            raise DataError(f"{place} needs text under {column!r}, but has {text!r:.40}. Fill or delete it.")
    keys = ["text"] if len(columns) == 1 else ["prompt", "completion"]
    return {key: text.strip() for key, text in zip(keys, texts, strict=True)}
