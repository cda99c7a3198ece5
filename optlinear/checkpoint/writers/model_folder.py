"""Targets that are a transformers folder with a `quantization_config`, and a PEFT folder beside it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from optlinear.adapters.lora import LoRA, LoRAConfig
from optlinear.adapters.stored import AdapterFiles
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import read_json, write_json
from optlinear.checkpoint.writers.peft_adapter import target_fields
from optlinear.checkpoint.writers.shards import write_model, write_tensors
from optlinear.checkpoint.writers.target import ExportTarget, Trained, Weight
from optlinear.formats import Fields, Format
from optlinear.integrations.internals.architectures import peft_task_type, saved_tensors
from optlinear.layers.sites import find_sites
from optlinear.log import warn
from optlinear.selection.candidates import find_candidates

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
        weights: The model's. Those that the layout has no place for are decoded, which is still exact.
        quantized: The others that have a format.
        more_config: Further entries for `config.json`.
    """

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self.more_config: dict[str, object] = {}
        self.keeps_names = not self._can_rename()
        self.weights = [w if self._stays_packed(w) else w.decoded() for w in trained.weights]
        self.quantized = [weight for weight in self.weights if weight.format is not None]
        if not self.quantized:
            raise self.inexact("this model", "it has no quantized layer of a kind that the target packs")
        if lost := [w.key for w in trained.weights if w.format is not None and not self._stays_packed(w)]:
            warn(
                f"{self.name} has no packed layout for {len(lost)} weight(s), such as {lost[0]}. They are "
                "written unquantized, with the values that they decode to, and take more room."
            )

    def tensors(self, matrices: list[Matrix]) -> Iterable[tuple[str, Tensor]]:
        """The tensors to write for one module's matrices, which a server may fuse."""
        raise NotImplementedError

    def quantization_config(self, dense: list[str]) -> dict[str, Any]:
        """`dense` has the paths of the matrices that are not quantized, in the files and in the model."""
        raise NotImplementedError

    # Names

    def _renamed(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Rename to the keys in the model's checkpoints, which servers expect. This splits fused experts."""
        return {key: tensor} if self.keeps_names else saved_tensors(self.trained.model, {key: tensor})

    def _can_rename(self) -> bool:
        """False if the checkpoints join several of the model's tensors. transformers opens either naming."""
        model = self.trained.model
        try:
            keys = [key for w in self.trained.weights for key in saved_tensors(model, {w.key: w.like})]
        except (IndexError, KeyError, RuntimeError, ValueError):
            return False
        return len(keys) == len(set(keys))

    def _stays_packed(self, weight: Weight) -> bool:
        site = weight.site
        if site is None or weight.format is None or not self.packs(site):
            return False
        parts = self._renamed(weight.key, weight.like.mT if site.transposed else weight.like)
        return all(
            key.endswith(".weight") and part.shape[1:] == (weight.width,) for key, part in parts.items()
        )

    # Writing

    def _all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        held: list[Matrix] = []
        for weight in self.weights:
            site, fmt = weight.site, weight.format
            if site is None or fmt is None:
                for key, part in self._renamed(weight.key, weight.read()).items():
                    yield key, part.clone()
                continue
            rows = weight.read().view(*site.stored_shape[:-2], site.shape[1], -1)
            for key, part in self._renamed(weight.key, rows).items():
                path = key.removesuffix(".weight")
                if held and held[0].path.rpartition(".")[0] != path.rpartition(".")[0]:
                    yield from self.tensors(held)
                    held = []
                held.append(Matrix(path, Fields.of(part, fmt, weight.width), fmt, weight.width))
        yield from self.tensors(held)

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        self.trained.write_companions(folder)
        write_model(folder, self._all_tensors(), shard_bytes)
        packed = {weight.key for weight in self.quantized}
        # A tied head is a linear layer that is not among the weights.
        likes = {site.key: site.without_values() for site in find_sites(self.trained.model)}
        likes |= {weight.key: weight.like for weight in self.weights}
        dense = (
            key.removesuffix(".weight")
            for own, like in likes.items()
            if own not in packed and like.dim() > 1
            for key in (*self._renamed(own, like), own)
        )
        quantization = self.quantization_config(list(dict.fromkeys(dense)))
        added = {"quantization_config": quantization, MARK: True, **self.more_config}
        write_json(folder / "config.json", read_json(folder / "config.json") | added)

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        (folder / "base").mkdir()
        self.write_merged(folder / "base", shard_bytes)
        if self.trained.terms:
            _write_lora(self.trained, folder / "adapter")


def _write_lora(trained: Trained, folder: Path) -> None:
    model, rank, sites = trained.model, trained.rank, [site for site, _ in trained.terms]
    adapters = {}
    for slot, (site, factors) in zip(names.slots(sites), trained.terms, strict=True):
        left, right = trained.padded(factors)
        a, b = right.flatten(0, 1), left.permute(1, 2, 0).flatten(1)
        adapters[slot] = LoRA(LoRAConfig(rank, rank), site.name, a, b, len(factors))
    config = target_fields(model, find_candidates(model), sites) | {
        "peft_type": LoRA.peft_type,
        "task_type": peft_task_type(model, False),
        # Any path would lead nowhere, or to another base, once the export has been moved.
        "base_model_name_or_path": None,
        "inference_mode": True,
        "bias": "none",
    }
    files = AdapterFiles(config, {}, {})
    LoRA.save(adapters, files, Tensor.detach)
    folder.mkdir()
    write_tensors(folder / names.WEIGHTS_FILE, files.tensors)
    write_json(folder / names.CONFIG_FILE, files.config)
