"""The published checkpoint, whose names and layouts a merge and an export keep."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from optlinear.checkpoint.files import read_json, write_json
from optlinear.checkpoint.sources import Source
from optlinear.interop.architectures import saved_tensors
from optlinear.interop.old_names import published_paths
from optlinear.layers.state import StoredLayout

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The fields of a language model's config that the config around it must repeat.
_SHARED_FIELDS = ("dtype", "tie_word_embeddings")


@dataclass
class Published:
    """How the base's checkpoint differs from the model that transformers builds of it.

    Attributes:
        model: Knows the conversions that a load applied. Its tensors are not read.
        unbuilt: The tensors that have no place in it, such as a vision tower or a multi-token head.
        originals: The tensors that have one, by the model's keys.
        outer_config: The checkpoint's `config.json`, if the model is only the language model in it.
    """

    model: "PreTrainedModel"
    layout: StoredLayout = field(default_factory=StoredLayout)
    unbuilt: Mapping[str, Source] = field(default_factory=dict)
    originals: Mapping[str, Source] = field(default_factory=dict)
    outer_config: Mapping[str, Any] | None = None

    def tensors(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors, under the names and in the parts that the checkpoint has."""
        prefix, found = self.layout.prefix, {}
        # transformers transposes these as it loads, but not back as it saves.
        is_transposed = not self.layout.transposed.isdisjoint(own)
        for key, tensor in saved_tensors(self.model, own).items():
            found[prefix + key.removeprefix(prefix)] = tensor.mT if is_transposed else tensor
        return found

    def paths(self) -> Callable[[str], str]:
        """A function from a module's path to the one in the checkpoint."""
        return published_paths(self.model, self.layout.prefix)

    def read_unbuilt(self) -> Iterator[tuple[str, Tensor]]:
        """They are decoded, if the checkpoint is quantized."""
        return ((key, source.read()) for key, source in self.unbuilt.items())

    def complete_config(self, folder: Path) -> None:
        """Put the `config.json` of a language model back inside that of the whole model."""
        if self.outer_config is None:
            return
        text = read_json(folder / "config.json")
        del text["architectures"]
        outer = {name: value for name, value in self.outer_config.items() if name != "quantization_config"}
        outer |= {name: text[name] for name in _SHARED_FIELDS if name in text}
        write_json(folder / "config.json", outer | {"text_config": text})
