"""Addressing a tile of a matrix whose rows may lie apart.

Triton would compile a variant for each address or integer that is a multiple of 16. The parts' kernels exempt
them all, and take one flag in their place: `ALIGNED` says that every row starts at a multiple of 16 bytes.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import load_floats


@triton.jit
def tile_at(
    first: tl.tensor, row: tl.tensor, stride: tl.tensor, column: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers to `[row, column]`. With `ALIGNED` the columns are neighbours, from a multiple of 8."""
    pointers = first + (row.to(tl.int64) * stride + column)
    if ALIGNED:
        pointers = tl.multiple_of(pointers, (1, 16))
    return pointers


@triton.jit
def load_row(first: tl.tensor, column: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The columns `[1, n]` of a vector, in fp32."""
    return load_floats(tile_at(first, tl.zeros((1, 1), tl.int32), 0, column, ALIGNED), mask)


@triton.jit
def indices(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)
