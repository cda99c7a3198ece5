"""A call of a model with `adapter_names=`: what is checked, and what holds while it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.basics.checks import check_names
from optlinear.errors import ConfigError, StateError, UnsupportedError
from optlinear.interop import batches
from optlinear.interop.engines import is_divided, is_partitioned
from optlinear.layers.call_adapters import ONE_AT_A_TIME, CallAdapters, using
from optlinear.layers.host import hosts
from optlinear.layers.merge import require_unmerged, resolve_names
from optlinear.layers.ownership import ownership
from optlinear.model.mixed.places import find_places
from optlinear.model.mixed.rows import RowGroups
from optlinear.model.mixed.splitting import BASE, MixedBatch, splitting
from optlinear.routes.parts.generation import apart_from_generation

KEYWORD = "adapter_names"


def _check_model(model: nn.Module) -> None:
    whose = ownership(model)
    if whose.has_stock_adapters:
        raise StateError(
            "This model's adapters are stock PEFT's, which reads adapter_names= only in a call of its "
            "PeftModel. Call that, or use set_adapter."
        )
    if whose.role == "part":
        raise StateError(
            "adapter_names= has reached a part of the model, and would not hold for the rest. Give it to the "
            "whole model. If that has its own forward or generate, call optlinear.as_peft(model)."
        )
    if model.training:
        raise ConfigError("adapter_names= is for inference, as in PEFT. Call model.eval() first.")
    require_unmerged(model, "choose adapters by row")


def _checked_names(model: nn.Module, given: object, inputs: Sequence[Tensor]) -> tuple[str, ...]:
    names = check_names(KEYWORD, given)
    if not isinstance(given, Sequence) and not hasattr(given, "__getitem__"):
        raise ConfigError(
            f"adapter_names is a {type(given).__name__}, but it must be a list in the rows' order."
        )
    resolve_names(model, [name for name in names if name != BASE])
    rows = len(inputs[0]) if inputs else 1
    if len(names) != rows:
        raise ConfigError(
            f"adapter_names has {len(names)} names, but the batch has {rows} rows. Give one for each row, "
            f"and {BASE!r} for a row without an adapter."
        )
    return names


def _mixed_batch(
    model: nn.Module,
    chosen: CallAdapters,
    groups: RowGroups,
    inputs: Sequence[Tensor],
    kwargs: Mapping[str, object],
    copies: int | None,
) -> MixedBatch:
    places = find_places(model, groups.names)
    obstacle = None
    if any(map(is_partitioned, model.parameters())):
        obstacle = "ZeRO-3 or FSDP2 has split the model, and needs the same calls on every rank"
    elif any(map(is_divided, model.parameters())):
        obstacle = "with expert_parallel=True a rank's experts compute other ranks' tokens too"
    elif batches.is_time_first(model):
        obstacle = f"{type(model).__name__} does not keep the rows in its first dimension"
    elif any(place.routes_tokens for place in places.values()) and batches.shows_routing(model, kwargs):
        obstacle = "output_router_logits would give each adapter's tokens apart"
    if obstacle is not None:
        raise UnsupportedError(f"adapter_names= cannot choose by row, since {obstacle}. {ONE_AT_A_TIME}")
    sees_media = any(place.sees_media for place in places.values())
    return MixedBatch(
        chosen,
        groups,
        places,
        lengths=frozenset({groups.count, groups.count * (copies or 1)}),
        token_counts=frozenset(x.shape[:2].numel() for x in inputs) if copies is None else None,
        has_even_media=sees_media and batches.has_even_media(model, inputs[0]),
    )


@torch.compiler.disable
def call_by_row(
    model: nn.Module,
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    copies: int | None = None,
) -> Any:
    """Call `function`, which runs the model, without the `adapter_names` in `kwargs` but as they ask.

    Args:
        copies: For `generate`, how many sequences it makes of each row.
    """
    kwargs = dict(kwargs)
    given = kwargs.pop(KEYWORD)
    if given is None:
        return function(*args, **kwargs)
    _check_model(model)
    inputs = batches.main_inputs(model, args, kwargs)
    names = _checked_names(model, given, inputs)
    found = list(hosts(model))
    if any(host.disabled for _, host in found):
        names = (BASE,) * len(names)
    groups = RowGroups(names)
    paths = {host.adapters: path for path, host in found}
    chosen = CallAdapters(paths, groups.names, has_backward=copies is None and torch.is_grad_enabled())
    batch = _mixed_batch(model, chosen, groups, inputs, kwargs, copies) if len(groups.names) > 1 else None
    with using(chosen), splitting(batch), apart_from_generation():
        return function(*args, **kwargs)
