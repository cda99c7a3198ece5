"""The grid and arguments of each Triton kernel, apart from running it, so tests can compile it anywhere."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from optlinear.formats import Format
from optlinear.formats.blocks import code_table
from optlinear.formats.codebooks import CODEBOOKS
from optlinear.formats.format import E4M3, dtype_name
from optlinear.formats.packing import ROW_FACTOR
from optlinear.formats.tables import HALF_BINS, OVER_127, TOLERANCE, tables
from optlinear.kernels import triton_decode, triton_encode
from optlinear.kernels.backend import Copies
from optlinear.kernels.coding import ALIGNMENT

# The most rows of input that the fused matmul takes.
FUSED_ROWS = 8
# Decoding can start at any multiple of this many columns.
TILE_COLUMNS = 256
# In GGUF's blocks, the fewest weights that share a scale.
_BLOCK_RUN = 16


@dataclass
class Launch:
    """One run of `kernel`. It takes the `arguments` that it has parameters for."""

    kernel: Any
    programs: int | tuple[int, ...]
    arguments: dict[str, Any]
    # Only sums may use fused multiply-adds. Everything else must round as the reference does.
    fuse: bool = False
    warps: int = 4
    # How many of a loop's passes have their loads under way at once. Each takes shared memory.
    stages: int = 3

    @property
    def values(self) -> list[Any]:
        return [self.arguments[name] for name in self.kernel.arg_names]

    @property
    def options(self) -> dict[str, Any]:
        return {"enable_fp_fusion": self.fuse, "num_warps": self.warps, "num_stages": self.stages}

    def run(self, device: torch.device) -> Any:
        """Returns the compiled kernel, or None in Triton's interpreter."""
        grid = (self.programs,) if isinstance(self.programs, int) else self.programs
        # Triton launches on the current device, wherever the tensors are. None changes nothing.
        with torch.accelerator.device_index(device.index):
            return self.kernel[grid](*self.values, **self.options)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, contiguous from a multiple of 16 bytes.

    For any other address Triton would compile another variant, which no self-check has run.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def encode(rows: Tensor, fmt: Format, out: Tensor, non_finite: Tensor) -> list[Launch]:
    """Sets the int32 `non_finite` to 1 if a weight is not finite."""
    count, width = rows.shape
    book, constants = CODEBOOKS[fmt.name], tables(fmt, rows.device)
    searched = book.kind == "table"
    columns = min(32 if searched else 512, triton.next_power_of_2(fmt.group_width(width)))
    groups, words = 32 if searched else 1024 // columns, 128
    word_codes = 8 if fmt.bits <= 4 else 4
    arguments = layout(out, fmt, width) | {
        "source": rows,
        "non_finite": non_finite,
        "ratios": constants.ratios,
        "losses": constants.losses,
        "thresholds": constants.thresholds,
        "order": constants.order,
        "HALF_CAP": constants.half_cap,
        "FULL_CAP": constants.full_cap,
        "CANDIDATES": len(constants.ratios),
        "HALF_BINS": HALF_BINS,
        "TOLERANCE": TOLERANCE,
        "ROW_FACTOR": ROW_FACTOR,
        "HALF_SCALES": book.half_scales,
        "FIXED_POINT": constants.fixed_point,
        "KIND": book.kind,
        "LARGEST": constants.largest,
        "MANTISSA": book.mantissa_bits,
        "GROUPS": groups,
        "COLUMNS": columns,
        "WORDS": words,
        "WORD_CODES": word_codes,
    }
    return [
        *[Launch(triton_encode.factors_kernel, count, arguments)] * (fmt.scale_dtype == E4M3),
        Launch(triton_encode.scales_kernel, triton.cdiv(count * fmt.groups(width), groups), arguments),
        Launch(triton_encode.codes_kernel, count * triton.cdiv(width, word_codes * words), arguments),
    ]


def decode(
    packed: Tensor, fmt: Format, width: int, out: Tensor, skipped: int = 0, copies: Copies = ()
) -> Launch:
    """Fills `out` with the columns that follow the first `skipped`."""
    rows, columns = 8, TILE_COLUMNS
    tiles = triton.cdiv(packed.shape[0], rows) * triton.cdiv(out.shape[1], columns)
    arguments = layout(packed, fmt, width) | tile(fmt, width, rows, columns)
    arguments |= {"out": out, "skipped": skipped, "out_width": out.shape[1], "tiles": tiles}
    pairs: Any = copies or [(None, None)] * 2
    for name, (source, target) in zip(("first", "second"), pairs, strict=True):
        count = 0 if source is None else source.numel()
        arguments |= {name: source, f"{name}_out": target, f"{name}_count": count}
    blocks = triton.cdiv(max(arguments["first_count"], arguments["second_count"]), rows * columns)
    return Launch(triton_decode.decode_kernel, tiles + blocks, arguments)


def matmul(x: Tensor, packed: Tensor, fmt: Format, width: int, out: Tensor) -> Launch:
    # Two variants are enough, and each is compiled and checked on first use.
    m = x.shape[0]
    rows, columns, padded = (4, 512, 1) if m == 1 else (4, 128, FUSED_ROWS)
    arguments = layout(packed, fmt, width) | tile(fmt, width, rows, columns)
    arguments |= {"x": x, "out": out, "m": m, "M": padded}
    return Launch(triton_decode.matmul_kernel, triton.cdiv(packed.shape[0], rows), arguments, fuse=True)


def layout(packed: Tensor, fmt: Format, width: int) -> dict[str, Any]:
    return {
        "format": fmt,
        "packed": packed,
        "values": code_table(fmt.name, packed.device) if fmt.is_blocks else tables(fmt, packed.device).values,
        "orders": fmt.orders and fmt.orders.on(packed.device),
        "rows": packed.shape[0],
        "width": width,
        "code_bytes": fmt.code_bytes(width),
        "row_bytes": packed.shape[1],
        "BITS": 0 if fmt.is_blocks else fmt.bits,
        "SCALE": fmt.name if fmt.is_blocks else dtype_name(fmt.scale_dtype),
        "GROUP_BYTES": fmt.group_bytes,
        "ZERO_POINT": fmt.zero_point,
        "UNIT": OVER_127 if fmt.over_127 else 1,
        "GROUP": fmt.group_width(width),
    }


def tile(fmt: Format, width: int, rows: int, columns: int) -> dict[str, int]:
    run = columns if fmt.group_size >= width else math.gcd(fmt.group_size, columns)
    if fmt.is_blocks:
        run = _BLOCK_RUN
    return {"ROWS": rows, "COLUMNS": columns, "RUN": 1 if fmt.orders else run}
