"""The parts in the C++ kernels. The descriptions here mirror csrc/optlinear.h."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.library import ABSENT, TYPES
from optlinear.kernels.parts import cpu_stack, cpu_steps
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import (
    ACTIVATIONS,
    GateKind,
    Gating,
    Mask,
    Norm,
    Rotation,
    StackLayer,
    Step,
)
from optlinear.kernels.parts.stack import Stack

_NORM = struct.Struct("5q2d")
_ROTATION = struct.Struct("16q")
_GATE = struct.Struct("3q3d6q")
_MASK = struct.Struct("3q")
# Each MLP's step holds the activations of its tokens until `generate` ends.
_MOST_HELD_TOKENS = 16


class CpuParts(Parts):
    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> Tensor:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        norm = _describe_norm(x, weight, bias, spec)
        self._backend.run("ol_norm", norm, x.shape[0], x, x.stride(0), weight, bias, out)
        return out

    def norm_backward(self, x: Tensor, weight: Tensor | None, grad: Tensor, spec: Norm) -> Tensor:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        norm = _describe_norm(x, weight, None, spec)
        grad = grad.to(x.dtype)
        self._backend.run("ol_norm_backward", norm, len(x), x, x.stride(0), weight, grad, grad.stride(0), out)
        return out

    def rotate(
        self,
        tensors: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        spec: Rotation,
        dtype: torch.dtype,
        backward: bool,
    ) -> list[Tensor]:
        rotation = _describe_rotation(tensors[0], cos, spec, dtype, backward)
        results = []
        for x in tensors:
            out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
            self._backend.run("ol_rotate", rotation, cos, sin, x, x.shape[2], *x.stride()[:3], out)
            results.append(out)
        return results

    def gate(self, gates: Tensor, ups: Tensor | None, spec: GateKind) -> Tensor:
        out = torch.empty_like(gates, memory_format=torch.contiguous_format)
        self._gate(spec, gates, ups, None, None, None, out)
        return out

    def gate_backward(
        self,
        gates: Tensor,
        ups: Tensor | None,
        grad: Tensor,
        spec: GateKind,
        outs: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> None:
        self._gate(spec, gates, ups, grad, *outs)

    def _gate(self, spec: GateKind, gates: Tensor, *others: Tensor | None) -> None:
        self._backend.run("ol_gate", _describe_gate(spec, gates, *others), len(gates), gates, *others)

    def kept(self, mask: Mask, m: int, width: int, device: torch.device) -> Tensor:
        out = torch.empty(m, width, dtype=torch.bool, device=device)
        self._backend.run("ol_mask", _MASK.pack(*cpu_stack.mask_fields(mask)), m, width, out)
        return out

    def stack(self, layers: Sequence[StackLayer], x: Tensor) -> Stack:
        if cpu_stack.suits(self._backend, layers, x):
            return cpu_stack.CpuStack(layers, self.kept, self._backend)
        return super().stack(layers, x)

    def norm_step(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> Step | None:
        if not x.is_contiguous():
            return None
        return cpu_steps.norm_step(self._backend, _describe_norm(x, weight, bias, spec), x, weight, bias)

    def stack_step(self, x: Tensor, layers: Sequence[StackLayer]) -> Step | None:
        stack = self._whole_stack(layers, x)
        return None if stack is None else cpu_steps.stack_step(self._backend, stack, x)

    def mlp_step(
        self, x: Tensor, first: Sequence[StackLayer], gating: Gating, last: StackLayer
    ) -> Step | None:
        m, before, after = x.numel() // x.shape[-1], self._whole_stack(first, x), self._whole_stack([last], x)
        if before is None or after is None or m > _MOST_HELD_TOKENS:
            return None
        outs = [x.new_empty(m, layer.weight.rows) for layer in first]
        (gates, ups), active = gating.split(outs), x.new_empty(m, last.weight.width)
        gate = _describe_gate(gating.spec, gates, ups, None, None, None, active)
        return cpu_steps.MlpStep(self._backend, before, gate, after, x, [*outs, gates, ups, active])

    def rotation_step(
        self, tensors: Sequence[Tensor], cos: Tensor, spec: Rotation, dtype: torch.dtype, heads_first: bool
    ) -> Step | None:
        rotation = _describe_rotation(tensors[0], cos, spec, dtype, False)
        return cpu_steps.rotation_step(self._backend, rotation, tensors, heads_first, dtype)

    def _whole_stack(self, layers: Sequence[StackLayer], x: Tensor) -> cpu_stack.CpuStack | None:
        if not x.is_contiguous() or not all(layer.weight.is_whole for layer in layers):
            return None
        stack = self.stack(layers, x.view(-1, x.shape[-1]))
        return stack if isinstance(stack, cpu_stack.CpuStack) else None


def _describe_rotation(x: Tensor, cos: Tensor, spec: Rotation, dtype: torch.dtype, backward: bool) -> bytes:
    batch, tokens, _, width = x.shape
    types = TYPES[x.dtype], TYPES[cos.dtype], TYPES[dtype]
    sizes = batch, tokens, width, cos.shape[0] * tokens, cos.shape[2]
    return _ROTATION.pack(*types, *sizes, backward, spec.pairs, *spec.reads, *spec.writes, *spec.angles)


def _describe_gate(spec: GateKind, gates: Tensor, *others: Tensor | None) -> bytes:
    strides = [0 if matrix is None else matrix.stride(0) for matrix in (gates, *others)]
    activation = ACTIVATIONS.index(spec.activation)
    return _GATE.pack(TYPES[gates.dtype], gates.shape[1], activation, *spec[1:], *strides)


def _describe_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> bytes:
    weight_type = ABSENT if weight is None else TYPES[weight.dtype]
    bias_type = ABSENT if bias is None else TYPES[bias.dtype]
    return _NORM.pack(
        TYPES[x.dtype], weight_type, bias_type, x.shape[-1], spec.centers, spec.epsilon, spec.offset
    )
