"""A stored adapter, checked against a model and turned into its parts. The model is not changed."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Adapter, method_for
from optlinear.adapters.mirror import Mirror
from optlinear.adapters.rows import TokenRows
from optlinear.adapters.stored import Slot
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.adapter_tensors import AdapterTensors
from optlinear.errors import CheckpointError, NotOursFileError
from optlinear.foreign import ON_TOP
from optlinear.interop.engines import full_shape, whole
from optlinear.interop.expert_forwards import has_gate_before_up
from optlinear.interop.peft_targets import matched_modules, matched_parameters
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import plain_modules
from optlinear.layers.overlays import Copy, base_weight, own_tensors, trained_dtype
from optlinear.layers.packed_table import table_of
from optlinear.layers.parameters import OwnBias
from optlinear.layers.sites import Site
from optlinear.layers.token_rows import input_embedding, tied_to_embedding, token_tables
from optlinear.peft_options import ALL_LINEAR
from optlinear.selection.candidates import find_candidates
from optlinear.selection.decision import biased_modules
from optlinear.selection.names import ancestors, ends_with
from optlinear.selection.sensitive import dense_obstacle
from optlinear.tokens import MAX_NEW_TOKENS

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class BuiltAdapter:
    """Adapters by site name, overlays and biases by module path, and the size that the tables must reach.

    Attributes:
        unfrozen: New values for tensors of the base, by key.
    """

    targets: list[Site] = field(default_factory=list)
    linear: dict[str, Adapter] = field(default_factory=dict)
    overlays: dict[str, nn.Module] = field(default_factory=dict)
    biases: dict[str, OwnBias] = field(default_factory=dict)
    unfrozen: dict[str, Tensor] = field(default_factory=dict)
    vocab_size: int | None = None


def build_adapter(stored: StoredAdapter, model: nn.Module, formats: Mapping[str, str]) -> BuiltAdapter:
    """`formats` has the spec of each weight, by key, that the adapter will find quantized."""
    with stored.sources() as sources:
        tensors = AdapterTensors(stored, sources, model)
        built = _Builder(stored, tensors, model).build(formats)
    tensors.require_all_taken()
    return built


class _Builder:
    def __init__(self, stored: StoredAdapter, tensors: AdapterTensors, model: "PreTrainedModel") -> None:
        self.stored, self.fields, self.config, self.tensors = stored, stored.fields, stored.config, tensors
        self.model, self.modules, self.built = model, plain_modules(model), BuiltAdapter()
        paths = {module: path for path, module in self.modules.items()}
        # For each token table, all that share its weight.
        self.tables = {
            paths[m]: [paths[other] for other in tied] for tied in token_tables(model) for m in tied
        }
        self.embedding = paths.get(input_embedding(model))
        self.kept_tied = (
            [paths[m] for m in tied_to_embedding(model)] if self.config.ensure_weight_tying else []
        )
        self.indices = self._token_indices()
        self.growth = self._growth()

    def build(self, formats: Mapping[str, str]) -> BuiltAdapter:
        candidates = [self._grown_site(site) for site in find_candidates(self.model)]
        if self.tensors.moved:
            self._read_moved(candidates)
        else:
            self._read_linear(self._targets(candidates), formats)
        for site in self.built.targets:
            if site.host is None and (why := dense_obstacle(site, self.modules)) is not None:
                raise NotOursFileError(
                    f"The adapter targets {site.name}, which cannot have one: {why}. {ON_TOP}"
                )
        self._tie_adapters()
        groups = self._groups()
        self._read_biases(groups)
        self._read_copies(groups)
        self._read_rows()
        self._read_unfrozen()
        return self.built

    # The method's own tensors

    def _grown_site(self, site: Site) -> Site:
        if site.path not in self.tables:
            return site
        rows, width = site.stored_shape
        return dataclasses.replace(site, stored_shape=(rows + self.growth, width))

    def _targets(self, candidates: list[Site]) -> list[Site]:
        wanted, parameters = self.fields.get("target_modules"), self.fields.get("target_parameters") or ()
        if (wanted is None and not parameters) or wanted == ALL_LINEAR:
            paths = set(self.tensors.adapted) & self.modules.keys()
            paths -= {site.path for site in candidates if site.is_experts}
        else:
            try:
                paths = matched_modules(self.fields, self.tensors.modules)
            except Exception as error:
                raise CheckpointError(
                    f"The targets in {names.CONFIG_FILE} are malformed: {error!r}"
                ) from None
            paths |= {*self.kept_tied} & {*self.tensors.adapted}
        keys = matched_parameters(parameters, (s.key for s in candidates if s.kind != "embedding"))
        keys |= {f"{path}.weight" for path in paths}
        targets = [site for site in candidates if site.key in keys]
        others = sorted(paths - {site.path for site in targets})
        if others:
            kind = type(self.modules[others[0]]).__name__
            raise NotOursFileError(
                f"The adapter targets {others[0]}, a {kind}; only linear layers, embeddings and other "
                f"matrices can be adapted. {ON_TOP}"
            )
        if not targets:
            raise CheckpointError(
                f"The adapter's targets {wanted or parameters} match no layer of this model."
            )
        return targets

    def _load(self, slots: list[Slot]) -> list[Adapter]:
        method = method_for(self.config)
        if not method.adapts_embeddings and (slot := next((s for s in slots if s.is_embedding), None)):
            raise CheckpointError(
                f"The adapter targets the embedding {slot.name}, as {method.__name__} cannot."
            )
        return method.load(self.config, slots, self.tensors)

    def _read_linear(self, targets: list[Site], formats: Mapping[str, str]) -> None:
        trained = self.stored.trained_formats()
        slots = [
            dataclasses.replace(slot, same_format=formats.get(site.key, "") == trained.get(site.key))
            for slot, site in zip(names.slots(targets), targets, strict=True)
        ]
        self.built.targets = targets
        self.built.linear = {site.name: made for site, made in zip(targets, self._load(slots), strict=True)}

    def _read_moved(self, candidates: list[Site]) -> None:
        """Read the adapters of modules that transformers has renamed.

        The config's targets use the old names too, so only the tensors' keys say what is adapted.
        """
        by_key, places, slots = {site.key: site for site in candidates}, [], []
        for path in self.tensors.adapted:
            key, expert, part, parts = self.tensors.moved.get(path) or (f"{path}.weight", 0, 0, None)
            site = by_key.get(key)
            if site is None:
                continue
            experts, outputs, inputs = site.shape
            if parts is not None and (not _is_stacked(site, parts) or expert >= experts):
                raise CheckpointError(
                    f"The adapter is for {path}, which transformers now rearranges into {key} in a way that "
                    "an adapter cannot follow. Merge it with the versions that it was trained with."
                )
            shape = site.shape if parts is None else (1, outputs // parts, inputs)
            slots.append(
                Slot(path, shape, site.dtype, names.key(path), is_embedding=site.kind == "embedding")
            )
            places.append((key, None if parts is None else (expert, part * shape[1])))
        found: dict[str, dict] = defaultdict(dict)
        for (key, position), adapter in zip(places, self._load(slots) if slots else (), strict=True):
            found[key][position] = adapter
        self.built.targets = [site for site in candidates if site.key in found]
        for site in self.built.targets:
            parts_of_site, method = found[site.key], method_for(self.config)
            joined = parts_of_site[None] if None in parts_of_site else method.join(site.shape, parts_of_site)
            if joined is None:
                raise CheckpointError(
                    f"The adapter is for layers that are now fused into {site.key}, and {method.__name__} "
                    "cannot be fused. Merge it with the versions that it was trained with."
                )
            self.built.linear[site.name] = joined

    @torch.no_grad()
    def _tie_adapters(self) -> None:
        """With `ensure_weight_tying`, PEFT stores the embedding's adapter again for each table tied to it."""
        linear = self.built.linear
        source = linear.get(self.kept_tied[0]) if self.kept_tied else None
        for path in self.kept_tied[1:] if source is not None and source.is_additive else ():
            shared = source if isinstance(self.modules[path], nn.Embedding) else Mirror(source)  # type: ignore[arg-type]
            if path in linear and _adds_the_same(linear[path], shared):  # type: ignore[arg-type]
                linear[path] = shared  # type: ignore[assignment]

    # What is trained beside them

    def _groups(self) -> dict[str, str]:
        """For each module that the adapter holds whole, the outermost one that its config names."""
        saved, groups = self.tensors.modules_to_save, {}
        # In PEFT an entry is a suffix. Those that we write are whole paths.
        is_ours = bool(self.stored.notes) and not self.stored.notes.get(names.BY_STOCK_PEFT)
        suffixes = [entry for entry in saved if not (is_ours and entry in self.modules)]
        for path in self.modules:
            outer = (*ancestors(path), path)
            named = (p for p in outer if p in saved or any(ends_with(p, entry) for entry in suffixes))
            group = next(named, None)
            if group is not None:
                groups[path] = group
        if groups.keys() & self.kept_tied:
            groups = {path: path for path in self.kept_tied} | groups
        packed = [path for path in groups if isinstance(self.modules[path], FrozenHost)]
        if packed:
            raise NotOursFileError(
                f"The adapter's modules_to_save covers {packed[0]}, which is frozen and packed. Name "
                f"{groups[packed[0]].rpartition('.')[2]!r} in Init's skip_modules."
            )
        return groups

    def _shape(self, path: str, like: Tensor) -> tuple[int, ...]:
        shape = tuple(full_shape(like))
        return (shape[0] + self.growth, *shape[1:]) if shape and path in self.tables else shape

    def _take_like(self, path: str, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
        return self.tensors.take(names.key(path, name), self._shape(path, like), dtype)

    def _read_biases(self, groups: Mapping[str, str]) -> None:
        shared: dict[int, OwnBias] = {}
        for path, bias in biased_modules(self.model, self.config, self.built.targets, groups).items():
            values = self._take_like(path, "bias", bias, torch.float32)
            self.built.biases[path] = shared.setdefault(id(bias), OwnBias(values))

    def _read_copies(self, groups: Mapping[str, str]) -> None:
        overlays = self.built.overlays
        for path, group in groups.items():
            parameters, buffers = own_tensors(self.modules[path])
            if path in self.kept_tied[1:] and names.key(path, "weight") not in self.tensors.left:
                del parameters["weight"]
            if path in self.kept_tied[1:] and names.key(path, "bias") not in self.tensors.left:
                parameters.pop("bias", None)
            taken = [
                {n: self._take_like(path, n, t, trained_dtype(t)) for n, t in parameters.items()},
                {n: self._take_like(path, n, t, t.dtype) for n, t in buffers.items()},
            ]
            if any(taken) or path in self.kept_tied:
                overlays[path] = Copy(taken[0], taken[1], group)
        for path in self.kept_tied[1:] if groups.keys() & self.kept_tied else ():
            first = overlays[self.kept_tied[0]].weight
            if torch.equal(getattr(overlays[path], "weight", first), first):  # type: ignore[arg-type]
                overlays[path].weight = first
        untrained = {path: self._saved_table(path) for path in self.tables if path not in groups}
        for path, copy in untrained.items():
            if copy is not None:
                overlays.update(
                    {other: untrained[other] or copy for other in self.tables[path] if other in untrained}
                )

    def _saved_table(self, path: str) -> Copy | None:
        """Read an untrained token table that PEFT stored, unless the model already has those values."""
        own = {
            n: t
            for n, t in own_tensors(self.modules[path])[0].items()
            if names.key(path, n) in self.tensors.left
        }
        taken = {name: self._take_like(path, name, like, like.dtype) for name, like in own.items()}
        same = (not t.is_meta and torch.equal(whole(t).cpu(), taken[name]) for name, t in own.items())
        return None if all(same) else Copy(taken, {}, None)

    def _read_rows(self) -> None:
        rows = {}
        for path, ids in self.indices.items():
            width = full_shape(base_weight(self.modules[path]))[1]
            rows[path] = TokenRows(
                ids, self.tensors.take(names.key(path, names.TOKEN_ROWS), (len(ids), width))
            )
        if self.embedding in rows:
            rows = dict.fromkeys(self.tables[self.embedding], rows[self.embedding]) | rows
            for path in self.tables[self.embedding]:
                # Where PEFT stores the tables, it repeats the embedding's rows for each that is tied to it.
                self.tensors.left.pop(names.key(path, names.TOKEN_ROWS), None)
        overlays = self.built.overlays
        for path, own in rows.items():
            if isinstance(held := overlays.get(path), Copy) and held.group is None:
                # A table cannot have both a stored copy and trained rows, so the rows are written into the
                # copy.
                table = held.get_parameter("weight").data
                table[list(own.ids)] = own.token_rows.detach().to(table)
            elif held is None:
                overlays[path] = own

    def _read_unfrozen(self) -> None:
        for key, source in self.tensors.unfrozen.items():
            path, _, name = key.rpartition(".")
            parameters, buffers = own_tensors(self.modules[path]) if path in self.modules else ({}, {})
            like = (parameters | buffers).get(name)
            if like is None or table_of(like) is not None:
                raise CheckpointError(
                    f"The adapter has a trained {key}, which this model lacks or has packed. Give the "
                    "adapter's folder to from_pretrained inside Init, or keep that module dense with "
                    "skip_modules."
                )
            self.built.unfrozen[key] = self.tensors.checked(key, source, self._shape(path, like), like.dtype)

    def _token_indices(self) -> dict[str, list[int]]:
        given = self.fields.get("trainable_token_indices") or self.stored.notes.get("trainable_token_indices")
        if not given:
            return {}
        indices: dict[str, list[int]] = {}
        for suffix, ids in (
            given if isinstance(given, dict) else {self.embedding or "embedding": given}
        ).items():
            paths = [path for path in self.tables if ends_with(path, suffix)]
            valid = isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)
            if not paths or not valid or not ids or len(set(ids)) < len(ids):
                raise CheckpointError(
                    f"trainable_token_indices for {suffix!r} must be distinct token ids, for this model's "
                    "embedding or head."
                )
            stored = [p for p in self.tables[paths[0]] if names.key(p, names.TOKEN_ROWS) in self.tensors.left]
            indices |= dict.fromkeys([path for path in paths if path in stored] if stored else paths[:1], ids)
        return indices

    def _growth(self) -> int:
        """How many rows every token table must gain. It is negative if training cut spare rows off."""
        rows = {path: full_shape(base_weight(self.modules[path]))[0] for path in self.tables}
        present = min(rows.values(), default=0)
        stored = {path: self.tensors.shape_of(names.key(path, "weight")) for path in rows}
        needs = [max(ids) + 1 - rows[path] for path, ids in self.indices.items()]
        needs += [shape[0] - rows[path] for path, shape in stored.items() if shape]
        noted = (self.stored.notes.get("vocab_size") or present) - present
        growth = max([noted if self.stored.notes.get(names.SHRUNK) else max(0, noted), *needs]) if rows else 0
        if growth > MAX_NEW_TOKENS:
            raise CheckpointError(f"The adapter adds {growth} tokens, past the limit of {MAX_NEW_TOKENS}.")
        self.built.vocab_size = present + growth if growth else None
        return growth


def _is_stacked(site: Site, parts: int) -> bool:
    """Whether each of the site's matrices is `parts` older layers, one below the other."""
    if not parts or site.shape[1] % parts:
        return False
    if not site.transposed:
        return True
    return site.is_experts and (parts == 1 or has_gate_before_up(site.module))


def _adds_the_same(first: Adapter, second: Adapter) -> bool:
    """Whether two adapters add the same term.

    It tries one input, since the terms are as large as the table.
    """
    pairs = [adapter.term_factors() for adapter in (first, second)]
    if pairs[0] is None or pairs[1] is None:
        return False
    probe = torch.arange(pairs[0][1].shape[1], dtype=torch.float64).sin()
    outputs = [left.double() @ (right.double() @ probe) for left, right in (pairs[0], pairs[1])]
    return torch.allclose(outputs[0], outputs[1], rtol=1e-5, atol=1e-6 * float(outputs[0].abs().max()))
