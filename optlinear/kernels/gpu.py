"""The Triton backend. Each kernel must agree with the reference on its device before it is used."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.kernels import triton_launch
from optlinear.kernels.backend import Backend

# A check's matrix spans several tiles and ends within one, in both directions.
_CHECK_ROWS, _CHECK_WIDTH = 11, 1071


class TritonBackend(Backend):
    """Triton kernels for one device. Dense formats, and matmuls of many rows, are left to torch."""

    # Large enough that most layers are one panel, and one launch.
    panel_weights = 1 << 26

    def __init__(self, device: torch.device) -> None:
        self.name = "Triton"
        self._device = device
        self._verdicts: dict[tuple[str, str, torch.dtype], bool] = {}

    def encode(self, rows: Tensor, fmt: Format, out: Tensor) -> bool:
        if self._trusts("encode", fmt, rows.dtype, self._check_encode):
            return self._encode(rows, fmt, out)
        return super().encode(rows, fmt, out)

    def decode(self, packed: Tensor, fmt: Format, width: int, out: Tensor) -> None:
        if self._trusts("decode", fmt, out.dtype, self._check_decode):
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
        if x.shape[0] <= triton_launch.FUSED_ROWS and self._trusts(
            "matmul", fmt, x.dtype, self._check_matmul
        ):
            return self._fused_matmul(x, packed, fmt, width)
        return super().matmul(x, packed, fmt, width, dtype)

    def _encode(self, rows: Tensor, fmt: Format, out: Tensor) -> bool:
        non_finite = out.new_zeros(1, dtype=torch.int32)
        for launch in triton_launch.encode(rows, fmt, out, non_finite):
            launch.run(self._device)
        return not non_finite.item()

    def _fused_matmul(self, x: Tensor, packed: Tensor, fmt: Format, width: int) -> Tensor:
        out = x.new_empty(x.shape[0], packed.shape[0])
        triton_launch.matmul(x, packed, fmt, width, out).run(self._device)
        return out

    def _trusts(
        self, kernel: str, fmt: Format, dtype: torch.dtype, check: Callable[[Format, torch.dtype], bool]
    ) -> bool:
        if fmt.is_dense:
            return False
        key = (kernel, fmt.spec, dtype)
        if key not in self._verdicts:
            try:
                problem = "" if check(fmt, dtype) else "its result differs from the reference"
            except torch.OutOfMemoryError:
                raise
            except (
                Exception
            ) as error:  # Triton's compiler, its driver and the host's cc each raise their own.
                problem = f"{type(error).__name__}: {error}"
            self._verdicts[key] = not problem
            if problem:
                self.name = "Triton, with the torch reference where a self-check failed"
                warnings.warn(
                    f"The Triton {kernel} kernel for {fmt.spec} and {dtype} failed its self-check on "
                    f"{self._device} ({problem}). Using the torch reference, which is slow. Check that "
                    "triton is the version that torch requires, and that a C compiler is installed.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self._verdicts[key]

    def _check_encode(self, fmt: Format, dtype: torch.dtype) -> bool:
        weights = _sample(_CHECK_ROWS, dtype)
        expected = reference.encode(weights, fmt)
        out = torch.zeros_like(expected, device=self._device)
        return self._encode(weights.to(self._device), fmt, out) and torch.equal(out.cpu(), expected)

    def _check_decode(self, fmt: Format, dtype: torch.dtype) -> bool:
        packed = reference.encode(_sample(_CHECK_ROWS, dtype), fmt)
        expected = reference.decode(packed, fmt, _CHECK_WIDTH, dtype)
        out = torch.zeros_like(expected, device=self._device)
        triton_launch.decode(packed.to(self._device), fmt, _CHECK_WIDTH, out).run(self._device)
        return torch.equal(out.cpu(), expected)

    def _check_matmul(self, fmt: Format, dtype: torch.dtype) -> bool:
        packed = reference.encode(_sample(_CHECK_ROWS, dtype), fmt)
        weights = reference.decode(packed, fmt, _CHECK_WIDTH, torch.float32).double()
        for x in (_sample(1, dtype), _sample(3, dtype)):
            expected = x.double() @ weights.T
            out = self._fused_matmul(x.to(self._device), packed.to(self._device), fmt, _CHECK_WIDTH)
            if not (out.cpu() - expected).norm() <= max(torch.finfo(dtype).eps, 1e-5) * expected.norm():
                return False
        return True


def _sample(rows: int, dtype: torch.dtype) -> Tensor:
    # A generator of its own: a check must not move the caller's random state.
    generator = torch.Generator("cpu").manual_seed(rows)
    return torch.randn(rows, _CHECK_WIDTH, generator=generator, dtype=dtype, device="cpu")
