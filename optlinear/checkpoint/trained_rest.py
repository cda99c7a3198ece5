"""Restoring what was trained beside an adapter: weights of the base, buffers, a wrapper's own, and tokens."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from optlinear.checkpoint import companions
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.files import MAX_HEADER_BYTES, WeightFiles, read_json
from optlinear.checkpoint.peft_keys import WRAPPER_FILE
from optlinear.checkpoint.same_base import OTHER_BASE
from optlinear.errors import CheckpointError, StateError
from optlinear.interop.engines import assign, full_shape, whole
from optlinear.layers.state import state_of
from optlinear.layers.unfrozen import (
    changed_buffers,
    dense_parameters,
    mark_trained,
    outer_parameters,
    persistent_buffers,
    was_trained,
)
from optlinear.tokens.settings import text_tokenizer

if TYPE_CHECKING:
    from transformers import AddedToken

    from optlinear.layers.state import AnyTokenizer


def base_changes(model: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What makes the base as the adapter knew it: the adapter's own values, and the buffers' first ones."""
    return {key: state_of(model).base.buffers[key] for key in changed_buffers(model)} | dict(stored)


def check_untrained_base(model: nn.Module, stored: Collection[str]) -> None:
    """Raise if training has changed a weight of the base, for which the adapter has no value."""
    parameters = dense_parameters(model)
    given = {id(parameters[key]) for key in stored if key in parameters}
    changed = [key for key, p in parameters.items() if was_trained(p) and id(p) not in given]
    if changed:
        raise CheckpointError(
            f"{changed[0]} of this model has been trained, and the adapter was trained with its original "
            f"values. Load the base again. {OTHER_BASE}"
        )


def check_shared_base(model: nn.Module, changes: Mapping[str, Tensor], others: Collection[str]) -> None:
    """Raise if `changes` would give the `others`, which are trained adapters, another base."""
    live = dense_parameters(model) | dict(persistent_buffers(model))
    for key, value in changes.items() if others else ():
        if not torch.equal(whole(live[key]).cpu(), value.to("cpu", live[key].dtype)):
            raise StateError(
                f"This adapter needs other values in the base's {key}, which would change what "
                f"{sorted(others)} give too. Delete those adapters, or load this one into a model of its own."
            )


def change_base(model: nn.Module, changes: Mapping[str, Tensor], unfreezes: bool) -> None:
    parameters, buffers = dense_parameters(model), dict(persistent_buffers(model))
    for key, value in changes.items():
        assign(parameters[key] if key in parameters else buffers[key], value)
        if key in parameters:
            mark_trained(parameters[key])
            parameters[key].requires_grad_(unfreezes or parameters[key].requires_grad)


def read_wrapper(wrapper: nn.Module, inner: nn.Module, stored: StoredAdapter) -> dict[Tensor, Tensor]:
    """The stored value of each parameter that the user's own module has beside the model that it wraps."""
    if wrapper is inner or stored.address is None or not (file := stored.folder / WRAPPER_FILE).exists():
        return {}
    parameters = outer_parameters(wrapper, inner)
    with WeightFiles([file]) as files:
        for key, source in files.sources.items():
            if key not in parameters or source.shape != full_shape(parameters[key]):
                raise CheckpointError(
                    f"{file} has {key} of shape {tuple(source.shape)}, which this {type(wrapper).__name__} "
                    "lacks. To load the adapter alone, pass the model inside it."
                )
        return {parameters[key]: source.read() for key, source in files.sources.items()}


def missing_tokens(tokenizer: "AnyTokenizer | None", stored: StoredAdapter) -> "list[AddedToken]":
    """The tokens added in training that the user's tokenizer lacks, in the order of their ids."""
    file = stored.beside(companions.tokenizer_files).get("tokenizer.json")
    if tokenizer is None or file is None or "vocab_size" not in stored.notes:
        return []
    from transformers import AddedToken

    inner = text_tokenizer(tokenizer)
    vocabulary = inner.get_vocab()
    missing: list[AddedToken] = []
    for entry in sorted(read_json(file, MAX_HEADER_BYTES).get("added_tokens", ()), key=lambda one: one["id"]):
        number, text = entry.pop("id"), entry["content"]
        if text not in vocabulary and number == len(vocabulary) + len(missing):
            missing.append(AddedToken(**entry))
        elif vocabulary.get(text) != number:
            raise CheckpointError(
                f"The adapter was trained with {json.dumps(text, ensure_ascii=False)} as token {number}, and "
                "the model's tokenizer cannot give it that id. Use the tokenizer in the adapter's folder."
            )
    return missing
