"""The files that transformers' tokenizers, and a checkpoint's own code, are known to read."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def declared_files(class_name: object, model_type: object) -> list[str] | None:
    """The vocabulary files of a tokenizer of that class, or else of that type of model. None if unknown."""
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    name = class_name or TOKENIZER_MAPPING_NAMES.get(str(model_type))
    # A class whose backend is not installed raises ImportError.
    with suppress(AttributeError, ImportError):
        return list(getattr(transformers, str(name).removesuffix("Fast")).vocab_files_names.values())
    return None


def unsaved_settings(tokenizer: object) -> dict[str, Any]:
    """What `save_pretrained` leaves out. Without `legacy`, Llama's tokenizer adds no space after `<s>`."""
    takes_it = "legacy" in inspect.signature(type(tokenizer)).parameters
    return {"legacy": True} if takes_it and getattr(tokenizer, "legacy", False) else {}


def code_files(folder: Path, configs: Iterable[Mapping[str, Any]]) -> list[Path]:
    """The folder's Python files that these configs name, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = []
    for config in configs:
        named = config.get("auto_map") or []
        for entry in named.values() if isinstance(named, dict) else named:
            classes += entry if isinstance(entry, list) else [entry]
    names = {f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str)}
    files = [file for file in folder.glob("*.py") if file.name in names]
    imported = [Path(other) for file in files for other in get_relative_import_files(file)]
    return [file for file in (*files, *imported) if file.is_relative_to(folder)]
