"""Mixture-of-experts layers whose experts are fused in 3-D parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.layers.frozen import FrozenHost
from optlinear.layers.host import extended_class
from optlinear.weight.matmul import grouped_linear
from optlinear.weight.view import WeightView


class ExpertProjection(FrozenHost):
    """One matrix for each expert, stacked in one frozen weight."""

    def __init__(self) -> None:
        super().__init__()
        self.start_hosting()

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        assert self.base is not None
        y = grouped_linear(x, self.base, counts)
        for adapter in self.active_adapters():
            y = y + adapter(x, counts=counts)
        return y

    def view(self) -> WeightView:
        assert self.base is not None
        like = torch.empty(self.stored_shape, dtype=self.base.dtype, device="meta")
        return WeightView(self.base, like, self.stored_weight)


class FusedExperts(nn.Module):
    """Mixed into a model's own experts module. Each fused parameter becomes `projections[name]`."""

    projections: Any
    original_class: Any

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
        self.__class__ = self.original_class
        self._parameters = {**weights, **self._parameters}


class _Routed(FusedExperts):
    """Experts in transformers' registry, which get each token's chosen experts and their weights."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.reshape(-1).sort(stable=True)
        total = self.projections["down_proj"].stored_shape[0]
        # An index past the last expert means no expert; those sort to the end.
        counts = torch.bincount(experts, minlength=total)[:total].tolist()
        experts, order = experts[: sum(counts)], order[: sum(counts)]
        tokens = order // top_k_index.shape[-1]

        def project(name: str, x: Tensor) -> Tensor:
            y = self.projections[name](x, counts)
            return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y

        if self.has_gate:
            hidden = self._apply_gate(project("gate_up_proj", hidden_states[tokens]))
        else:
            hidden = self.act_fn(project("up_proj", hidden_states[tokens]))
        out = project("down_proj", hidden)
        if getattr(self, "has_post_expert_norm", False):
            out = self._apply_post_expert_norm(out, experts)
        out = out * top_k_weights.reshape(-1, 1)[order]
        by_choice = out.new_zeros(top_k_index.numel(), out.shape[-1]).index_copy(0, order, out)
        return by_choice.view(*top_k_index.shape, -1).sum(-2).to(hidden_states.dtype)


class _Masked(FusedExperts):
    """Llama 4, which hands every token to every expert, as zeros where it was not chosen."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        # A row of zeros gives zeros and gets no gradient, so leaving it out changes nothing.
        chosen = x.ne(0).any(-1)
        counts = chosen.sum(1).tolist()
        gate, up = self.projections["gate_up_proj"](x[chosen], counts).chunk(2, dim=-1)
        out = self.projections["down_proj"](up * self.act_fn(gate), counts)
        return out.new_zeros(x.shape).index_put((chosen,), out).view(-1, self.hidden_size)


class _Sorted(FusedExperts):
    """JetMoE, which sorts the tokens itself."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        return self.projections["weight"](inputs, list(expert_size))


def expert_layout(module: Any) -> tuple[type, tuple[str, ...], bool] | None:
    """For a plain fused-experts module: its mixin, its fused parameters, and if they are `[e, in, out]`."""
    layout: tuple[type, tuple[str, ...], bool]
    if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        layout = (
            _Routed,
            ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"),
            module.is_transposed,
        )
    elif type(module).__name__ == "Llama4TextExperts":
        layout = _Masked, ("gate_up_proj", "down_proj"), True
    elif type(module).__name__ == "JetMoeParallelExperts":
        layout = _Sorted, ("weight",), False
    else:
        return None
    found = [name for name, p in module._parameters.items() if name in layout[1] and p.dim() == 3]
    return (layout[0], tuple(found), layout[2]) if len(found) == len(layout[1]) else None


def adopt_experts(module: Any, parameter: str) -> ExpertProjection:
    if not isinstance(module, FusedExperts):
        layout = expert_layout(module)
        assert layout is not None
        module.__class__ = extended_class(layout[0], type(module))
        module.projections = nn.ModuleDict()
    del module._parameters[parameter]
    module.projections[parameter] = projection = ExpertProjection().train(module.training)
    return projection
