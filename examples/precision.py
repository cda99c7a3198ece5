"""The device and the 16-bit type in which the examples train."""

from typing import NamedTuple

import torch

from optlinear.kernels import compute_dtype


class Precision(NamedTuple):
    """All but `dtype` are `TrainingArguments`' fields."""

    dtype: torch.dtype
    use_cpu: bool
    bf16: bool
    fp16: bool


def best_precision() -> Precision:
    """bf16 where the hardware has it. Otherwise fp16 on a GPU, and fp32 on a CPU."""
    device = torch.accelerator.current_accelerator(check_available=True)
    # optlinear has kernels for a Mac's CPU, and none for its GPU.
    use_cpu = device is None or device.type == "mps"
    dtype = compute_dtype(torch.device("cpu") if use_cpu else device, torch.bfloat16)
    dtype = torch.float16 if dtype == torch.float32 and not use_cpu else dtype
    return Precision(dtype, use_cpu, dtype == torch.bfloat16, dtype == torch.float16)
