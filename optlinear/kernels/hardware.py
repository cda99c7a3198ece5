"""Which dtypes a device multiplies in hardware."""

from functools import cache

import torch


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which matmuls of `dtype` weights run fastest: fp32 where `dtype` would be emulated."""
    return _compute_dtype(device, dtype)


# What torch.compiler.assume_constant_result sets. Calling that would import Dynamo, and Triton with it.
compute_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _compute_dtype(device: torch.device | str, dtype: torch.dtype) -> torch.dtype:
    device = torch.device(device)
    if device.type == "cpu" and dtype in (torch.bfloat16, torch.float16):
        return dtype if _cpu_multiplies(dtype) else torch.float32
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.is_available():
        with torch.cuda.device(device):
            return dtype if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return dtype


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    # torch reaches these instructions only through oneDNN, and oneDNN alone also says yes to emulation.
    if not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        in_hardware = features.get("avx512_bf16") or features.get("bf16")
        return bool(in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(features.get("amx_fp16") and torch.ops.mkldnn._is_mkldnn_fp16_supported())
