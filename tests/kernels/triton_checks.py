"""The Triton kernels in Triton's interpreter.

test_triton.py runs this in a process of its own, since Triton reads TRITON_INTERPRET on import.
"""

import sys
import warnings
from unittest import mock

import torch
from triton.runtime import interpreter

from optlinear.formats import FLOAT_DTYPES, Format, get_format
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.parts.gpu import GpuParts
from tests.kernels import cases, fast_cases, triton_part_cases
from tests.kernels.interpreting import patch_once_for_each_launch

ODD_GROUPS = [
    Format("nf4", 45, torch.float32),
    Format("fp6", 7, torch.float32),
    Format("fp12", 4096, torch.bfloat16),
]


def unchecked_backend() -> TritonBackend:
    """Without the self-checks, which are slow to interpret and could hide a fault."""
    backend = TritonBackend(torch.device("cpu"))
    backend.checks.passes = lambda *case, **options: True
    return backend


def plain() -> None:
    backend = unchecked_backend()
    backend.fast_dtypes = ()
    for index, fmt in enumerate(cases.QUANTIZED + ODD_GROUPS):
        print(fmt.spec, flush=True)
        dtype, x_dtype = FLOAT_DTYPES[index % 3], FLOAT_DTYPES[index // 3 % 3]
        cases.check_round_trip(backend, cases.awkward(77, dtype), fmt)
        cases.check_round_trip(backend, cases.gaussian(1, 530, x_dtype), fmt)
        cases.check_every_code(backend, fmt)
        cases.check_matmuls(backend, fmt, (1, 5, 530), dtype, x_dtype)
        cases.check_matmuls(backend, fmt, (3, 5, 141), dtype, x_dtype)
    for index, fmt in enumerate(cases.SHIPPED):
        print(fmt.spec, flush=True)
        cases.check_every_code(backend, fmt)
        cases.check_matmuls(backend, fmt, (1 + index % 2, 5, 270), FLOAT_DTYPES[index % 3], torch.float32)
    for index, fmt in enumerate(cases.BLOCKS):
        print(fmt.spec, flush=True)
        width = 512 if fmt.group_size == 256 else 288
        cases.check_decode(backend, cases.some_rows(3, fmt, width), fmt, width, FLOAT_DTYPES[index % 3])
    for fmt in cases.BLOCKS[::5]:
        cases.check_matmuls(backend, fmt, (2, 5, 512), torch.bfloat16, torch.float32)
    for fmt in (get_format("mxfp4"), get_format("nvfp4"), cases.SHIPPED[0]):
        cases.check_every_small_scale(backend, fmt)
    for fmt in (ODD_GROUPS[0], cases.SHIPPED[0]):
        cases.check_nan_weights(backend, fmt)
    backend.panel_weights = 1
    cases.check_matmuls(backend, ODD_GROUPS[0], (9, 20, 530), torch.bfloat16, torch.bfloat16)
    for fmt, dtype in zip(map(get_format, ("nf4", "nvfp4", "fp8")), FLOAT_DTYPES, strict=True):
        cases.check_non_finite(backend, fmt, dtype)

    # Working kernels pass their self-checks, and the checks leave the random state alone.
    warnings.filterwarnings("error", message=".*self-check")
    guarded, state = TritonBackend(torch.device("cpu")), torch.get_rng_state()
    cases.check_round_trip(guarded, cases.gaussian(2, 40), cases.QUANTIZED[-1])
    cases.check_matmuls(guarded, cases.QUANTIZED[-1], (2, 3, 40), torch.bfloat16, torch.bfloat16)
    cases.check_matmuls(guarded, cases.SHIPPED[2], (2, 3, 40), torch.bfloat16, torch.bfloat16)
    assert guarded.name == "Triton"
    assert torch.equal(torch.get_rng_state(), state)


def fast() -> None:
    backend = unchecked_backend()
    for index, fmt in enumerate(fast_cases.FORMATS):
        print(fmt.spec, flush=True)
        dtype = fast_cases.DTYPES[index % 2]
        fast_cases.check_decode(backend, fmt, dtype, 96, 3)
        fast_cases.check_products(backend, fmt, dtype, 96, 2)
    # The kernels for tensor cores decode as `decode` does, so they need not meet every format.
    for name, dtype in zip(("nf4", "int8"), fast_cases.DTYPES, strict=True):
        fast_cases.check_products(backend, get_format(name), dtype, 288, 3, counts=[5])
        fast_cases.check_experts(backend, get_format(name), dtype, 96, 3)
    fast_cases.check_other_tiles(backend, get_format("int8"), torch.bfloat16, 160, 2)
    # In this process, since starting another would take longer than they do.
    parts()


def parts() -> None:
    torch.manual_seed(0)
    backend = unchecked_backend()
    # Only CUDA multiplies 16-bit matrices into fp32.
    backend.checks.passes = lambda kernel, *case, **options: kernel != "fp32 product"
    gpu_parts = GpuParts(backend)
    triton_part_cases.check_elementwise(gpu_parts)
    # The stack leaves a dtype that its device emulates to the reference.
    with mock.patch("optlinear.kernels.parts.gpu_stack.compute_dtype", lambda device, dtype: dtype):
        for case in triton_part_cases.KERNEL_STACKS:
            triton_part_cases.check_stack(gpu_parts, case, every_way=False)


if __name__ == "__main__":
    patch_once_for_each_launch(interpreter)
    {"plain": plain, "fast": fast, "parts": parts}[sys.argv[1]]()
