"""Projections that share an input, in the C++ kernels. This mirrors `OlStack`."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.library import ABSENT, TYPES
from optlinear.kernels.parts.specs import Mask, StackLayer
from optlinear.kernels.parts.stack import MakeMask, Stack, StackGradients

MOST_LAYERS, MOST_TERMS = 3, 6
STACK = struct.Struct("4q" + "6q" * MOST_LAYERS + "5qd3q" * MOST_TERMS)
_NO_LAYER, _NO_TERM = (0,) * 6, (0,) * 9
# On a CPU where torch's own matmul is the faster one for many rows, the kernels take no more than these.
_FEW_TOKENS = 16

_Result = TypeVar("_Result")
# A call of the kernels, given the description and a tensor or None for each of the `MOST_LAYERS`.
_Call = Callable[[bytes, Sequence[Tensor | None]], _Result]


def mask_fields(mask: Mask | None) -> tuple[int, int, int]:
    return (0, 0, 0) if mask is None else (mask.seed, mask.threshold, mask.first_token)


def suits(backend: CpuBackend, layers: Sequence[StackLayer], x: Tensor) -> bool:
    """Whether the kernels can take these layers, and are the fastest way for `x`."""
    if len(layers) > MOST_LAYERS or sum(len(layer.terms) for layer in layers) > MOST_TERMS:
        return False
    if any(layer.weight.dtype != x.dtype for layer in layers):
        return False
    return x.shape[0] <= _FEW_TOKENS or (backend.fuses and x.dtype == torch.bfloat16)


class CpuStack(Stack):
    """It holds its tensors' addresses, so it is good only while none of them moves."""

    def __init__(self, layers: Sequence[StackLayer], make_mask: MakeMask, backend: CpuBackend) -> None:
        super().__init__(layers, make_mask)
        self._backend = backend
        self._is_whole = all(layer.weight.is_whole for layer in layers)
        self._rows = [layer.weight.rows for layer in layers]
        self._residents = [layer.weight.resident if self._is_whole else None for layer in layers]
        self._absent = [None] * (MOST_LAYERS - len(layers))
        self.description = self._describe(self._residents, self._rows)

    def _describe(self, packed: Sequence[Tensor | None], grad_strides: Sequence[int]) -> bytes:
        width, dtype = self.layers[0].weight.width, self.layers[0].weight.dtype
        layers: list[float] = []
        terms: list[float] = []
        for index, (weight, bias, own_terms) in enumerate(self.layers):
            rows = packed[index]
            layers += (
                self._backend.plan(weight.format, width, dtype).address,
                0 if rows is None else rows.data_ptr(),
            )
            layers += (
                (0, weight.rows, ABSENT)
                if bias is None
                else (bias.data_ptr(), weight.rows, TYPES[bias.dtype])
            )
            layers.append(grad_strides[index])
            for a, b, scale, mask in own_terms:
                terms += (
                    a.data_ptr(),
                    b.data_ptr(),
                    index,
                    TYPES[a.dtype],
                    a.shape[0],
                    scale,
                    *mask_fields(mask),
                )
        layers += _NO_LAYER * len(self._absent)
        terms += _NO_TERM * (MOST_TERMS - len(self.terms))
        return STACK.pack(TYPES[dtype], width, len(self.layers), len(self.terms), *layers, *terms)

    def _new_hidden(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x) * sum(self.ranks), dtype=torch.float32)

    def _new_outputs(self, x: Tensor) -> list[Tensor]:
        m = x.shape[0]
        return [x.new_empty(m, rows) for rows in self._rows]

    def _project(
        self, x: Tensor, hidden: Tensor | None, has_hidden: bool, stack: bytes, outs: Sequence[Tensor | None]
    ) -> None:
        self._backend.run("ol_project", stack, x.shape[0], x, hidden, has_hidden, *outs)

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        if not self._is_whole:
            return super().forward(x)
        outs, hidden = self._new_outputs(x), self._new_hidden(x)
        self._project(x, hidden, False, self.description, [*outs, *self._absent])
        return outs, hidden

    def infer(self, x: Tensor) -> list[Tensor]:
        if not self._is_whole:
            return super().infer(x)
        outs = self._new_outputs(x)
        self._project(x, None, False, self.description, [*outs, *self._absent])
        return outs

    def hidden(self, x: Tensor) -> Tensor:
        hidden = self._new_hidden(x)
        self._project(x, hidden, False, self.description, [None] * MOST_LAYERS)
        return hidden

    def outputs(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        outs = self._new_outputs(x)
        list(self._with_weights(partial(self._project, x, hidden, True), outs, range(len(outs))))
        return outs

    def backward(self, hidden: Tensor, grads: Sequence[Tensor], needs_x: bool) -> StackGradients:
        m, width = len(grads[0]), self.layers[0].weight.width
        grad_hidden = torch.empty_like(hidden)
        whole, grad_b = _room_for([term.b for term in self.terms], hidden)
        if self.terms:
            stack = self._describe(self._residents, [grad.stride(0) for grad in grads])
            self._backend.run("ol_b_gradients", stack, m, hidden, *grads, *self._absent, grad_hidden, whole)

        def input_gradient(stack: bytes, chosen: Sequence[Tensor | None]) -> Tensor:
            out = grads[0].new_empty(m, width)
            self._backend.run("ol_input_gradient", stack, m, grad_hidden, *chosen, out)
            return out

        grad_x = None
        for own in self._with_weights(input_gradient, grads, range(len(grads))[::-1]) if needs_x else ():
            grad_x = own if grad_x is None else grad_x.add_(own)
        return StackGradients(grad_x, grad_hidden, self._as_stored(grad_b))

    def a_gradients(self, x: Tensor, grad_hidden: Tensor) -> list[Tensor]:
        whole, grad_a = _room_for([term.a for term in self.terms], grad_hidden)
        if self.terms:
            self._backend.run("ol_a_gradients", self.description, len(x), x, grad_hidden, whole)
        return self._as_stored(grad_a)

    def _as_stored(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return [grad.to(term.a.dtype) for grad, term in zip(grads, self.terms, strict=True)]

    def _with_weights(
        self, call: _Call[_Result], tensors: Sequence[Tensor], order: range
    ) -> Iterator[_Result]:
        """Make the call once for all layers, or once for each.

        Weights that must be fetched are there one at a time. Only bf16 gains from one call, so in the other
        dtypes a whole base gives the very bits of a sharded one.
        """
        strides = [tensor.stride(0) for tensor in tensors]
        if self._is_whole and tensors[0].dtype == torch.bfloat16:
            yield call(self._describe(self._residents, strides), [*tensors, *self._absent])
            return

        def call_for(index: int, packed: Tensor) -> _Result:
            return call(self._describe(_only(index, packed), strides), _only(index, tensors[index]))

        for index in order:
            yield self.layers[index].weight.use(partial(call_for, index))


def _only(index: int, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if place == index else None for place in range(MOST_LAYERS)]


def _room_for(factors: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Room for their gradients: whole, and as one view for each."""
    sizes = [factor.numel() for factor in factors]
    whole = like.new_empty(sum(sizes))
    pieces = whole.split(sizes) if sizes else ()
    return whole, [piece.view(factor.shape) for piece, factor in zip(pieces, factors, strict=True)]
