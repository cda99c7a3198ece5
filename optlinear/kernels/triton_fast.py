"""The fast Triton kernels for packed rows: decoding to 16 bits, products with a few rows, and fused experts.

A row has `runs` runs of 32 weights, in `row_units * CODING.alignment` bytes. Sizes are not specialized, so
one compiled kernel serves every shape. A tile that passes the matrix's edge reads the last row or run again.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import copy_block, load_operand, store_floats
from optlinear.kernels.triton_grouped import find_rows
from optlinear.kernels.triton_low_rank import added_terms
from optlinear.kernels.triton_ptx import as_dot_operand
from optlinear.kernels.triton_runs import (
    code_table,
    decode_runs,
    load_group,
    load_words,
    open_runs,
    unscaled_weight,
    widen_half,
)

_SIZES = ["rows", "runs", "row_units"]


@triton.jit(
    do_not_specialize=[*_SIZES, "skipped", "out_runs", "first_count", "second_count"],
    do_not_specialize_on_alignment=["first", "first_out", "second", "second_out"],
)
def decode_runs_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    row_units: tl.tensor,
    out: tl.tensor,
    skipped: tl.tensor,
    out_runs: tl.tensor,
    first: tl.tensor,
    first_out: tl.tensor,
    first_count: tl.tensor,
    second: tl.tensor,
    second_out: tl.tensor,
    second_count: tl.tensor,
    CODING: tl.constexpr,
    COPIED: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Decodes `out_runs` runs of each row, after the first `skipped`.

    Further programs each cast `COPIED` values of two other tensors. That saves an adapter two launches.
    """
    program, across = tl.program_id(0), tl.cdiv(out_runs, RUNS)
    tiles = tl.cdiv(rows, ROWS) * across
    if program < tiles:
        index = (program // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        start, row_bytes = program % across * RUNS, row_units * CODING.alignment
        row = packed + tl.minimum(index, rows - 1) * row_bytes
        run = tl.minimum(skipped + start + tl.arange(0, RUNS)[None, :], runs - 1)
        table = code_table(values, CODING)
        pairs = decode_runs(row, run, runs, row_bytes, table, orders, CODING, out.dtype.element_ty)
        pair = start * 16 + tl.arange(0, RUNS * 16)[None, :]
        target = out.to(tl.pointer_type(tl.uint32)) + index * (out_runs * 16) + pair
        tl.store(target, pairs, (index < rows) & (pair < out_runs * 16))
    elif first is not None:
        block = (program - tiles).to(tl.int64)
        copy_block(first, first_out, block, first_count, COPIED)
        copy_block(second, second_out, block, second_count, COPIED)


@triton.jit(do_not_specialize=[*_SIZES, "rank"], do_not_specialize_on_alignment=["b", "bias"])
def one_row_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    row_units: tl.tensor,
    x: tl.tensor,
    hidden: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rank: tl.tensor,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """`out = x @ W.T` for one row of `x`, plus the `added_terms`. The weights stay in fp32.

    A thread takes the same run of all `ROWS` rows, so it unpacks its inputs once for them. The order of
    each sum depends on `RUNS`, and not on `ROWS`.
    """
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    existing, row_bytes = tl.minimum(index, rows - 1), row_units * CODING.alignment
    row = packed + existing[:, None].to(tl.int64) * row_bytes
    table = code_table(values, CODING)
    sums = tl.zeros((ROWS, RUNS), tl.float32)
    for start in range(0, runs, RUNS):
        wanted = start + tl.arange(0, RUNS)[None, :]
        run = tl.minimum(wanted, runs - 1)
        words, groups = open_runs(row, run, runs, row_bytes, orders, CODING)
        inputs = load_words(x + run * 32, 16, 16)
        total = sums
        for span in tl.static_range(len(groups)):
            group_scale, zero = load_group(row, groups[span], runs, row_bytes, table, CODING)
            unscaled = tl.zeros((ROWS, RUNS), tl.float32)
            for place in tl.static_range(span * CODING.span, (span + 1) * CODING.span):
                given = widen_half(inputs[place // 2], place % 2, x.dtype.element_ty)
                unscaled = tl.fma(unscaled_weight(words, place, zero, table, CODING), given, unscaled)
            total = tl.fma(unscaled, group_scale, total)
        sums = tl.where(wanted < runs, total, sums)
    terms = added_terms(hidden, b, bias, scale, rank, tl.arange(0, 1), existing)
    store_floats(out + index, tl.sum(sums, 1) * CODING.unit + tl.reshape(terms, (ROWS,)), index < rows)


@triton.jit(do_not_specialize=[*_SIZES, "m", "share"])
def rows_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    row_units: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    m: tl.tensor,
    share: tl.tensor,
    CODING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """`x @ W.T` for up to `TOKENS` rows of `x`, on tensor cores, in fp32 `parts` `[splits, m, rows]`.

    Each part sums over `share` runs, which is a multiple of `RUNS`.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    index, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    token, row_bytes = tl.arange(0, TOKENS)[None, :], row_units * CODING.alignment
    row = packed + tl.minimum(index, rows - 1).to(tl.int64) * row_bytes
    table = code_table(values, CODING)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(split * share, tl.minimum((split + 1) * share, runs), RUNS):
        run = tl.minimum(start + tl.arange(0, RUNS)[None, :], runs - 1)
        weights = as_dot_operand(decode_runs(row, run, runs, row_bytes, table, orders, CODING, DTYPE), DTYPE)
        column = start * 32 + tl.arange(0, RUNS * 32)[:, None]
        inputs = load_operand(x + token * (runs * 32) + column, (token < m) & (column < runs * 32), x)
        # With the weights on the left, a few tokens fill the narrow side of a tensor core's tile.
        sums = tl.dot(weights, inputs, sums)
    tl.store(parts + (split * m + token).to(tl.int64) * rows + index, sums, (token < m) & (index < rows))


@triton.jit(
    do_not_specialize=["runs", "row_units", "m", "experts"], do_not_specialize_on_alignment=["offsets"]
)
def experts_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    height: tl.tensor,
    runs: tl.tensor,
    row_units: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    m: tl.tensor,
    experts: tl.tensor,
    CODING: tl.constexpr,
    BACKWARD: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """`out = x @ W.T`, or `x @ W` if `BACKWARD`, where `W` is the `height` rows of each token's expert."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    across = tl.cdiv(runs, RUNS) if BACKWARD else tl.cdiv(height, ROWS)
    tile, part = tl.program_id(0) // across, tl.program_id(0) % across
    expert, first, stop = find_rows(offsets, experts, m, tile, SLOTS, TOKENS)
    width, row_bytes = runs * 32, row_units * CODING.alignment
    packed += expert * height * row_bytes
    table = code_table(values, CODING)
    if BACKWARD:
        token = first + tl.arange(0, TOKENS)[:, None]
        run = tl.minimum(part * RUNS + tl.arange(0, RUNS)[None, :], runs - 1)
        sums = tl.zeros((TOKENS, RUNS * 32), tl.float32)
        for start in range(0, tl.where(expert < experts, height, 0), ROWS):
            index = start + tl.arange(0, ROWS)
            row = packed + tl.minimum(index[:, None], height - 1).to(tl.int64) * row_bytes
            pairs = decode_runs(row, run, runs, row_bytes, table, orders, CODING, DTYPE)
            grads = load_operand(x + token * height + index[None, :], (token < stop) & (index < height), x)
            sums = tl.dot(grads, as_dot_operand(pairs, DTYPE), sums)
        column = part * RUNS * 32 + tl.arange(0, RUNS * 32)[None, :]
        store_floats(out + token * width + column, sums, (token < stop) & (column < width))
    else:
        token = first + tl.arange(0, TOKENS)[None, :]
        index = part * ROWS + tl.arange(0, ROWS)[:, None]
        row = packed + tl.minimum(index, height - 1).to(tl.int64) * row_bytes
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, tl.where(expert < experts, runs, 0), RUNS):
            run = tl.minimum(start + tl.arange(0, RUNS)[None, :], runs - 1)
            pairs = decode_runs(row, run, runs, row_bytes, table, orders, CODING, DTYPE)
            column = start * 32 + tl.arange(0, RUNS * 32)[:, None]
            inputs = load_operand(x + token * width + column, (token < stop) & (column < width), x)
            sums = tl.dot(as_dot_operand(pairs, DTYPE), inputs, sums)
        store_floats(out + token * height + index, sums, (token < stop) & (index < height))
