"""Chooses the backend for a device, once."""

import os
import warnings
from functools import cache

import torch

from optlinear.errors import ConfigError
from optlinear.formats.once import one_for_all
from optlinear.kernels import library
from optlinear.kernels.backend import Backend
from optlinear.kernels.cpu import CpuBackend

_VARIABLE = "OPTLINEAR_KERNEL"
_REBUILD = "Install a C++17 compiler (g++ or clang++), then reinstall optlinear without pip's cache."


def describe(device: torch.device | str) -> str:
    """The kernels that serve `device`: "C++ avx2", "Triton" or "torch reference", for example."""
    return backend_for(torch.device(device)).name


@one_for_all
def backend_for(device: torch.device) -> Backend:
    """The fastest backend for `device`, or the one that `OPTLINEAR_KERNEL` names.

    Raises:
        ConfigError: The variable names a path that is unknown, or that this machine cannot run.
    """
    forced = os.environ.get(_VARIABLE, "").strip().lower()
    choices = (*library.INSTRUCTION_SETS, "reference")
    if forced and forced not in choices:
        raise ConfigError(f"{_VARIABLE}={forced}, but it must be one of {', '.join(choices)}, or unset.")
    if forced == "reference" or device.type == "meta":
        return Backend()
    if device.type == "cpu":
        return _cpu_backend(forced)
    if device.type == "cuda":
        return _gpu_backend(
            torch.accelerator.current_device_index() if device.index is None else device.index
        )
    advice = " Its CPU kernels are faster: keep the model there, with use_cpu=True for Trainer."
    return _slow_backend(
        f"optlinear has no kernels for {device.type} devices.{advice * (device.type == 'mps')}"
    )


def _cpu_backend(forced: str) -> Backend:
    try:
        kernels = library.load()
    except OSError as error:
        problem = f"optlinear's C++ kernels are not usable ({error}). {_REBUILD}"
        if forced:
            raise ConfigError(f"{_VARIABLE}={forced}, but {problem}") from error
        return _slow_backend(problem)
    available = library.instruction_sets(kernels)
    if forced and forced not in available:
        raise ConfigError(
            f"{_VARIABLE}={forced}, but this CPU can run only {', '.join(available)} and reference. "
            "Choose one of those, or unset it."
        )
    return CpuBackend(kernels, forced or available[-1])


@one_for_all
def _gpu_backend(index: int) -> Backend:
    try:
        from optlinear.kernels.gpu import TritonBackend
    except ImportError as error:
        return _slow_backend(f"optlinear's GPU kernels need Triton ({error}). Run `pip install triton`.")
    return TritonBackend(torch.device("cuda", index))


@cache
def _slow_backend(problem: str) -> Backend:
    warnings.warn(f"{problem} Using the torch reference, which is slow.", RuntimeWarning, stacklevel=2)
    return Backend()
