"""The rows of JSON, CSV and text files as people type and save them, with their text unchanged.

`datasets` is not used for these: it reads "NA" as nothing and "1.50" as 1.5, and it takes no comments.
"""

import csv
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import rapidjson
from data_layouts import NUMBERS, DataError, Row

# Where one line of JSONL ends and the next begins. No string holds a line end, so this is outside them all.
BETWEEN_ROWS = re.compile(r"(?<=[\]}\"])(?=[ \t]*\n(?:\s*//.*\n)*\s*[\[{\"])")
ENCLOSED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*)"(?![^\t\n])')

Choices = list[tuple[str, ...]]


def column_name(column: str) -> str:
    return column.strip().casefold()


def named(row: Row) -> Row:
    return _without_repeats([(column_name(key), value) for key, value in row.items()])


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> Row:
    found = {}
    for name, value in pairs:
        if name and name in found:
            raise DataError(f"{name!r} names two columns or keys. Keep one.")
        found[name] = value
    return found


def _read(path: Path, encoding: str | None) -> str:
    advice = "Save it as UTF-8, or pass its encoding, such as `--encoding cp1252` or `--encoding utf-16`."
    try:
        text = path.read_text(encoding or "utf-8")
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{error}. {advice}") from None
    if "\0" in text:
        raise DataError(f"it holds zero bytes, as UTF-16 does. {advice}")
    # Files that were joined have a byte-order mark where each began.
    return re.sub(r"(?m)^\ufeff", "", text)


def _text_rows(path: Path, encoding: str | None, choices: Choices) -> dict[str, Row]:
    lines = _read(path, encoding).split("\n")
    return {f"line {number}": {"text": line} for number, line in enumerate(lines, 1) if line.strip()}


class _Decoder(rapidjson.Decoder):
    start_object = staticmethod(list)
    end_object = staticmethod(_without_repeats)


def _json_rows(path: Path, encoding: str | None, choices: Choices) -> dict[str, Row]:
    """Objects one after another, in a list, or in the one list of an enclosing object."""
    listed = f"[{BETWEEN_ROWS.sub(',', _read(path, encoding))}\n]".encode()
    try:
        values = _Decoder(NUMBERS, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(listed)
    except rapidjson.JSONDecodeError as error:
        offset, cause = re.fullmatch(r"\D*(\d+): (.*)", str(error)).groups()
        line = listed.count(b"\n", 0, int(offset)) + 1
        raise DataError(f"line {line} is not JSON. {cause}") from None
    except RecursionError:
        raise DataError("its brackets are nested too deeply to be examples.") from None
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        is_chat = re.match(r"\[\[\{'(role|from)':", str(lists))
        values = lists if len(lists) == 1 and not is_chat else values
    values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    rows = {}
    for number, value in enumerate(values, 1):
        column = "messages" if isinstance(value, list) else "text"
        rows[f"example {number}"] = named(value) if isinstance(value, dict) else {column: value}
    return rows


def _table_rows(path: Path, encoding: str | None, choices: Choices) -> dict[str, Row]:
    csv.field_size_limit(2**31 - 1)
    lines = _read(path, encoding).split("\n")
    start, delimiter, names = _header(lines, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", choices)
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(lines, start) else csv.QUOTE_MINIMAL
    # A space after the delimiter is part of the text, unless the header has one too.
    is_spaced = f"{delimiter} " in lines[start]
    body = [f"{line}\n" for line in lines[start + 1 :]]
    reader = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    rows, place = {}, f"line {start + 2}"
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise DataError(f"{place} has more cells than the header. Quote text that has {delimiter!r}.")
            if "".join(cells).strip() and list(map(column_name, cells)) != names:
                rows[place] = _without_repeats(zip(names, cells, strict=False))
            place = f"line {start + 2 + reader.line_num}"
    except csv.Error:
        raise DataError(f'{place} has a stray quote. Quote the cell, and write "" for one in it.') from None
    return rows


def _header(lines: list[str], delimiters: str, choices: Choices) -> tuple[int, str, list[str]]:
    """The first line that names the wanted columns, or else the widest of the first few."""
    headers = []
    for (start, line), delimiter in product(enumerate(lines[:50]), delimiters):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        headers.append((start, delimiter, list(map(column_name, cells))))
        if any(set(choice) <= set(headers[-1][2]) for choice in choices):
            return headers[-1]
    return max(headers[:20], key=lambda header: len(header[2]))


def _quotes_are_text(lines: list[str], start: int) -> bool:
    """They are in a TSV file, unless it shows that they enclose cells, as a spreadsheet's do."""
    text = "\n".join(lines[start:])
    is_even = len({line.count("\t") for line in lines[start:] if line}) == 1
    enclosed = [cell for cell in ENCLOSED_CELL.finditer(text) if re.search('"|\n', cell[1])]
    for cell in enclosed:
        if "\n" in cell[1] and is_even and "\t" in lines[start]:
            line = start + text.count("\n", 0, cell.start()) + 1
            raise DataError(f"line {line} is either a row or the start of a quoted cell. Save it as CSV.")
    return is_even and not enclosed and not text.startswith('"')


READERS = dict.fromkeys((".jsonl", ".json", ".ndjson"), _json_rows)
READERS |= {".csv": _table_rows, ".tsv": _table_rows, ".txt": _text_rows, ".text": _text_rows}
