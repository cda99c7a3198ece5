"""The jobs of the norm, the rotation and the gate, whose inputs' rows may lie apart."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from optlinear.kernels.coding import ALIGNMENT
from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import GpuTile, Grid, Job
from optlinear.kernels.low_rank_jobs import ceil_div, dtype_of
from optlinear.kernels.parts import triton_gate, triton_norm, triton_rotation
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, Norm, Rotation
from optlinear.kernels.self_checks import is_near, sample_like

# The 16-bit values in one load.
_VECTOR = 8
# A tile has at least this many values, which is one load for each thread of four warps.
_TILE_VALUES = 1024
_WIDEST_NORM_TILE = 8192
_REFERENCE = Parts()


def are_aligned(tensors: Iterable[Tensor | None], *sizes: int) -> bool:
    """Whether the tensors start at multiples of 16 bytes, and these widths and strides keep rows there."""
    addresses = (tensor.data_ptr() for tensor in tensors if tensor is not None)
    return math.gcd(*addresses) % ALIGNMENT == 0 and math.gcd(*sizes) % _VECTOR == 0


def spaced_sample(like: Tensor, seed: int, *shape: int) -> Tensor:
    """Made-up values whose rows lie apart, at a distance that depends on `seed`."""
    return sample_like(like, *shape[:-1], shape[-1] + _VECTOR * seed)[..., : shape[-1]]


def on_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


@cache
def _tile(width: int, most_columns: int) -> GpuTile:
    columns = min(1 << (width - 1).bit_length(), most_columns)
    return GpuTile((max(1, _TILE_VALUES // columns), columns), max(4, columns // 512))


class _StridedJob(Job):
    """It has one tile, of rows and columns. A trial is told the alignment of the job that it stands for."""

    tile: GpuTile

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return [self.tile]

    @property
    def _trial_rows(self) -> int:
        return self.tile.sizes[0] + 2


class NormJob(_StridedJob):
    """`Parts.norm`."""

    name, kernel = "norm", triton_norm.norm_kernel

    def __init__(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm, may_align: bool = True
    ) -> None:
        self.x, self.weight, self.bias, self.spec = x, weight, bias, spec
        (self.m, width), stride = x.shape, x.stride(0)
        self.is_aligned = may_align and are_aligned((x, weight, bias), width, stride)
        self.out, self.tile = x.new_empty(self.m, width), _tile(width, _WIDEST_NORM_TILE)
        constants = *spec, width, self.is_aligned
        self.values = x, stride, weight, bias, self.out, self.m, *constants
        self.variant = *constants, x.dtype, dtype_of(weight), dtype_of(bias)

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]), 1, 1

    def trial(self) -> "NormJob":
        x = spaced_sample(self.x, 1, self._trial_rows, self.x.shape[1]).add_(0.5)
        weight = None if self.weight is None else spaced_sample(self.weight, 0, x.shape[1])
        bias = None if self.bias is None else spaced_sample(self.bias, 2, x.shape[1])
        return NormJob(x, weight, bias, self.spec, self.is_aligned)

    def is_right(self) -> bool:
        expected = _REFERENCE.norm(self.x.cpu(), on_cpu(self.weight), on_cpu(self.bias), self.spec)
        return is_near(self.out, expected, self.out.dtype)


class NormBackwardJob(_StridedJob):
    """`Parts.norm_backward`."""

    name, kernel = "norm gradient", triton_norm.norm_backward_kernel

    def __init__(
        self, x: Tensor, weight: Tensor | None, grad: Tensor, spec: Norm, may_align: bool = True
    ) -> None:
        self.x, self.weight, self.grad, self.spec = x, weight, grad, spec
        (self.m, width), stride, grad_stride = x.shape, x.stride(0), grad.stride(0)
        self.is_aligned = may_align and are_aligned((x, weight, grad), width, stride, grad_stride)
        self.out, self.tile = x.new_empty(self.m, width), _tile(width, _WIDEST_NORM_TILE)
        constants = *spec, width, self.is_aligned
        self.values = x, stride, weight, grad, grad_stride, self.out, self.m, *constants
        self.variant = *constants, x.dtype, dtype_of(weight), grad.dtype

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]), 1, 1

    def trial(self) -> "NormBackwardJob":
        x = spaced_sample(self.x, 1, self._trial_rows, self.x.shape[1]).add_(0.5)
        weight = None if self.weight is None else spaced_sample(self.weight, 0, x.shape[1]).add_(1)
        # A random gradient has almost nothing along `x`, which would hide a fault in taking that away.
        grad = spaced_sample(self.grad, 2, *x.shape).add_(x)
        return NormBackwardJob(x, weight, grad, self.spec, self.is_aligned)

    def is_right(self) -> bool:
        expected = _REFERENCE.norm_backward(self.x.cpu(), on_cpu(self.weight), self.grad.cpu(), self.spec)
        return is_near(self.out, expected, self.out.dtype)


class RotationJob(_StridedJob):
    """`Parts.rotate`. Its results are `outs`."""

    name, kernel = "rotation", triton_rotation.rotation_kernel

    def __init__(
        self,
        tensors: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        spec: Rotation,
        dtype: torch.dtype,
        backward: bool,
        may_align: bool = True,
    ) -> None:
        self.tensors, self.cos, self.sin, self.spec, self.backward = tensors, cos, sin, spec, backward
        self.outs = [x.new_empty(x.shape, dtype=dtype) for x in tensors]
        self.out, self.tile = self.outs[0], _tile(spec.pairs, 128)
        # A lone tensor stands in for the second too, with no heads.
        q, k = tensors[0], tensors[-1]
        batch, tokens, q_heads, width = q.shape
        self.positions, self.heads = batch * tokens, (q_heads, k.shape[2] if len(tensors) == 2 else 0)
        q_strides, k_strides, columns = q.stride()[:3], k.stride()[:3], cos.shape[2]
        reads, writes = (spec.writes, spec.reads) if backward else (spec.reads, spec.writes)
        sizes = spec.pairs, reads.gap, writes.gap, spec.angles.gap, width, columns, *q_strides, *k_strides
        has_runs = reads.step == writes.step == spec.angles.step == 1
        self.is_aligned = may_align and has_runs and are_aligned((q, k, cos, sin), *sizes)
        constants = spec.pairs, *reads, *writes, *spec.angles, backward, width, self.is_aligned
        self.values = (
            *(q, self.out, self.heads[0], *q_strides),
            *(k, self.outs[-1], self.heads[1], *k_strides),
            *(cos, sin, 0 if len(cos) == 1 else tokens * columns, columns, tokens),
            *constants,
        )
        self.variant = *constants, q.dtype, cos.dtype, dtype

    def grid(self, *sizes: int) -> Grid:
        return self.positions, ceil_div(self.heads[0], sizes[0]) + ceil_div(self.heads[1], sizes[0]), 1

    def trial(self) -> "RotationJob":
        like, width = self.tensors[0], self.out.shape[3]
        q = spaced_sample(like, 1, 2, 3, self._trial_rows, width)
        k = spaced_sample(like, 2, 2, 2, 3, width).transpose(1, 2)
        cos, sin = sample_like(self.cos, 2, 2, 3, self.cos.shape[2])
        return RotationJob((q, k), cos, sin, self.spec, self.out.dtype, self.backward, self.is_aligned)

    def is_right(self) -> bool:
        tensors, dtype = [x.cpu() for x in self.tensors], self.out.dtype
        expected = _REFERENCE.rotate(tensors, self.cos.cpu(), self.sin.cpu(), self.spec, dtype, self.backward)
        return all(is_near(out, right, dtype) for out, right in zip(self.outs, expected, strict=True))


class GateJob(_StridedJob):
    """`Parts.gate_backward`. Without `grad` only the last of `outs` is there, and gets `Parts.gate`."""

    name, kernel = "gate", triton_gate.gate_kernel

    def __init__(
        self,
        gates: Tensor,
        ups: Tensor | None,
        grad: Tensor | None,
        spec: GateKind,
        outs: Sequence[Tensor | None],
        may_align: bool = True,
    ) -> None:
        self.gates, self.ups, self.grad, self.spec, self.outs = gates, ups, grad, spec, outs
        self.m, self.width = gates.shape
        self.out = next(out for out in outs if out is not None)
        self.tile = _tile(self.width, _TILE_VALUES)
        matrices = gates, ups, grad, *outs
        strides = [0 if matrix is None else matrix.stride(0) for matrix in matrices]
        self.is_aligned = may_align and are_aligned(matrices, self.width, *strides)
        limit = None if spec.limit == math.inf else float(spec.limit)
        constants = spec.activation, spec.slope, limit, spec.shift, self.width, self.is_aligned
        self.values = *matrices, *strides, self.m, *constants
        self.variant = *constants, *map(dtype_of, matrices)

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]) * ceil_div(self.width, sizes[1]), 1, 1

    def trial(self) -> "GateJob":
        def made_up(like: Tensor, seed: int) -> Tensor:
            # Some values must pass the limits that models have, which are near 7.
            return spaced_sample(like, seed, self._trial_rows, self.width).mul_(4)

        others = enumerate((self.ups, self.grad, *self.outs), 1)
        ups, grad, *outs = (None if like is None else made_up(like, seed) for seed, like in others)
        return GateJob(made_up(self.gates, 0), ups, grad, self.spec, outs, self.is_aligned)

    def is_right(self) -> bool:
        gates, ups = self.gates.cpu(), on_cpu(self.ups)
        if self.grad is None:
            return is_near(self.out, _REFERENCE.gate(gates, ups, self.spec), gates.dtype)
        expected = torch.empty_like(gates), torch.empty_like(gates), torch.empty_like(gates)
        _REFERENCE.gate_backward(gates, ups, self.grad.cpu(), self.spec, expected)
        pairs = zip(self.outs, expected, strict=True)
        return all(out is None or is_near(out, right, gates.dtype) for out, right in pairs)
