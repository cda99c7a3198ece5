"""Recognising an MLP: one or two layers on its input, a gate, and a last layer."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optlinear.interop.reach import is_library_code
from optlinear.kernels.parts.reference import gated
from optlinear.kernels.parts.specs import ACTIVATIONS, GateKind, Gating
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.state import Obstacle
from optlinear.routes.parts import trials
from optlinear.routes.parts.inputs import call_obstacle, standing_obstacle
from optlinear.routes.parts.layers import base_of, bases_of, layers_of
from optlinear.routes.twins import state_of_twin, twin_of
from optlinear.routes.untouched import touched
from optlinear.weight.frozen import FrozenWeight

_HAS_TENSORS = Obstacle("it has parameters or buffers beside its layers'")
# The sizes of a sample's rows. The largest pass any limit that a model clamps to.
_SIZES = (0.1, 1.0, 3.0, 10.0, 1e3, 1e6)
# A sample is compared in full only for a variant that is right on its first columns.
_FIRST_COLUMNS = 64


class Wiring(NamedTuple):
    """With the names of the layers, in the order of their calls."""

    first: tuple[str, ...]
    gating: Gating
    last: str


_findings = trials.Findings[Wiring]()
wiring_of = _findings.match


class LayerUse(NamedTuple):
    name: str
    x: Tensor
    version: int
    y: Tensor


def wide_sample(generator: torch.Generator, width: int) -> Tensor:
    return trials.normal(generator, len(_SIZES), width) * torch.tensor(_SIZES, device="cpu")[:, None]


def recording_twin(
    module: nn.Module, output: Callable[[Tensor, int], Tensor], uses: list[LayerUse]
) -> nn.Module:
    """A twin whose frozen layers, at any depth, give `output(their input, their width)`.

    They add each call to `uses`.
    """

    def forward(name: str, base: FrozenWeight, x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if x.shape[-1] != base.width:
                raise trials.NoMatch
            uses.append(LayerUse(name, x, x._version, output(x, base.rows)))
        return uses[-1].y

    inner = dict(module.named_modules())
    bases = {name: base for name, base in zip(inner, map(base_of, inner.values()), strict=True) if base}
    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        inner[name]: partial(forward, name, base) for name, base in bases.items()
    }
    if any(isinstance(part, FrozenHost) and part not in forwards for part in inner.values()):
        # Its experts would run on their real weights.
        raise trials.NoMatch
    twin = twin_of(module, forwards, torch.Generator().manual_seed(0))
    for name in (name for name in bases if name.rpartition(".")[0] not in bases):
        # Code that reads a layer's weight then fails the trial, and so gathers nothing.
        bare = nn.Module()
        vars(bare)["forward"] = forwards[inner[name]]
        twin.set_submodule(name, bare)
    return twin


def _trial(module: nn.Module, inner: Sequence[nn.Module]) -> Wiring:
    """The module's input has the width of one of its layers."""
    widths = dict.fromkeys(base.width for base in bases_of(module))
    found = [trials.tried(partial(_trial_at, module, inner, width)) for width in widths]
    for wiring in found:
        if isinstance(wiring, Wiring):
            return wiring
    raise trials.NoMatch(*found[:1])  # type: ignore[arg-type]


def _trial_at(module: nn.Module, inner: Sequence[nn.Module], width: int) -> Wiring:
    generator, uses = torch.Generator().manual_seed(0), list[LayerUse]()
    twin = recording_twin(module, lambda _, rows: wide_sample(generator, rows).view(2, -1, rows), uses)
    x = wide_sample(generator, width).view(2, -1, width)
    before = state_of_twin(twin, [x])
    with trials.PlainArithmetic(all(is_library_code(type(part).forward) for part in inner), ["clamp"]):
        y = twin.forward(x)
    *first, last = uses
    if state_of_twin(twin, [x]) != before or y is not last.y or any(use.y._version for use in uses):
        raise trials.NoMatch
    if len({use.name for use in uses}) != len(uses) or any(use.x is not x for use in first):
        raise trials.NoMatch
    gating = find_gating(
        [use.y.flatten(0, 1) for use in first], last.x.flatten(0, 1), trials.numbers_of(twin)
    )
    return Wiring(tuple(use.name for use in first), gating, last.name)


def _variants(numbers: Sequence[float]) -> Iterator[GateKind]:
    positive = [number for number in numbers if number > 0]
    for limit, shift, activation in itertools.product((math.inf, *positive), (0.0, 1.0), ACTIVATIONS):
        for slope in dict.fromkeys((1.0, *positive)) if activation == "silu" else (1.0,):
            yield GateKind(activation, slope, limit, shift)


def find_gating(sources: Sequence[Tensor], active: Tensor, numbers: Sequence[float]) -> Gating:
    """The gate that makes `active` of these matrices. Its constants are among `numbers`."""
    widths, width = [source.shape[1] for source in sources], active.shape[1]
    if widths not in ([width], [width, width], [2 * width]):
        raise trials.NoMatch
    pieces = sum(widths) // width
    for spec, place in itertools.product(_variants(numbers), range(pieces)):
        gating = Gating(spec, pieces, place)
        gates, ups = gating.split(sources)
        if all(_gives(active, gates, ups, spec, columns) for columns in (_FIRST_COLUMNS, width)):
            return gating
    raise trials.NoMatch


def _gives(active: Tensor, gates: Tensor, ups: Tensor | None, spec: GateKind, columns: int) -> bool:
    gates, ups = gates[:, :columns], None if ups is None else ups[:, :columns]
    # Where GELU is nearly zero, it is the difference of two values of this size.
    floor = (
        gates.clamp(-8, 8).abs() * (1 if ups is None else ups.abs().clamp(max=spec.limit) + spec.shift) / 16
    )
    return trials.agrees(active[:, :columns], gated(gates, ups, spec), floor)


def _beside_layers(module: nn.Module, layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    """The module, and all inside it but the layers."""
    others = (child for name, child in module._modules.items() if child is not None and name not in layers)
    return [module, *(inner for child in others for inner in child.modules())]


def obstacle(module: nn.Module, x: Tensor | None) -> Obstacle | None:
    layers = layers_of(module)
    inner = _beside_layers(module, layers)
    if any(part._parameters or part._buffers for part in inner):
        return _HAS_TENSORS
    facts = touched(inner[1:]) or trials.facts_of(inner)
    if isinstance(facts, Obstacle):
        return facts
    frozen = bases_of(module)
    if not frozen:
        return trials.NO_MATCH
    found = standing_obstacle(module, frozen[0].device) if x is None else call_obstacle(x)
    facts += *module._modules, *((base.rows, base.width) for base in frozen)
    return found or _findings.obstacle(module, facts, partial(_trial, module, inner))
