"""An adapter's tensors, under the names that today's model has."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import method_for
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError, NonFiniteError
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.old_names import Place, locator
from optlinear.selection.candidates import outline

# With trained biases or a saved embedding, PEFT also stores tensors from inside its wrappers.
_WRAPPED = re.compile(r"(\.token_adapter)?(\.base_layer)+(?=\.(weight|bias)$)")
# The second kind are the rows of an adapter of ours that was switched off beneath PEFT's.
_REPEATED = re.compile(r"\.(original_module|modules_to_save)\.(.*\.)?bias$|\.adapters\.token_rows$")


def split_key(key: str, method: str) -> tuple[str, str]:
    """A module's path, and what follows it in the key. `method` is what the method's own names begin with."""
    inner = key.removeprefix(names.key(""))
    found = re.search(rf"\.(base_layer\.|token_adapter\.|{method}_[^.]*(\.weight)?$|[^.]*$)", inner)
    return ("", inner[1:]) if found is None else (inner[1 : found.start()], inner[found.start() + 1 :])


class AdapterTensors:
    """The `StoredTensors` that an adapter method reads. Each tensor can be taken once.

    Attributes:
        adapted: The path, as the file has it, of each module that has the method's tensors.
        moved: The present place of the weight of each such module that the model no longer has by that path.
        modules_to_save: The config's, with today's names.
        unfrozen: The base's tensors that training has changed, by the model's keys.
    """

    def __init__(self, stored: StoredAdapter, sources: Mapping[str, Source], model: nn.Module) -> None:
        self.stored, self.notes, self.method = (
            stored,
            stored.notes,
            method_for(stored.config).peft_type.lower(),
        )
        sources = dict(sources)
        in_file = stored.notes.get(names.UNFROZEN, {})
        self.unfrozen = {key: sources.pop(own) for key, own in in_file.items() if own in sources}
        self.left = {_WRAPPED.sub("", k): source for k, source in sources.items() if not _REPEATED.search(k)}
        for key in stored.notes.get(names.FOR_PEFT) or ():
            self.left.pop(key, None)
        parts = {key: split_key(key, self.method) for key in self.left if key.startswith(f"{names.key()}.")}
        self.adapted = list({p: None for p, rest in parts.values() if f".{self.method}_" in f".{rest}"})
        self.moved: dict[str, Place] = {}
        self.modules_to_save = list(stored.config.modules_to_save)
        self.modules = outline(model)
        if is_transformers_model(model) and any(path not in self.modules for path, _ in parts.values()):
            self._rename(model, parts)

    def _rename(self, model: Any, parts: Mapping[str, tuple[str, str]]) -> None:
        keys = {f"{path}.{name}" for path, entry in self.modules.items() for name in entry.parameters}
        locate = locator(model, keys | model.state_dict().keys())
        for key, (path, rest) in parts.items():
            is_plain = "." not in rest and not rest.startswith(f"{self.method}_")
            if path in self.modules or (place := locate(f"{path}.{rest if is_plain else 'weight'}")) is None:
                continue
            new_path = place.key.rpartition(".")[0]
            if not is_plain and rest != names.TOKEN_ROWS:
                self.moved[path] = place
            elif place.parts is None:
                self.left[names.key(place.key) if is_plain else names.key(new_path, rest)] = self.left.pop(
                    key
                )
                self.modules_to_save += [new_path for saved in self.modules_to_save if saved == path]

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        return tuple(self.left[key].shape) if key in self.left else None

    def take(self, key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        if key not in self.left:
            raise CheckpointError(f"{key} is missing from {self.stored.describe()}.")
        return self.checked(key, self.left.pop(key), shape, dtype)

    def checked(self, key: str, source: Source, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if tuple(source.shape) != tuple(shape):
            raise CheckpointError(
                f"{key} has shape {tuple(source.shape)}, but this model and {names.CONFIG_FILE} need "
                f"{tuple(shape)}."
            )
        tensor = source.read(dtype)
        if not tensor.isfinite().all():
            raise NonFiniteError(f"{key} in {self.stored.describe()} holds NaN or infinite values.")
        return tensor

    def require_all_taken(self) -> None:
        if self.left:
            raise CheckpointError(
                f"There are {len(self.left)} tensor(s) in {self.stored.describe()} with no place in this "
                f"model, such as {', '.join(sorted(self.left)[:3])}. It is for another model, or uses a PEFT "
                "feature that is not implemented."
            )
