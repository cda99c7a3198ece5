"""Triton kernels for LoRA on a few rows of input. They read A and B as they are stored, and work in fp32."""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import load_floats, store_floats


@triton.jit(do_not_specialize=["m", "rank"])
def down_kernel(
    x: tl.tensor,
    a: tl.tensor,
    hidden: tl.tensor,
    m: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`hidden = x @ A.T`."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    index = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :, None]
    x += token.to(tl.int64) * width
    a += index.to(tl.int64) * width
    sums = tl.zeros((TOKENS, RANKS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, None, :]
        inputs = load_floats(x + column, (token < m) & (column < width))
        sums += inputs * load_floats(a + column, (index < rank) & (column < width))
    tl.store(hidden + token * rank + index, tl.sum(sums, 2, keep_dims=True), (token < m) & (index < rank))


@triton.jit
def added_terms(
    hidden: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    rank: tl.tensor,
    token: tl.tensor,
    index: tl.tensor,
) -> tl.tensor:
    """`scale * hidden @ B.T + bias` at `[token, index]`, all of which must exist. Either may be None."""
    terms = tl.zeros((token.shape[0], index.shape[0]), tl.float32)
    if b is not None:
        for first in range(0, rank, 16):
            step = first + tl.arange(0, 16)[None, None, :]
            left = load_floats(hidden + token[:, None, None] * rank + step, step < rank)
            right = load_floats(b + index[None, :, None].to(tl.int64) * rank + step, step < rank)
            terms += tl.sum(left * right, 2)
        terms *= scale
    if bias is not None:
        terms += load_floats(bias + index, index >= 0)[None, :]
    return terms


@triton.jit(do_not_specialize=["m", "rows", "splits"], do_not_specialize_on_alignment=["bias"])
def finish_kernel(
    parts: tl.tensor,
    hidden: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    rank: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`out` is the sum of `parts` `[splits, m, rows]`, in their order, and of the `added_terms`."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    inside = (token[:, None] < m) & (index[None, :] < rows)
    place = token[:, None].to(tl.int64) * rows + index[None, :]
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    if parts is not None:
        for split in tl.range(splits, loop_unroll_factor=4):
            sums += load_floats(parts + tl.cast(split, tl.int64) * m * rows + place, inside)
    sums += added_terms(hidden, b, bias, scale, rank, tl.minimum(token, m - 1), tl.minimum(index, rows - 1))
    store_floats(out + place, sums, inside)
