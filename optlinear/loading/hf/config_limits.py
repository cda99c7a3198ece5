"""Refusing a model's config whose sizes no model has, before they take hours or all memory.

Config classes make a list as long as the layers or the labels, so a file is checked before it is parsed.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from optlinear.errors import CheckpointError, OptlinearError

# For each kind of size: the names that configs give it, and many times the largest in a published model.
_LIMITS = {
    r"(\w+_)?(n|num)_(\w+_)?layers?|((en|de)coder_)?layers|depths?": 1 << 12,
    r"(\w+_)?(n|num)_(\w+_)?(experts?|heads?)|\w+_attention_heads": 1 << 16,
    r"(\w+_)?(hidden|intermediate|ffn|embed|head)_(size|dim)|n_(embd|inner)|d_(model|ff|kv)": 1 << 20,
    r"num_labels": 1 << 22,
    r"vocab_size": 1 << 24,
}
# In other fields, a negative number may stand for a default.
_NEVER_NEGATIVE = re.compile(
    r"num_hidden_layers|n_layer|depth|(num_)?((en|de)coder_)?layers"
    r"|(hidden|vocab|(moe_)?intermediate)_size|n_embd|d_model|head_dim|num_\w+_(heads|experts)"
)


def _numbers(name: str, value: object) -> Iterator[tuple[str, int | float]]:
    """Each number in nested configs and lists, with the name of its field."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(name, item)
    elif isinstance(value, int | float):
        yield name, value


def check_sizes(
    fields: Mapping[str, Any], source: object, error: type[OptlinearError] = CheckpointError
) -> None:
    """`fields` are those of a config, and `source` says in the error whose they are."""
    for name, value in _numbers("", fields):
        if value < 0 and _NEVER_NEGATIVE.fullmatch(name):
            raise error(f"{source} has {name}={value}, but a size cannot be negative. Correct its config.")
        for names, limit in _LIMITS.items():
            if value > limit and re.fullmatch(names, name):
                raise error(f"{source} has {name}={value}, beyond the limit of {limit}. Correct its config.")


def check_stored_fields(fields: Mapping[str, Any], source: object) -> None:
    """Check the contents of a config file, which no config class has seen yet."""
    check_sizes(fields, source)
    for holder in (fields, *(value for value in fields.values() if isinstance(value, Mapping))):
        quantization = holder.get("quantization_config")
        if quantization is not None and not isinstance(quantization, Mapping):
            raise CheckpointError(
                f"{source} has quantization_config={quantization!r:.80}, but an object is needed. Correct "
                "its config."
            )


def check_stored_config(name: str, **where: str | None) -> None:
    """Check the config of a folder or a hub id. One that cannot be found is left for its reader to report."""
    with suppress(OSError):
        check_stored_fields(PreTrainedConfig.get_config_dict(name, **where)[0], name)
