"""The device and the 16-bit type in which the examples train."""

from typing import NamedTuple

import torch

from optlinear.kernels import compute_dtype, describe


class Precision(NamedTuple):
    """All but `dtype` are `TrainingArguments`' fields."""

    dtype: torch.dtype
    use_cpu: bool
    bf16: bool
    fp16: bool


def best_precision() -> Precision:
    """bf16 wherever that is the faster. Otherwise fp16 on a GPU, and fp32 on a CPU."""
    device = torch.accelerator.current_accelerator(check_available=True)
    # optlinear has kernels for a Mac's CPU, and none for its GPU.
    use_cpu = device is None or device.type == "mps"
    device = torch.device("cpu") if use_cpu else device
    if compute_dtype(device, torch.bfloat16) == torch.bfloat16:
        return Precision(torch.bfloat16, use_cpu, bf16=True, fp16=False)
    if not use_cpu:
        return Precision(torch.float16, use_cpu, bf16=False, fp16=True)
    # On x86 optlinear multiplies bf16 weights as integers, which is faster than fp32. Autocast would be slow.
    dtype = torch.bfloat16 if describe(device).startswith("C++ avx") else torch.float32
    return Precision(dtype, use_cpu, bf16=False, fp16=False)
