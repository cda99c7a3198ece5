"""The longest context that fits a device, and the settings that it takes."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from optlinear.basics.sizes import parse_size
from optlinear.config import ActivationConfig, Settings
from optlinear.planning.plan import Planner
from optlinear.planning.sizes import Plan
from optlinear.routes.spare import USABLE
from optlinear.selection.token_tables import find_tables

_LENGTHS = range(128, 1 << 27, 128)


class Context(NamedTuple):
    """The longest sequence that fits, and the `changes` to the planner's settings that it needs."""

    seq_len: int
    changes: tuple[str, ...]
    plan: Plan


def _savings(planner: Planner) -> Iterator[tuple[tuple[str, ...], Settings]]:
    """Yield the planner's settings, and then add one memory saving at a time, the least slowing first."""
    settings = planner.settings
    yield (), settings
    steps: list[tuple[str, dict[str, object]]] = []
    if planner.checkpointing and not (own := settings.activations or ActivationConfig()).offload:
        offloaded = dataclasses.replace(own, offload=True)
        steps.append(("activations=ActivationConfig(offload=True)", {"activations": offloaded}))
    if settings.embedding_format is None and find_tables(planner.model):
        # If the layers are not quantized, the tables are not quantized either.
        name = "dense" if settings.quant is None else settings.quant.format
        steps.append((f'embedding_format="{name}"', {"embedding_format": name}))
    if settings.adapter is not None and settings.offload_ratio < 1:
        steps.append(("offload=True, offload_ratio=1.0 in the adapter's config", {"offload_ratio": 1.0}))
    typed: list[str] = []
    for text, fields in steps:
        typed.append(text)
        settings = dataclasses.replace(settings, **fields)  # type: ignore[arg-type]
        yield tuple(typed), settings


def _longest(price: Callable[[int], Plan], batch: int, limit: float) -> int:
    count = bisect.bisect_right(_LENGTHS, limit, key=lambda length: price(batch * length).total_bytes)
    return _LENGTHS[count - 1] if count else 0


def longest_contexts(planner: Planner, memory: int | str) -> list[Context]:
    """Each is longer than the one before it. The list is empty if not even 128 tokens fit."""
    found: list[Context] = []
    for changes, settings in _savings(planner):
        price = planner.pricer(settings)
        length = _longest(price, planner.batch_size, USABLE * parse_size(memory))
        if length > (found[-1].seq_len if found else 0):
            found.append(Context(length, changes, price(planner.batch_size * length)))
    return found
