"""Running a module's code on a shallow copy of the module, in which its layers are fused."""

import operator
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from optlinear.routes.parts.layers import FusedLayer
from optlinear.routes.parts.projecting import Projector
from optlinear.routes.parts.steps import Stepper

# The copy has the module itself under this name.
ORIGINAL = "optlinear_original"

# The names of layers that get the same tensor, in the order of their calls.
Groups = tuple[tuple[str, ...], ...]


class _Layer:
    """What the code finds in place of a layer. A call works out the later layers of its group too.

    Attributes:
        ready: The input and the output, if this layer has been worked out before its call.
    """

    __slots__ = ("_later", "_module", "_outputs", "ready")

    def __init__(self, module: nn.Module, projector: Projector, later: list["_Layer"], repeats: bool) -> None:
        self._module, self._later = module, later
        self._outputs = Stepper(projector.step, projector.outputs) if repeats else projector.outputs
        self.ready: tuple[Tensor, Tensor] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ready, self.ready = self.ready, None
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return self._module(*args, **kwargs)
        x = args[0]
        if ready is not None and ready[0] is x:
            return ready[1]
        outputs = self._outputs(x)
        for layer, y in zip(self._later, outputs[1:], strict=False):
            layer.ready = x, y
        return outputs[0] if outputs else self._module(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class SharingForward:
    """Runs `forward` on such a copy. It is good while the module stays as it is, and for one thread.

    Args:
        repeats: Whether it will be called for many steps of `generate`.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        module: Any,
        layers: Mapping[str, FusedLayer],
        groups: Groups,
        repeats: bool,
    ) -> None:
        def stand_in(names: list[str]) -> _Layer:
            projector, later = (
                Projector([layers[name] for name in names]),
                [found[name] for name in names[1:]],
            )
            return _Layer(module._modules[names[0]], projector, later, repeats)

        found: dict[str, _Layer] = {}
        leaders = _leaders(layers, groups)
        # A group's first layer needs the others, so it is made after them.
        for name in sorted(layers, key=leaders.__contains__):
            found[name] = stand_in(leaders.get(name, [name]))
        self._forward, self._given = forward, vars(module) | found | {ORIGINAL: module}
        self._copy = object.__new__(type(module))
        vars(self._copy).update(self._given)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._forward(self._copy, *args, **kwargs)
        finally:
            own, given = self._copy.__dict__, self._given
            if len(own) != len(given) or not all(map(operator.is_, own.values(), given.values())):
                # The code has stored something on its module.
                vars(module).update({name: v for name, v in own.items() if given.get(name, given) is not v})


def _leaders(layers: Mapping[str, FusedLayer], groups: Groups) -> dict[str, list[str]]:
    """Each run of fused layers in a group, by the name of its first."""
    runs = (run for group in groups for is_fused, run in groupby(group, layers.__contains__) if is_fused)
    leaders = {}
    for names in map(list, runs):
        weights = [layers[name].projection.weight for name in names]
        if len({(weight.width, weight.resident.device) for weight in weights}) == 1:
            leaders[names[0]] = names
    return leaders
