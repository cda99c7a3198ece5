"""The rotary embedding in Triton. A program turns a few heads of one token."""

import triton
import triton.language as tl

from optlinear.kernels.parts.triton_tiles import indices, load_row, tile_at
from optlinear.kernels.triton_decode import load_floats, store_floats

_INTEGERS = [
    *(
        f"{name}_{field}"
        for name in "qk"
        for field in ("heads", "batch_stride", "token_stride", "head_stride")
    ),
    "tokens",
    "table_batch_stride",
    "table_token_stride",
]


@triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["q", "k", "cos", "sin"])
def rotation_kernel(
    q: tl.tensor,
    q_out: tl.tensor,
    q_heads: tl.int32,
    q_batch_stride: tl.int64,
    q_token_stride: tl.int64,
    q_head_stride: tl.int64,
    k: tl.tensor,
    k_out: tl.tensor,
    k_heads: tl.int32,
    k_batch_stride: tl.int64,
    k_token_stride: tl.int64,
    k_head_stride: tl.int64,
    cos: tl.tensor,
    sin: tl.tensor,
    table_batch_stride: tl.int64,
    table_token_stride: tl.int64,
    tokens: tl.int32,
    PAIRS: tl.constexpr,
    READ_STEP: tl.constexpr,
    READ_GAP: tl.constexpr,
    WRITE_STEP: tl.constexpr,
    WRITE_GAP: tl.constexpr,
    ANGLE_STEP: tl.constexpr,
    ANGLE_GAP: tl.constexpr,
    BACKWARD: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first blocks of heads are those of `q`, and the rest those of `k`.

    For `BACKWARD` the caller exchanges where pairs are read and where they are written.
    """
    position, block = tl.program_id(0), tl.program_id(1)
    batch, token = (position // tokens).to(tl.int64), (position % tokens).to(tl.int64)
    q_blocks = tl.cdiv(q_heads, HEADS)
    if block < q_blocks:
        x, out = q + (batch * q_batch_stride + token * q_token_stride), q_out
        heads, stride = q_heads, q_head_stride
    else:
        x, out = k + (batch * k_batch_stride + token * k_token_stride), k_out
        heads, stride = k_heads, k_head_stride
        block -= q_blocks
    head = indices(block, HEADS)[:, None]
    out_row = position.to(tl.int64) * heads + head
    table = batch * table_batch_stride + token * table_token_stride

    for first in range(0, PAIRS, COLUMNS):
        pair = first + tl.arange(0, COLUMNS)[None, :]
        inside = (head < heads) & (pair < PAIRS)
        cos1 = load_row(cos + table, pair * ANGLE_STEP, pair < PAIRS, ALIGNED)
        cos2 = load_row(cos + table, pair * ANGLE_STEP + ANGLE_GAP, pair < PAIRS, ALIGNED)
        sin1 = load_row(sin + table, pair * ANGLE_STEP, pair < PAIRS, ALIGNED)
        sin2 = load_row(sin + table, pair * ANGLE_STEP + ANGLE_GAP, pair < PAIRS, ALIGNED)
        if BACKWARD:
            sin1, sin2 = -sin2, -sin1
        a = load_floats(tile_at(x, head, stride, pair * READ_STEP, ALIGNED), inside)
        b = load_floats(tile_at(x, head, stride, pair * READ_STEP + READ_GAP, ALIGNED), inside)
        written = pair * WRITE_STEP
        store_floats(tile_at(out, out_row, WIDTH, written, ALIGNED), a * cos1 - b * sin1, inside)
        store_floats(tile_at(out, out_row, WIDTH, written + WRITE_GAP, ALIGNED), b * cos2 + a * sin2, inside)

    for first in range(2 * PAIRS, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (head < heads) & (column < WIDTH)
        rest = load_floats(tile_at(x, head, stride, column, ALIGNED), inside)
        store_floats(tile_at(out, out_row, WIDTH, column, ALIGNED), rest, inside)
