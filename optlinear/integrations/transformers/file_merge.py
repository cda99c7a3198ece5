"""Merging an adapter into a checkpoint, from file to file, one tensor at a time."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from optlinear import kernels
from optlinear.adapters.method import merge_into
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.atomic import replacing
from optlinear.checkpoint.files import PathLike, WeightFiles, read_json, write_json
from optlinear.checkpoint.hub import local_folder
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.checkpoint.peft_read import build_adapter
from optlinear.checkpoint.sources import Source, Staging
from optlinear.checkpoint.writers.shards import write_model
from optlinear.errors import CheckpointError, ConfigError
from optlinear.formats import Format
from optlinear.formats.format import DTYPES_BY_NAME
from optlinear.integrations.transformers.arguments import check_config_file
from optlinear.integrations.transformers.construction import skeleton
from optlinear.integrations.transformers.inspection import (
    check_finite,
    find_missing,
    missing_error,
    planned_dtype,
    route_checkpoint,
    take_reader,
)
from optlinear.integrations.transformers.routing import Routes, needed_shape, read_dense, site_rows
from optlinear.integrations.transformers.seams import resolve_files
from optlinear.layers.frozen_host import as_rows, as_stored
from optlinear.layers.overlays import Copy, identity, own_tensors
from optlinear.layers.sites import Site, find_sites
from optlinear.sizes import parse_size
from optlinear.tokens.resize import resize_tables, with_mean_rows
from optlinear.weight.frozen import row_chunks

_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-[-\w]+)?\.(safetensors|bin)(\.index\.json)?")
_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "*processor_config.json", "generation_config.json", "LICENSE*"),
)


class _Merger:
    def __init__(
        self, model: PreTrainedModel, routes: Routes, stored: StoredAdapter, dequantized: bool
    ) -> None:
        self.model, self.routes, self.staging = model, routes, Staging()
        self.sites = {site.key: site for site in find_sites(model)}
        self.found = routes.sources()
        specs = stored.trained_formats() if dequantized else {}
        if unknown := sorted(specs.keys() - self.sites.keys()):
            raise CheckpointError(
                f"The adapter was trained on a base with {unknown[0]}, which this one lacks."
            )
        self.formats = {key: Format.from_spec(spec) for key, spec in specs.items()}
        self.built = build_adapter(stored, model, specs)
        self.targets = {site.key: site for site in self.built.targets}
        self.tied = dict(model.all_tied_weights_keys)
        self.expected = model.state_dict(keep_vars=True)
        self.copied = {
            f"{path}.{name}": tensor.detach()
            for path, overlay in self.built.overlays.items()
            if isinstance(overlay, Copy)
            for own in own_tensors(overlay)
            for name, tensor in own.items()
        }
        self.copied |= {f"{path}.bias": own.bias.detach() for path, own in self.built.biases.items()}
        self._check()
        if self.built.vocab_size is not None:
            resize_tables(model, self.built.vocab_size)
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._settle_ties()

    def _check(self) -> None:
        for key, source in self.found.items():
            needed = needed_shape(self.sites.get(key), source, self.expected[key])
            if tuple(source.shape) != needed and key not in self.copied:
                raise self.routes.misfit(key, source.shape, needed)
        if missing := find_missing(self.model, {*self.found, *self.copied})[1]:
            raise missing_error(missing)

    def _settle_ties(self) -> None:
        """A tie holds unless the adapter treats its two ends differently; then both are written."""

        def changes(key: str) -> tuple[int, ...]:
            path = key.rpartition(".")[0]
            return identity([self.built.overlays.get(path), self.built.linear.get(path)], "weight")

        if any(changes(a) != changes(b) for a, b in self.tied.items() if a.endswith(".weight")):
            for config in (self.model.config, self.model.config.get_text_config()):
                config.tie_word_embeddings = False
            for pair in self.tied.items():
                for key, partner in (pair, pair[::-1]):
                    if key not in self.found and partner in self.found:
                        self.found[key] = self.found[partner]
                        self.routes.groups.append({key: self.found[key]})

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Under the names that the model's own `save_pretrained` would give them."""
        new = [[key] for key in self.copied if key not in self.found and self.tied.get(key) not in self.found]
        for keys in [*self.routes.groups, *new]:
            merged = {key: self._merged(key) for key in keys}
            for key, tensor in merged.items():
                if isinstance(self.expected[key], torch.nn.Parameter):
                    check_finite(f"The merged {key}", tensor)
            for key, tensor in revert_weight_conversion(self.model, merged).items():
                yield (
                    key,
                    tensor if tensor._base is None else tensor.clone(memory_format=torch.contiguous_format),
                )

    def _merged(self, key: str) -> Tensor:
        site = self.sites.get(key)
        dtype = planned_dtype(self.model._get_dtype_plan(self.model.config.dtype), key, self.expected[key])
        if key in self.copied:
            tensor = self.copied[key].to(dtype, copy=True)
        elif site is not None and key in self.formats:
            tensor = self._as_trained(site, self.found[key], dtype)
        else:
            tensor = self._dense(key, dtype)
        if (target := self.targets.get(key)) is None:
            return tensor
        # For fused experts that are stored transposed, this is a copy.
        matrix = merge_into(as_rows(tensor, target.transposed), [self.built.linear[target.name]])
        return as_stored(matrix, target.stored_shape, target.transposed).contiguous()

    def _dense(self, key: str, dtype: torch.dtype) -> Tensor:
        tensor = read_dense(self.sites.get(key), self.found[key], dtype, "cpu")
        if tensor.shape != self.shapes[key]:
            # Token tables grow in their first dimension, and BART's bias of one row in its last.
            axis = 0 if len(tensor) != self.shapes[key][0] else -1
            extra = self.shapes[key][axis] - tensor.shape[axis]
            tensor = with_mean_rows(tensor.movedim(axis, 0), extra).movedim(0, axis).contiguous()
        path, _, name = key.rpartition(".")
        if isinstance(rows := self.built.overlays.get(path), TokenRows) and name == "weight":
            tensor[list(rows.ids)] = rows.token_rows.to(dtype)
        return tensor

    def _as_trained(self, site: Site, source: Source, dtype: torch.dtype) -> Tensor:
        """The values that the site's format decodes to."""
        fmt = None if source.is_quantized() else self.formats.get(site.key)
        read = site_rows(site, source).row_reader(self.staging)
        matrix = torch.empty(site.matrix, dtype=dtype, device="cpu")
        width = matrix.shape[1]
        for start, stop in row_chunks(range(len(matrix)), width):
            rows = read(start, stop).to(dtype)
            if fmt is not None:
                rows = kernels.decode(kernels.encode(rows, fmt), fmt, width, dtype)
            matrix[start:stop] = rows
        return as_stored(matrix, site.stored_shape, site.transposed).detach()


def _check_output(base: str, adapter: Path, output: Path, overwrite: bool) -> None:
    for role, folder in (("base", Path(base)), ("adapter", adapter)):
        if output.resolve() == folder.resolve():
            raise ConfigError(f"The output {output} is the {role}'s own folder. Choose another.")
    if (output / CONFIG_FILE).exists():
        raise ConfigError(f"{output} holds an adapter, which transformers would apply again. Choose another.")
    occupied = output.is_dir() and any(not f.name.startswith(".") and f.exists() for f in output.iterdir())
    if occupied and not overwrite:
        raise ConfigError(
            f"{output} exists and is not empty. Pass overwrite=True (--overwrite) to replace it."
        )


def _copy_companions(base: Path, adapter: Path, output: Path, patterns: tuple[str, ...]) -> None:
    """The tokenizer and its kin. The adapter's are the ones that training used."""
    for folder in (base, adapter):
        for file in {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}:
            shutil.copyfile(file, output / file.name)


def _set_labels(config: PreTrainedConfig, labels: Any) -> None:
    try:
        config.id2label = {int(i): label for i, label in labels.items()}
        config.label2id = {label: i for i, label in config.id2label.items()}
    except (AttributeError, TypeError, ValueError):
        raise CheckpointError(f"The adapter's id2label is damaged: {labels!r:.80}") from None


@torch.no_grad()
def merge_files(
    base: PathLike,
    adapter: PathLike,
    output: PathLike,
    weights: Literal["dequantized", "original"],
    overwrite: bool,
    max_shard_size: int | str,
    trust_remote_code: bool,
    subfolder: str | None,
    revision: str | None,
) -> Path:
    """The work of `merge_and_overwrite_lora`."""
    if weights not in ("dequantized", "original"):
        raise ConfigError(f"weights={weights!r}, but it must be 'dequantized' or 'original'.")
    base, output, limit = os.fspath(base), Path(output), parse_size(max_shard_size)
    stored = StoredAdapter.open(adapter, subfolder, revision=revision)
    # The adapter's config says which revision of its own base it was trained on.
    base_revision = (
        stored.fields.get("revision") if base == stored.fields.get("base_model_name_or_path") else None
    )
    _check_output(base, stored.folder, output, overwrite)
    check_config_file(base)
    config = AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=trust_remote_code)
    reader = take_reader(config)
    paths, metadata = resolve_files(base, config, base_revision)
    if stored.notes.get("id2label"):
        _set_labels(config, stored.notes["id2label"])
    dtype = DTYPES_BY_NAME.get(str(stored.notes.get("dtype"))) if weights == "dequantized" else None
    model = skeleton(config, dtype, stored.notes.get("model_class"), trust_remote_code)
    stored.apply_pad(model)
    with WeightFiles(paths) as files:
        routes = route_checkpoint(model, files.sources, get_model_conversion_mapping(model), reader, metadata)
        if weights == "original" and any(source.is_quantized() for source in routes.sources().values()):
            raise ConfigError(f"weights='original' needs an unquantized base, and {base} is quantized.")
        merger = _Merger(model, routes, stored, weights == "dequantized")
        with replacing(output, "config.json", lambda file: bool(_WEIGHT_FILE.fullmatch(file.name))) as new:
            write_model(new, merger.tensors(), limit)
            patterns = _COMPANIONS + ("*.py",) * trust_remote_code
            _copy_companions(
                local_folder(base, patterns, revision=base_revision), stored.folder, new, patterns
            )
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(new)
            if stored.notes.get("pad_token_id") is not None and (new / "generation_config.json").exists():
                generation = read_json(new / "generation_config.json")
                write_json(
                    new / "generation_config.json",
                    generation | {"pad_token_id": stored.notes["pad_token_id"]},
                )
    return output
