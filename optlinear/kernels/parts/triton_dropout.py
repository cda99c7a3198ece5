"""Dropout's mask in Triton, and the three products of a low-rank term that draw it where they use it.

`x`, `a` and the gradients of both are contiguous. `hidden` is the term's columns of a wider matrix, and has
an alignment flag of its own, since a small rank would otherwise slow the loads of `x`.
"""

import triton
import triton.language as tl

from optlinear.kernels.parts.triton_tiles import indices, tile_at
from optlinear.kernels.triton_decode import load_floats, load_operand, store_floats

_INTEGERS = ["hidden_stride", "m", "seed", "threshold"]


@triton.jit
def mixed(bits: tl.tensor) -> tl.tensor:
    """The reference's hash, on uint32."""
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x7FEB352D, tl.uint32)
    bits = (bits ^ (bits >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def is_kept(token: tl.tensor, column: tl.tensor, seed: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The low half of `seed` has the number of the first token added to it."""
    seed = seed.to(tl.int64)
    keys = mixed(mixed((token + seed).to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    columns = column.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)
    return (mixed(keys ^ columns) >> 8).to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["m", "width", "seed", "threshold"])
def mask_kernel(
    out: tl.tensor,
    m: tl.int64,
    width: tl.int32,
    seed: tl.int64,
    threshold: tl.int32,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = indices(tl.program_id(0), TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < m) & (column < width)
    tl.store(out + token * width + column, is_kept(token, column, seed, threshold), inside)


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["x", "a", "hidden"])
def masked_hidden_kernel(
    x: tl.tensor,
    a: tl.tensor,
    hidden: tl.tensor,
    hidden_stride: tl.int64,
    m: tl.int64,
    seed: tl.int64,
    threshold: tl.int32,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    HIDDEN_ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `hidden = (x * mask) @ a.T`."""
    token = indices(tl.program_id(0), TOKENS)[:, None]
    index = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    sums = tl.zeros((TOKENS, RANKS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inputs = load_operand(tile_at(x, token, WIDTH, column, ALIGNED), (token < m) & (column < WIDTH), x)
        inputs = tl.where(is_kept(token, column, seed, threshold), inputs, 0.0)
        in_a = (index[:, None] < RANK) & (column < WIDTH)
        factors = load_operand(tile_at(a, index[:, None], WIDTH, column, ALIGNED), in_a, x)
        sums = tl.dot(inputs, tl.trans(factors), sums, input_precision="ieee")
    target = tile_at(hidden, token, hidden_stride, index[None, :], HIDDEN_ALIGNED)
    store_floats(target, sums, (token < m) & (index[None, :] < RANK))


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["x", "a", "hidden"])
def masked_a_gradient_kernel(
    x: tl.tensor,
    a: tl.tensor,
    hidden: tl.tensor,
    hidden_stride: tl.int64,
    m: tl.int64,
    seed: tl.int64,
    threshold: tl.int32,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    HIDDEN_ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `a = hidden.T @ (x * mask)`, where `a` and `hidden` are gradients."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    sums = tl.zeros((RANKS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(m, TOKENS)):
        token = indices(block, TOKENS)[:, None]
        inputs = load_operand(tile_at(x, token, WIDTH, column, ALIGNED), (token < m) & (column < WIDTH), x)
        inputs = tl.where(is_kept(token, column, seed, threshold), inputs, 0.0)
        source = tile_at(hidden, token, hidden_stride, index[None, :], HIDDEN_ALIGNED)
        grads = load_operand(source, (token < m) & (index[None, :] < RANK), x)
        sums = tl.dot(tl.trans(grads), inputs, sums, input_precision="ieee")
    in_a = (index[:, None] < RANK) & (column < WIDTH)
    store_floats(tile_at(a, index[:, None], WIDTH, column, ALIGNED), sums, in_a)


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["out", "x", "a", "hidden"])
def masked_x_gradient_kernel(
    out: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    hidden: tl.tensor,
    hidden_stride: tl.int64,
    m: tl.int64,
    seed: tl.int64,
    threshold: tl.int32,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    HIDDEN_ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `out = x + (hidden @ a) * mask`, where `x` and `hidden` are gradients. `out` may be `x`."""
    token = indices(tl.program_id(0), TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, RANK, RANKS):
        index = first + tl.arange(0, RANKS)
        source = tile_at(hidden, token, hidden_stride, index[None, :], HIDDEN_ALIGNED)
        grads = load_operand(source, (token < m) & (index[None, :] < RANK), x)
        in_a = (index[:, None] < RANK) & (column < WIDTH)
        factors = load_operand(tile_at(a, index[:, None], WIDTH, column, ALIGNED), in_a, x)
        sums = tl.dot(grads, factors, sums, input_precision="ieee")
    inside = (token < m) & (column < WIDTH)
    total = load_floats(tile_at(x, token, WIDTH, column, ALIGNED), inside)
    total += tl.where(is_kept(token, column, seed, threshold), sums, 0.0)
    store_floats(tile_at(out, token, WIDTH, column, ALIGNED), total, inside)
