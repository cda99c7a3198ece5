"""From a checkpoint's keys to a model's, by transformers' own renamings and conversions, reading nothing."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from optlinear.checkpoint.readers.quantized import Quantized
from optlinear.checkpoint.sources import InMemory, Joined, NotLazyError, Source, Starts
from optlinear.errors import CheckpointError
from optlinear.interop.expert_forwards import has_gate_before_up
from optlinear.layers.frozen_host import as_stored
from optlinear.layers.sites import Site, find_sites

# A checkpoint's key, the converter's pattern that it matched, and its tensor.
Inputs = list[tuple[str, str, Source]]


@dataclass
class Routes:
    """Where each of a model's tensors comes from.

    Attributes:
        groups: The model's tensors. Those that one conversion makes share a group.
        origins: For each of the model's keys, the checkpoint's keys that it is made from.
        unplaced: The checkpoint's keys that have no place in the model, by the names that they would have.
    """

    groups: list[dict[str, Source]] = field(default_factory=list)
    origins: dict[str, list[str]] = field(default_factory=dict)
    unexpected: set[str] = field(default_factory=set)
    unplaced: dict[str, list[str]] = field(default_factory=dict)

    def sources(self) -> dict[str, Source]:
        return {key: source for group in self.groups for key, source in group.items()}

    def misfit(self, key: str, found: Sequence[int], needed: Sequence[int]) -> CheckpointError:
        origins = self.origins[key]
        return _absent_experts(origins, needed) or CheckpointError(
            f"{origins[0] if len(origins) == 1 else key} has shape {tuple(found)} in the checkpoint, but the "
            f"model needs {tuple(needed)}. The checkpoint is damaged, or does not belong to this config."
        )


# The conversion that was run last, and its results.
_Last = dict[Callable[[], dict[str, Tensor]], dict[str, Tensor]]


class _Converted(Source):
    """The result of a conversion that needs values. Its group is read whole, and the last one is kept."""

    def __init__(self, key: str, like: Tensor, run: Callable[[], dict[str, Tensor]], last: _Last) -> None:
        self.key, self.shape, self.dtype, self.run, self.last = key, like.shape, like.dtype, run, last
        self.quantized = False

    def is_quantized(self) -> bool:
        return self.quantized

    def reads_in_parts(self) -> bool:
        return False

    def read_into(self, out: Tensor, starts: Starts) -> None:
        if self.run not in self.last:
            self.last.clear()
            self.last[self.run] = self.run()
        InMemory(self.last[self.run][self.key]).read_into(out, starts)


def route(
    model: PreTrainedModel,
    sources: Mapping[str, Source],
    transforms: Sequence[WeightConverter | WeightRenaming],
) -> Routes:
    expected = model.state_dict()
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    routes = Routes()
    pending: dict[str, Inputs] = {}
    unplaced = routes.unplaced
    for original in sorted(sources, key=dot_natural_key):
        key, pattern = rename_source_key(original, renamings, converters, model.base_model_prefix, expected)
        if key not in expected and original in expected:
            key, pattern = original, None
        if key not in expected:
            routes.unexpected.add(key)
            unplaced.setdefault(key, []).append(original)
        elif pattern is not None:
            pending.setdefault(key, []).append((original, pattern, sources[original]))
        elif key not in routes.origins:
            routes.groups.append({key: sources[original]})
            routes.origins[key] = [original]
    last: _Last = {}
    for key, inputs in pending.items():
        originals = [original for original, _, _ in inputs]
        try:
            group = _convert(model, by_pattern[inputs[0][1]], key, inputs, last)
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise _absent_experts(originals, expected[key].shape) or CheckpointError(
                f"{key} cannot be put together from {_odd_one(inputs)}: {error}"
            ) from error
        routes.unexpected |= group.keys() - expected.keys()
        routes.groups.append({k: source for k, source in group.items() if k in expected})
        routes.origins |= dict.fromkeys(group, originals)
    for site in find_sites(model) if unplaced else ():
        if site.is_experts and site.key not in routes.origins:
            _fuse_experts(site, routes, sources)
    return routes


def _fuse_experts(site: Site, routes: Routes, sources: Mapping[str, Source]) -> None:
    """Quantizers take fused experts apart into linear layers, under names that transformers may not know."""
    names = ("gate_proj", "up_proj") if site.parameter == "gate_up_proj" else (site.parameter,)
    keys = [[f"{site.path}.{expert}.{name}.weight" for name in names] for expert in range(site.shape[0])]
    flat = [key for own in keys for key in own]
    if not all(key in routes.unplaced for key in flat) or not has_gate_before_up(site.module):
        return
    originals = {key: routes.unplaced.pop(key)[0] for key in flat}
    try:
        stack = Joined([Joined([sources[originals[key]] for key in own]) for own in keys], stack=True)
    except RuntimeError as error:
        raise CheckpointError(f"{site.key} cannot be put together from its experts: {error}") from None
    routes.groups.append({site.key: stack.transpose(1, 2) if site.transposed else stack})
    routes.origins[site.key] = list(originals.values())
    routes.unexpected -= set(flat)


def _convert(
    model: PreTrainedModel, converter: WeightConverter, key: str, inputs: Inputs, last: _Last
) -> dict[str, Source]:
    def run(prepare: Callable[[Source], Any]) -> dict[str, Any]:
        own = copy.deepcopy(converter)
        for original, pattern, source in inputs:
            own.add_tensor(key, original, pattern, prepare(source))
        results = own.convert(key, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    try:
        return run(lambda source: source)
    except (AttributeError, NotLazyError, TypeError):
        shapes = run(lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta"))
    with_values = partial(run, Source.read)
    group = {name: _Converted(name, like, with_values, last) for name, like in shapes.items()}
    for converted in group.values():
        converted.quantized = any(source.is_quantized() for _, _, source in inputs)
    return dict(group)


def _odd_one(inputs: Inputs) -> str:
    shapes = [tuple(source.shape) for _, _, source in inputs]
    counts = Counter(shapes)
    rarest = min(range(len(inputs)), key=lambda i: counts[shapes[i]])
    return f"{inputs[rarest][0]} of shape {shapes[rarest]} and {len(inputs) - 1} more"


def _absent_experts(keys: Sequence[str], needed: Sequence[int]) -> CheckpointError | None:
    """Names the per-expert tensors that a fused one lacks."""
    numbered = [m for key in keys if (m := re.fullmatch(r"(.*expert[^.]*\.)\d+(\.\D+\d?\D*)", key))]
    if not numbered or len(needed) != 3:
        return None
    kinds, present = dict.fromkeys(match.groups() for match in numbered), set(keys)
    absent = [
        key for head, tail in kinds for i in range(needed[0]) if (key := f"{head}{i}{tail}") not in present
    ]
    return CheckpointError(f"The checkpoint lacks {', '.join(absent[:5])}.") if absent else None


def is_plain_matrix(source: Source) -> bool:
    """Whether a source is `[rows, in]` whatever the layer's own layout, as packed checkpoints store it."""
    return isinstance(source, Quantized) and source.is_matrix


def site_rows(site: Site, source: Source) -> Source:
    """A site's weight as `[out, in]`, or `[experts, out, in]`."""
    return source.transpose(-1, -2) if site.transposed and not is_plain_matrix(source) else source


def needed_shape(site: Site | None, source: Source, parameter: Tensor) -> tuple[int, ...]:
    return site.matrix if site is not None and is_plain_matrix(source) else tuple(parameter.shape)


def read_dense(site: Site | None, source: Source, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A tensor in the plain model's layout."""
    return in_plain_layout(site, source, source.read(dtype, device))


def in_plain_layout(site: Site | None, source: Source, tensor: Tensor) -> Tensor:
    """`tensor`, which was read from `source`, as the plain model holds it."""
    if site is None or not is_plain_matrix(source):
        return tensor
    return as_stored(tensor, site.stored_shape, site.transposed)
