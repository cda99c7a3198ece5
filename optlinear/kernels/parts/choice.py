"""Which form of the parts serves a device."""

import torch

from optlinear.formats.once import one_for_all
from optlinear.kernels.cpu import CpuBackend
from optlinear.kernels.dispatch import backend_for
from optlinear.kernels.parts.cpu import CpuParts
from optlinear.kernels.parts.reference import Parts


@one_for_all
def parts_for(device: torch.device) -> Parts:
    backend = backend_for(device)
    if isinstance(backend, CpuBackend):
        return CpuParts(backend)
    if backend.checks is not None:
        from optlinear.kernels.parts.gpu import GpuParts

        return GpuParts(backend)
    return Parts()


def has_kernels(device: torch.device) -> bool:
    """The reference is slower than a model's own code, so only the other forms stand in for that."""
    return type(parts_for(device)) is not Parts
