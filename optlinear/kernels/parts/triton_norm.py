"""The norm and its gradient in Triton. A row that is wider than a tile is read again for each sum."""

import triton
import triton.language as tl

from optlinear.kernels.parts.triton_tiles import indices, load_row, tile_at
from optlinear.kernels.triton_decode import load_floats, store_floats


@triton.jit
def load_centered(
    x: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    mean: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`x - mean`, and zero beyond the width."""
    values = load_floats(tile_at(x, row, stride, column, ALIGNED), column < WIDTH)
    return tl.where(column < WIDTH, values - mean, 0.0)


@triton.jit
def mean_and_factor(
    x: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    EPSILON: tl.constexpr,
    CENTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`(x - mean) * factor` has unit size."""
    mean = tl.zeros(row.shape, tl.float32)
    if CENTERS:
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            mean += tl.sum(load_centered(x, row, stride, column, 0.0, WIDTH, ALIGNED), 1, keep_dims=True)
        mean /= WIDTH
    squares = tl.zeros(row.shape, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        centered = load_centered(x, row, stride, column, mean, WIDTH, ALIGNED)
        squares += tl.sum(centered * centered, 1, keep_dims=True)
    return mean, tl.rsqrt(squares / WIDTH + EPSILON)


@triton.jit
def weighted(
    values: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if weight is not None:
        values *= load_row(weight, column, column < WIDTH, ALIGNED) + OFFSET
    return values


@triton.jit(do_not_specialize=["stride", "m"], do_not_specialize_on_alignment=["x", "weight", "bias"])
def norm_kernel(
    x: tl.tensor,
    stride: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.int64,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    CENTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wanted = indices(tl.program_id(0), ROWS)[:, None]
    row = tl.minimum(wanted, m - 1)
    mean, factor = mean_and_factor(x, row, stride, EPSILON, CENTERS, WIDTH, ALIGNED, COLUMNS)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        unit = load_centered(x, row, stride, column, mean, WIDTH, ALIGNED) * factor
        y = weighted(unit, weight, column, OFFSET, WIDTH, ALIGNED)
        if bias is not None:
            y += load_row(bias, column, column < WIDTH, ALIGNED)
        store_floats(out + row * WIDTH + column, y, (wanted < m) & (column < WIDTH))


@triton.jit(
    do_not_specialize=["stride", "grad_stride", "m"], do_not_specialize_on_alignment=["x", "weight", "grad"]
)
def norm_backward_kernel(
    x: tl.tensor,
    stride: tl.int64,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.int64,
    out: tl.tensor,
    m: tl.int64,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    CENTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wanted = indices(tl.program_id(0), ROWS)[:, None]
    row = tl.minimum(wanted, m - 1)
    mean, factor = mean_and_factor(x, row, stride, EPSILON, CENTERS, WIDTH, ALIGNED, COLUMNS)
    # The norm takes away what the gradient has along its output, and with `CENTERS` along a constant.
    along_unit, along_ones = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        unit = load_centered(x, row, stride, column, mean, WIDTH, ALIGNED) * factor
        given = load_floats(tile_at(grad, row, grad_stride, column, ALIGNED), column < WIDTH)
        given = weighted(given, weight, column, OFFSET, WIDTH, ALIGNED)
        along_unit += tl.sum(given * unit, 1, keep_dims=True) / WIDTH
        if CENTERS:
            along_ones += tl.sum(given, 1, keep_dims=True) / WIDTH
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        unit = load_centered(x, row, stride, column, mean, WIDTH, ALIGNED) * factor
        given = load_floats(tile_at(grad, row, grad_stride, column, ALIGNED), column < WIDTH)
        across = weighted(given, weight, column, OFFSET, WIDTH, ALIGNED) - unit * along_unit - along_ones
        store_floats(out + row * WIDTH + column, across * factor, (wanted < m) & (column < WIDTH))
