"""GGUF's blocks in Triton, for the plain kernels. formats/blocks.py has the same layouts in torch.

`b` points to each weight's block, and `i` is the weight's place in it.
"""

import triton
import triton.language as tl


@triton.jit
def _byte(place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(place, mask=mask, other=0).to(tl.int32)


@triton.jit
def _half(place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    bits = _byte(place, mask) | (_byte(place + 1, mask) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _field(
    data: tl.tensor, i: tl.tensor, mask: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Field `i`, where each `RUN` bytes have first all their lowest fields, then the next, and so on."""
    layers: tl.constexpr = 8 // BITS
    byte = _byte(data + i // (RUN * layers) * RUN + i % RUN, mask)
    return (byte >> (i // RUN % layers * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _six_bits(first: tl.tensor, low: tl.tensor, run: tl.tensor, mask: tl.tensor) -> tl.tensor:
    byte = _byte(first + run % 4, mask)
    return tl.where(run < 4, byte & 63, (low & 15) | (byte >> 6 << 4))


@triton.jit
def block_scales(
    b: tl.tensor, i: tl.tensor, mask: tl.tensor, NAME: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the minimum. Where the minimum is a multiple of the scale, the code has it."""
    minimum = tl.zeros(b.shape, tl.float32)
    if NAME == "q4_1" or NAME == "q5_1":
        scale, minimum = _half(b, mask), -_half(b + 2, mask)
    elif NAME == "q5_0":
        scale = _half(b, mask)
    elif NAME == "q2_k":
        both = _byte(b + i // 16, mask)
        scale, minimum = _half(b + 80, mask) * (both & 15), _half(b + 82, mask) * (both >> 4)
    elif NAME == "q3_k":
        small = _field(b + 96, i // 16, mask, 4, 8) | (_field(b + 104, i // 16, mask, 2, 4) << 4)
        scale = _half(b + 108, mask) * (small - 32)
    elif NAME == "q4_k" or NAME == "q5_k":
        last = _byte(b + 12 + i // 32 % 4, mask)
        scale = _half(b, mask) * _six_bits(b + 4, last, i // 32, mask)
        minimum = _half(b + 2, mask) * _six_bits(b + 8, last >> 4, i // 32, mask)
    elif NAME == "q6_k":
        scale = _half(b + 208, mask) * ((_byte(b + 192 + i // 16, mask) ^ 128) - 128)
    elif NAME == "iq4_xs":
        small = _field(b + 4, i // 32, mask, 4, 1) | (_field(b + 2, i // 32, mask, 2, 1) << 4)
        scale = _half(b, mask) * (small - 32)
    elif NAME == "iq3_s":
        scale = _half(b, mask) * (2 * _field(b + 106, i // 32, mask, 4, 1) + 1)
    elif NAME == "iq3_xxs":
        scale = _half(b, mask) * 0.25 * (2 * (_byte(b + 69 + i // 32 * 4, mask) >> 4) + 1)
    elif NAME == "iq2_xxs":
        scale = _half(b, mask) * 0.125 * (2 * (_byte(b + 9 + i // 32 * 8, mask) >> 4) + 1)
    else:
        place: tl.constexpr = 74 if NAME == "iq2_s" else 66
        scale = _half(b, mask) * 0.125 * (2 * _field(b + place, i // 16, mask, 4, 1) + 1)
    return scale, minimum


@triton.jit
def _sign_among_seven(seven: tl.tensor, i: tl.tensor) -> tl.tensor:
    """The eighth sign is the one that makes the number of negative weights even."""
    odd = seven ^ (seven >> 4)
    odd ^= odd >> 2
    odd ^= odd >> 1
    return ((seven | (odd << 7)) >> (i % 8)) & 1


@triton.jit
def _packed_sign(word: tl.tensor, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`word` has seven signs for each eight of its 32 weights."""
    bit = i // 8 % 4 * 7
    pair = _byte(word + bit // 8, mask) | (_byte(word + bit // 8 + 1, mask) << 8)
    return _sign_among_seven((pair >> (bit % 8)) & 127, i)


@triton.jit
def _grid_code(
    b: tl.tensor, i: tl.tensor, mask: tl.tensor, table: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    if NAME == "iq3_s":
        entry = (_byte(b + 2 + i // 4, mask) | (_field(b + 66, i // 4, mask, 1, 1) << 8)) * 4 + i % 4
        sign = _field(b + 74, i, mask, 1, 1)
    elif NAME == "iq3_xxs":
        entry = _byte(b + 2 + i // 4, mask) * 4 + i % 4
        sign = _packed_sign(b + 66 + i // 32 * 4, i, mask)
    elif NAME == "iq2_s":
        entry = (_byte(b + 2 + i // 8, mask) | (_field(b + 66, i // 8, mask, 2, 1) << 8)) * 8 + i % 8
        sign = _field(b + 34, i, mask, 1, 1)
    elif NAME == "iq2_xs":
        high = _byte(b + 3 + i // 8 * 2, mask)
        entry = (_byte(b + 2 + i // 8 * 2, mask) | ((high & 1) << 8)) * 8 + i % 8
        sign = _sign_among_seven(high >> 1, i)
    else:
        entry = _byte(b + 2 + i // 32 * 8 + i // 8 % 4, mask) * 8 + i % 8
        sign = _packed_sign(b + 6 + i // 32 * 8, i, mask)
    return tl.load(table + entry).to(tl.int32) * (1 - 2 * sign)


@triton.jit
def block_codes(
    b: tl.tensor, i: tl.tensor, mask: tl.tensor, table: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    if NAME == "q4_1":
        code = _field(b + 4, i, mask, 4, 16)
    elif NAME == "q5_0":
        code = (_field(b + 6, i, mask, 4, 16) | (_field(b + 2, i, mask, 1, 1) << 4)) - 16
    elif NAME == "q5_1":
        code = _field(b + 8, i, mask, 4, 16) | (_field(b + 4, i, mask, 1, 1) << 4)
    elif NAME == "q2_k":
        code = _field(b + 16, i, mask, 2, 32)
    elif NAME == "q3_k":
        code = (_field(b + 32, i, mask, 2, 32) | (_field(b, i, mask, 1, 32) << 2)) - 4
    elif NAME == "q4_k":
        code = _field(b + 16, i, mask, 4, 32)
    elif NAME == "q5_k":
        code = _field(b + 48, i, mask, 4, 32) | (_field(b + 16, i, mask, 1, 32) << 4)
    elif NAME == "q6_k":
        code = (_field(b, i, mask, 4, 64) | (_field(b + 128, i, mask, 2, 32) << 4)) - 32
    elif NAME == "iq4_xs":
        code = tl.load(table + _field(b + 8, i, mask, 4, 16)).to(tl.int32)
    else:
        code = _grid_code(b, i, mask, table, NAME)
    return code
