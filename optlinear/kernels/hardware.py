"""What a device can do: which dtypes it multiplies in hardware, and a GPU's generation and size."""

from functools import cache
from typing import NamedTuple

import torch

from optlinear.interop.torch_versions import cpu_features


class Gpu(NamedTuple):
    """What block sizes depend on. `capability` is 75 for a T4, 89 for an RTX 4090 and 90 for an H100."""

    capability: int = 90
    multiprocessors: int = 132

    @property
    def has_bf16(self) -> bool:
        """Triton uses tensor cores on just these GPUs, too."""
        return self.capability >= 80


@cache
def gpu_of(device: torch.device) -> Gpu:
    """On any other device, Triton's interpreter stands for an H100."""
    if device.type != "cuda":
        return Gpu()
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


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
    features = cpu_features()
    if dtype == torch.bfloat16:
        in_hardware = "avx512_bf16" in features or "bf16" in features
        return bool(in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool("amx_fp16" in features and torch.ops.mkldnn._is_mkldnn_fp16_supported())
