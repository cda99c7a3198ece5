"""The PTX instructions that the fast kernels need and Triton lacks.

Triton's interpreter runs no PTX, so each has a stand-in there, written from NVIDIA's PTX manual.
"""

import triton
import triton.language as tl

from optlinear.kernels.triton_decode import INTERPRETED, round_bits_to_bf16


@triton.jit
def permute(a: tl.tensor, b: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """`prmt.b32`: byte `i` of the result is the byte of `b:a` that nibble `i` of `selector` numbers.

    A nibble's top bit asks for that byte's sign instead, in all 8 bits.
    """
    if INTERPRETED:
        place = tl.arange(0, 4).to(tl.uint64)
        nibbles = tl.expand_dims(tl.cast(selector, tl.uint64), -1) >> (4 * place)
        source = tl.expand_dims((b.to(tl.uint64) << 32) | a.to(tl.uint64), -1)
        chosen = (source >> (8 * (nibbles & 7))) & 255
        chosen = tl.where((nibbles & 8) == 0, chosen, (chosen >> 7) * 255)
        return tl.sum(chosen << (8 * place), axis=-1).to(tl.uint32)
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def round_pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two fp32 values, rounded to the 16-bit `DTYPE`, in one word. For bf16 it is `cvt.rn.bf16x2.f32`."""
    if tl.float16 == DTYPE:
        low_bits = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        high_bits = high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        return low_bits | (high_bits << 16)
    elif INTERPRETED:
        return round_bits_to_bf16(low) | (round_bits_to_bf16(high) << 16)
    else:
        # The instruction's first source goes to the high half.
        return tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def lane_table(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`values[lane % SIZE]` in each of a warp's 32 lanes.

    Triton takes the result for one number that all lanes share, so it is good for `shuffle` alone.
    """
    if INTERPRETED:
        return tl.load(values + tl.arange(0, 32) % SIZE)
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
        return tl.load(values + (lane & (SIZE - 1)))


@triton.jit
def shuffle(table: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """`shfl.sync.idx.b32`: the entries of a `lane_table` that the low five bits of `lanes` number."""
    if INTERPRETED:
        return tl.reshape(tl.gather(table, tl.ravel(lanes & 31).to(tl.int32), 0), lanes.shape)
    else:
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [table, lanes], tl.float32, True, pack=1
        )


@triton.jit
def as_dot_operand(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Words of two 16-bit floats, `[rows, n]`, as `[rows, 2 * n]` for `tl.dot`."""
    halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    if not INTERPRETED:
        # A copy that Triton cannot see through. If it saw the interleaving, it would move the values
        # between threads one by one.
        halves = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], tl.uint16, False, pack=2)
        return halves.to(DTYPE, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        # The interpreter cannot multiply bf16.
        return (halves.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return halves.to(DTYPE, bitcast=True)
