"""A GPU kernel must agree with an independent answer on its device before it is used."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


class SelfChecks:
    """The verdicts for one device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_failed = device, False
        self._verdicts: dict[tuple[object, ...], bool] = {}

    def passes(self, kernel: str, check: Callable[..., bool], *case: object) -> bool:
        """`check(*case)`, run once. The case must hold all that Triton compiles a variant for."""
        key = (kernel, *case)
        if key not in self._verdicts:
            try:
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                    problem = "" if check(*case) else "its result differs from the reference"
            except torch.OutOfMemoryError:
                raise
            # Triton's compiler, its driver and the host's C compiler each raise their own errors.
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            self._verdicts[key] = not problem
            if problem:
                self.has_failed = True
                warnings.warn(
                    f"The GPU {kernel} kernel failed its self-check on {self.device} ({problem}), for "
                    f"{case}. Using the torch reference, which is slow. Check that triton is the version "
                    "that torch requires, and that a C compiler is installed.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self._verdicts[key]


def sample(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    # A generator of its own: a check must not move the caller's random state.
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")


def is_near(result: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than a rounding or two to `dtype`."""
    error = result.cpu().double() - expected.double()
    return bool(error.norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.double().norm())


def shortened(length: int) -> int:
    """A small length that gets the same variant: Triton only tells 1 and multiples of 16 from the rest."""
    return min(length, 256 + length % 16)
