"""One dispatch point over the C++ CPU kernels, the Triton GPU kernels and the torch reference."""

from optlinear.kernels.dispatch import describe
from optlinear.kernels.hardware import compute_dtype
from optlinear.kernels.ops import decode, encode, matmul, matmul_and_cast, matmul_backward, scaled_product

__all__ = [
    "compute_dtype",
    "decode",
    "describe",
    "encode",
    "matmul",
    "matmul_and_cast",
    "matmul_backward",
    "scaled_product",
]
