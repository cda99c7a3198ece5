"""Turning a live model, or the files of an adapter and its base, into the `Trained` that is exported."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optlinear import kernels
from optlinear.adapters.method import Adapter
from optlinear.adapters.updates import Chunks, LowRank
from optlinear.checkpoint import companions
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.base_source import files_of
from optlinear.checkpoint.same_base import live_fingerprint
from optlinear.checkpoint.saving import trained_state
from optlinear.checkpoint.sources import Source, Staging
from optlinear.errors import CheckpointError, NonFiniteError, UnsupportedError
from optlinear.exporting.hf.published_files import open_published
from optlinear.exporting.hf.stored_model import BaseRequest, open_adapted, write_companions
from optlinear.exporting.published import Published
from optlinear.exporting.trained import Factors, Held, Trained, TrainedLayer, Weight
from optlinear.foreign import make_settings
from optlinear.formats import Format
from optlinear.interop.architectures import copy_model_code, task_heads, tied_keys, towers
from optlinear.interop.engines import is_divided, own_class
from optlinear.layers.arrangement import arrangement_of, original_key
from optlinear.layers.plain_tensors import plain_tensors
from optlinear.layers.sites import Site
from optlinear.layers.state import BaseSource, own_state
from optlinear.loading.hf.inspection import check_finite
from optlinear.loading.hf.key_names import site_rows
from optlinear.selection.candidates import find_candidates
from optlinear.selection.decision import decide
from optlinear.weight.frozen import RowReader, row_chunks

if TYPE_CHECKING:
    from optlinear.layers.state import AnyTokenizer


def _factors(site: Site, adapters: Sequence[Adapter]) -> Factors:
    """The active adapters on one layer, as a single low-rank term whose rank is the sum of theirs."""
    parts = []
    for adapter in adapters:
        if not adapter.is_additive or not isinstance(update := adapter.row_update(()), LowRank):
            raise UnsupportedError(
                f"{type(adapter).__name__} on {site.name} is more than a low-rank term, so it cannot be "
                "served as LoRA beside an unchanged base. Pass merge=True (--merge)."
            )
        parts.append(update.factors)
    factors = [
        (torch.cat([left for left, _ in own], dim=1).cpu(), torch.cat([right for _, right in own]).cpu())
        for own in zip(*parts, strict=True)
    ]
    if not all(side.isfinite().all() for pair in factors for side in pair):
        raise NonFiniteError(f"The adapter on {site.name} holds NaN or infinite values.")
    return factors


def _layer(
    site: Site,
    like: Tensor,
    fmt: Format,
    read_rows: Callable[[], Tensor],
    adapters: Sequence[Adapter],
    merge: bool,
    is_calibrated: bool,
) -> TrainedLayer:
    """`read_rows` gives the packed rows, on the device of the adapters."""

    def read() -> Held:
        rows, width = read_rows(), site.matrix[1]

        def chunks() -> Chunks:
            for start, stop in row_chunks(range(len(rows)), width):
                yield start, kernels.decode(rows[start:stop], fmt, width, like.dtype)

        updates = [adapter.row_update(chunks()) for adapter in adapters]
        repairs = [adapter.repair() for adapter in adapters]
        return Held(rows.cpu(), updates, [repair for repair in repairs if repair is not None])

    factors = _factors(site, adapters) if adapters and not merge else None
    return TrainedLayer(site, like, fmt, read, factors, is_calibrated)


def _original_reader(site: Site, source: Source | None, dtype: torch.dtype) -> RowReader | None:
    """Reads a layer's rows from the checkpoint, in the dtype in which they were quantized."""
    if source is None or source.is_quantized():
        return None
    read = site_rows(site, source).row_reader(Staging())
    return lambda start, stop: read(start, stop).to(dtype)


def _has_moved(adapter: Adapter) -> bool:
    """Whether an adapter may do something. One on a tower does not, after training on text alone."""
    return any(map(is_divided, adapter.parameters())) or not adapter.is_neutral()


# A live model


@contextmanager
def from_live(model: PreTrainedModel, merge: bool, tokenizer: "AnyTokenizer | None") -> Iterator[Trained]:
    """Every rank must call this. The tensors can be read until the block ends."""
    tensors: list[Weight | TrainedLayer] = []
    parameters = {key for key, _ in model.named_parameters()}
    for key, like, read, site in plain_tensors(model, buffers=True):
        if site is None:
            tensors.append(Weight(key, like, partial(_on_cpu, key, read, key in parameters)))
            continue
        base, adapters = site.base, site.frozen_host.active_adapters()
        read_rows = partial(base.use, Tensor.clone)
        tensors.append(
            _layer(site, like, base.format, read_rows, adapters, merge, base.calibrated is not None)
        )
    with ExitStack() as stack:
        files = _BaseFiles(model, stack)
        write = partial(_write_live_companions, model, tensors, tokenizer)
        changed, source = _changed_in_towers(model), own_state(model).base.source
        yield Trained(model, tensors, changed, files.published, files.read_original, write, source)


def _changed_in_towers(model: PreTrainedModel) -> list[str]:
    is_in_tower = towers(model)
    idle = tuple(
        f"{site.path}."
        for site in find_candidates(model)
        if is_in_tower(site.path) and site.adapters and not any(map(_has_moved, site.adapters.values()))
    )
    return [key for key in trained_state(model) if is_in_tower(key) and not key.startswith(idle)]


class _BaseFiles:
    """A live model's checkpoint, which is opened only if an export needs it."""

    def __init__(self, model: PreTrainedModel, stack: ExitStack) -> None:
        self.model, self.stack, self.state = model, stack, own_state(model)
        self.arrangement = arrangement_of(model)
        self.opened: Published | None = None

    def _open(self, **options: str) -> Published:
        if self.opened is None:
            files = open_published(
                self.model, self.state.base.named_source, live_fingerprint(self.model), **options
            )
            self.opened = self.stack.enter_context(files)
        return self.opened

    def published(self) -> Published:
        return self._open() if self.state.base.needs_files else Published(self.model)

    def read_original(self, layer: TrainedLayer) -> RowReader | None:
        if self.state.base.named_source is None:
            return None
        originals = self._open(why="A merge into another format starts from the original weights").originals
        source = originals.get(original_key(layer.key, self.arrangement))
        return _original_reader(layer.site, source, self.state.base.encoded_dtype or layer.like.dtype)


def _on_cpu(key: str, read: Callable[[], Tensor], must_be_finite: bool) -> Tensor:
    tensor = read().cpu().contiguous()
    if must_be_finite:
        check_finite(key, tensor)
    return tensor


def _write_live_companions(
    model: PreTrainedModel,
    tensors: list[Weight | TrainedLayer],
    tokenizer: "AnyTokenizer | None",
    folder: Path,
) -> None:
    state = own_state(model)
    with tempfile.TemporaryDirectory() as scratch:
        own = base = Path(scratch)
        # A model that was built from a config, or whose files have gone, has none.
        with suppress(CheckpointError):
            base = own if state.base.source is None else files_of(state.base.source, companions.ALL)
        tokenizer = state.tokens.tokenizer if tokenizer is None else tokenizer
        if tokenizer is not None:
            companions.save_tokenizer(tokenizer, own)
        else:
            companions.write(state.tokens.files, own)
        chosen = companions.for_merged(base, companions.tokenizer_files(own), companions.processor_files(own))
        companions.copy(chosen, folder)
    config, keys = copy.deepcopy(model.config), {tensor.key for tensor in tensors}
    config.architectures = [own_class(model).__name__]
    config.dtype = next((tensor.like.dtype for tensor in tensors if tensor.site), config.dtype)
    for own_config in (config, config.get_text_config()):
        # Trainers switch the cache off.
        if hasattr(own_config, "use_cache"):
            own_config.use_cache = True
        # The flag stands for all the model's ties, so it goes only with the last.
        if tied_keys(model) and all(set(pair) <= keys for pair in tied_keys(model).items()):
            own_config.tie_word_embeddings = False
    config.save_pretrained(folder)
    copy_model_code(model, folder)
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")


# Files


@contextmanager
def from_files(
    stored: StoredAdapter, base: BaseSource, request: BaseRequest, merge: bool
) -> Iterator[Trained]:
    """The tensors can be read until the block ends."""
    with open_adapted(stored, base, request) as (files, published):
        model, keys = files.model, {key for group in files.groups() for key in group}
        frozen = {site.key for site in decide(model, make_settings(None, None), task_heads(model)).frozen}
        # A head that was packed as a token table is written unquantized, as the embedding is.
        frozen = (frozen | files.formats.keys()) - {*files.tables, *files.copied, *files.unfrozen}
        tensors: list[Weight | TrainedLayer] = []
        for key, shape in files.shapes.items():
            if key not in keys:
                continue
            like = torch.empty(shape, dtype=files.dtype(key), device="meta")
            if key not in frozen:
                tensors.append(Weight(key, like, partial(files.dense, key)))
                continue
            adapters, read_rows = files.adapters(key), partial(files.rows, key)
            is_calibrated = files.found[key].calibrated is not None
            tensors.append(
                _layer(files.sites[key], like, files.format(key), read_rows, adapters, merge, is_calibrated)
            )

        def read_original(layer: TrainedLayer) -> RowReader | None:
            return _original_reader(layer.site, files.found[layer.key], layer.like.dtype)

        adapted = [key for key in files.targets if any(map(_has_moved, files.adapters(key)))]
        changed = list(filter(towers(model), [*adapted, *files.copied, *files.unfrozen]))
        write = partial(write_companions, model, stored, base, request)
        yield Trained(model, tensors, changed, published, read_original, write, base)
