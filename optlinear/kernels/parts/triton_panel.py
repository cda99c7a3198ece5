"""One Triton kernel for all that cuBLAS needs of a stack: its weights decoded, and its factors cast."""

import triton
import triton.language as tl

from optlinear.kernels.parts.triton_tiles import indices
from optlinear.kernels.triton_decode import copy_block, load_floats, store_floats
from optlinear.kernels.triton_runs import code_table, decode_runs

_SIZES = ["rows", "runs", "row_units", "second_row", "third_row", "width"]


@triton.jit
def cast_term(
    a: tl.tensor,
    b: tl.tensor,
    rank: tl.tensor,
    rows: tl.tensor,
    all_a: tl.tensor,
    all_b: tl.tensor,
    first_rank: tl.tensor,
    first_row: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    block: tl.tensor,
    A_VALUES: tl.constexpr,
    B_ROWS: tl.constexpr,
) -> None:
    """A block of `a` goes to its rows of `all_a`. One of `b` goes to its rows of `all_b`, between zeros."""
    width = width.to(tl.int64)
    copy_block(a, all_a + first_rank * width, block, rank * width, A_VALUES)
    row = indices(block, B_ROWS)[:, None]
    for first in range(0, ranks, 16):
        column = first + tl.arange(0, 16)[None, :]
        own = column - first_rank
        values = load_floats(b + row * rank + own, (row < rows) & (own >= 0) & (own < rank))
        store_floats(all_b + (first_row + row) * ranks + column, values, (row < rows) & (column < ranks))


@triton.jit(
    do_not_specialize=[*_SIZES, "rank_0", "rows_0", "rank_1", "rows_1", "rank_2", "rows_2"],
    do_not_specialize_on_alignment=["a_0", "b_0", "a_1", "b_1", "a_2", "b_2"],
)
def panel_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    row_units: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    second_row: tl.tensor,
    third_row: tl.tensor,
    out: tl.tensor,
    CODING: tl.constexpr,
    all_a: tl.tensor,
    all_b: tl.tensor,
    width: tl.tensor,
    a_0: tl.tensor,
    b_0: tl.tensor,
    rank_0: tl.tensor,
    rows_0: tl.tensor,
    a_1: tl.tensor,
    b_1: tl.tensor,
    rank_1: tl.tensor,
    rows_1: tl.tensor,
    a_2: tl.tensor,
    b_2: tl.tensor,
    rank_2: tl.tensor,
    rows_2: tl.tensor,
    A_VALUES: tl.constexpr,
    B_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Decodes `packed`, `second` and `third`, one under the other, into the `rows` rows of `out`.

    Further programs cast three terms' factors: the As one under the other, and the Bs along a diagonal.
    Either half is left out if its first argument is None.
    """
    program, across = tl.program_id(0), tl.cdiv(runs, RUNS)
    tiles = tl.cdiv(rows, ROWS) * across
    if program < tiles:
        if packed is not None:
            index = program // across * ROWS + tl.arange(0, ROWS)[:, None]
            start, row_bytes = program % across * RUNS, row_units * CODING.alignment
            existing = tl.minimum(index, rows - 1)
            matrix = tl.where(existing < second_row, packed, tl.where(existing < third_row, second, third))
            above = tl.where(existing < second_row, 0, tl.where(existing < third_row, second_row, third_row))
            row = matrix + (existing - above).to(tl.int64) * row_bytes
            run = tl.minimum(start + tl.arange(0, RUNS)[None, :], runs - 1)
            table = code_table(values, CODING)
            pairs = decode_runs(row, run, runs, row_bytes, table, orders, CODING, out.dtype.element_ty)
            pair = start * 16 + tl.arange(0, RUNS * 16)[None, :]
            target = out.to(tl.pointer_type(tl.uint32)) + index.to(tl.int64) * (runs * 16) + pair
            tl.store(target, pairs, (index < rows) & (pair < runs * 16))
    elif all_a is not None:
        block, ranks = (program - tiles).to(tl.int64), rank_0 + rank_1 + rank_2
        cast_term(a_0, b_0, rank_0, rows_0, all_a, all_b, 0, 0, ranks, width, block, A_VALUES, B_ROWS)
        rank, height = rank_0, rows_0
        cast_term(a_1, b_1, rank_1, rows_1, all_a, all_b, rank, height, ranks, width, block, A_VALUES, B_ROWS)
        rank, height = rank_0 + rank_1, rows_0 + rows_1
        cast_term(a_2, b_2, rank_2, rows_2, all_a, all_b, rank, height, ranks, width, block, A_VALUES, B_ROWS)
