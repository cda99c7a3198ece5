"""transformers' fused-experts modules: recognising them, and their `forward` over packed projections."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Forward:
    """Mixed into an experts module, whose `projections[name](x, groups)` multiplies rows sorted by expert.

    `forward` hands its rows to `run_chosen(x, chosen, choices)`. That sorts them, perhaps sends them to other
    ranks, and calls `run_sorted(x, experts, groups)`, where `experts` has each row's number.
    """

    projections: Mapping[str, Any]
    run_chosen: Callable[[Tensor, Tensor, int], Tensor]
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
        out = self.run_chosen(hidden_states, top_k_index.reshape(-1), top_k_index.shape[-1])
        by_choice = out.view(*top_k_index.shape, out.shape[-1])
        return (by_choice * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    def run_sorted(self, x: Tensor, experts: Tensor, groups: object) -> Tensor:
        has_norm = getattr(self, "has_post_expert_norm", False)
        last = self.projections["down_proj"].stored_shape[0] - 1
        # An index past the last expert means no expert. Products give zeros there, but biases would not.
        known = experts.clamp(max=last) if self.has_bias or has_norm else experts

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
        return out if known is experts else out * known.eq(experts)[:, None]


class _Masked(_Forward):
    """Llama 4, which hands every token to every expert, as zeros where it was not chosen."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        # A row of zeros gives zeros and gets no gradient, so leaving it out changes nothing.
        chosen = x.ne(0).any(-1).nonzero(as_tuple=True)
        out = self.run_chosen(x[chosen], chosen[0], 1)
        return out.new_zeros(x.shape).index_put(chosen, out).view(-1, self.hidden_size)

    def run_sorted(self, x: Tensor, experts: Tensor, groups: object) -> Tensor:
        gate, up = self.projections["gate_up_proj"](x, groups).chunk(2, dim=-1)
        return self.projections["down_proj"](up * self.act_fn(gate), groups)


class _Sorted(_Forward):
    """JetMoE, which sorts the tokens itself."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        chosen = torch.repeat_interleave(torch.as_tensor(expert_size, device="cpu"))
        return self.run_chosen(inputs, chosen.to(inputs.device, non_blocking=inputs.is_cuda), 1)

    def run_sorted(self, x: Tensor, experts: Tensor, groups: object) -> Tensor:
        return self.projections["weight"](x, groups)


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
