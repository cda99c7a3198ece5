"""The rows of JSON, CSV and text files as people type and save them, with their text unchanged.

`datasets` is not used for these: it reads "NA" as nothing and "1.50" as 1.5, and it takes no comments.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import rapidjson
from data_layouts import Choices, DataError, Number, Row, choose, column_name, is_chat

# Where one line of JSONL ends and the next begins. No string holds a line end, so this is outside them all.
_BETWEEN_ROWS = re.compile(r"(?<=[\]}\"])(?=[ \t]*\n(?:\s*//.*\n)*\s*[\[{\"])")


def _text_rows(path: Path, encoding: str | None, choices: Choices) -> Iterator[Row]:
    for number, line in enumerate(_decode(path, encoding).split("\n"), 1):
        if line.strip():
            yield f"line {number}", {"text": line}


def _decode(path: Path, encoding: str | None) -> str:
    encoding = encoding or json.detect_encoding(path.read_bytes())
    advice = "Save it as UTF-8, or pass its encoding, such as `--encoding cp1252` for Western Windows."
    try:
        text = path.read_text(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"line {line} is not {encoding}. {advice}") from None
    except LookupError:
        raise DataError(f"the encoding {encoding!r} is unknown. {advice}") from None
    if "\0" in text:
        raise DataError(f"it holds zero bytes, as UTF-16 does. {advice}")
    # Files that were joined have a byte-order mark where each began.
    text = re.sub(r"(?m)^\ufeff", "", text)
    if not text.strip():
        raise DataError("it is empty.")
    return text


class _Decoder(rapidjson.Decoder):
    """Keeps numbers as they were written, and refuses a key that is given twice."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(column_name(key) for key, _ in pairs).items():
            if count > 1:
                raise DataError(f"an object has the key {name!r} {count} times. Keep one.")
        return {key: _as_written(value) for key, value in pairs}


def _as_written(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_written, value))
    if isinstance(value, Decimal):
        # NaN is how a table's empty cell is often saved.
        return Number(f"{value:f}") if value.is_finite() else None
    return Number(value) if type(value) is int else value


def _json_values(text: str) -> list[Any]:
    """One value, or one for each line."""
    listed = f"[{_BETWEEN_ROWS.sub(',', text)}\n]".encode()
    decode = _Decoder(
        parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS,
        number_mode=rapidjson.NM_DECIMAL | rapidjson.NM_NAN,
    )
    try:
        return _as_written(decode(listed))
    except rapidjson.JSONDecodeError as error:
        offset, cause = re.fullmatch(r"\D*(\d+): (.*)", str(error)).groups()
        line = listed.count(b"\n", 0, int(offset)) + 1
        raise DataError(f"line {line} is not JSON. {cause}") from None
    except RecursionError:
        raise DataError("its brackets are nested too deeply to be examples.") from None


def _json_rows(path: Path, encoding: str | None, choices: Choices) -> Iterator[Row]:
    """Objects one after another, in a list, or in the one list of an enclosing object."""
    values = _json_values(_decode(path, encoding))
    names = {*map(column_name, values[0])} if len(values) == 1 and isinstance(values[0], dict) else set()
    if names and not any(len(choice) > 1 and set(choice) <= names for choice in choices):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        values = lists if len(lists) == 1 and not is_chat(lists[0]) else values
    if len(values) == 1 and isinstance(values[0], list) and not is_chat(values[0]):
        values = values[0]
    for number, value in enumerate(values, 1):
        column = "messages" if isinstance(value, list) else "text"
        row = value if isinstance(value, dict) else {column: value}
        yield f"example {number}", {column_name(key): item for key, item in row.items()}


def _table_rows(path: Path, encoding: str | None, choices: Choices) -> Iterator[Row]:
    """The rows under the header, which is the first line that names the wanted columns."""
    csv.field_size_limit(2**31 - 1)
    lines = _decode(path, encoding).split("\n")
    headers = [
        (start, delimiter, [column_name(cell) for cell in _cells(line, delimiter)])
        for start, line in enumerate(lines[:50])
        for delimiter in ",;\t|"
    ]
    if path.suffix.lower() == ".tsv":
        headers.sort(key=lambda header: (header[0], header[1] != "\t"))
    fitting = [header for header in headers if any(set(choice) <= set(header[2]) for choice in choices)]
    start, delimiter, names = fitting[0] if fitting else max(headers[:20], key=lambda header: len(header[2]))
    for name in choose(names, choices):
        if names.count(name) > 1:
            raise DataError(f"the column {name!r} occurs {names.count(name)} times. Rename the others.")
    split = _split_at_tabs if delimiter == "\t" else _split_quoted
    for number, cells in split(lines, start, delimiter):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DataError(
                f"line {number} has {len(cells)} cells under a header of {len(names)}. Put quotes around "
                f"text that contains {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != names:
            yield f"line {number}", dict(zip(names, cells, strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _split_quoted(lines: list[str], header: int, delimiter: str) -> list[tuple[int, list[str]]]:
    """A space after the delimiter is part of the text, unless the header has one too."""
    body, is_spaced = io.StringIO("\n".join(lines[header + 1 :])), f"{delimiter} " in lines[header]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    found, first = [], header + 2
    try:
        for cells in reader:
            found.append((first, cells))
            first = header + 2 + reader.line_num
    except csv.Error:
        raise DataError(
            f"a quoted cell in line {first} is never closed, or goes on after its closing quote. Put the "
            'whole cell in quotes, and write a quote inside it as "".'
        ) from None
    return found


def _split_at_tabs(lines: list[str], header: int, tab: str) -> list[tuple[int, list[str]]]:
    """Quotes are text, unless the file shows that they enclose cells, as a spreadsheet's do."""
    plain = [(number, line.split(tab)) for number, line in enumerate(lines[header + 1 :], header + 2)]
    width = lines[header].count(tab) + 1
    is_whole = all(len(cells) == width for _, cells in plain if cells != [""])
    try:
        quoted = _split_quoted(lines, header, tab)
    except DataError:
        if is_whole:
            return plain
        raise
    spanning = next((number for number, cells in quoted if any("\n" in cell for cell in cells)), None)
    if spanning is not None and is_whole and width > 1:
        raise DataError(
            f"line {spanning} is either a row of its own, or begins a quoted cell of several lines. Save the "
            "file as CSV or JSONL, where that is clear."
        )
    doubles = any(re.fullmatch(r'".*"".*"', cell) for _, cells in plain for cell in cells)
    return quoted if doubles or spanning or not is_whole or lines[header].startswith('"') else plain


READERS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _table_rows),
    **dict.fromkeys((".txt", ".text"), _text_rows),
}
