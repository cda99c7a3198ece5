"""The parts as Triton kernels, one launch each. The reference stands in for one that fails its self-check."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optlinear.kernels.backend import Backend
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.parts.dropout_jobs import MaskJob
from optlinear.kernels.parts.gpu_stack import GpuStack
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import GateKind, Mask, Norm, Rotation, StackLayer
from optlinear.kernels.parts.stack import Stack
from optlinear.kernels.parts.strided_jobs import GateJob, NormBackwardJob, NormJob, RotationJob


class GpuParts(Parts):
    def __init__(self, backend: Backend) -> None:
        assert isinstance(backend, TritonBackend)
        self._backend, self._jobs = backend, backend.jobs

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm) -> Tensor:
        job = NormJob(x, weight, bias, spec)
        return job.out if self._jobs.run(job) else super().norm(x, weight, bias, spec)

    def norm_backward(self, x: Tensor, weight: Tensor | None, grad: Tensor, spec: Norm) -> Tensor:
        job = NormBackwardJob(x, weight, grad, spec)
        return job.out if self._jobs.run(job) else super().norm_backward(x, weight, grad, spec)

    def rotate(
        self,
        tensors: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        spec: Rotation,
        dtype: torch.dtype,
        backward: bool,
    ) -> list[Tensor]:
        job = RotationJob(tensors, cos, sin, spec, dtype, backward)
        return job.outs if self._jobs.run(job) else super().rotate(tensors, cos, sin, spec, dtype, backward)

    def gate(self, gates: Tensor, ups: Tensor | None, spec: GateKind) -> Tensor:
        job = GateJob(gates, ups, None, spec, (None, None, gates.new_empty(gates.shape)))
        return job.out if self._jobs.run(job) else super().gate(gates, ups, spec)

    def gate_backward(
        self,
        gates: Tensor,
        ups: Tensor | None,
        grad: Tensor,
        spec: GateKind,
        outs: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> None:
        if not self._jobs.run(GateJob(gates, ups, grad, spec, outs)):
            super().gate_backward(gates, ups, grad, spec, outs)

    def kept(self, mask: Mask, m: int, width: int, device: torch.device) -> Tensor:
        job = MaskJob(mask, m, width, device)
        return job.out if self._jobs.run(job) else super().kept(mask, m, width, device)

    def stack(self, layers: Sequence[StackLayer], x: Tensor) -> Stack:
        if GpuStack.takes(layers, x):
            return GpuStack(layers, self.kept, self._backend, x.dtype)
        return super().stack(layers, x)
