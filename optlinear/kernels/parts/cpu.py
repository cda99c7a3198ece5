"""The parts in the C++ kernels. The descriptions here mirror csrc/optlinear.h."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.library import ABSENT, TYPES
from optlinear.kernels.parts import cpu_stack
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import ACTIVATIONS, Gate, Mask, Norm, Projection, Rotation
from optlinear.kernels.parts.stack import Stack

_NORM = struct.Struct("5q2d")
_ROTATION = struct.Struct("16q")
_GATE = struct.Struct("3q3d6q")
_MASK = struct.Struct("3q")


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
        batch, tokens, _, width = tensors[0].shape
        types = TYPES[tensors[0].dtype], TYPES[cos.dtype], TYPES[dtype]
        sizes = batch, tokens, width, cos.shape[0] * tokens, cos.shape[2]
        rotation = _ROTATION.pack(
            *types, *sizes, backward, spec.pairs, *spec.reads, *spec.writes, *spec.angles
        )
        results = []
        for x in tensors:
            out = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
            self._backend.run("ol_rotate", rotation, cos, sin, x, x.shape[2], *x.stride()[:3], out)
            results.append(out)
        return results

    def gate(self, gates: Tensor, ups: Tensor | None, spec: Gate) -> Tensor:
        out = torch.empty_like(gates, memory_format=torch.contiguous_format)
        self._gate(spec, gates, ups, None, None, None, out)
        return out

    def gate_backward(
        self,
        gates: Tensor,
        ups: Tensor | None,
        grad: Tensor,
        spec: Gate,
        outs: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> None:
        self._gate(spec, gates, ups, grad, *outs)

    def _gate(self, spec: Gate, gates: Tensor, *others: Tensor | None) -> None:
        m, width = gates.shape
        strides = [0 if matrix is None else matrix.stride(0) for matrix in (gates, *others)]
        gate = _GATE.pack(TYPES[gates.dtype], width, ACTIVATIONS.index(spec.activation), *spec[1:], *strides)
        self._backend.run("ol_gate", gate, m, gates, *others)

    def kept(self, mask: Mask, m: int, width: int, device: torch.device) -> Tensor:
        out = torch.empty(m, width, dtype=torch.bool, device=device)
        self._backend.run("ol_mask", _MASK.pack(*cpu_stack.mask_fields(mask)), m, width, out)
        return out

    def stack(self, layers: Sequence[Projection], x: Tensor) -> Stack:
        if cpu_stack.suits(self._backend, layers, x):
            return cpu_stack.CpuStack(layers, self.kept, self._backend)
        return super().stack(layers, x)


def _describe_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> bytes:
    weight_type = ABSENT if weight is None else TYPES[weight.dtype]
    bias_type = ABSENT if bias is None else TYPES[bias.dtype]
    return _NORM.pack(
        TYPES[x.dtype], weight_type, bias_type, x.shape[1], spec.centers, spec.epsilon, spec.offset
    )
