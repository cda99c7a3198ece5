"""Mixture-of-experts layers whose experts are fused in 3-D parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.interop.expert_forwards import expert_layout
from optlinear.kernels.groups import Groups
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import extended_class
from optlinear.weight.matmul import grouped_linear


class ExpertProjection(FrozenHost):
    """One matrix for each expert, stacked in one frozen weight."""

    def __init__(self) -> None:
        super().__init__()
        self.start_hosting()

    def sort(self, chosen: Tensor) -> tuple[Tensor, Tensor, Groups]:
        """The experts in `chosen` in rising order, where each came from, and the groups that they form."""
        experts, order = chosen.sort(stable=True)
        return experts, order, Groups.of_sorted(experts, self.stored_shape[0])

    def group(self, counts: Sequence[int], device: torch.device) -> Groups:
        """For rows that are sorted already, `counts[e]` of them for expert `e`."""
        return Groups.of_counts(counts, device)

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
