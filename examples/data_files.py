"""Reading training examples from a file, a folder or a data set on the hub."""

import csv
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
from data_layouts import (
    KNOWN_COLUMNS,
    BlankError,
    DataError,
    Row,
    as_chat,
    choose,
    column_name,
    is_chat,
    make_example,
)
from datasets.features.features import register_feature
from typed_files import READERS

__all__ = ["DEFAULT_DATA", "DataError", "as_chat", "as_dataset", "read_examples"]

DEFAULT_DATA = Path(__file__).parent / "data" / "questions.jsonl"
_TABLES = (".parquet", ".arrow")


@dataclass
class ExactJson(datasets.Json):
    """The parser that `datasets` uses turns 0.3 into 0.30000000000000004."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return example_data and json.loads(example_data)


with warnings.catch_warnings(action="ignore"):
    register_feature(ExactJson, "ExactJson")


def read_examples(
    path: str | Path,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> datasets.Dataset:
    """A data set with the column `messages`, the column `text`, or the columns `prompt` and `completion`.

    `columns` names one column of chats or text, or a prompt and a completion column. By default the first
    of KNOWN_COLUMNS that the data has is used. Names ignore case and surrounding spaces. A `system` column
    opens each chat, or stays beside a plain prompt. A `tools` column is kept.
    """
    choices = [tuple(map(column_name, columns))] if columns else KNOWN_COLUMNS
    reader = None if Path(path).is_dir() else READERS.get(Path(path).suffix.lower())
    try:
        if len(columns) > 2:
            raise DataError(f"--columns takes one or two names, but got {len(columns)}.")
        if (subset or split) if reader else encoding:
            raise DataError("--encoding is for a text file, and --subset and --split are for a data set.")
        rows = list(reader(Path(path), encoding, choices) if reader else _loaded_rows(path, subset, split))
        if not rows:
            raise DataError("it holds no examples.")
        chosen = choose(list(dict.fromkeys(name for _, row in rows for name in row)), choices)
        # A blank in the user's own file is a mistake that they can mend. Public data sets have a few.
        return as_dataset(_examples(rows, chosen, skips_blanks=reader is None))
    except (DataError, OSError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}") from None


def as_dataset(examples: Sequence[dict[str, Any]]) -> datasets.Dataset:
    """Messages and tools are held as JSON. As Arrow's records, each would gain the keys of all the others."""
    columns, features = {}, {}
    for name in dict.fromkeys(name for example in examples for name in example):
        values = [example.get(name) for example in examples]
        is_listed = any(isinstance(value, list) for value in values)
        columns[name] = [v and [json.dumps(item) for item in v] for v in values] if is_listed else values
        features[name] = datasets.List(ExactJson()) if is_listed else datasets.Value("string")
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def _loaded_rows(source: str | Path, subset: str | None, split: str | None) -> Iterator[Row]:
    path, suffix = Path(source), Path(source).suffix.lower()
    if path.is_file() and suffix not in _TABLES:
        raise DataError(f"its name must end in one of {', '.join([*READERS, *_TABLES])}.")
    try:
        if path.is_file():
            loaded = datasets.load_dataset(suffix[1:], subset, data_files=str(path), split=split or "train")
        elif any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(path)
            loaded = loaded[split or "train"] if split or isinstance(loaded, dict) else loaded
        else:
            loaded = datasets.load_dataset(str(source), subset, split=split or "train")
    except (ValueError, KeyError, OSError, datasets.exceptions.DatasetsError) as error:
        raise DataError(f"`datasets` cannot load it as a file, a folder or a hub id. {error}") from None
    for number, row in enumerate(loaded, 1):
        yield f"example {number}", {column_name(key): value for key, value in row.items()}


def _examples(rows: list[Row], columns: tuple[str, ...], skips_blanks: bool) -> list[dict[str, Any]]:
    made = {}
    for row in rows:
        try:
            made[row[0]] = make_example(row, columns)
        except BlankError:
            if not skips_blanks:
                raise
    if not made:
        raise DataError(f"every example is blank under {' or '.join(map(repr, columns))}.")
    if len(made) < len(rows):
        warnings.warn(
            f"{len(rows) - len(made)} of {len(rows)} examples are blank, and left out.", stacklevel=3
        )
    if len(places := {"text" in example: place for place, example in made.items()}) > 1:
        raise DataError(f"{' and '.join(places.values())} mix chats with plain text. Use one or the other.")
    has_chats = any("tools" in e or is_chat(e.get("messages", e.get("prompt"))) for e in made.values())
    return [as_chat(example) if has_chats else example for example in made.values()]
