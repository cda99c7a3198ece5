"""The ctypes mirror of csrc/optlinear.h."""

import ctypes
from ctypes import c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

import torch

from optlinear.formats import Format
from optlinear.formats.block_types import BLOCK_TYPES
from optlinear.formats.blocks import code_table
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import E4M3, E8M0
from optlinear.formats.tables import OVER_127, tables

PATH = Path(__file__).with_name("liboptlinear.so")
ABI = 7
RANK_UNIT, TOKEN_RUN = 16, 32

# From slowest to fastest.
INSTRUCTION_SETS = {"portable": 0, "neon": 1, "avx2": 2, "avx512": 3}
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# The type of a tensor that is left out.
ABSENT = -1
OK, NON_FINITE, NO_MEMORY = range(3)

_SCALE_TYPES = TYPES | {E4M3: 6, E8M0: 10}
_TABLE_CODECS = {3: 3, 4: 4}
# By bits and mantissa bits, of which an integer has none.
_CODECS = {(8, 0): 5, (8, 3): 6, (8, 2): 7, (6, 2): 8, (12, 7): 9}
_FIRST_BLOCK_CODEC = 11
_CPU = torch.device("cpu")

# The instruction set, the thread count, the layout, the packed matrix and its rows.
_COMMON = (c_int, c_int, c_void_p, c_void_p, c_int64)
# The same two, a description of the part, and its number of tokens.
_PART = (c_int, c_int, c_void_p, c_int64)
_ROWS = (c_int, c_int, c_int64, c_int64)
_SIGNATURES = {
    "ol_supports": (c_int,),
    "ol_encode": (*_COMMON, c_void_p, c_int),
    "ol_decode": (*_COMMON, c_int, c_int64, c_int64, c_void_p, c_int),
    "ol_dot_limit": (c_int, c_void_p, c_int),
    "ol_multiply": (c_int, c_int, c_void_p),
    "ol_project": (*_PART, c_void_p, c_void_p, c_int64, *[c_void_p] * 3),
    "ol_b_gradients": (*_PART, *[c_void_p] * 6),
    "ol_input_gradient": (*_PART, *[c_void_p] * 5),
    "ol_a_gradients": (*_PART, *[c_void_p] * 3),
    "ol_norm": (*_PART, c_void_p, c_int64, *[c_void_p] * 3),
    "ol_norm_backward": (*_PART, c_void_p, c_int64, c_void_p, c_void_p, c_int64, c_void_p),
    "ol_rotate": (c_int, c_int, *[c_void_p] * 4, *[c_int64] * 4, c_void_p),
    "ol_gate": (*_PART, *[c_void_p] * 6),
    "ol_mask": (*_PART, c_int64, c_void_p),
    "ol_draw": (*_ROWS, *[c_void_p] * 5),
    "ol_draw_backward": (*_ROWS, *[c_void_p] * 7),
    "ol_scale_rows": (*_ROWS, *[c_void_p] * 3),
    "ol_row_dots": (*_ROWS, *[c_void_p] * 3),
    "ol_swap_ends": (*_ROWS, c_int64, *[c_void_p] * 2),
}


class Layout(ctypes.Structure):
    """`OlLayout`: everything that a kernel needs to know about one format at one width."""

    _fields_ = (
        *((name, c_int32) for name in ("codec", "scale_type", "zero_point", "half_scales")),
        *((name, c_int64) for name in ("width", "group", "code_bytes", "group_bytes", "row_bytes", "orders")),
        ("column_groups", c_void_p),
        ("block_table", c_void_p),
        *((name, c_void_p) for name in ("values", "ratios", "thresholds", "losses", "order")),
        *((name, c_float) for name in ("largest", "half_cap", "full_cap", "fixed_point", "unit")),
    )


def layout(fmt: Format, width: int) -> Layout:
    """The layout of `fmt`, which keeps alive the tables that it points to, but for column orders."""
    scale_type = _SCALE_TYPES[fmt.scale_dtype]
    sizes = (fmt.code_bytes(width), fmt.group_bytes, fmt.row_bytes(width))
    if fmt.is_dense:
        return Layout(scale_type, scale_type, False, False, width, width, *sizes)
    if fmt.is_blocks:
        codec, table = _FIRST_BLOCK_CODEC + list(BLOCK_TYPES).index(fmt.name), code_table(fmt.name, _CPU)
        return Layout(
            codec, scale_type, False, False, width, fmt.group_size, *sizes, 0, None, table.data_ptr()
        )
    book = CODEBOOKS[fmt.name]
    codec = _TABLE_CODECS[book.bits] if book.kind == "table" else _CODECS[book.bits, book.mantissa_bits]
    constants = tables(fmt, _CPU)
    values = constants.values.repeat(2 if book.bits == 3 else 1)
    arrays = (values, constants.ratios, constants.thresholds, constants.losses, constants.order)
    result = Layout(
        *(codec, scale_type, fmt.zero_point, book.half_scales, width, fmt.group_width(width), *sizes),
        *((len(fmt.orders.table), fmt.orders.table.data_ptr()) if fmt.orders else (0, None)),
        None,
        *(array.data_ptr() for array in arrays),
        *(constants.largest, constants.half_cap, constants.full_cap, constants.fixed_point),
        OVER_127 if fmt.over_127 else 1,
    )
    result.arrays = arrays
    return result


def load(path: Path = PATH) -> ctypes.CDLL:
    """Opens the kernels. torch is loaded first, so they share its OpenMP runtime.

    Raises:
        OSError: The library is missing, cannot be loaded, or was built from other sources.
    """
    library = ctypes.CDLL(str(path))
    if library.ol_abi() != ABI:
        raise OSError(f"{path} has interface version {library.ol_abi()}, but this optlinear needs {ABI}")
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def instruction_sets(library: ctypes.CDLL) -> list[str]:
    """The instruction sets that both `library` and this CPU have, from slowest to fastest."""
    return [name for name, isa in INSTRUCTION_SETS.items() if library.ol_supports(isa)]
