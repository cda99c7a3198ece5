"""Running layers that share an input as one autograd node, with the gate before them if there is one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from optlinear.adapters.fused import new_mask
from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.specs import Gating, StackLayer, Step
from optlinear.kernels.parts.stack import Stack
from optlinear.routes.parts.inputs import is_cast, is_plain
from optlinear.routes.parts.layers import FusedLayer
from optlinear.routes.parts.nodes import (
    NormCall,
    as_rows,
    changed_since_forward,
    gate_gradients,
    gated_rows,
    norm_behind,
    shaped_like,
)
from optlinear.weight.derivatives import apply_node, plain_backward
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.postponing import Experience, complete, may_be_last, postpone


class Projector:
    """Layers that share an input. It is good while their modules and tensors stay as they are."""

    def __init__(self, layers: Sequence[FusedLayer]) -> None:
        self._layers = layers
        self.projections = [layer.projection for layer in layers]
        self.drops = any(dropout.probability for layer in layers for dropout in layer.dropouts)
        weight = layers[0].projection.weight
        self.width, self.device = weight.width, weight.resident.device
        self._stacks: dict[tuple[int, torch.dtype], Stack] = {}

    def takes(self, x: object) -> bool:
        return is_plain(x) and x.shape[-1] == self.width and x.device == self.device

    def outputs(self, x: Tensor) -> Sequence[Tensor]:
        """None at all for an input that the layers cannot take."""
        return self([x]) if self.takes(x) else ()

    def may_step(self, x: Tensor) -> bool:
        return self.takes(x) and not self.drops and not is_cast(x)

    def step(self, x: Tensor) -> Step | None:
        return parts_for(self.device).stack_step(x, self.projections) if self.may_step(x) else None

    def __call__(self, sources: Sequence[Tensor], gating: Gating | None = None) -> Sequence[Tensor]:
        """Each layer's output for `sources[0]`, or for what `gating` makes of the sources."""
        x = sources[0]
        device = x.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                return self([source.to(dtype) for source in sources], gating)
        layers = self._with_masks(x.numel() // x.shape[-1]) if self.drops else self.projections
        if torch.is_grad_enabled():
            factors = [factor for layer in layers for term in layer.terms for factor in term[:2]]
            outputs = apply_node(_Projected, layers, gating, norm_behind(x), len(sources), *sources, *factors)
            complete(outputs)
            return outputs
        rows = _input_of(sources, gating)
        key, leading = (rows.shape[0], rows.dtype), x.shape[:-1]
        if self.drops or key not in self._stacks:
            self._stacks = {key: parts_for(x.device).stack(layers, rows)}
        return [y.view(*leading, y.shape[1]) for y in self._stacks[key].infer(rows)]

    def _with_masks(self, tokens: int) -> list[StackLayer]:
        layers = []
        for projection, dropouts in self._layers:
            terms = list(projection.terms)
            for index, (probability, owner) in enumerate(dropouts):
                if probability:
                    scale = terms[index].scale / (1 - probability)
                    terms[index] = terms[index]._replace(
                        scale=scale, mask=new_mask(owner, probability, tokens)
                    )
            layers.append(projection._replace(terms=tuple(terms)))
        return layers


def _input_of(sources: Sequence[Tensor], gating: Gating | None) -> Tensor:
    if gating is not None:
        return gated_rows(gating, sources)
    return sources[0].reshape(-1, sources[0].shape[-1]).contiguous()


def _experience(stack: Stack) -> Experience:
    return cast(FrozenWeight, stack.layers[0].weight).experience


def _lone_output(stack: Stack, rows: Tensor, hidden: Tensor, like: Tensor) -> Tensor:
    if rows.is_cuda:
        _experience(stack).note_need()
    return shaped_like(stack.outputs(rows, hidden)[0], like)


class _Projected(torch.autograd.Function):
    """It saves the small `hidden`. Its input it makes again from what a gate or a norm was given."""

    @staticmethod
    def forward(
        ctx: Any,
        layers: Sequence[StackLayer],
        gating: Gating | None,
        norm: NormCall | None,
        count: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        sources, factors = tensors[:count], tensors[count:]
        x, rows = sources[0], _input_of(sources, gating)
        stack = parts_for(x.device).stack(layers, rows)
        # A GPU casts the factors as it decodes, so the two halves take more launches than the whole.
        if len(layers) == 1 and may_be_last(ctx, x) and not _experience(stack).was_needed():
            hidden = stack.hidden(rows)
            outputs = [postpone(ctx, x, layers[0].weight.rows, partial(_lone_output, stack, rows, hidden, x))]
        else:
            outputs, hidden = stack.forward(rows)
            outputs = [shaped_like(y, x) for y in outputs]
        ctx.trains_a = any(a.requires_grad for a in factors[::2])
        ctx.norm_spec = None
        kept: Sequence[Tensor | None] = sources if gating is not None or ctx.trains_a else ()
        if gating is None and ctx.trains_a and norm is not None:
            kept, ctx.norm_spec = norm[:3], norm.spec
        ctx.save_for_backward(hidden, *factors, *kept)
        ctx.layers, ctx.gating, ctx.count, ctx.form = layers, gating, count, _form_of(stack)
        return tuple(outputs)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *saved = ctx.saved_tensors
        leading, rows = grads[0].shape[:-1], [as_rows(grad) for grad in grads]
        stack = _stack_again(ctx, saved, rows[0])
        kept, needs_x = saved[2 * len(stack.terms) :], any(ctx.needs_input_grad[4 : 4 + ctx.count])
        grad_x, grad_hidden, grad_b = stack.backward(hidden, rows, needs_x)
        grad_sources: Sequence[Tensor | None] = [None] * ctx.count
        x = None
        if grad_x is not None and ctx.gating is not None:
            # The gate's output takes the place of its gradient.
            x = grad_x if ctx.trains_a else None
            grad_sources = gate_gradients(ctx.gating, kept, grad_x, x)
        elif grad_x is not None:
            grad_sources = [grad_x.view(*leading, grad_x.shape[1])]
        grad_a: Sequence[Tensor | None] = [None] * len(grad_b)
        if ctx.trains_a:
            grad_a = stack.a_gradients(_input_again(ctx, kept) if x is None else x, grad_hidden)
        grad_factors = [grad for pair in zip(grad_a, grad_b, strict=True) for grad in pair]
        return None, None, None, None, *grad_sources, *grad_factors


def _input_again(ctx: Any, kept: Sequence[Tensor]) -> Tensor:
    if ctx.norm_spec is None:
        return _input_of(kept, ctx.gating)
    return NormCall._make((*kept, ctx.norm_spec)).checked().rows()


def _form_of(stack: Stack) -> list[object]:
    """What backward must find as it was in forward."""
    weights = [(layer.weight.dtype, layer.weight.resident.device) for layer in stack.layers]
    factors = [(f.shape, f.dtype, f.device) for term in stack.terms for f in term[:2]]
    return [*weights, *factors]


def _stack_again(ctx: Any, factors: Sequence[Tensor], grad: Tensor) -> Stack:
    """With the saved factors, since an engine may have moved them, or a hook have copied them."""
    given, layers = iter(factors), []
    for layer in ctx.layers:
        terms = [
            term._replace(a=next(given).contiguous(), b=next(given).contiguous()) for term in layer.terms
        ]
        layers.append(layer._replace(terms=tuple(terms)))
    # Only the input's shape and dtype choose the form.
    like = grad[:, :1].expand(-1, layers[0].weight.width)
    stack = parts_for(grad.device).stack(layers, like)
    if _form_of(stack) != ctx.form:
        raise changed_since_forward()
    return stack
