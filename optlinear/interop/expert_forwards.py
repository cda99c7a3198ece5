"""transformers' fused-experts modules: recognising them, and their `forward` over packed projections."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Forward:
    """Mixed into an experts module, whose `projections[name](x, groups)` multiplies rows sorted by expert."""

    projections: Mapping[str, Any]
    has_bias: bool
    has_gate: bool
    num_experts: int
    hidden_size: int
    act_fn: nn.Module
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]


class _Routed(_Forward):
    """Experts in transformers' registry, which get each token's chosen experts and their weights."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order, groups = self.projections["down_proj"].sort(top_k_index.reshape(-1))
        x, has_norm = (
            hidden_states[order // top_k_index.shape[-1]],
            getattr(self, "has_post_expert_norm", False),
        )
        # An index past the last expert means no expert. Products give zeros there, but biases would not.
        known = experts.clamp(max=groups.experts - 1) if self.has_bias or has_norm else experts

        def project(name: str, x: Tensor) -> Tensor:
            y = self.projections[name](x, groups)
            return y + getattr(self, f"{name}_bias")[known] if self.has_bias else y

        hidden = (
            self._apply_gate(project("gate_up_proj", x))
            if self.has_gate
            else self.act_fn(project("up_proj", x))
        )
        out = project("down_proj", hidden)
        if has_norm:
            out = self._apply_post_expert_norm(out, known)
        if known is not experts:
            out = out * known.eq(experts)[:, None]
        by_choice = torch.empty_like(out).index_copy_(0, order, out).view(*top_k_index.shape, -1)
        return (by_choice * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


class _Masked(_Forward):
    """Llama 4, which hands every token to every expert, as zeros where it was not chosen."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        # A row of zeros gives zeros and gets no gradient, so leaving it out changes nothing.
        chosen = x.ne(0).any(-1).nonzero(as_tuple=True)
        groups = self.projections["down_proj"].sort(chosen[0])[2]
        gate, up = self.projections["gate_up_proj"](x[chosen], groups).chunk(2, dim=-1)
        out = self.projections["down_proj"](up * self.act_fn(gate), groups)
        return out.new_zeros(x.shape).index_put(chosen, out).view(-1, self.hidden_size)


class _Sorted(_Forward):
    """JetMoE, which sorts the tokens itself."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        projection = self.projections["weight"]
        return projection(inputs, projection.group(expert_size, inputs.device))


class ExpertLayout(NamedTuple):
    """How a plain experts module holds and uses its weights.

    Attributes:
        stock: The class whose `forward` the mixin `forward` stands in for. A subclass's own still runs.
        transposed: The fused `parameters` are `[experts, in, out]`.
    """

    stock: type
    forward: type
    parameters: tuple[str, ...]
    transposed: bool


_BY_CLASS_NAME = {
    "Llama4TextExperts": (_Masked, ("gate_up_proj", "down_proj"), True),
    "JetMoeParallelExperts": (_Sorted, ("weight",), False),
}


def _is_registered(cls: type) -> bool:
    """Whether `cls` has the `forward` that transformers' decorator for experts gives."""
    code = getattr(vars(cls).get("forward"), "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def expert_layout(module: Any) -> ExpertLayout | None:
    """None unless `module` is a plain fused-experts module."""
    lineage = type(module).__mro__
    if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        stock = next(filter(_is_registered, lineage), None)
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        layout = None if stock is None else ExpertLayout(stock, _Routed, names, module.is_transposed)
    else:
        stock = next((cls for cls in reversed(lineage) if cls.__name__ in _BY_CLASS_NAME), None)
        layout = None if stock is None else ExpertLayout(stock, *_BY_CLASS_NAME[stock.__name__])
    if layout is None:
        return None
    found = tuple(
        name for name, p in module._parameters.items() if name in layout.parameters and p.dim() == 3
    )
    return layout._replace(parameters=found) if len(found) == len(layout.parameters) else None


def peft_sees_transposed(module: nn.Module) -> bool:
    """Whether PEFT knows that this module's fused parameters are `[experts, in, out]`."""
    return getattr(module, "is_transposed", False)


def has_gate_before_up(module: nn.Module) -> bool:
    """Whether each expert's `gate_up_proj` is all of the one and then all of the other, not interleaved."""
    return getattr(module, "is_concatenated", True)
