"""A checkpoint and stored adapters as one model, whose tensors are read one at a time."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optlinear import kernels
from optlinear.adapters.method import Adapter, merge_into
from optlinear.adapters.rows import TokenRows
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.peft_read import BuiltAdapter, build_adapter
from optlinear.checkpoint.sources import Source, Staging
from optlinear.errors import CheckpointError
from optlinear.exporting.published import Published
from optlinear.formats import Format, dense_format
from optlinear.interop.architectures import break_ties
from optlinear.layers.frozen_host import as_rows, as_stored
from optlinear.layers.overlays import Copy, identity, own_tensors
from optlinear.layers.sites import Site, find_sites
from optlinear.loading.hf.as_trained import encodable
from optlinear.loading.hf.inspection import check_finite, find_missing, missing_error, planned_dtype
from optlinear.loading.hf.key_names import Routes, needed_shape, read_dense, site_rows
from optlinear.selection.token_tables import find_tables
from optlinear.tokens.resize import set_table_size, with_mean_rows
from optlinear.weight.frozen import FrozenWeight, row_chunks
from optlinear.weight.placement import Placement


class AdaptedFiles:
    """A base's tensors, and what the active adapters do to them.

    Attributes:
        model: The model that they make, without weights.
        formats: The format of each weight, by key, that was quantized in training.
        targets: The sites that have an adapter, by key.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        routes: Routes,
        active: Sequence[StoredAdapter],
        specs: dict[str, str],
        is_same: bool,
    ) -> None:
        """`is_same` is False if the base is not quantized as in training, which a repairing start needs."""
        self.model, self.routes, self.staging = model, routes, Staging()
        self.tables = {site.key: site for table in find_tables(model) for site in table}
        self.sites = self.tables | {site.key: site for site in find_sites(model)}
        self.found = routes.sources()
        unknown = sorted(specs.keys() - self.sites.keys())
        if unknown:
            raise CheckpointError(
                f"The adapter was trained on a base with {unknown[0]}, which this one lacks."
            )
        held = {key: packed for key in specs if key in self.found and (packed := self.packed(key))}
        # A tied head is not in the files, and has its table's format.
        held |= {
            key: held[table]
            for key, table in model.all_tied_weights_keys.items()
            if table in held and key not in self.found
        }
        self.formats = {key: held[key][0] if key in held else encodable(key, specs[key]) for key in specs}
        self.built = [build_adapter(stored, model, specs if is_same else {}) for stored in active]
        self.targets = {site.key: site for built in self.built for site in built.targets}
        self.tied = dict(model.all_tied_weights_keys)
        self.expected = model.state_dict(keep_vars=True)
        self.copied: dict[str, Tensor] = {}
        self.unfrozen: dict[str, Tensor] = {}
        for built in self.built:
            self._add_replacements(built)
        self._check()
        sizes = [built.vocab_size for built in self.built if built.vocab_size is not None]
        if sizes:
            set_table_size(model, max(sizes))
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._settle_ties()

    def _add_replacements(self, built: BuiltAdapter) -> None:
        for path, overlay in built.overlays.items():
            for own in own_tensors(overlay) if isinstance(overlay, Copy) else ():
                self.copied |= {f"{path}.{name}": tensor.detach() for name, tensor in own.items()}
        self.copied |= {f"{path}.bias": own.bias.detach() for path, own in built.biases.items()}
        for key, value in built.unfrozen.items():
            source = self.tied.get(key, key)
            self.unfrozen |= {
                other: value for other in self.expected if self.tied.get(other, other) == source
            }

    def adapters(self, key: str) -> list[Adapter]:
        """Those on one layer, in the order in which they are applied."""
        name = self.targets[key].name if key in self.targets else None
        return [built.linear[name] for built in self.built if name in built.linear]

    def packed(self, key: str) -> tuple[Format, Source] | None:
        """A weight's format and rows, if the checkpoint has it quantized."""
        source = site_rows(self.sites[key], self.found[key])
        return source.packed() if source.is_quantized() else None

    def _check(self) -> None:
        for key, source in self.found.items():
            needed = needed_shape(self.sites.get(key), source, self.expected[key])
            if tuple(source.shape) != needed and key not in self.copied:
                raise self.routes.misfit(key, source.shape, needed)
        missing = find_missing(self.model, {*self.found, *self.copied})[1]
        if missing:
            raise missing_error(missing)

    def _settle_ties(self) -> None:
        """Untie weights that the adapter changes differently, so that both are written."""

        def changes(key: str) -> tuple[int, ...]:
            path = key.rpartition(".")[0]
            parts = [own.get(path) for built in self.built for own in (built.overlays, built.linear)]
            return identity(parts, "weight")

        broken = {a for a, b in self.tied.items() if a.endswith(".weight") and changes(a) != changes(b)}
        for key in broken:
            source = self.tied[key]
            family = [source, *(other for other in self.tied if self.tied[other] == source)]
            stored = next((self.found[other] for other in family if other in self.found), None)
            for own in (key, source):
                if own not in self.found and stored is not None:
                    self.found[own] = stored
                    self.routes.groups.append({own: stored})
        break_ties(self.model, broken)

    def groups(self) -> list[Iterable[str]]:
        """The model's keys. Those that the checkpoint stores as one tensor are together."""
        new = [[key] for key in self.copied if key not in self.found and self.tied.get(key) not in self.found]
        return [*self.routes.groups, *new]

    def tensors(self, published: Published) -> Iterator[tuple[str, Tensor]]:
        """The merged tensors, as the published checkpoint has them."""
        for keys in self.groups():
            for key, tensor in published.tensors({key: self.dense(key) for key in keys}).items():
                # A part of a tensor would keep the whole in memory.
                is_whole = tensor._base is None
                yield key, tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)

    def dtype(self, key: str) -> torch.dtype:
        return planned_dtype(self.model._get_dtype_plan(self.model.config.dtype), key, self.expected[key])

    def dense(self, key: str) -> Tensor:
        """One tensor's values, with the adapters merged in."""
        dtype = self.dtype(key)
        tensor = self.copied[key].to(dtype, copy=True) if key in self.copied else self._base(key, dtype)
        target = self.targets.get(key)
        if target is not None:
            # For fused experts that are stored transposed, this is a copy.
            matrix = merge_into(as_rows(tensor, target.transposed), self.adapters(key))
            tensor = as_stored(matrix, target.stored_shape, target.transposed).contiguous()
        if isinstance(self.expected[key], torch.nn.Parameter):
            check_finite(f"The merged {key}", tensor)
        return tensor

    def format(self, key: str) -> Format:
        """A layer's format in training. Stock PEFT does not record it, so it may be the checkpoint's."""
        if key in self.formats:
            return self.formats[key]
        packed = self.packed(key)
        return dense_format(self.dtype(key)) if packed is None else packed[0]

    def rows(self, key: str) -> Tensor:
        """The packed rows of a layer, as they were in training."""
        site, packed = self.sites[key], self.packed(key)
        base = FrozenWeight(
            key, site.matrix, self.format(key), self.dtype(key), torch.device("cpu"), Placement()
        )
        if packed is None:
            base.fill(site_rows(site, self.found[key]).row_reader(self.staging))
        else:
            base.fill_packed(packed[1].row_reader(self.staging))
        return base.resident

    def _base(self, key: str, dtype: torch.dtype) -> Tensor:
        """The frozen tensor, with the adapter's size of vocabulary and its token rows."""
        if key in self.unfrozen:
            tensor = self.unfrozen[key].to(dtype, copy=True)
        elif key in self.formats:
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
        for built in self.built if name == "weight" else ():
            if isinstance(rows := built.overlays.get(path), TokenRows):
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


def _rounded(rows: Tensor, fmt: Format) -> Tensor:
    return kernels.decode(kernels.encode(rows, fmt), fmt, rows.shape[1], rows.dtype)
