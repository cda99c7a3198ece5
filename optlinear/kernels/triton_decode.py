"""The plain Triton kernels that read packed rows: decode, and the fused matmul for a few rows of input.

They take any format, width and dtype, and serve wherever those of `triton_fast.py` do not.

Every offset is 64-bit. bf16 is converted by integer arithmetic, so that the interpreter and every GPU
round alike. `RUN` is a power of two such that each aligned run of that many columns has one scale.

Triton compiles a variant for each integer that is 1 or a multiple of 16. Counts of rows are exempted, so that
a self-check on a few rows runs the very code that a whole layer does.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_blocks import block_codes, block_scales

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def round_bits_to_bf16(values: tl.tensor) -> tl.tensor:
    """The 16 bits of the nearest bf16, as uint32."""
    bits = values.to(tl.uint32, bitcast=True)
    # A GPU's NaN has every mantissa bit set, and rounding that would carry into the sign.
    return tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = tl.load(pointers, mask=mask, other=0.0).to(tl.uint16, bitcast=True)
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = round_bits_to_bf16(values)
        tl.store(pointers, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def as_operand(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """fp32 `values` rounded to the dtype that `like` points to.

    Triton's interpreter cannot multiply bf16, so there it is held in fp32.
    """
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        return (round_bits_to_bf16(values) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(like.dtype.element_ty)


@triton.jit
def load_operand(pointers: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    if INTERPRETED or pointers.dtype.element_ty != like.dtype.element_ty:
        return as_operand(load_floats(pointers, mask), like)
    else:
        return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_word(first: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """What follows the codes has no padding, so it is read a byte at a time."""
    bits = tl.zeros(first.shape, tl.uint32)
    for byte in tl.static_range(BYTES):
        bits |= tl.load(first + byte, mask=mask, other=0).to(tl.uint32) << (8 * byte)
    return bits


@triton.jit
def from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def scale_of(bits: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """A stored scale in fp32. One in E4M3 still lacks its row's factors."""
    if SCALE == "float32":
        return bits.to(tl.float32, bitcast=True)
    elif SCALE == "bfloat16":
        return (bits << 16).to(tl.float32, bitcast=True)
    elif SCALE == "float16":
        return from_half_bits(bits)
    elif SCALE == "float8_e8m0fnu":
        return tl.where(bits == 0, 1 << 22, bits << 23).to(tl.uint32).to(tl.float32, bitcast=True)
    else:
        return from_half_bits(((bits & 0x80) << 8) | ((bits & 0x7F) << 7)) * 256.0


@triton.jit
def load_scales(
    first: tl.tensor, mask: tl.tensor, end: tl.tensor, row_mask: tl.tensor, SCALE: tl.constexpr
) -> tl.tensor:
    """The scales at `first`, of the rows that end at `end`."""
    size: tl.constexpr = 4 if SCALE == "float32" else 2 if SCALE == "bfloat16" or SCALE == "float16" else 1
    scales = scale_of(load_word(first, mask, size), SCALE)
    if SCALE == "float8_e4m3fn":
        times = load_word(end - 8, row_mask, 4).to(tl.float32, bitcast=True)
        over = tl.where(row_mask, load_word(end - 4, row_mask, 4).to(tl.float32, bitcast=True), 1.0)
        scales = tl.div_rn(scales * times, tl.broadcast_to(over, scales.shape))
    return scales


@triton.jit
def spread(by_run: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], (ROWS, COLUMNS // RUN, RUN)), (ROWS, COLUMNS))


@triton.jit
def load_coded(
    row: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    column = start + tl.arange(0, COLUMNS)[None, :]
    mask = row_mask & (column < width)
    if BITS == 4:
        byte = start // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = tl.load(row + byte, mask=row_mask & (byte < code_bytes), other=0).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    elif BITS == 8:
        codes = tl.load(row + column, mask=mask, other=0).to(tl.int32)
    else:
        # A code never spans more than two bytes, and a scale always follows the last one.
        bit = column * BITS
        low = tl.load(row + (bit >> 3), mask=mask, other=0).to(tl.int32)
        high = tl.load(row + (bit >> 3) + 1, mask=mask, other=0).to(tl.int32)
        codes = ((low | (high << 8)) >> (bit & 7).to(tl.int32)) & ((1 << BITS) - 1)
    run = start + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
    inside, end = row_mask & (run < width), row + row_bytes
    if orders is None:
        group = run // GROUP
    else:
        number = load_word(end - 4, row_mask, 4).to(tl.int64)
        group = tl.load(orders + number * width + run, mask=inside, other=0).to(tl.int64)
    first = row + code_bytes + group * GROUP_BYTES
    weights = tl.load(values + codes)
    if ZERO_POINT:
        zeros = tl.load(first + (GROUP_BYTES - 1), mask=inside, other=0).to(tl.int32) & ((1 << BITS) - 1)
        weights -= spread(tl.load(values + zeros), ROWS, COLUMNS, RUN)
        if BITS == 8 and SCALE == "bfloat16":
            weights = (round_bits_to_bf16(weights) << 16).to(tl.float32, bitcast=True)
        elif BITS == 8 and SCALE == "float16":
            weights = weights.to(tl.float16).to(tl.float32)
    weights *= spread(load_scales(first, inside, end, row_mask, SCALE), ROWS, COLUMNS, RUN)
    if UNIT != 1:
        weights *= UNIT
    return weights


@triton.jit
def load_weights(
    row: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """fp32 `[ROWS, COLUMNS]` from column `start` of the rows that `row` `[ROWS, 1]` points to.

    Entries beyond the matrix are unspecified. With `BITS` 0 the rows are GGUF's blocks of the type that
    `SCALE` names, each `GROUP` weights in `GROUP_BYTES` bytes.
    """
    if BITS == 0:
        column = start + tl.arange(0, COLUMNS)[None, :]
        run = start + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
        first, place = row + run // GROUP * GROUP_BYTES, (run % GROUP).to(tl.int32)
        scales, minimums = block_scales(first, place, row_mask & (run < width), SCALE)
        block, index = row + column // GROUP * GROUP_BYTES, (column % GROUP).to(tl.int32)
        codes = block_codes(block, index, row_mask & (column < width), values, SCALE)
        return codes * spread(scales, ROWS, COLUMNS, RUN) - spread(minimums, ROWS, COLUMNS, RUN)
    else:
        return load_coded(
            row,
            row_mask,
            start,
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
            ROWS,
            COLUMNS,
        )


@triton.jit
def copy_block(
    source: tl.tensor, target: tl.tensor, block: tl.tensor, count: tl.tensor, SIZE: tl.constexpr
) -> None:
    index = block * SIZE + tl.arange(0, SIZE)
    store_floats(target + index, load_floats(source + index, index < count), index < count)


@triton.jit(
    do_not_specialize=["rows", "out_width", "tiles", "first_count", "second_count"],
    do_not_specialize_on_alignment=["first", "first_out", "second", "second_out"],
)
def decode_kernel(
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    skipped: tl.tensor,
    out_width: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    first_out: tl.tensor,
    first_count: tl.tensor,
    second: tl.tensor,
    second_out: tl.tensor,
    second_count: tl.tensor,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Decodes `out_width` columns after the first `skipped`.

    Programs beyond the `tiles` cast two other tensors, if there are any. That saves an adapter two launches.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < tiles:
        across = (out_width - 1) // COLUMNS + 1
        index = program // across * ROWS + tl.arange(0, ROWS)[:, None]
        start = program % across * COLUMNS
        row, row_mask = packed + index * row_bytes, index < rows
        weights = load_weights(
            row,
            row_mask,
            skipped + start,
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
            ROWS,
            COLUMNS,
        )
        column = start + tl.arange(0, COLUMNS)[None, :]
        store_floats(out + index * out_width + column, weights, row_mask & (column < out_width))
    elif first is not None:
        copy_block(first, first_out, program - tiles, first_count, ROWS * COLUMNS)
        copy_block(second, second_out, program - tiles, second_count, ROWS * COLUMNS)


@triton.jit(do_not_specialize=["m", "rows"])
def matmul_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    values: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    code_bytes: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BYTES: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """`out = x @ W.T` for at most `M` rows of `x`. Each program owns `ROWS` rows of `W`."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, row_mask = packed + index[:, None] * row_bytes, index[:, None] < rows
    token = tl.arange(0, M).to(tl.int64)[:, None]
    sums = tl.zeros((M, ROWS, COLUMNS), tl.float32)
    for block in range((width - 1) // COLUMNS + 1):
        start = tl.cast(block, tl.int64) * COLUMNS
        column = start + tl.arange(0, COLUMNS)[None, :]
        weights = load_weights(
            row,
            row_mask,
            start,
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
            ROWS,
            COLUMNS,
        )
        inputs = load_floats(x + token * width + column, (token < m) & (column < width))
        sums += inputs[:, None, :] * tl.where(column < width, weights, 0.0)[None, :, :]
    store_floats(
        out + token * rows + index[None, :], tl.sum(sums, axis=2), (token < m) & (index[None, :] < rows)
    )
