"""The Triton backend."""

import torch
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.kernels import triton_launch
from optlinear.kernels.backend import GPU_PANEL_WEIGHTS, Backend, Copies, dense_view
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.self_checks import SelfChecks, as_checked, is_near, sample, sample_rows

# A check's matrix has a real layer's width. Its rows span several tiles and end within one.
_CHECK_ROWS = 11


class TritonBackend(Backend):
    """Triton kernels for one device. Dense formats, and matmuls of many rows, are left to torch."""

    checks: SelfChecks
    panel_weights = GPU_PANEL_WEIGHTS

    def __init__(self, device: torch.device) -> None:
        self._device, self.checks = device, SelfChecks(device)

    @property
    def name(self) -> str:  # type: ignore[override]
        failed = ", with the torch reference where a self-check failed"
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
            self._encode(rows, fmt, out, non_finite)
        elif not super().encode(rows, fmt, out):
            non_finite.fill_(1)

    def decode(self, packed: Tensor, fmt: Format, width: int, out: Tensor) -> None:
        if self._decodes(fmt, width, out.dtype):
            triton_launch.decode(packed, fmt, width, out).run(self._device)
        else:
            super().decode(packed, fmt, width, out)

    def matmul(
        self,
        x: Tensor,
        packed: Tensor,
        fmt: Format,
        width: int,
        dtype: torch.dtype,
        into: Tensor | None = None,
    ) -> Tensor:
        is_few = not fmt.is_dense and len(x) <= triton_launch.FUSED_ROWS
        case = as_checked(fmt, width), width, x.dtype, len(x) == 1
        if is_few and self.checks.passes("matmul", self._check_matmul, *case):
            return self._fused_matmul(x, packed, fmt, width)
        return super().matmul(x, packed, fmt, width, dtype)

    def matmul_and_copy(
        self, x: Tensor, packed: Tensor, fmt: Format, width: int, dtype: torch.dtype, copies: Copies
    ) -> Tensor:
        if len(x) <= triton_launch.FUSED_ROWS:
            return super().matmul_and_copy(x, packed, fmt, width, dtype, copies)
        return self._by_panels(x, packed, fmt, width, dtype, copies)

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
        if not self._decodes(fmt, width, dtype):
            return super().matmul_backward(g, packed, fmt, width, dtype)
        work = g.to(compute_dtype(g.device, g.dtype))
        out, step = work.new_empty(len(g), width), self._panel_length(len(packed), triton_launch.TILE_COLUMNS)
        for first in range(0, width, step):
            target = out[:, first : first + step]
            panel = packed.new_empty(len(packed), target.shape[1], dtype=dtype)
            triton_launch.decode(packed, fmt, width, panel, first).run(self._device)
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

    def _decode_and_copy(self, packed: Tensor, fmt: Format, width: int, out: Tensor, copies: Copies) -> None:
        if copies and self._decodes(fmt, width, out.dtype, *(tensor.dtype for tensor in copies[0])):
            triton_launch.decode(packed, fmt, width, out, 0, copies).run(self._device)
        else:
            super()._decode_and_copy(packed, fmt, width, out, copies)

    def _decodes(self, fmt: Format, width: int, dtype: torch.dtype, *cast: torch.dtype) -> bool:
        case = as_checked(fmt, width), width, dtype, *cast
        return not fmt.is_dense and self.checks.passes("decode", self._check_decode, *case)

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
