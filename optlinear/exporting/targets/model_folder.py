"""Targets that are a transformers folder with a `quantization_config`, and a PEFT folder beside it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.checkpoint.files import read_json, write_json
from optlinear.checkpoint.writers.shards import write_model
from optlinear.exporting.targets.target import ExportTarget
from optlinear.exporting.trained import Trained, TrainedLayer
from optlinear.formats import Fields, Format
from optlinear.layers.sites import find_sites

# In an export's config.json. A later export deletes only what has it.
MARK = "exported_by_optlinear"


class Matrix(NamedTuple):
    """One linear layer or one expert's projection, quantized, under its path in the files."""

    path: str
    fields: Fields
    format: Format
    width: int


class ModelFolder(ExportTarget):
    """A subclass gives the tensors that stand for each quantized matrix, and the config that describes them.

    Attributes:
        more_config: Further entries for `config.json`.
    """

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        self.more_config: dict[str, object] = {}
        self.published = trained.open_published()
        self.keeps_names = not self._can_rename(trained)
        super().__init__(trained, merge_format)
        self.quantized = [weight for weight in self.weights if weight.format is not None]

    def tensors(self, matrices: list[Matrix]) -> Iterable[tuple[str, Tensor]]:
        """The tensors to write for one module's matrices, which a server may fuse."""
        raise NotImplementedError

    def quantization_config(self, dense: list[str]) -> dict[str, Any]:
        """`dense` has the paths of the matrices that are not quantized, in the files and in the model."""
        raise NotImplementedError

    def write_lora(self, folder: Path) -> None:
        raise NotImplementedError

    # Names

    def renamed(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Rename to the keys in the published checkpoint, which servers expect. This splits fused experts."""
        return {key: tensor} if self.keeps_names else self.published.tensors({key: tensor})

    def _can_rename(self, trained: Trained) -> bool:
        """False if the checkpoint joins several of the model's tensors. transformers opens either naming."""
        try:
            keys = [key for own in trained.tensors for key in self.published.tensors({own.key: own.like})]
        except (IndexError, KeyError, RuntimeError, ValueError):
            return False
        return len(keys) == len(set(keys))

    def is_linear_in_files(self, layer: TrainedLayer) -> bool:
        """Whether the files have it as plain linear layers, with its rows whole."""
        parts = self.renamed(layer.key, layer.like.mT if layer.site.transposed else layer.like)
        return all(
            key.endswith(".weight") and part.shape[1:] == (layer.width,) for key, part in parts.items()
        )

    def paths_of(self, key: str, like: Tensor) -> list[str]:
        """A matrix's paths in the files and in the model. A reader may know it by either."""
        return [name.removesuffix(".weight") for name in dict.fromkeys((*self.renamed(key, like), key))]

    # Writing

    def dense_tensors(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """What to write for a tensor that is not quantized."""
        return self.renamed(key, tensor)

    def _all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        held: list[Matrix] = []
        for weight in self.weights:
            site, fmt = weight.site, weight.format
            if site is None or fmt is None:
                for key, part in self.dense_tensors(weight.key, weight.read()).items():
                    yield key, part.clone(memory_format=torch.contiguous_format)
                continue
            rows = weight.read().view(*site.stored_shape[:-2], site.shape[1], -1)
            for key, part in self.renamed(weight.key, rows).items():
                path = key.removesuffix(".weight")
                if held and held[0].path.rpartition(".")[0] != path.rpartition(".")[0]:
                    yield from self.tensors(held)
                    held = []
                held.append(Matrix(path, Fields.of(part, fmt, weight.width), fmt, weight.width))
        yield from self.tensors(held)
        yield from self.published.read_unbuilt()

    def _dense_paths(self) -> list[str]:
        # A tied head is a linear layer that is not among the weights.
        likes = {site.key: site.without_values() for site in find_sites(self.trained.model)}
        likes |= {weight.key: weight.like for weight in self.weights}
        for weight in self.quantized:
            del likes[weight.key]
        own = [path for key, like in likes.items() if like.dim() > 1 for path in self.paths_of(key, like)]
        unbuilt = [
            key.removesuffix(".weight") for key, source in self.published.unbuilt.items() if source.ndim > 1
        ]
        return list(dict.fromkeys(own + unbuilt))

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        self.trained.write_companions(folder)
        self.published.complete_config(folder)
        write_model(folder, self._all_tensors(), shard_bytes)
        added = {MARK: True, **self.more_config}
        if self.quantized:
            added["quantization_config"] = self.quantization_config(self._dense_paths())
        write_json(folder / "config.json", read_json(folder / "config.json") | added)

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        (folder / "base").mkdir()
        self.write_merged(folder / "base", shard_bytes)
        if self.lora:
            self.write_lora(folder / "adapter")
