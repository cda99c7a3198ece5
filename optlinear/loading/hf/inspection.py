"""Matching a checkpoint with the model that it is for. A load and a file merge both do this."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, revert_weight_conversion
from transformers.utils import cached_file
from transformers.utils.loading_report import LoadStateDictInfo

from optlinear.checkpoint.files import read_typed_config
from optlinear.checkpoint.readers.modelopt import SETTINGS_FILE
from optlinear.checkpoint.readers.reader import (
    Reader,
    StoredLayer,
    check_combined,
    reader_by_keys,
    reader_for,
)
from optlinear.checkpoint.sources import Source
from optlinear.config import Settings
from optlinear.errors import CheckpointError, ConfigError
from optlinear.formats import Format
from optlinear.interop.architectures import language_path, towers
from optlinear.layers.sites import Site, find_sites
from optlinear.layers.state import StoredLayout
from optlinear.loading.hf.key_names import Routes, route
from optlinear.weight.finite_checks import non_finite_error
from optlinear.weight.frozen import CHUNK_ELEMENTS

# transformers drops this from the keys when it loads Llama 4's language model alone.
_LANGUAGE_PREFIX = "language_model."
# Buffers that older checkpoints have, and that every reader now computes.
_COMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$")


def take_reader(config: PreTrainedConfig) -> Reader | None:
    """Remove a checkpoint's `quantization_config` from `config`, and return the reader of its layout."""
    found = None
    for holder in (config.get_text_config(decoder=True), config):
        value = vars(holder).pop("quantization_config", None)
        found = found if value is None else value if isinstance(value, dict) else value.to_dict()
    if found is not None and "expert_dtype" not in found and hasattr(config, "expert_dtype"):
        found = found | {"expert_dtype": config.expert_dtype}
    return None if found is None else reader_for(found)


def side_settings(name: str, **where: Any) -> dict[str, Any] | None:
    """The contents of ModelOpt's own file of settings, if the checkpoint has one. `where` is for the hub."""
    try:
        file = cached_file(name, SETTINGS_FILE, **where)
    except OSError:
        return None
    return None if file is None else read_typed_config(file)


def reader_without_config(sources: Mapping[str, Source], name: str | None, **where: Any) -> Reader | None:
    """The reader of a checkpoint that has no `quantization_config`, if it is quantized all the same."""
    has_codes = any(source.dtype.itemsize == 1 and source.ndim > 1 for source in sources.values())
    settings = side_settings(name, **where) if name and has_codes else None
    return reader_by_keys(sources) if settings is None else reader_for(settings)


def route_checkpoint(
    model: PreTrainedModel,
    sources: dict[str, Source],
    transforms: Sequence[WeightConverter | WeightRenaming],
    reader: Reader | None,
    metadata: Mapping[str, Any] | None,
) -> Routes:
    if reader is not None:
        reader.combine(sources, model.config.dtype or model.dtype, metadata or {})
        if reader.has_model_keys:
            return route(model, sources, [])
    check_combined(sources, reader, model.state_dict().keys())
    routes = route(model, sources, transforms)
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return routes


def unbuilt_tensors(
    model: PreTrainedModel, routes: Routes, sources: Mapping[str, Source]
) -> dict[str, Source]:
    """The checkpoint's tensors that belong to the whole model, though transformers does not build them."""
    saved_as = model.config.architectures
    is_same_class = type(model).__name__ in saved_as if saved_as else model.can_generate()
    # For another class than the checkpoint's, what is left over is the old class's head.
    if not is_same_class:
        return {}
    # AutoGPTQ stores a bias for layers that have none. Training did not add it, so no server may.
    strays = {f"{site.path}.bias" for site in find_sites(model)} if routes.unplaced else set()
    kept = (originals for key, originals in routes.unplaced.items() if key not in strays)
    return {key: sources[key] for originals in kept for key in originals if not _COMPUTED.search(key)}


def stored_layout(model: PreTrainedModel, routes: Routes, sources: Mapping[str, Source]) -> StoredLayout:
    found, transposed = routes.sources(), set()
    has_prefix = all(routes.origins[key][0].startswith(_LANGUAGE_PREFIX) for key in found)
    is_dropped = any(routes.origins[key] == [_LANGUAGE_PREFIX + key] for key in found)
    prefix = _LANGUAGE_PREFIX if has_prefix and is_dropped else ""
    for key, source in found.items():
        first, *others = routes.origins[key]
        shape, stored = tuple(source.shape), tuple(sources[first].shape)
        if not others and len(shape) == 3 and shape != stored and stored == (shape[0], shape[2], shape[1]):
            transposed.add(key)
    # A conversion that always transposes is undone by transformers itself.
    transposed = {key for key in transposed if _is_saved_as_it_is(model, key)}
    return StoredLayout(prefix, frozenset(transposed), bool(unbuilt_tensors(model, routes, sources)))


def _is_saved_as_it_is(model: PreTrainedModel, key: str) -> bool:
    like = model.get_parameter_or_buffer(key).detach().to("meta")
    return [part.shape for part in revert_weight_conversion(model, {key: like}).values()] == [like.shape]


def planned_formats(
    model: PreTrainedModel, sites: Sequence[Site], reader: Reader, is_nested: bool, dtype: torch.dtype
) -> dict[str, Format | None]:
    """The format in which the checkpoint has each site, by key, as far as its config tells.

    Args:
        is_nested: Whether that config is the language model's own. It then says nothing of the towers, and
            knows the layers by the names that they have in the language model alone.
    """
    is_in_tower, language = towers(model), language_path(model)
    formats = {}
    for site in sites:
        names = _stored_names(model, site)
        if is_nested and language:
            names += (f"model{site.name.removeprefix(language)}",)
        layer = StoredLayer(names, site.matrix[1], site.is_experts, dtype, is_in_tower(site.path))
        formats[site.key] = None if is_nested and layer.is_in_tower else reader.planned_format(layer)
    return formats


def _stored_names(model: PreTrainedModel, site: Site) -> tuple[str, ...]:
    """A layer's path in a checkpoint, and in the model. Of fused experts, that of the first part."""
    try:
        keys = list(revert_weight_conversion(model, {site.key: site.without_values()}))
    except (IndexError, KeyError, RuntimeError, ValueError):
        # It is stored as one with other layers.
        keys = []
    return tuple(dict.fromkeys([*(key.removesuffix(".weight") for key in keys[:1]), site.name]))


def check_same_format(site: Site, stored: Format, settings: Settings) -> None:
    """Refuse settings that cannot go with a weight that the checkpoint has quantized already."""
    wanted = settings.quant
    if settings.adapter is not None and (start := settings.adapter.start_from_error()) is not None:
        raise ConfigError(
            f"{start} needs the original weights, and {site.key} is quantized already. Leave that out. An "
            "adapter that is loaded or resumed brings its own start."
        )
    if wanted is not None and not wanted.accepts(stored):
        raise ConfigError(
            f"{site.key} is stored as {stored.name} in groups of {stored.group_size}, but quant_config asks "
            f"for {wanted.format} with group_size={wanted.group_size}. That would quantize it twice: leave "
            "quant_config out, or load the unquantized checkpoint."
        )


def check_finite(key: str, tensor: Tensor) -> None:
    for part in (
        tensor.view(-1).split(CHUNK_ELEMENTS) if tensor.is_floating_point() and tensor.numel() else ()
    ):
        if not all(math.isfinite(bound) for bound in part.aminmax()):
            raise non_finite_error(key, tensor.dtype)


def find_missing(model: PreTrainedModel, found: set[str]) -> tuple[set[str], set[str]]:
    """The keys that the checkpoint lacks and no tie supplies: all, and those that the model requires."""
    families: dict[str, set[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        families[target] = families.setdefault(source, {source})
        families[source].add(target)
    absent = {key for key in model.state_dict() if not families.get(key, {key}) & found}
    info = loading_info(absent, set())
    model._adjust_missing_and_unexpected_keys(info)
    return absent, info.missing_keys


def missing_error(keys: set[str]) -> CheckpointError:
    listed = ", ".join(sorted(keys)[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
    return CheckpointError(f"The checkpoint lacks {listed}. It is incomplete, or is for another model.")


def loading_info(missing: set[str], unexpected: set[str]) -> LoadStateDictInfo:
    return LoadStateDictInfo(set(missing), set(unexpected), set(), [], {}, set())


def planned_dtype(plan: Mapping[str, torch.dtype], key: str, like: Tensor) -> torch.dtype:
    """The dtype that transformers loads a tensor in, which is fp32 for `_keep_in_fp32_modules`."""
    planned = (dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), key))
    return next(planned, like.dtype) if like.is_floating_point() else like.dtype
