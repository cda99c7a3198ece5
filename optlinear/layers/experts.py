"""Mixture-of-experts layers whose experts are fused in 3-D parameters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.interop.expert_forwards import expert_layout
from optlinear.kernels.groups import Groups
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import extended_class
from optlinear.weight import passes
from optlinear.weight.derivatives import refuse_tracing
from optlinear.weight.expert_exchange import OwnExperts
from optlinear.weight.matmul import grouped_linear


class ExpertProjection(FrozenHost):
    """One matrix for each expert, stacked in one frozen weight."""

    def __init__(self) -> None:
        super().__init__()
        self.start_hosting()

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        assert self.base is not None
        y = grouped_linear(x, self.base, groups)
        for adapter in self.active_adapters():
            y = adapter(x, self.base, None, y, groups=groups)
        return y


class FusedExperts(nn.Module):
    """Mixed into a model's own experts module. Each fused parameter becomes `projections[name]`."""

    projections: Any
    original_class: type[nn.Module]
    run_sorted: Callable[[Tensor, Tensor, Groups], Tensor]

    def run_chosen(self, x: Tensor, chosen: Tensor, choices: int) -> Tensor:
        """Row `i` of the result is what expert `chosen[i]` gives for `x[i // choices]`."""
        first = next(iter(self.projections.values()))
        if first.base.share is not None:
            return _send_to_owners(self, x, chosen, choices)
        experts, order = chosen.sort(stable=True)
        groups = Groups.of_sorted(experts, first.stored_shape[0])
        out = self.run_sorted(x[order // choices], experts, groups)
        return torch.empty_like(out).index_copy_(0, order, out)

    def own_experts(self) -> OwnExperts | None:
        """None unless each rank owns some of them."""
        projections = list(self.projections.values())
        first, last = projections[0].base, projections[-1].base
        if first.share is None:
            return None
        state = [(one.base.edition, one.active, one.training) for one in projections]
        return OwnExperts(self, first, first.share, self.run_sorted, last.rows // last.share.experts, state)

    def __getattr__(self, name: str) -> Any:
        projections = vars(self).get("_modules", {}).get("projections", ())
        return projections[name].view() if name in projections else super().__getattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, projection in self.projections.items():
            if prefix + name in state_dict:
                projection.load_dense(prefix + name, state_dict.pop(prefix + name), errors=args[-1])
                projection.excuse_absent_adapters(state_dict, f"{prefix}projections.{name}.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def release(self, weights: dict[str, nn.Parameter]) -> None:
        """Become the plain module again."""
        del self.projections
        self.__class__ = self.original_class  # type: ignore[assignment]
        self._parameters = {**weights, **self._parameters}


@torch.compiler.disable
def _send_to_owners(module: FusedExperts, x: Tensor, chosen: Tensor, choices: int) -> Tensor:
    refuse_tracing("which experts get which tokens")
    for projection in module.projections.values():
        for adapter in projection.active_adapters():
            adapter.watch_own_experts()
    own = module.own_experts()
    assert own is not None
    return own.run(x, chosen, choices)


def owned_experts(model: nn.Module) -> list[OwnExperts]:
    """For each of the model's modules whose experts are divided among ranks."""
    return list(_owned_experts(model))


def _owned_experts(model: nn.Module) -> Iterator[OwnExperts]:
    found = (module.own_experts() for module in model.modules() if isinstance(module, FusedExperts))
    return (own for own in found if own is not None)


@torch.compiler.disable
def tell_of_failure(model: nn.Module, args: object) -> None:
    """A forward pre-hook, which has the other ranks told if this pass fails."""
    own = next(_owned_experts(model), None) if passes.running_model() is model else None
    if own is not None:
        own.weight.placement.gatherer.watch_pass(own.weight.placement)


def adopt_experts(module: Any, parameter: str) -> ExpertProjection:
    """Put an empty projection in the place of a fused parameter. The module changes class in place."""
    if not isinstance(module, FusedExperts):
        layout = expert_layout(module)
        assert layout is not None
        module.__class__ = extended_class(FusedExperts, type(module), (layout.forward, layout.stock))
        module.projections = nn.ModuleDict()
    del module._parameters[parameter]
    module.projections[parameter] = projection = ExpertProjection().train(module.training)
    return projection
