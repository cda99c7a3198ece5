"""GGUF's types as our formats, and a row of its blocks as our packed row. No value changes either way."""

from functools import partial

import torch
from torch import Tensor

from optlinear.checkpoint.readers.quantized import Quantized, Repacked
from optlinear.checkpoint.sources import Source
from optlinear.formats import Fields, Format, get_format
from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.format import block_format
from optlinear.formats.packing import as_bytes

# In the types that are formats of our own, a block is one scale and the codes of this many weights.
BLOCK = 32
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FORMATS = {
    "Q4_0": Format("int4", BLOCK, torch.float16),
    "Q8_0": Format("int8", BLOCK, torch.float16),
    "IQ4_NL": Format("iq4_nl", BLOCK, torch.float16),
    "MXFP4": get_format("mxfp4"),
    **{name.upper(): block_format(name) for name in BLOCK_TYPES},
}
# GGUF's type for the name of a format, or for a dtype.
TYPE_OF: dict[object, str] = {fmt.name: kind for kind, fmt in FORMATS.items()}
TYPE_OF |= {dtype: kind for kind, dtype in FLOAT_TYPES.items()}


def quantized_source(kind: str, stored: Source, width: int, dtype: torch.dtype) -> Quantized:
    """`stored` has the file's bytes, as `[..., rows, bytes]`."""
    fmt = FORMATS[kind]
    rows = stored if fmt.is_blocks else Repacked(tuple(stored.shape), partial(_repacked, stored, fmt))
    return Quantized(fmt, rows, width, dtype, is_matrix=False)


def _repacked(stored: Source, fmt: Format, matrix: int, first: int, last: int) -> Tensor:
    """We keep all of a row's codes before its scales, and neighbours in one byte."""
    count, size = last - first, fmt.scale_dtype.itemsize
    blocks = torch.empty(count, stored.shape[-1], dtype=torch.uint8, device="cpu")
    if stored.ndim == 3:
        stored.read_into(blocks[None], (matrix, first, 0))
    else:
        stored.read_into(blocks, (first, 0))
    blocks = blocks.view(count, -1, fmt.row_bytes(BLOCK))
    codes = blocks[:, :, size:]
    if fmt.bits == 4:
        # Byte j of a block holds the weights j and j + 16.
        even, odd = codes[:, :, 0::2], codes[:, :, 1::2]
        codes = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 240], dim=2)
    return torch.cat([codes.flatten(1), blocks[:, :, :size].flatten(1)], dim=1)


def as_blocks(fields: Fields, bits: int) -> Tensor:
    """The reverse, as `[rows, blocks, bytes]`. `fields` has a scale of the file's dtype for each block."""
    blocks = fields.scales.shape
    codes = fields.stream.reshape(*blocks, -1)
    if bits == 4:
        early, late = codes.chunk(2, dim=2)
        codes = torch.stack([early & 15 | late << 4, early >> 4 | late & 240], dim=3).flatten(2)
    return torch.cat([as_bytes(fields.scales).view(*blocks, -1), codes], dim=2)
