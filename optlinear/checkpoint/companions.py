"""The files that go beside a model's weights: its tokenizer, its processor and its licence."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("tekken.json", "*.tiktoken", "*.spm", *_TEMPLATES),
)
# Files that change how a tokenizer in the same folder loads. Only these exact names are ever deleted.
OUTDATED = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR = ("*processor_config.json",)
OTHERS = ("generation_config.json", "LICENSE*")
ALL = TOKENIZER + PROCESSOR + OTHERS


def matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    """The folder's files that match, by their names in it."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def copy(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def for_merged(base: Path, adapter: Path, more: tuple[str, ...]) -> dict[str, Path]:
    """Choose the tokenizer's and processor's files for a merged model.

    Each set comes whole from one folder: the adapter's if it has one, and otherwise the base's.
    """
    tokenizer, processor = matching(adapter, TOKENIZER), matching(adapter, PROCESSOR)
    files = matching(base, OTHERS + more) | matching(adapter, OTHERS + more)
    if all(is_among(name, _TEMPLATES) for name in tokenizer):
        # A template that is saved alone is meant for the base's tokenizer.
        stored = matching(base, TOKENIZER).items()
        tokenizer = {
            name: f for name, f in stored if not (tokenizer and is_among(name, _TEMPLATES))
        } | tokenizer
    elif not processor and not matching(adapter, _TEMPLATES) and matching(base, PROCESSOR):
        # The base's processor has a template of its own, of which the tokenizer knows nothing.
        tokenizer |= matching(base, ("chat_template.json",))
    return files | tokenizer | (processor or matching(base, PROCESSOR))
