"""Chooses the backend for a device."""

from functools import cache

import torch

from optlinear.kernels.backend import Backend


@cache
def backend_for(device: torch.device) -> Backend:
    return Backend()


def describe(device: torch.device | str) -> str:
    """The kernels that serve `device`: "C++ avx2", "Triton" or "torch reference", for example."""
    return backend_for(torch.device(device)).name
