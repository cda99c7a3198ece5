"""Matching a checkpoint with the model that it is for. A load and a file merge both do this."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, revert_weight_conversion
from transformers.utils.loading_report import LoadStateDictInfo

from optlinear.checkpoint.readers.reader import Reader, check_combined, reader_for
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.integrations.transformers.routing import Routes, route
from optlinear.layers.sites import Site
from optlinear.weight.finite_checks import non_finite_error
from optlinear.weight.frozen import CHUNK_ELEMENTS


def take_reader(config: PreTrainedConfig) -> Reader | None:
    """Remove a checkpoint's `quantization_config` from `config`, and return the reader of its layout."""
    found = None
    for holder in (config.get_text_config(decoder=True), config):
        value = vars(holder).pop("quantization_config", None)
        found = found if value is None else value if isinstance(value, dict) else value.to_dict()
    if found is not None and "expert_dtype" not in found and hasattr(config, "expert_dtype"):
        found = found | {"expert_dtype": config.expert_dtype}
    return None if found is None else reader_for(found)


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


def stored_names(model: PreTrainedModel, site: Site) -> tuple[str, ...]:
    """A layer's path in a checkpoint, and in the model. Of fused experts, that of the first part."""
    try:
        keys = list(revert_weight_conversion(model, {site.key: site.without_values()}))
    except (IndexError, KeyError, RuntimeError, ValueError):
        # It is stored as one with other layers.
        keys = []
    return tuple(dict.fromkeys([*(key.removesuffix(".weight") for key in keys[:1]), site.name]))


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
