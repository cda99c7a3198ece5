"""Turning a live model, or the files of an adapter and its base, into the `Trained` that is exported."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from optlinear.adapters.method import Adapter
from optlinear.adapters.updates import LowRank
from optlinear.checkpoint import companions
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.base_source import files_of
from optlinear.checkpoint.writers.target import Factors, Trained, Weight
from optlinear.errors import CheckpointError, NonFiniteError, UnsupportedError
from optlinear.foreign import make_settings
from optlinear.integrations.internals.architectures import copy_model_code, task_heads, tied_keys
from optlinear.integrations.internals.engines import own_class
from optlinear.integrations.transformers.inspection import check_finite
from optlinear.integrations.transformers.stored_model import BaseRequest, open_adapted, write_companions
from optlinear.layers.frozen_host import as_stored
from optlinear.layers.plain_tensors import merged_weight, plain_tensors
from optlinear.layers.record import ModelState, state_of
from optlinear.layers.sites import Site, find_sites
from optlinear.selection.decision import decide

if TYPE_CHECKING:
    from optlinear.layers.record import AnyTokenizer


def _term(site: Site, adapters: Sequence[Adapter]) -> tuple[Site, Factors]:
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
    return site, factors


def from_live(model: PreTrainedModel, merge: bool, tokenizer: "AnyTokenizer | None") -> Trained:
    """With `merge` no weight is quantized, and there are no terms. Every rank must call this."""
    weights, terms, parameters = [], [], {key for key, _ in model.named_parameters()}
    for key, like, read, site in plain_tensors(model, buffers=True):
        if site is None:
            weights.append(Weight(key, like, partial(_on_cpu, key, read, key in parameters)))
            continue
        if not merge and (adapters := site.frozen_host.active_adapters()):
            terms.append(_term(site, adapters))
        if merge or site.base.format.is_dense:
            read = partial(merged_weight if merge else _bare_weight, site)
            weights.append(Weight(key, like, partial(_on_cpu, key, read, True), site))
        else:
            rows = partial(site.base.use, lambda packed: packed.to("cpu", copy=True))
            weights.append(Weight(key, like, rows, site, site.base.format))
    return Trained(model, weights, terms, partial(_write_live_companions, model, weights, tokenizer))


def _bare_weight(site: Site) -> Tensor:
    return as_stored(site.base.dense(), site.stored_shape, site.transposed)


def _on_cpu(key: str, read: Callable[[], Tensor], must_be_finite: bool) -> Tensor:
    tensor = read().cpu().contiguous()
    if must_be_finite:
        check_finite(key, tensor)
    return tensor


def _write_live_companions(
    model: PreTrainedModel, weights: list[Weight], tokenizer: "AnyTokenizer | None", folder: Path
) -> None:
    state = state_of(model) or ModelState()
    with tempfile.TemporaryDirectory() as scratch:
        own = base = Path(scratch)
        # A model that was built from a config, or whose files have gone, has none.
        with suppress(CheckpointError):
            base = own if state.source is None else files_of(state.source, companions.ALL)
        if (tokenizer := state.tokenizer if tokenizer is None else tokenizer) is not None:
            tokenizer.save_pretrained(own)
        else:
            companions.write(state.tokenizer_files, own)
        chosen = companions.for_merged(base, companions.tokenizer_files(own), companions.processor_files(own))
        companions.copy(chosen, folder)
    config, keys = copy.deepcopy(model.config), {weight.key for weight in weights}
    config.architectures = [own_class(model).__name__]
    config.dtype = next((weight.like.dtype for weight in weights if weight.site), config.dtype)
    for own_config in (config, config.get_text_config()):
        # Trainers switch the cache off.
        if hasattr(own_config, "use_cache"):
            own_config.use_cache = True
        # The flag stands for all the model's ties, so it goes only with the last.
        if tied_keys(model) and all(set(pair) <= keys for pair in tied_keys(model).items()):
            own_config.tie_word_embeddings = False
    config.save_pretrained(folder)
    copy_model_code(model, folder)
    if (generation := getattr(model, "generation_config", None)) is not None:
        generation.to_json_file(folder / "generation_config.json")


@contextmanager
def from_files(stored: StoredAdapter, request: BaseRequest, merge: bool) -> Iterator[Trained]:
    """As `from_live`. The weights can be read until the block ends."""
    with open_adapted(stored, request) as (files, _):
        model, keys = files.model, {key for group in files.groups() for key in group}
        frozen = {site.key for site in decide(model, make_settings(None, None), task_heads(model)).frozen}
        sites = {
            site.key: site for site in find_sites(model) if site.key in frozen or site.key in files.formats
        }
        # A head that was packed as a token table is written unquantized, as the embedding is.
        stay_dense = {*files.tables, *files.copied, *files.unfrozen}
        sites = {key: site for key, site in sites.items() if key not in stay_dense}
        weights, terms = [], []
        for key, shape in files.shapes.items():
            if key not in keys:
                continue
            like, site = torch.empty(shape, dtype=files.dtype(key), device="meta"), sites.get(key)
            if site is None or merge:
                weights.append(Weight(key, like, partial(files.dense, key), site))
                continue
            fmt = files.formats.get(key)
            read = partial(files.dense, key, False) if fmt is None else partial(files.rows, key)
            weights.append(Weight(key, like, read, site, fmt))
        for key, site in sites.items():
            if not merge and key in files.targets:
                terms.append(_term(site, files.adapters(key)))
        yield Trained(model, weights, terms, partial(write_companions, model, stored, request))
