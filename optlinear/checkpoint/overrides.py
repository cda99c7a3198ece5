"""Recording how a model's configs differ from its base's files, and applying those changes again.

A change is stored as `[before, after]` under its dotted name. It is made only where the value is still
`before`, so another value that the user sets when loading comes first.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from optlinear.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Fields = dict[str, Any]
CONFIG, GENERATION = "config", "generation_config"

# These describe the files or the run, or are kept elsewhere, as the size of the vocabulary is.
_LEFT_OUT = {
    *("dtype", "architectures", "auto_map", "model_type", "quantization_config", "use_cache"),
    *("transformers_version", "transformers_weights", "name_or_path"),
}
# Private fields, sizes of the vocabulary, what a forward pass returns, and whatever chooses code to run.
_LEFT_OUT_KINDS = re.compile(
    r"^_|vocab_size|^output_(attentions|hidden|router)|implementation|^custom_|use_kernels"
)
# A model reads these fields each time it runs. It may have read the others once, while it was built.
_LIVE = ("_token_id", "id2label", "label2id", "problem_type")


def _is_config(value: object) -> bool:
    return hasattr(value, "get_text_config")


def _is_setting(name: str) -> bool:
    return name not in _LEFT_OUT and not _LEFT_OUT_KINDS.search(name)


def _walk(config: object, prefix: str = "") -> Iterator[tuple[str, object, str]]:
    """Each field's dotted name, the config that has it, and its name there."""
    for name, value in list(vars(config).items()):
        if _is_config(value):
            yield from _walk(value, f"{prefix}{name}.")
        elif _is_setting(name):
            yield prefix + name, config, name


def fields_of(config: object) -> Fields:
    """A config's fields as JSON values. Those that JSON cannot hold are left out."""
    found = {}
    for key, holder, name in () if config is None else _walk(config):
        try:
            found[key] = json.loads(json.dumps(vars(holder)[name], allow_nan=False))
        except (TypeError, ValueError):
            continue
    return found


def changes_of(model: "PreTrainedModel", stored: Mapping[str, Fields]) -> dict[str, Fields]:
    """How the model's configs differ from `stored`, the files' fields under `CONFIG` and `GENERATION`."""
    changes = {}
    for kind, before in stored.items():
        now = fields_of(getattr(model, kind, None)).items()
        changed = {key: [before.get(key), value] for key, value in now if value != before.get(key)}
        if changed:
            changes[kind] = changed
    return changes


def set_later(config: object, when_built: Fields) -> list[str]:
    """The fields that have been changed since the model was built. It may or may not read them again."""
    return [key for key, value in fields_of(config).items() if value != when_built.get(key)]


def before_building(config: Any, changes: Mapping[str, Any], later: Collection[str]) -> dict[str, Any]:
    """The changes to make before the model is built. The others follow it, as they did in training."""
    size = getattr(config.get_text_config(), "vocab_size", None)

    def waits(key: str, after: object) -> bool:
        # An embedding cannot be built with the id of a token that is yet to be added.
        is_new_token = key.endswith("_token_id") and type(after) is int and size is not None and after >= size
        return is_new_token or (key in later and not key.endswith(_LIVE))

    return {key: change for key, change in changes.items() if not waits(key, change[1])}


def too_late(config: object, changes: Mapping[str, Any], later: Collection[str]) -> Fields:
    """The values that a model was built with in training, where the one of this `config` has the base's."""
    now = fields_of(config)
    return {
        key: after
        for key, (before, after) in changes.items()
        if key in now and now[key] == before and key not in later and _is_setting(key.rpartition(".")[2])
        # Dropout only acts in training.
        if not key.endswith((*_LIVE, "num_labels")) and "drop" not in key
    }


def check_changes(changes: Any, where: str) -> None:
    try:
        is_whole = all(type(p) is list and len(p) == 2 for kind in changes.values() for p in kind.values())
    except AttributeError:
        is_whole = False
    if not is_whole:
        raise CheckpointError(f"overrides in {where} is damaged.")


def apply_changes(
    config: Any, changes: Mapping[str, Any], is_built: bool = False, later: Collection[str] = ()
) -> list[str]:
    """Apply the recorded changes. Returns the fields that could not be given their recorded value.

    Args:
        is_built: A model has been built from this config, so only some fields can still be changed.
        later: The fields that were changed on the built model in training, and so can be now.
    """
    now, differing = fields_of(config), []
    holders = {key.rpartition(".")[0]: holder for key, holder, _ in _walk(config)}
    for key, (before, after) in changes.items():
        path, _, name = key.rpartition(".")
        # The file is not trusted, so it may only set plain fields.
        if now.get(key) == after or path not in holders or not _is_setting(name):
            continue
        is_too_late = (
            is_built and key not in later and (not name.endswith(_LIVE) or _resizes(name, before, after))
        )
        is_code = name not in vars(holders[path]) and hasattr(holders[path], name)
        if now.get(key) != before or is_too_late or is_code:
            differing.append(key)
        else:
            setattr(holders[path], name, _with_number_keys(after) if name == "id2label" else after)
    return differing


def _resizes(name: str, before: Any, after: Any) -> bool:
    return name in ("id2label", "label2id") and len(before or ()) != len(after or ())


def _with_number_keys(labels: Any) -> dict[int, str]:
    try:
        return {int(number): label for number, label in labels.items()}
    except (AttributeError, TypeError, ValueError):
        raise CheckpointError(f"The adapter's id2label is damaged: {labels!r:.80}") from None


def set_labels(config: Any, labels: Any) -> None:
    config.id2label = _with_number_keys(labels)
    config.label2id = {label: number for number, label in config.id2label.items()}
