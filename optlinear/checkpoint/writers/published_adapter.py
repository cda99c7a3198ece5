"""Naming a saved adapter's layers as the base's checkpoint does.

vLLM finds a layer by that name, and passes over an adapter's tensors that have another without a word.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from optlinear.adapters.stored import AdapterFiles
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_tensors import split_key
from optlinear.checkpoint.renaming import renamed_fields, renamed_key, renamed_patterns
from optlinear.interop.old_names import peft_renames, published_paths
from optlinear.layers.state import state_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LANGUAGE_MODEL = "language_model"


def publish_names(files: AdapterFiles, model: "PreTrainedModel") -> None:
    """Rename what a server would not find, and note the model's own names."""
    if files.config["peft_type"] != "LORA":
        # No server takes another method, and PEFT renames no other as it loads.
        return
    publish = published_paths(model, state_of(model).base.layout.prefix)
    adapted = _adapted_paths(files)
    if any(is_text_part(path, publish(path)) for path in adapted):
        paths = as_in_the_whole_model(files, publish)
    elif files.config["task_type"] == "CAUSAL_LM" and peft_renames(model):
        paths = _as_in_the_checkpoint(files, adapted, publish)
    else:
        return
    if paths:
        files.notes[names.OWN_PATHS] = {published: own for own, published in paths.items()}


def is_text_part(own: str, published: str) -> bool:
    """Whether a layer is of a language model that was loaded alone, out of a checkpoint with towers."""
    return _LANGUAGE_MODEL in published.split(".") and _LANGUAGE_MODEL not in own.split(".")


def _module_paths(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(split_key(key, "lora")[0] for key in keys))


def _adapted_paths(files: AdapterFiles) -> list[str]:
    return _module_paths(key for key in files.tensors if ".lora_" in key)


def as_in_the_whole_model(files: AdapterFiles, publish: Callable[[str], str]) -> dict[str, str]:
    """Make it an adapter of the checkpoint's own class. Returns the paths that have changed.

    On the language model alone PEFT would leave these tensors out. Whole paths as targets make it stop.
    """
    config, adapted = files.config, _adapted_paths(files)
    leaves = set(config["target_modules"])
    modules = [path for path in adapted if path in leaves or path.rpartition(".")[2] in leaves]
    config["target_modules"] = modules or config["target_modules"]
    own_paths = (*_module_paths(files.tensors), *(config.get("modules_to_save") or ()))
    paths = {path: publish(path) for path in own_paths if publish(path) != path}
    files.tensors = {renamed_key(key, paths): tensor for key, tensor in files.tensors.items()}
    files.config = renamed_fields(config, paths)
    return paths


def _as_in_the_checkpoint(
    files: AdapterFiles, adapted: list[str], publish: Callable[[str], str]
) -> dict[str, str]:
    """Rename the layers whose names differ inside a block. Servers know a model's prefixes themselves.

    PEFT renames LoRA's own tensors back, and reads all else by the model's names.
    """
    paths = {path: publish(path) for path in adapted if _in_block(publish(path)) != _in_block(path)}
    tensors = files.tensors.items()
    files.tensors = {renamed_key(key, paths) if ".lora_" in key else key: tensor for key, tensor in tensors}
    for field, patterns in renamed_patterns(files.config, paths).items():
        files.config[field] |= patterns
    return paths


def _in_block(path: str) -> list[str]:
    """The parts of a path that follow its block's number."""
    parts = path.split(".")
    return next((parts[place + 1 :] for place, part in enumerate(parts) if part.isdigit()), [])
