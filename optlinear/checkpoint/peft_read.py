"""PEFT's adapter files, checked against a model and turned into adapters. The model is not changed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter, method_for
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.files import PathLike, WeightFiles, check_version, read_json, read_typed_config
from optlinear.checkpoint.hub import local_folder
from optlinear.checkpoint.sources import Source
from optlinear.checks import check_int, check_names, check_regex
from optlinear.errors import CheckpointError, ConfigError, NonFiniteError
from optlinear.foreign import from_peft_fields
from optlinear.integrations.internals.engines import full_shape
from optlinear.integrations.internals.stock_peft import MATCHING_FIELDS, matched_modules
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors, token_tables
from optlinear.layers.sites import Site, find_sites
from optlinear.selection.names import ancestors, ends_with
from optlinear.tokens import MAX_NEW_TOKENS
from optlinear.tokens.settings import generation_configs, text_configs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# These only chose the first values, and left the base as it was.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class BuiltAdapter:
    """Adapters by site name, overlays by module path, and the rows that the token tables must grow to."""

    targets: list[Site]
    linear: dict[str, Adapter] = field(default_factory=dict)
    overlays: dict[str, nn.Module] = field(default_factory=dict)
    vocab_size: int | None = None


class StoredAdapter:
    def __init__(self, path: PathLike) -> None:
        self.folder = folder = local_folder(path, ["adapter_*", "*.json", "*.jinja", "*.txt"])
        weights = next((f for f in (names.WEIGHTS_FILE, names.PICKLED_FILE) if (folder / f).exists()), None)
        if weights is None or not (folder / names.CONFIG_FILE).exists():
            raise CheckpointError(f"{folder} must hold {names.CONFIG_FILE} and {names.WEIGHTS_FILE}.")
        self.weights = folder / weights
        self.fields = read_typed_config(folder / names.CONFIG_FILE)
        self.notes: dict[str, Any] = {}
        if (folder / names.NOTES_FILE).exists():
            self.notes = read_json(folder / names.NOTES_FILE)
            check_version(self.notes, names.FORMAT_VERSION, folder / names.NOTES_FILE)
        handled = [*MATCHING_FIELDS, "trainable_token_indices"]
        for start in ("init_lora_weights", "init_weights"):
            handled += [start, "eva_config"] if self.fields.get(start, True) in _HARMLESS_STARTS else []
        try:
            for name in ("vocab_size", "pad_token_id"):
                check_int(name, self.notes.get(name) or 0, 0)
            self.config = from_peft_fields(self.fields, handled, self.notes)
            for name in ("target_modules", "target_parameters", "exclude_modules"):
                value = self.fields.get(name) or ()
                (check_regex if isinstance(value, str) else _list_of_strings)(name, value)
        except ConfigError as error:
            raise CheckpointError(f"{folder / names.CONFIG_FILE}: {error}") from None

    def build(self, model: nn.Module, formats: dict[str, str]) -> BuiltAdapter:
        """`formats` has the spec of each weight, by key, that the adapter will find quantized."""
        with WeightFiles([self.weights]) as files:
            reader = _Unpacker(self, model, files.sources)
            built = BuiltAdapter(reader.targets())
            reader.read_linear(built, formats)
            reader.read_overlays(built)
        if files.sources:
            raise CheckpointError(
                f"{self.weights} holds {len(files.sources)} tensor(s) with no place in this model, such as "
                f"{', '.join(sorted(files.sources)[:3])}. It is for another model, or uses a PEFT feature "
                "that is not implemented."
            )
        return built

    def apply_pad(self, model: "PreTrainedModel") -> None:
        """Give the model the pad id that training used: a classifier finds its last token by it."""
        if (pad := self.notes.get("pad_token_id")) is not None:
            for config in (*text_configs(model), *generation_configs(model)):
                config.pad_token_id = pad

    def trained_formats(self) -> dict[str, str]:
        """The spec of each weight, by key, that was quantized in training."""
        try:
            return {key: spec for spec, keys in self.notes.get("formats", {}).items() for key in keys}
        except (AttributeError, TypeError):
            raise CheckpointError(f"formats in {self.folder / names.NOTES_FILE} is damaged.") from None


def _list_of_strings(name: str, value: object) -> None:
    if value != [""]:
        check_names(name, value)


class _Unpacker:
    """Takes an adapter's tensors out of its file. It is the `StoredTensors` that a method reads."""

    def __init__(self, stored: StoredAdapter, model: "PreTrainedModel", sources: dict[str, Source]) -> None:
        self.stored, self.fields, self.model, self.sources = stored, stored.fields, model, sources
        self.modules, self.notes = plain_modules(model), stored.notes

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        return tuple(self.sources[key].shape) if key in self.sources else None

    def take(self, key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        if key not in self.sources:
            raise CheckpointError(f"{key} is missing from {self.stored.weights}.")
        source = self.sources.pop(key)
        if tuple(source.shape) != tuple(shape):
            raise CheckpointError(
                f"{key} has shape {tuple(source.shape)}, but this model and {names.CONFIG_FILE} need "
                f"{tuple(shape)}."
            )
        tensor = source.read(dtype)
        if not tensor.isfinite().all():
            raise NonFiniteError(f"{key} in {self.stored.weights} holds NaN or infinite values.")
        return tensor

    def targets(self) -> list[Site]:
        sites, wanted = find_sites(self.model), self.fields.get("target_modules")
        parameters = self.fields.get("target_parameters") or ()
        if (wanted is None and not parameters) or wanted == "all-linear":
            own = f".{method_for(self.stored.config).peft_type.lower()}_"
            stems = {key.rpartition(own)[0] for key in self.sources if own in key}
            matched = {site.name for site in sites if names.key(site.path) in stems}
        else:
            try:
                matched = matched_modules(self.fields, self.modules)
            except Exception as error:
                raise CheckpointError(
                    f"The targets in {names.CONFIG_FILE} are malformed: {error!r}"
                ) from None
        matched |= {s.name for s in sites if s.is_experts and any(ends_with(s.name, p) for p in parameters)}
        if others := sorted(matched - {site.name for site in sites}):
            kind = type(self.modules[others[0]]).__name__
            raise CheckpointError(
                f"The adapter targets {others[0]}, a {kind}; only linear layers can be adapted."
            )
        if not matched:
            raise CheckpointError(
                f"The adapter's targets {wanted or parameters} match no layer of this model."
            )
        return [site for site in sites if site.name in matched]

    def read_linear(self, built: BuiltAdapter, formats: dict[str, str]) -> None:
        config, trained = self.stored.config, self.stored.trained_formats()
        slots = [
            dataclasses.replace(slot, same_format=formats.get(site.key, "") == trained.get(site.key))
            for slot, site in zip(names.slots(built.targets), built.targets, strict=True)
        ]
        adapters = method_for(config).load(config, slots, self)
        built.linear = {slot.name: adapter for slot, adapter in zip(slots, adapters, strict=True)}

    def read_overlays(self, built: BuiltAdapter) -> None:
        tables = token_tables(self.model) if hasattr(self.model, "get_input_embeddings") else []
        paths = {module: path for path, module in self.modules.items()}
        tied = {paths[module]: [paths[m] for m in group] for group in tables for module in group}
        indices = self._token_indices(tied)
        present, growth = self._growth(tied, indices)
        built.vocab_size = present + growth if growth else None
        saved = self.stored.config.modules_to_save
        for path, module in self.modules.items():
            group = next((p for p in (*ancestors(path), path) if any(ends_with(p, s) for s in saved)), None)
            if group is not None and isinstance(module, FrozenHost):
                raise CheckpointError(
                    f"The adapter's modules_to_save covers {path}, which is frozen and packed. Name it in "
                    "Init's skip_modules."
                )
            if group is not None or (path in tied and names.key(path, "weight") in self.sources):
                rows = growth if path in tied else 0
                parameters, buffers = (
                    {n: self.take(names.key(path, n), _grown(t, rows), t.dtype) for n, t in own.items()}
                    for own in own_tensors(module)
                )
                if parameters or buffers:
                    built.overlays[path] = Copy(parameters, buffers, group)
        for path, ids in indices.items():
            width = full_shape(base_weight(self.modules[path]))[1]
            built.overlays[path] = TokenRows(
                ids, self.take(names.key(path, names.TOKEN_ROWS), (len(ids), width))
            )
        for path, overlay in list(built.overlays.items()):
            if isinstance(overlay, TokenRows) or overlay.group is None:
                built.overlays = dict.fromkeys(tied[path], overlay) | built.overlays

    def _token_indices(self, tied: dict[str, list[str]]) -> dict[str, list[int]]:
        given = self.fields.get("trainable_token_indices") or self.stored.notes.get("trainable_token_indices")
        if not given:
            return {}
        if not isinstance(given, dict):
            embedding = self.model.get_input_embeddings() if tied else None
            given = {next((path for path in tied if self.modules[path] is embedding), "embedding"): given}
        indices: dict[str, list[int]] = {}
        for suffix, ids in given.items():
            paths = [path for path in tied if ends_with(path, suffix)]
            valid = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
            if not paths or not valid or not ids or len(set(ids)) < len(ids):
                raise CheckpointError(
                    f"trainable_token_indices for {suffix!r} must be distinct token ids, for this model's "
                    "embedding or head."
                )
            stored = [path for path in paths if names.key(path, names.TOKEN_ROWS) in self.sources]
            if stored or not any(names.key(p, names.TOKEN_ROWS) in self.sources for p in tied[paths[0]]):
                indices |= dict.fromkeys(stored or paths[:1], ids)
        return indices

    def _growth(self, tied: dict[str, list[str]], indices: dict[str, list[int]]) -> tuple[int, int]:
        """The rows of the smallest token table, and how many every table must gain."""
        rows = {path: full_shape(base_weight(self.modules[path]))[0] for path in tied}
        present = min(rows.values(), default=0)
        stored = {path: self.sources.get(names.key(path, "weight")) for path in tied}
        needs = [max(ids) + 1 - rows[path] for path, ids in indices.items()]
        needs += [table.shape[0] - rows[path] for path, table in stored.items() if table and table.ndim]
        growth = max(0, (self.stored.notes.get("vocab_size") or 0) - present, *needs) if tied else 0
        if growth > MAX_NEW_TOKENS:
            raise CheckpointError(f"The adapter adds {growth} tokens, past the limit of {MAX_NEW_TOKENS}.")
        return present, growth


def _grown(tensor: Tensor, growth: int) -> tuple[int, ...]:
    shape = tuple(full_shape(tensor))
    return (shape[0] + growth, *shape[1:]) if shape else shape
