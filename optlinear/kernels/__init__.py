"""One dispatch point over the C++ CPU kernels, the Triton GPU kernels and the torch reference."""

from optlinear.kernels.backend import LoRAFactors
from optlinear.kernels.dispatch import describe
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.ops import (
    adapted_matmul,
    add_lora,
    cpp_backend,
    decode,
    encode,
    fusing_backend,
    has_few_rows,
    matmul,
    matmul_and_cast,
    matmul_backward,
    scaled_product,
)

__all__ = [
    "LoRAFactors",
    "adapted_matmul",
    "add_lora",
    "compute_dtype",
    "cpp_backend",
    "decode",
    "describe",
    "encode",
    "fusing_backend",
    "has_few_rows",
    "matmul",
    "matmul_and_cast",
    "matmul_backward",
    "scaled_product",
]
