"""The Triton backend."""

import torch
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.kernels import gpu_grouped, triton_launch
from optlinear.kernels.backend import (
    GPU_FEW_ROWS,
    GPU_PANEL_WEIGHTS,
    Backend,
    Copies,
    LoRAFactors,
    copy_all,
    dense_view,
)
from optlinear.kernels.coding import coding_of
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import Gpu, compute_dtype
from optlinear.kernels.jobs import JobRunner
from optlinear.kernels.low_rank_jobs import DownJob, FinishJob, Terms
from optlinear.kernels.packed_jobs import Coded, DecodeJob, ExpertsJob, OneRowJob, RowsJob
from optlinear.kernels.self_checks import SelfChecks, as_checked, is_near, sample, sample_rows
from optlinear.kernels.triton_launch import aligned

# A check's matrix has a real layer's width. Its rows span several tiles and end within one.
_CHECK_ROWS = 11


class TritonBackend(Backend):
    """Triton kernels for one device. Dense formats, and matmuls of many rows, are left to torch.

    A fast kernel is tried first, then a plain one, then the reference.

    Attributes:
        jobs: Checks, tunes and launches the fast kernels.
        fast_dtypes: What the fast kernels can decode to on this GPU.
    """

    checks: SelfChecks
    panel_weights = GPU_PANEL_WEIGHTS

    def __init__(self, device: torch.device, gpu: Gpu | None = None) -> None:
        """`gpu` gives the block sizes of another GPU than this device, for compiling without one."""
        self._device, self.checks = device, SelfChecks(device, gpu)
        self.jobs = JobRunner(self.checks)
        # The fast kernels hold NVIDIA's PTX, and round to bf16 with an instruction that a T4 lacks.
        narrow = (torch.float16, torch.bfloat16) if self.checks.gpu.has_bf16 else (torch.float16,)
        self.fast_dtypes = () if torch.version.hip else narrow

    @property
    def name(self) -> str:  # type: ignore[override]
        failed = ", with a plainer kernel or the torch reference where a self-check failed"
        return "Triton" + (failed if self.checks.has_failed else "")

    def encode(self, rows: Tensor, fmt: Format, out: Tensor) -> bool:
        non_finite = out.new_zeros(1, dtype=torch.int32)
        self.encode_and_flag(rows, fmt, out, non_finite)
        return not non_finite.item()

    def encode_and_flag(self, rows: Tensor, fmt: Format, out: Tensor, non_finite: Tensor) -> None:
        if (dense := dense_view(out, fmt, fmt.scale_dtype)) is not None:
            bounds = torch.stack(dense.copy_(rows).aminmax())
            non_finite.masked_fill_(~bounds.isfinite().all(), 1)
        elif not fmt.is_dense and self.checks.passes(
            "encode", self._check_encode, fmt, rows.shape[1], rows.dtype
        ):
            self._encode(aligned(rows), fmt, out, non_finite)
        elif not super().encode(rows, fmt, out):
            non_finite.fill_(1)

    def decode(self, packed: Tensor, fmt: Format, width: int, out: Tensor) -> None:
        self._decode_and_copy(packed, fmt, width, out, ())

    def matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        out = self._few_rows(x, packed, fmt, width, dtype)
        return super().matmul(x, packed, fmt, width, dtype) if out is None else out

    def matmul_and_copy(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, copies: Copies
    ) -> Tensor:
        out = self._few_rows(x, packed, fmt, width, dtype)
        if out is None:
            return self._by_panels(x, packed, fmt, width, dtype, copies)
        copy_all(copies)
        return out

    def adapted_matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        lora: LoRAFactors,
        bias: Tensor | None,
    ) -> Tensor:
        terms = self._terms(x, lora, bias)
        if terms is None:
            return super().adapted_matmul(x, packed, fmt, width, dtype, lora, bias)
        out = self._fast_product(x, packed, fmt, width, dtype, terms)
        if out is None:
            out = self._finish(self.matmul(x, packed, fmt, width, dtype)[None], terms, x, len(packed))
        return super().adapted_matmul(x, packed, fmt, width, dtype, lora, bias) if out is None else out

    def add_lora(self, y: Tensor | None, x: Tensor, lora: LoRAFactors) -> Tensor:
        terms, parts = self._terms(x, lora, None), None if y is None else aligned(y)[None]
        out = None if terms is None else self._finish(parts, terms, x, len(lora.b))
        return super().add_lora(y, x, lora) if out is None else out

    def experts_matmul(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, groups: Groups, backward: bool
    ) -> Tensor | None:
        matrix = self._coded(packed, fmt, width, x.dtype)
        if matrix is not None:
            job = ExpertsJob(matrix, aligned(x), groups, backward, self.checks.gpu)
            if self.jobs.run(job):
                return job.out
        return gpu_grouped.packed_matmul(self.checks, x, packed, fmt, width, groups, backward)

    def matmul_backward(
        self,
        g: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        """A panel is a run of columns, so each gives its own columns of the result and none is summed."""
        if fmt.is_dense:
            return super().matmul_backward(g, packed, fmt, width, dtype)
        work = g.to(compute_dtype(g.device, g.dtype))
        out, step = work.new_empty(len(g), width), self._panel_length(len(packed), triton_launch.TILE_COLUMNS)
        for first in range(0, width, step):
            target = out[:, first : first + step]
            panel = packed.new_empty(len(packed), target.shape[1], dtype=dtype)
            if not self._decode_columns(packed, fmt, width, panel, first):
                return super().matmul_backward(g, packed, fmt, width, dtype)
            torch.mm(work, panel.to(work.dtype), out=target)
            del panel
        return out.to(g.dtype)

    def scaled_product(self, a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        if dtype == a.dtype:
            out = a.new_empty(len(a), b.shape[1])
            return torch.addmm(out, a, b, beta=0, alpha=scale, out=out)
        if dtype == torch.float32 and self.checks.passes("fp32 product", self._check_product, a.dtype):
            return _fp32_product(a, b, scale)
        return super().scaled_product(a, b, scale, dtype)

    def _coded(self, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype) -> Coded | None:
        """The matrix, if the fast kernels can decode it to `dtype`."""
        coding = coding_of(fmt, width) if dtype in self.fast_dtypes else None
        return None if coding is None else Coded(aligned(packed), fmt, width, coding)

    def _decode_and_copy(self, packed: Tensor, fmt: Format, width: int, out: Tensor, copies: Copies) -> None:
        target = aligned(out)
        if not self._decode_columns(packed, fmt, width, target, 0, copies):
            copy_all(copies)
            super().decode(packed, fmt, width, out)
        elif target is not out:
            out.copy_(target)

    def _decode_columns(
        self, packed: Tensor, fmt: Format, width: int, out: Tensor, skipped: int, copies: Copies = ()
    ) -> bool:
        """Fills `out` with the columns after the first `skipped`. Returns False if no kernel can."""
        matrix = self._coded(packed, fmt, width, out.dtype)
        if matrix is not None and self.jobs.run(DecodeJob(matrix, out, skipped, copies)):
            return True
        cast = [tensor.dtype for tensor in copies[0]] if copies else []
        case = as_checked(fmt, width), width, out.dtype, *cast
        if fmt.is_dense or not self.checks.passes("decode", self._check_decode, *case):
            return False
        triton_launch.decode(aligned(packed), fmt, width, out, skipped, copies).run(self._device)
        return True

    def _few_rows(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype
    ) -> Tensor | None:
        """The product by a kernel that decodes in registers, or None if decoding first is the better way."""
        out = self._fast_product(x, packed, fmt, width, dtype, Terms())
        if out is not None or fmt.is_dense or len(x) > triton_launch.FUSED_ROWS:
            return out
        case = as_checked(fmt, width), width, x.dtype, len(x) == 1
        if self.checks.passes("matmul", self._check_matmul, *case):
            return self._fused_matmul(aligned(x), aligned(packed), fmt, width)
        return None

    def _fast_product(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, terms: Terms
    ) -> Tensor | None:
        m, gpu = x.shape[0], self.checks.gpu
        # Tensor cores get weights in the dtype of `x`, so those must not need rounding to another first.
        has_tensor_cores = gpu.has_bf16 and dtype in (x.dtype, torch.float32)
        if m > (GPU_FEW_ROWS if has_tensor_cores else 1):
            return None
        matrix = self._coded(packed, fmt, width, x.dtype)
        if matrix is None:
            return None
        job = OneRowJob(matrix, aligned(x), terms) if m == 1 else RowsJob(matrix, aligned(x), gpu)
        if not self.jobs.run(job):
            return None
        return job.out if m == 1 else self._finish(job.out, terms, x, matrix.rows)

    def _terms(self, x: Tensor, lora: LoRAFactors, bias: Tensor | None) -> Terms | None:
        job = DownJob(aligned(x), aligned(lora.a))
        if not self.jobs.run(job):
            return None
        return Terms(job.out, aligned(lora.b), None if bias is None else bias.contiguous(), float(lora.scale))

    def _finish(self, parts: Tensor | None, terms: Terms, x: Tensor, rows: int) -> Tensor | None:
        job = FinishJob(parts, terms, x.new_empty(x.shape[0], rows))
        return job.out if self.jobs.run(job) else None

    def _encode(self, rows: Tensor, fmt: Format, out: Tensor, non_finite: Tensor) -> None:
        for launch in triton_launch.encode(rows, fmt, out, non_finite):
            launch.run(self._device)

    def _fused_matmul(self, x: Tensor, packed: Tensor, fmt: Format, width: int) -> Tensor:
        out = x.new_empty(x.shape[0], packed.shape[0])
        triton_launch.matmul(x, packed, fmt, width, out).run(self._device)
        return out

    def _check_encode(self, fmt: Format, width: int, dtype: torch.dtype) -> bool:
        weights = sample(_CHECK_ROWS, width, dtype=dtype)
        expected = reference.encode(weights, fmt)
        out = torch.zeros_like(expected, device=self._device)
        non_finite = out.new_zeros(1, dtype=torch.int32)
        self._encode(weights.to(self._device), fmt, out, non_finite)
        return not non_finite.item() and torch.equal(out.cpu(), expected)

    def _check_decode(self, fmt: Format, width: int, dtype: torch.dtype, *cast: torch.dtype) -> bool:
        """`cast` holds the two dtypes of the copies that go with the launch, if there are any."""
        packed = sample_rows(_CHECK_ROWS, fmt, width)
        expected = reference.decode(packed, fmt, width, dtype)
        sources = [sample(count, dtype=cast[0]).to(self._device) for count in ((5, 2500) if cast else ())]
        copies = [(source, torch.zeros_like(source, dtype=cast[1])) for source in sources]
        for first in (0, triton_launch.TILE_COLUMNS)[: 1 + (width > triton_launch.TILE_COLUMNS)]:
            out = torch.zeros(_CHECK_ROWS, width - first, dtype=dtype, device=self._device)
            triton_launch.decode(packed.to(self._device), fmt, width, out, first, copies).run(self._device)
            if not torch.equal(out.cpu(), expected[:, first:]):
                return False
        return all(torch.equal(source.to(target.dtype), target) for source, target in copies)

    def _check_matmul(self, fmt: Format, width: int, dtype: torch.dtype, is_one_row: bool) -> bool:
        packed = sample_rows(_CHECK_ROWS, fmt, width)
        x = sample(1 if is_one_row else 3, width, dtype=dtype)
        out = self._fused_matmul(x.to(self._device), packed.to(self._device), fmt, width)
        return is_near(
            out, x.double() @ reference.decode(packed, fmt, width, torch.float32).double().T, dtype
        )

    def _check_product(self, dtype: torch.dtype) -> bool:
        a, b = sample(40, 16, dtype=dtype), sample(40, 24, dtype=dtype)
        out = _fp32_product(a.to(self._device).T, b.to(self._device), 0.5)
        return is_near(out, 0.5 * a.double().T @ b.double(), dtype)


def _fp32_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    out = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    return torch.addmm(out, a, b, out_dtype=torch.float32, beta=0, alpha=scale, out=out)
