"""Which routes a model's modules take, for `report`."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from optlinear.interop.engines import is_compiled, own_class, plain_name, unwrap, wrapped_module
from optlinear.layers.ownership import ownership
from optlinear.layers.state import Obstacle, activation_config
from optlinear.routes.decisions import expected
from optlinear.routes.table import ROUTES

_COMPILED = Obstacle("torch.compile traces the model's own code")


@dataclass(frozen=True)
class RouteUse:
    """Modules of one class that take a route, or that do not for one reason.

    Attributes:
        when: The work that the route serves.
        kind: The name of their class.
        modules: Their dotted names.
        reason, advice: If the route is not taken, why, and what to change. There may be nothing to change.
    """

    route: str
    when: str
    kind: str
    modules: tuple[str, ...]
    is_taken: bool
    reason: str = ""
    advice: str = ""


def route_uses(model: nn.Module) -> tuple[RouteUse, ...]:
    """For the model as it is now, and for calls like its last ones."""
    compiled = _COMPILED if is_compiled(model) else None
    model = unwrap(model)
    if not ownership(model).has_base and activation_config(model) is None:
        return ()
    names = {module: plain_name(name) for name, module in model.named_modules()}
    uses = []
    for route in ROUTES:
        groups: defaultdict[tuple[str, Obstacle | None], list[str]] = defaultdict(list)
        for candidate in route.candidates(model):
            module = wrapped_module(candidate) or candidate
            obstacle = compiled or expected(route, module).obstacle
            groups[own_class(module).__name__, obstacle].append(names[module])
        for (kind, obstacle), modules in groups.items():
            why = obstacle or ()
            uses.append(RouteUse(route.name, route.when, kind, tuple(modules), obstacle is None, *why))
    return tuple(uses)
