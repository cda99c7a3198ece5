"""A GPU kernel must agree with an independent answer on its device before it is used."""

import threading
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.formats import ColumnOrders, Fields, Format, blocks, reference
from optlinear.formats.format import E4M3
from optlinear.kernels.hardware import Gpu, gpu_of


class SelfChecks:
    """The verdicts for one device.

    Attributes:
        first_use: Held while a kernel is first compiled, checked or tuned. Threads that did so together
            would each compile it, and Triton would drop all but one of those while they run.
    """

    def __init__(self, device: torch.device, gpu: Gpu | None = None) -> None:
        self.device, self.gpu, self.has_failed = device, gpu or gpu_of(device), False
        self.first_use = threading.RLock()
        self._verdicts: dict[tuple[object, ...], bool] = {}

    def passes(
        self, kernel: str, check: Callable[..., bool], *case: object, instead: str = "the torch reference"
    ) -> bool:
        """Whether `check(*case)` passes.

        It runs once for each case, which must identify the compiled variant.

        Args:
            instead: What the caller uses if it fails, for the warning.
        """
        key = (kernel, *case)
        if key in self._verdicts:
            return self._verdicts[key]
        refuse_capture(self.device, kernel)
        with self.first_use:
            if key in self._verdicts:
                return self._verdicts[key]
            problem = self._problem(check, case)
            self.has_failed |= bool(problem)
            self._verdicts[key] = not problem
        if problem:
            warnings.warn(
                f"The GPU {kernel} kernel failed its self-check on {self.device} ({problem}), for "
                f"{case}. Using {instead}, which is slow. Check that triton is the version "
                "that torch requires, and that a C compiler is installed.",
                RuntimeWarning,
                stacklevel=2,
            )
        return not problem

    def _problem(self, check: Callable[..., bool], case: tuple[object, ...]) -> str:
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return "" if check(*case) else "its result differs from the reference"
        except torch.OutOfMemoryError:
            raise
        # Triton's compiler, its driver and the host's C compiler each raise their own errors.
        except Exception as error:
            return f"{type(error).__name__}: {error}"


def refuse_capture(device: torch.device, kernel: str) -> None:
    """Checking or tuning a kernel waits for the GPU, which would break the capture of a CUDA graph."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise StateError(
            f"The GPU {kernel} kernel is being used for the first time inside a CUDA graph's capture, where "
            "it cannot be checked. Run the same step once before capturing it."
        )


def sample(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    # A generator of its own: a check must not move the caller's random state.
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")


def sample_like(like: Tensor, *shape: int) -> Tensor:
    return sample(*shape, dtype=like.dtype).to(like.device)


def sample_rows(rows: int, fmt: Format, width: int) -> Tensor:
    """Packed rows that use all that `fmt` has, even if nothing can be encoded in it."""
    if fmt.is_blocks:
        return blocks.random_rows(fmt.name, rows, width)
    plain = Format(fmt.name, fmt.group_size, torch.float32)
    fields = Fields.of(reference.encode(sample(rows, width), plain), plain, width)
    scales, index = fields.scales, torch.arange(rows, dtype=torch.int32, device="cpu")[:, None]
    more = {}
    if fmt.scale_dtype == E4M3:
        more["factors"] = sample(rows, 2).abs() + 0.5
        scales = scales / scales.abs().max().clamp(min=1e-9) * 3
    if fmt.zero_point:
        more["zeros"] = (sample(*scales.shape).abs() * 99 % min(2**fmt.bits, 120)).to(torch.uint8)
    if fmt.orders:
        more["order"] = index % len(fmt.orders.table)
    return Fields(fields.stream, scales.to(fmt.scale_dtype), **more).joined()


def repeated_rows(rows: int, fmt: Format, width: int) -> Tensor:
    """A few `sample_rows` over and over. The reference would take seconds to encode them all."""
    return sample_rows(7, fmt, width)[torch.arange(rows, device="cpu") % 7]


def as_checked(fmt: Format, width: int) -> Format:
    """`fmt` with made-up column orders, so that the cached result does not keep the real ones in memory."""
    return fmt if fmt.orders is None else _with_sample_orders(fmt.spec, fmt.group_width(width), width)


@cache
def _with_sample_orders(spec: str, group_width: int, width: int) -> Format:
    groups = sample(2, width).argsort(dim=1) // group_width
    return Format.from_spec(spec, ColumnOrders(groups.to(torch.int16)))


def is_near(result: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than a rounding or two to `dtype`."""
    error = result.cpu().double() - expected.double()
    return bool(error.norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.double().norm())


def shortened(length: int) -> int:
    """A small length for which Triton compiles the same variant.

    It only treats 1 and multiples of 16 specially.
    """
    return min(length, 256 + length % 16)
