"""Running an MLP whose gate has been recognised."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.specs import Step
from optlinear.routes.parts import nodes
from optlinear.routes.parts.gates import Wiring
from optlinear.routes.parts.inputs import is_plain
from optlinear.routes.parts.layers import FusedLayer, base_of
from optlinear.routes.parts.projecting import Projector


class FusedMlp:
    """Each layer that is not among `layers` is called as a module."""

    def __init__(self, module: Any, wiring: Wiring, layers: Mapping[str, FusedLayer]) -> None:
        self._module, self._wiring = module, wiring
        self._fused = [name for name in wiring.first if name in layers]
        self._first = Projector([layers[name] for name in self._fused]) if self._fused else None
        self._last = Projector([layers[wiring.last]]) if wiring.last in layers else None

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        wiring, children = self._wiring, self._module._modules
        outputs: dict[str, Tensor] = {}
        sources = []
        for name in wiring.first:
            if self._first is not None and name == self._fused[0]:
                outputs = dict(zip(self._fused, self._first.outputs(x), strict=False))
            sources.append(outputs[name] if name in outputs else children[name](x))
        if len(outputs) < len(sources) and not self._fit(sources):
            return [self._own_code(x, sources)]
        if self._last is not None and sources[0].device == self._last.device:
            return self._last(sources, wiring.gating)
        return [children[wiring.last](nodes.gate(wiring.gating, sources))]

    def step(self, x: Tensor) -> Step | None:
        first, last = self._first, self._last
        if first is None or last is None or len(self._fused) < len(self._wiring.first):
            return None
        if not first.may_step(x) or last.drops or last.device != first.device:
            return None
        return parts_for(x.device).mlp_step(x, first.projections, self._wiring.gating, last.projections[0])

    def _fit(self, sources: Sequence[Tensor]) -> bool:
        """Whether the kernels can take these outputs. A hook on a layer may have given anything."""
        last = base_of(self._module._modules[self._wiring.last])
        if last is None or not all(map(is_plain, sources)):
            return False
        are_alike = len({(y.shape, y.dtype, y.device) for y in sources}) == 1
        return are_alike and len(sources) * sources[0].shape[-1] == self._wiring.gating.pieces * last.width

    def _own_code(self, x: Tensor, sources: Sequence[object]) -> Tensor:
        """The module's own `forward`, with the first layers already run."""
        done = {name: partial(_given, y) for name, y in zip(self._wiring.first, sources, strict=True)}
        copy = object.__new__(type(self._module))
        vars(copy).update(vars(self._module) | done)
        return type(copy).forward(copy, x)


def _given(y: object, x: Tensor) -> object:
    return y
