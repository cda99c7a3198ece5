"""The files that go beside a model's weights: its tokenizer, its processor, its code and its licence.

A folder may hold the user's other files too, so each is found by its exact name.
"""

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optlinear.checkpoint.files import read_json, write_json
from optlinear.interop.tokenizer_files import code_files, declared_files, unsaved_settings

if TYPE_CHECKING:
    from optlinear.layers.state import AnyTokenizer

# Files by their names in a folder.
Files = dict[str, Path]

_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# A folder has a tokenizer if it has one of these, or a model and its vocabulary.
_MAIN = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json")
# Files that change how a tokenizer in the same folder loads.
OUTDATED = (*_MAIN, "special_tokens_map.json", "added_tokens.json", *_TEMPLATES)
# Whatever a tokenizer's class may read.
_VOCABULARIES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.codes", "*.tokenizer")
_USUAL_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model")
_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
PROCESSOR = (*_PROCESSOR_CONFIGS, "audio_tokenizer_config.json")
_SECOND_TOKENIZERS = "*_tokenizer/tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
_LICENCE = "LICENSE*"
# What to fetch from the hub, to be sure of having them all.
TOKENIZER = (*_VOCABULARIES, *_TEMPLATES, "*.py")
ALL = (*TOKENIZER, _LICENCE)


def matching(folder: Path, patterns: tuple[str, ...]) -> Files:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _config(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def _code(folder: Path, *configs: str) -> Files:
    files = code_files(folder, [_config(folder, name) for name in configs])
    return {file.relative_to(folder).as_posix(): file for file in files}


def tokenizer_files(folder: Path) -> Files:
    """The folder's tokenizer with its own code, or a chat template that was saved alone."""
    if not matching(folder, (*_MAIN, "config.json")):
        return matching(folder, _TEMPLATES)
    own, model = _config(folder, "tokenizer_config.json"), _config(folder, "config.json")
    declared = declared_files(
        own.get("tokenizer_class") or model.get("tokenizer_class"), model.get("model_type")
    )
    if declared is None:
        declared = [] if (folder / "tokenizer.json").exists() else list(_USUAL_VOCABULARIES)
    code = _code(folder, "tokenizer_config.json")
    texts = [file.read_bytes() for file in code.values()]
    for name in matching(folder, _VOCABULARIES) if texts else ():
        if name != "config.json" and any(name.encode() in text for text in texts):
            declared.append(name)
    return matching(folder, (*OUTDATED, *declared)) | code


def processor_files(folder: Path) -> Files:
    files = matching(folder, PROCESSOR)
    for config in folder.glob(_SECOND_TOKENIZERS) if files else ():
        files |= {f"{config.parent.name}/{n}": file for n, file in tokenizer_files(config.parent).items()}
    return files | _code(folder, *_PROCESSOR_CONFIGS)


def has_tokenizer(files: Files) -> bool:
    return not all(is_among(name, _TEMPLATES) for name in files)


def of_model(folder: Path) -> Files:
    """All that belongs to the model in `folder`, but for its weights and their config."""
    return tokenizer_files(folder) | processor_files(folder) | matching(folder, (GENERATION_FILE, _LICENCE))


def model_code(folder: Path) -> Files:
    return _code(folder, "config.json")


def save_tokenizer(tokenizer: "AnyTokenizer", folder: Path) -> None:
    """Save a tokenizer or a processor, so that it splits text in the same way when it is opened again."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    forgotten = unsaved_settings(getattr(tokenizer, "tokenizer", tokenizer))
    if forgotten and file.exists():
        write_json(file, read_json(file) | forgotten)


def copy(files: Files, folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def write(contents: dict[str, bytes], folder: Path) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def for_merged(base: Path, tokenizer: Files, processor: Files) -> Files:
    """Choose the files for a merged model, given the adapter's `tokenizer` and `processor`.

    Each set comes whole from one place: the adapter if it has one, and otherwise the base.
    """
    if not has_tokenizer(tokenizer):
        # A template that is saved alone is meant for the base's tokenizer.
        stored = tokenizer_files(base).items()
        tokenizer = {n: f for n, f in stored if not (tokenizer and is_among(n, _TEMPLATES))} | tokenizer
    elif not processor and processor_files(base) and not any(is_among(n, _TEMPLATES) for n in tokenizer):
        # The base's processor has a template of its own, of which the tokenizer knows nothing.
        tokenizer = tokenizer | matching(base, ("chat_template.json",))
    return matching(base, (GENERATION_FILE, _LICENCE)) | tokenizer | (processor or processor_files(base))
