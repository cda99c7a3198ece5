"""Reading training examples from a file, a folder or a data set on the hub."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import data_layouts
import datasets
from data_layouts import BlankError, DataError, Example, Row, UnwantedError, make_example
from typed_files import READERS, column_name, named


def read_examples(args: Namespace) -> dict[str, Example | str]:
    """The chats or plain texts that finetune.py's options name, by their place in the data."""
    path, ignored = Path(args.data), set(map(column_name, args.ignore))
    choices = [tuple(map(column_name, args.columns))] if args.columns else data_layouts.KNOWN_COLUMNS
    reader = None if path.is_dir() else READERS.get(path.suffix.lower())
    try:
        if len(args.columns) > 2:
            raise DataError(f"--columns takes one or two names, but got {len(args.columns)}.")
        if (args.subset or args.split) if reader else args.encoding:
            raise DataError("--encoding is for a text file, and --subset and --split are for a data set.")
        rows = reader(path, args.encoding, choices) if reader else _load(args.data, args.subset, args.split)
        if not rows:
            raise DataError("it holds no examples.")
        names = list(dict.fromkeys(name for row in rows.values() for name in row if name not in ignored))
        chosen = next((choice for choice in choices if set(choice) <= set(names)), None)
        if not chosen:
            wanted = args.columns or "a layout of docs/examples.md"
            raise DataError(f"its columns are {names}, but it needs {wanted}. Name yours with `--columns`.")
        rows = {place: {name: row.get(name) for name in names} for place, row in rows.items()}
        # A blank in the user's own file is a mistake that they can mend. Public data sets have a few.
        skipped = (UnwantedError,) if reader else (UnwantedError, BlankError)
        return convert_each(rows, lambda row: make_example(row, chosen, ignored), skipped)
    except (DataError, OSError) as error:
        raise DataError(f"Cannot read {args.data}: {error}") from None


def convert_each(items: Row, convert: Callable, skipped: tuple[type, ...], advice: str = "") -> Row:
    """Stop at the first item that fails, with its place, or leave it out if its error is a `skipped` one."""
    made, faults = {}, []
    for place, item in items.items():
        try:
            made[place] = convert(item)
        except skipped as error:
            faults.append(f"{place} {error}")
        except (DataError, UnicodeError) as error:
            raise DataError(f"{place} {error}{advice}") from None
    if not made:
        raise DataError(f"no example is left. First, {faults[0]}")
    if faults:
        warnings.warn(f"Left out {len(faults)} of {len(items)} examples. First, {faults[0]}", stacklevel=2)
    return made


def _load(source: str | Path, subset: str | None, split: str | None) -> dict[str, Row]:
    path, suffix = Path(source), Path(source).suffix.lower()
    if path.is_file() and suffix not in (".parquet", ".arrow"):
        raise DataError(f"its name must end in one of {', '.join(READERS)}, .parquet and .arrow.")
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
    # `to_list` leaves images and sounds undecoded, which is quick. In `datasets` 4.7 it leaves JSON so too.
    decoded = loaded.remove_columns(list(filter(data_layouts.MEDIA.fullmatch, loaded.column_names)))
    rows = (raw | row for raw, row in zip(loaded.to_list(), decoded, strict=False))
    return {f"example {number}": named(_unpadded(row)) for number, row in enumerate(rows, 1)}


def _unpadded(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, and `datasets` reads 0.3 as 0.30000000000000004."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_unpadded, value))
    return float(f"{value:.15g}") if isinstance(value, float) else value
