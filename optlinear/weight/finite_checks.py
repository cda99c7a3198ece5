"""Finding NaN and infinite weights on a GPU, without waiting for each one."""

from typing import NamedTuple

import torch
from torch import Tensor

from optlinear.errors import NonFiniteError


def non_finite_error(name: str, dtype: torch.dtype) -> NonFiniteError:
    return NonFiniteError(f"{name} holds NaN or infinite values as {dtype}.")


class _Flag(NamedTuple):
    name: str
    dtype: torch.dtype
    value: Tensor


class _Batch:
    """One GPU's flags on their way to the host."""

    def __init__(self, flags: list[_Flag]) -> None:
        values = torch.cat([flag.value for flag in flags])
        self._flags = flags
        self._values = torch.empty(len(flags), dtype=torch.int32, device="cpu", pin_memory=True)
        self._values.copy_(values, non_blocking=True)
        self._arrival = torch.accelerator.current_stream(values.device).record_event()

    def check(self) -> None:
        self._arrival.synchronize()
        for flag, is_set in zip(self._flags, self._values.tolist(), strict=True):
            if is_set:
                raise non_finite_error(flag.name, flag.dtype)


class FiniteChecks:
    """A flag for each tensor, which its GPU sets if a value is not finite. They are read in batches."""

    def __init__(self) -> None:
        self._unsent: dict[torch.device, list[_Flag]] = {}
        self._sent: list[_Batch] = []

    def flag(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new flag for the tensor of that name, as `kernels.encode` takes it."""
        value = torch.zeros(1, dtype=torch.int32, device=device)
        self._unsent.setdefault(device, []).append(_Flag(name, dtype, value))
        return value

    def add(self, name: str, tensor: Tensor) -> None:
        """Check a dense tensor with the next batch."""
        if tensor.is_floating_point() and tensor.numel():
            is_finite = torch.stack(tensor.aminmax()).isfinite().all()
            self.flag(name, tensor.dtype, tensor.device).masked_fill_(~is_finite, 1)

    def end_batch(self) -> None:
        """Send the new flags to the host, and raise `NonFiniteError` for one of the batch before.

        The GPU still has this batch's work to do, so it does not go idle while the host waits.
        """
        earlier = self._sent
        self._sent = [_Batch(flags) for flags in self._unsent.values()]
        self._unsent = {}
        for batch in earlier:
            batch.check()

    def check_all(self) -> None:
        """Raise `NonFiniteError` for any flag so far."""
        self.end_batch()
        self.end_batch()
