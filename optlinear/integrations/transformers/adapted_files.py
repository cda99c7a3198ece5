"""A checkpoint and a stored adapter as one model, whose tensors are read one at a time."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from optlinear import kernels
from optlinear.adapters.method import merge_into
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint import companions
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.calibrated_base import check_calibrated_base
from optlinear.checkpoint.files import PathLike, WeightFiles, read_json, write_json
from optlinear.checkpoint.fingerprint import Fingerprint, warn_of_other_base
from optlinear.checkpoint.hub import local_folder
from optlinear.checkpoint.overrides import GENERATION, apply_changes, set_labels
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.checkpoint.peft_read import build_adapter
from optlinear.checkpoint.readers.reader import reader_by_keys
from optlinear.checkpoint.sources import Source, Staging
from optlinear.errors import CheckpointError, ConfigError
from optlinear.foreign import make_settings
from optlinear.formats import Format
from optlinear.formats.format import DTYPES_BY_NAME
from optlinear.integrations.internals.architectures import task_heads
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
from optlinear.integrations.transformers.model_config import prepare_config
from optlinear.integrations.transformers.routing import Routes, needed_shape, read_dense, site_rows
from optlinear.integrations.transformers.seams import resolve_files
from optlinear.layers.frozen_host import as_rows, as_stored
from optlinear.layers.overlays import Copy, identity, own_tensors
from optlinear.layers.sites import Site, find_sites
from optlinear.log import warn
from optlinear.selection.decision import decide
from optlinear.selection.token_tables import find_tables
from optlinear.tokens.resize import set_table_size, with_mean_rows
from optlinear.weight.calibrated import base_digest
from optlinear.weight.frozen import FrozenWeight, row_chunks
from optlinear.weight.placement import Placement

_TASK_CLASSES = {
    "SEQ_CLS": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}
_LAST_LAYER = re.compile(r"\.(classifier(\.out_proj)?|score|qa_outputs)\.weight$")


class AdaptedFiles:
    """A base's tensors, and what an adapter does to them.

    Attributes:
        model: The model that they make, without weights.
        formats: The format of each weight, by key, that was quantized in training.
        targets: The sites that have an adapter, by key.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        routes: Routes,
        stored: StoredAdapter,
        specs: dict[str, str],
        is_same: bool,
    ) -> None:
        """`is_same` is False if the base is not quantized as in training, which a repairing start needs."""
        self.model, self.routes, self.staging = model, routes, Staging()
        self.tables = {site.key: site for table in find_tables(model) for site in table}
        self.sites = self.tables | {site.key: site for site in find_sites(model)}
        self.found = routes.sources()
        if unknown := sorted(specs.keys() - self.sites.keys()):
            raise CheckpointError(
                f"The adapter was trained on a base with {unknown[0]}, which this one lacks."
            )
        held = {key: packed for key in specs if key in self.found and (packed := self.packed(key))}
        self.formats = {key: held[key][0] if key in held else _encodable(key, specs[key]) for key in specs}
        self.built = build_adapter(stored, model, specs if is_same else {})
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
            set_table_size(model, self.built.vocab_size)
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._settle_ties()

    def packed(self, key: str) -> tuple[Format, Source] | None:
        """A weight's format and rows, if the checkpoint has it quantized."""
        source = site_rows(self.sites[key], self.found[key])
        return source.packed() if source.is_quantized() else None

    def _check(self) -> None:
        for key, source in self.found.items():
            needed = needed_shape(self.sites.get(key), source, self.expected[key])
            if tuple(source.shape) != needed and key not in self.copied:
                raise self.routes.misfit(key, source.shape, needed)
        if missing := find_missing(self.model, {*self.found, *self.copied})[1]:
            raise missing_error(missing)

    def _settle_ties(self) -> None:
        """Untie weights that the adapter changes differently, so that both are written."""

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

    def groups(self) -> list[Iterable[str]]:
        """The model's keys. Those that the checkpoint stores as one tensor are together."""
        new = [[key] for key in self.copied if key not in self.found and self.tied.get(key) not in self.found]
        return [*self.routes.groups, *new]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors, under the names that the model's own `save_pretrained` would give them."""
        for keys in self.groups():
            merged = {key: self.dense(key) for key in keys}
            for key, tensor in revert_weight_conversion(self.model, merged).items():
                yield (
                    key,
                    tensor if tensor._base is None else tensor.clone(memory_format=torch.contiguous_format),
                )

    def dtype(self, key: str) -> torch.dtype:
        return planned_dtype(self.model._get_dtype_plan(self.model.config.dtype), key, self.expected[key])

    def dense(self, key: str, merged: bool = True) -> Tensor:
        """One tensor's values. Unless `merged`, the adapter's term on a layer is left out."""
        dtype = self.dtype(key)
        tensor = self.copied[key].to(dtype, copy=True) if key in self.copied else self._base(key, dtype)
        if merged and (target := self.targets.get(key)) is not None:
            # For fused experts that are stored transposed, this is a copy.
            matrix = merge_into(as_rows(tensor, target.transposed), [self.built.linear[target.name]])
            tensor = as_stored(matrix, target.stored_shape, target.transposed).contiguous()
        if isinstance(self.expected[key], torch.nn.Parameter):
            check_finite(f"The merged {key}", tensor)
        return tensor

    def rows(self, key: str) -> Tensor:
        """The packed rows of a layer that was quantized in training, as they were then."""
        site, fmt, packed = self.sites[key], self.formats[key], self.packed(key)
        base = FrozenWeight(key, site.matrix, fmt, self.dtype(key), torch.device("cpu"), Placement())
        if packed is None:
            base.fill(site_rows(site, self.found[key]).row_reader(self.staging))
        else:
            base.fill_packed(packed[1].row_reader(self.staging))
        return base.resident

    def _base(self, key: str, dtype: torch.dtype) -> Tensor:
        """The frozen tensor, with the adapter's size of vocabulary and its token rows."""
        if key in self.formats:
            tensor = self._as_trained(self.sites[key], self.found[key], dtype)
        else:
            tensor = read_dense(self.sites.get(key), self.found[key], dtype, "cpu")
        if tensor.shape != self.shapes[key]:
            # Token tables grow in their first dimension, and BART's bias of one row in its last.
            axis = 0 if len(tensor) != self.shapes[key][0] else -1
            extra = self.shapes[key][axis] - tensor.shape[axis]
            tensor = with_mean_rows(tensor.movedim(axis, 0), extra).movedim(0, axis).contiguous()
            if key in self.formats and extra > 0:
                tensor[-extra:] = _rounded(tensor[-extra:], self.formats[key])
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
            matrix[start:stop] = rows if fmt is None else _rounded(rows, fmt)
        return as_stored(matrix, site.stored_shape, site.transposed).detach()


def _encodable(key: str, spec: str) -> Format:
    if spec.endswith("/ordered") or not (fmt := Format.from_spec(spec)).is_encodable:
        raise CheckpointError(
            f"The adapter was trained on a checkpoint that has {key} as {spec}, and this base is not "
            "quantized so. Give that checkpoint as the base, or merge with weights='original'."
        )
    return fmt


def _rounded(rows: Tensor, fmt: Format) -> Tensor:
    return kernels.decode(kernels.encode(rows, fmt), fmt, rows.shape[1], rows.dtype)


def _model_class(config: PreTrainedConfig, stored: StoredAdapter) -> str | None:
    """The class that was trained. For a classifier that PEFT saved, `config` also gets its label count."""
    mapping = _TASK_CLASSES.get(stored.fields.get("task_type"))  # type: ignore[arg-type]
    if mapping is not None and not stored.notes.get("id2label"):
        with stored.sources() as sources:
            counts = [source.shape[0] for key, source in sources.items() if _LAST_LAYER.search(key)]
        config.num_labels = counts[-1] if counts else config.num_labels
    if stored.notes.get("model_class") or mapping is None or type(config) not in mapping:
        return stored.notes.get("model_class")
    return mapping[type(config)].__name__


def _training_formats(model: PreTrainedModel, stored: StoredAdapter, quant: object) -> dict[str, str]:
    """The spec of each weight, by key, that was quantized in training."""
    if quant is not None:
        settings = make_settings(None, quant)
        frozen = decide(model, settings, task_heads(model)).frozen
        tables = {site.key for table in find_tables(model) for site in table}
        recorded = {key: spec for key, spec in stored.trained_formats().items() if key in tables}
        return recorded | {site.key: settings.format_for(site.dtype).spec for site in frozen}
    if "formats" not in stored.notes:
        warn(
            "The adapter does not say how its base was quantized, so it is merged into the weights as they "
            "are stored. If it was trained on a quantized base, name that with --format or quant_config."
        )
    return stored.trained_formats()


def _write_generation_config(model: PreTrainedModel, stored: StoredAdapter, folder: Path) -> None:
    changes, pad = stored.changes(GENERATION), stored.notes.get("pad_token_id")
    has_file = (folder / "generation_config.json").exists()
    if not changes and (pad is None or not has_file):
        return
    fields = read_json(folder / "generation_config.json") if has_file else None
    generation = (
        GenerationConfig.from_model_config(model.config) if fields is None else GenerationConfig(**fields)
    )
    apply_changes(generation, changes)
    generation.pad_token_id = generation.pad_token_id if pad is None else pad
    write_json(folder / "generation_config.json", generation.to_diff_dict() | {"_from_model_config": False})


@contextmanager
def open_adapted(
    stored: StoredAdapter, base: str, as_trained: bool, trust_remote_code: bool, quant: object
) -> Iterator[tuple[AdaptedFiles, dict[str, Source]]]:
    """The model, and the checkpoint's own tensors. With `as_trained` it has training's formats and dtype."""
    revision = _revision(stored, base)
    check_config_file(base)
    config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust_remote_code)
    reader = take_reader(config)
    paths, metadata = resolve_files(base, config, revision)
    prepare_config(config, stored)
    if stored.notes.get("id2label"):
        set_labels(config, stored.notes["id2label"])
    dtype = DTYPES_BY_NAME.get(str(stored.notes.get("dtype"))) if as_trained else None
    model = skeleton(config, dtype, _model_class(config, stored), trust_remote_code)
    stored.apply_pad(model)
    with WeightFiles(paths) as files:
        reader = reader or reader_by_keys(files.sources)
        routes = route_checkpoint(model, files.sources, get_model_conversion_mapping(model), reader, metadata)
        if not as_trained and any(source.is_quantized() for source in routes.sources().values()):
            raise ConfigError(f"weights='original' needs an unquantized base, and {base} is quantized.")
        calibrated = base_digest(source.calibrated for source in routes.sources().values())
        is_same = as_trained and check_calibrated_base(calibrated, stored.notes)
        specs = _training_formats(model, stored, quant) if as_trained else {}
        adapted = AdaptedFiles(model, routes, stored, specs, is_same)
        warn_of_other_base(Fingerprint.of(routes.sources(), metadata).marks, stored.notes, stored.fields)
        yield adapted, files.sources


def base_of(stored: StoredAdapter, given: PathLike | None) -> str:
    base = stored.fields.get("base_model_name_or_path") if given is None else os.fspath(given)
    if not base or not isinstance(base, str):
        raise ConfigError(f"{stored.describe(CONFIG_FILE)} does not name its base. Give the base too.")
    return base


def _revision(stored: StoredAdapter, base: str) -> str | None:
    """The adapter's config says which revision of its own base it was trained on."""
    return stored.fields.get("revision") if base == stored.fields.get("base_model_name_or_path") else None


def write_companions(
    model: PreTrainedModel, stored: StoredAdapter, base: str, with_code: bool, folder: Path
) -> None:
    """All of a model's folder but the weights: its configs, tokenizer, processor and licence."""
    code = ("*.py",) * with_code
    base_folder = local_folder(base, companions.ALL + code, revision=_revision(stored, base))
    companions.copy(companions.for_merged(base_folder, stored.folder, code), folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    _write_generation_config(model, stored, folder)
