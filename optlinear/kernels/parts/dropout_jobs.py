"""The jobs of `triton_dropout.py`."""

from typing import Self

import torch
from torch import Tensor

from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import GpuTile, Grid, Job
from optlinear.kernels.low_rank_jobs import ceil_div
from optlinear.kernels.parts import triton_dropout
from optlinear.kernels.parts.reference import Parts
from optlinear.kernels.parts.specs import Mask
from optlinear.kernels.parts.strided_jobs import are_aligned, spaced_sample
from optlinear.kernels.self_checks import is_near, sample_like

_LOW_BITS = 0xFFFFFFFF
# Its seed fills both halves, and the low half wraps round within the trial's tokens.
_TRIAL_MASK = Mask((0x2BCDEF01 << 32) + _LOW_BITS - 9, 0.3, 4)
_TRIAL_TOKENS = 133


def _mask_values(mask: Mask) -> tuple[int, int]:
    """The kernels' `seed` and `threshold`."""
    low = (mask.seed + mask.first_token) & _LOW_BITS
    return (mask.seed & ~_LOW_BITS) | low, mask.threshold


def _expected_mask(mask: Mask, like: Tensor) -> Tensor:
    return Parts().kept(mask, like.shape[0], like.shape[1], torch.device("cpu"))


class MaskJob(Job):
    """`Parts.kept`."""

    name, kernel, variant = "dropout mask", triton_dropout.mask_kernel, ()

    def __init__(self, mask: Mask, m: int, width: int, device: torch.device) -> None:
        self.mask, self.out = mask, torch.empty(m, width, dtype=torch.bool, device=device)
        self.values = self.out, m, width, *_mask_values(mask)

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return [GpuTile((4, 512), 4)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.out.shape[0], sizes[0]), ceil_div(self.out.shape[1], sizes[1]), 1

    def trial(self) -> "MaskJob":
        return MaskJob(_TRIAL_MASK, 11, 525, self.out.device)

    def is_right(self) -> bool:
        return torch.equal(self.out.cpu(), _expected_mask(self.mask, self.out))


class _MaskedJob(Job):
    """A product of two of `x` `[m, width]`, `a` `[rank, width]` and `hidden` `[m, rank]`, for the third.

    A tile's sizes are its tokens, ranks and columns.
    """

    def __init__(
        self, x: Tensor, a: Tensor, hidden: Tensor, mask: Mask, alignments: tuple[bool, bool] | None = None
    ) -> None:
        self.x, self.a, self.hidden, self.mask = x, a, hidden, mask
        self.m, (self.rank, self.width), stride = x.shape[0], a.shape, hidden.stride(0)
        self.alignments = alignments or (
            are_aligned((x, a), self.width),
            are_aligned((hidden,), self.rank, stride),
        )
        constants = self.rank, self.width, *self.alignments
        self.values = x, a, hidden, stride, self.m, *_mask_values(mask), *constants
        self.variant = *constants, x.dtype, a.dtype

    def trial(self) -> Self:
        x, a = sample_like(self.x, _TRIAL_TOKENS, self.width), sample_like(self.a, self.rank, self.width)
        hidden = spaced_sample(self.hidden, 1, _TRIAL_TOKENS, self.rank)
        return type(self)(x, a, hidden, _TRIAL_MASK, self.alignments)

    def _has_tensor_cores(self, gpu: Gpu) -> bool:
        return gpu.has_bf16 and self.x.dtype != torch.float32

    @property
    def _ranks(self) -> int:
        """Each block of ranks draws the mask again, so a tile on tensor cores takes many."""
        return 16 if self.rank <= 16 else 32 if self.rank <= 32 else 64

    def _operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`x`, `a`, `hidden` and the mask, for float64 products on the CPU."""
        x, a, hidden = (given.cpu().to(self.x.dtype).double() for given in (self.x, self.a, self.hidden))
        return x, a, hidden, _expected_mask(self.mask, x)


class MaskedHiddenJob(_MaskedJob):
    """Fills `hidden` with `(x * mask) @ a.T`."""

    name, kernel = "LoRA input with dropout", triton_dropout.masked_hidden_kernel

    @property
    def out(self) -> Tensor:  # type: ignore[override]
        return self.hidden

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        if self._has_tensor_cores(gpu):
            return [GpuTile((16, self._ranks, 4096 // self._ranks), 4, 3)]
        return [GpuTile((16, 16, 32), 4)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]), ceil_div(self.rank, sizes[1]), 1

    def is_right(self) -> bool:
        x, a, _, kept = self._operands()
        return is_near(self.out, (x * kept) @ a.T, self.x.dtype)


class MaskedAGradientJob(_MaskedJob):
    """Fills `a` with `hidden.T @ (x * mask)`."""

    name, kernel = "LoRA gradient with dropout", triton_dropout.masked_a_gradient_kernel

    @property
    def out(self) -> Tensor:  # type: ignore[override]
        return self.a

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        if self._has_tensor_cores(gpu):
            return [GpuTile((128, self._ranks, 32), 4, 3)]
        return [GpuTile((32, 16, 32), 4)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.width, sizes[2]), ceil_div(self.rank, sizes[1]), 1

    def is_right(self) -> bool:
        x, _, hidden, kept = self._operands()
        return is_near(self.out, hidden.T @ (x * kept), self.a.dtype)


class MaskedXGradientJob(_MaskedJob):
    """Adds `(hidden @ a) * mask` to `x`."""

    name, kernel = "input gradient with dropout", triton_dropout.masked_x_gradient_kernel

    def __init__(
        self, x: Tensor, a: Tensor, hidden: Tensor, mask: Mask, alignments: tuple[bool, bool] | None = None
    ) -> None:
        super().__init__(x, a, hidden, mask, alignments)
        self.out, self.values = x, (x, *self.values)

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return [GpuTile((32, 16, 128 if self._has_tensor_cores(gpu) else 32), 4)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.m, sizes[0]), ceil_div(self.width, sizes[2]), 1

    def trial(self) -> Self:
        # A trial runs more than once, so it must leave its input as it is.
        trial = super().trial()
        trial.out = torch.empty_like(trial.x)
        trial.values = trial.out, *trial.values[1:]
        return trial

    def is_right(self) -> bool:
        x, a, hidden, kept = self._operands()
        return is_near(self.out, x + (hidden @ a) * kept, self.x.dtype)
