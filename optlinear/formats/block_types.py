"""GGUF's types of block that are none of our own formats. A row is a run of blocks, as the file has them.

In each, a weight is `scale * code - minimum`. The code is a small integer, and runs of 16 or 32 weights
share the other two.
"""

from typing import NamedTuple


class BlockType(NamedTuple):
    """One type. Its name is GGUF's, in lower case.

    Attributes:
        weights, size: A block's number of weights, and of bytes.
        bits: Those of one code, roughly, without the scales.
        halves: Where its fp16 numbers are, by byte.
        is_uniform: Whether a code is any of `2 ** bits` neighbouring integers, and not a table's entry.
    """

    weights: int
    size: int
    bits: int
    halves: tuple[int, ...]
    is_uniform: bool = True


# csrc/optlinear.h numbers them in this order.
BLOCK_TYPES = {
    "q4_1": BlockType(32, 20, 4, (0, 2)),
    "q5_0": BlockType(32, 22, 5, (0,)),
    "q5_1": BlockType(32, 24, 5, (0, 2)),
    "q2_k": BlockType(256, 84, 2, (80, 82)),
    "q3_k": BlockType(256, 110, 3, (108,)),
    "q4_k": BlockType(256, 144, 4, (0, 2)),
    "q5_k": BlockType(256, 176, 5, (0, 2)),
    "q6_k": BlockType(256, 210, 6, (208,)),
    "iq4_xs": BlockType(256, 136, 4, (0,), False),
    "iq3_s": BlockType(256, 110, 3, (0,), False),
    "iq3_xxs": BlockType(256, 98, 3, (0,), False),
    "iq2_s": BlockType(256, 82, 2, (0,), False),
    "iq2_xs": BlockType(256, 74, 2, (0,), False),
    "iq2_xxs": BlockType(256, 66, 2, (0,), False),
}
