"""Triton kernels over rows that are sorted by expert. Each program finds its own rows in `offsets`."""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import as_operand, load_floats, load_operand, load_weights, store_floats


@triton.jit
def find_rows(
    offsets: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    tile: tl.tensor,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert of a tile, its first row, and the end of the expert's rows. Each expert begins a new tile.

    The rows that have no expert count as one more. A tile beyond those is empty.
    """
    slot = tl.arange(0, SLOTS)
    starts = tl.load(offsets + slot, mask=slot <= experts, other=0)
    stops = tl.where(slot == experts, m, tl.load(offsets + slot + 1, mask=slot < experts, other=0))
    tiles = (stops - starts + TOKENS - 1) // TOKENS
    ends = tl.cumsum(tiles, 0)
    expert = tl.sum((ends <= tile).to(tl.int64))
    first = tl.sum(tl.where(slot == expert, starts + (tile - ends + tiles) * TOKENS, 0))
    return expert, first, tl.sum(tl.where(slot == expert, stops, 0))


@triton.jit(do_not_specialize=["m", "experts"], do_not_specialize_on_alignment=["offsets"])
def grouped_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    stack: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    m: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    scale: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out = addend + scale * x @ W.T`, with each expert's `W` from `packed`, or else from the dense `stack`.

    A matrix is stored as `[outputs, depth]`, or as `[depth, outputs]` if `BACKWARD`. The expert is the
    first dimension of `stack`, or its last if `INTERLEAVED`.
    """
    program = tl.program_id(0).to(tl.int64)
    across = (outputs - 1) // OUTPUTS + 1
    expert, first, stop = find_rows(offsets, experts, m, program // across, SLOTS, TOKENS)
    token, start = first + tl.arange(0, TOKENS)[:, None], program % across * OUTPUTS
    output = start + tl.arange(0, OUTPUTS)
    sums = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for block in range(tl.where(expert < experts, (depth - 1) // DEPTH + 1, 0)):
        near = tl.cast(block, tl.int64) * DEPTH
        step = near + tl.arange(0, DEPTH)
        inside = (step[:, None] < depth) & (output[None, :] < outputs)
        if packed is None:
            if BACKWARD:
                place = step[:, None] * outputs + output[None, :]
            else:
                place = step[:, None] + output[None, :] * depth
            if INTERLEAVED:
                weights = load_operand(stack + place * experts + expert, inside, x)
            else:
                weights = load_operand(stack + expert * outputs * depth + place, inside, x)
        else:
            if BACKWARD:
                index, height, column, width = step[:, None], depth, start, outputs
            else:
                index, height, column, width = output[:, None], outputs, near, depth
            decoded = load_weights(
                packed + (expert * height + index) * row_bytes,
                index < height,
                column,
                values,
                orders,
                width,
                code_bytes,
                row_bytes,
                BITS,
                SCALE,
                GROUP_BYTES,
                ZERO_POINT,
                UNIT,
                GROUP,
                RUN,
                DEPTH if BACKWARD else OUTPUTS,
                OUTPUTS if BACKWARD else DEPTH,
            )
            if not BACKWARD:
                decoded = tl.trans(decoded)
            weights = as_operand(tl.where(inside, decoded, 0.0), x)
        inputs = load_operand(x + token * depth + step[None, :], (token < stop) & (step[None, :] < depth), x)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    target, written = token * outputs + output[None, :], (token < stop) & (output[None, :] < outputs)
    sums *= scale
    if addend is not None:
        sums += load_floats(addend + target, written)
    store_floats(out + target, sums, written)


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[expert] = scale * left.T @ right`, `[height, width]`, over that expert's tokens."""
    program = tl.program_id(0).to(tl.int64)
    down, across = (height - 1) // ROWS + 1, (width - 1) // COLUMNS + 1
    expert = program // (down * across)
    row = program // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range((stop - first + TOKENS - 1) // TOKENS):
        token = first + block * TOKENS + tl.arange(0, TOKENS)
        lefts = load_operand(
            left + token[None, :] * height + row, (token[None, :] < stop) & (row < height), left
        )
        rights = load_operand(
            right + token[:, None] * width + column, (token[:, None] < stop) & (column < width), left
        )
        sums = tl.dot(lefts, rights, sums, input_precision="ieee")
    tl.store(
        out + (expert * height + row) * width + column, sums * scale, mask=(row < height) & (column < width)
    )
