"""The jobs of `triton_low_rank.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.kernels import triton_low_rank
from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import GpuTile, Grid, Job
from optlinear.kernels.self_checks import is_near, sample_like

# The rows of input and of weights in a trial.
_TRIAL_TOKENS, _TRIAL_ROWS = 7, 141


def ceil_div(count: int, size: int) -> int:
    # Outside a kernel, triton.cdiv takes several microseconds.
    return -(-count // size)


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


class Terms(NamedTuple):
    """What is added to a product: `scale * hidden @ b.T + bias`. `hidden` is fp32."""

    hidden: Tensor | None = None
    b: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return 0 if self.b is None else self.b.shape[1]

    @property
    def variant(self) -> tuple[Any, ...]:
        return self.rank, dtype_of(self.b), dtype_of(self.bias)

    def trial(self, m: int, rows: int) -> "Terms":
        bias = None if self.bias is None else sample_like(self.bias, rows)
        if self.hidden is None or self.b is None:
            return Terms(bias=bias)
        return Terms(sample_like(self.hidden, m, self.rank), sample_like(self.b, rows, self.rank), bias, 0.5)

    def added_to(self, product: Tensor) -> Tensor:
        """For a float64 `product` on the CPU."""
        if self.hidden is not None and self.b is not None:
            product = product + self.scale * self.hidden.cpu().double() @ self.b.cpu().double().T
        return product if self.bias is None else product + self.bias.cpu().double()


class DownJob(Job):
    """`out = x @ a.T`, in fp32."""

    name, kernel = "LoRA input", triton_low_rank.down_kernel

    def __init__(self, x: Tensor, a: Tensor) -> None:
        self.x, self.a = x, a
        self.m, width = x.shape
        self.rank = a.shape[0]
        self.out = x.new_empty(self.m, self.rank, dtype=torch.float32)
        self.values = x, a, self.out, self.m, self.rank, width
        self.variant = x.dtype, a.dtype, width, self.m == 1

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return [GpuTile((1, 1, 8192), 16) if self.m == 1 else GpuTile((2, 2, 4096), 16)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]), ceil_div(self.rank, sizes[1]), 1

    def trial(self) -> "DownJob":
        m, width = 1 if self.m == 1 else _TRIAL_TOKENS, self.x.shape[1]
        return DownJob(sample_like(self.x, m, width), sample_like(self.a, 5, width))

    def is_right(self) -> bool:
        return is_near(self.out, self.x.cpu().double() @ self.a.cpu().double().T, torch.float32)


class FinishJob(Job):
    """`out` `[m, rows]` is the sum of `terms`, and of `parts` `[splits, m, rows]` if there are any."""

    name, kernel = "LoRA output", triton_low_rank.finish_kernel

    def __init__(self, parts: Tensor | None, terms: Terms, out: Tensor) -> None:
        self.parts, self.terms, self.out = parts, terms, out
        self.m, self.rows = out.shape
        splits = 0 if parts is None else parts.shape[0]
        self.values = parts, *terms[:3], out, terms.scale, self.m, self.rows, splits, terms.rank
        self.variant = dtype_of(parts), out.dtype, *terms.variant

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return [GpuTile((4, 128), 4)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.rows, sizes[1]), ceil_div(self.m, sizes[0]), 1

    def trial(self) -> "FinishJob":
        shape = _TRIAL_TOKENS, _TRIAL_ROWS
        parts = None if self.parts is None else sample_like(self.parts, 5, *shape)
        return FinishJob(parts, self.terms.trial(*shape), self.out.new_empty(shape))

    def is_right(self) -> bool:
        total = torch.zeros((), device="cpu") if self.parts is None else self.parts.cpu().double().sum(0)
        return is_near(self.out, self.terms.added_to(total), self.out.dtype)
