"""Checkpoints that are quantized already. Their codes and scales are repacked, never quantized again."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.checkpoint.sources import Source, Starts
from optlinear.errors import CheckpointError, NonFiniteError, UnsupportedError
from optlinear.formats import Format, code_values, pack

_BNB_STATE = ".quant_state.bitsandbytes__"
_SCALE_SUFFIXES = (
    *("_scale_inv", ".weight_scale", ".input_scale", "activation_scale", ".SCB"),
    *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"),
)


class Quantized(Source):
    """Values that exist as packed rows.

    Attributes:
        is_matrix: True if it is `[out, in]` even for a layer whose dense weight is stored transposed.
    """

    def __init__(self, fmt: Format, rows: Source, width: int, dtype: torch.dtype, is_matrix: bool) -> None:
        self.format, self.rows, self.dtype, self.is_matrix = fmt, rows, dtype, is_matrix
        self.shape = torch.Size([*rows.shape[:-1], width])

    def is_quantized(self) -> bool:
        return not self.format.is_dense

    def packed(self) -> tuple[Format, Source]:
        return self.format, self.rows

    def read_into(self, out: Tensor, starts: Starts) -> None:
        packed = torch.empty(*out.shape[:-1], self.rows.shape[-1], dtype=torch.uint8, device="cpu")
        self.rows.read_into(packed, (*starts[:-1], 0))
        values = kernels.decode(packed.flatten(0, -2), self.format, self.shape[-1], self.dtype)
        out.copy_(values[:, starts[-1] : starts[-1] + out.shape[-1]].view(out.shape))


class _Repacked(Source):
    """Whole packed rows, made on demand by `make(matrix, first row, last row)`."""

    def __init__(self, shape: tuple[int, ...], make: Callable[[int, int, int], Tensor]) -> None:
        self.shape, self.dtype, self.make = torch.Size(shape), torch.uint8, make

    def read_into(self, out: Tensor, starts: Starts) -> None:
        first = starts[0] if self.ndim == 3 else 0
        for offset, matrix in enumerate(out if self.ndim == 3 else [out]):
            matrix.copy_(self.make(first + offset, starts[-2], starts[-2] + len(matrix)))


def check_method(config: Mapping[str, Any]) -> str:
    """The method of a checkpoint's `quantization_config`, if it can be loaded."""
    method = config.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in config else None)
    method = str(getattr(method, "value", method))
    if method == "bitsandbytes" and not config.get("load_in_4bit"):
        method = "bitsandbytes 8-bit (load_in_8bit)"
    elif method == "fp8" and config.get("activation_scheme", "dynamic") != "dynamic":
        method = f"fp8 with activation_scheme={config['activation_scheme']}"
    if method not in ("bitsandbytes", "fp8", "optlinear"):
        raise UnsupportedError(
            f"This checkpoint is quantized with {method}. Init reads bitsandbytes 4-bit, block-scaled FP8 "
            "and its own save_base. Load the unquantized checkpoint instead."
        )
    return method


def combine(sources: dict[str, Source], config: Mapping[str, Any] | None, dtype: torch.dtype) -> None:
    """Replace each quantized weight's parts in `sources` with one `Quantized`."""
    method = None if config is None else check_method(config)
    if method == "bitsandbytes":
        for state_key in [key for key in sources if _BNB_STATE in key]:
            key = state_key.partition(_BNB_STATE)[0]
            sources[key] = _bitsandbytes(key, sources.pop(state_key), sources, dtype)
    elif method == "fp8" and config is not None:
        for key in [key for key, source in sources.items() if source.dtype == torch.float8_e4m3fn]:
            sources[key] = _block_fp8(key, sources, config.get("weight_block_size"), dtype)
    for key, source in sources.items():
        if key.endswith(_SCALE_SUFFIXES) and (method is not None or key.endswith(("_scale_inv", ".absmax"))):
            raise CheckpointError(
                f"The scale {key} is unused: its weight is not stored quantized, or the weight's quant_state "
                "or the checkpoint's quantization_config is missing."
            )
        if source.dtype.is_floating_point and source.dtype.itemsize == 1:
            raise CheckpointError(f"{key} is {source.dtype}, but the checkpoint gives no way to scale it.")


def _take(sources: dict[str, Source], key: str, count: int | None = None) -> Source:
    if key not in sources:
        raise CheckpointError(f"{key} is missing, so its quantized weight cannot be decoded.")
    if count is not None and math.prod(sources[key].shape) != count:
        raise CheckpointError(f"{key} has shape {tuple(sources[key].shape)}, but {count} values are needed.")
    return sources.pop(key)


def _run(source: Source, start: int, stop: int) -> Tensor:
    """Values `[start, stop)` of a vector, or of a matrix with one column."""
    out = torch.empty(stop - start, *source.shape[1:], dtype=source.dtype, device="cpu")
    source.read_into(out, (start, *[0] * (source.ndim - 1)))
    return out.view(-1)


def _pack_checked(key: str, codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    if not scales.isfinite().all() or (fmt.bits == 8 and (codes & 0x7F).eq(0x7F).any()):
        raise NonFiniteError(f"{key} or its scale holds NaN or infinite values.")
    return pack(codes, scales, fmt)


def _bitsandbytes(key: str, state_source: Source, sources: dict[str, Source], dtype: torch.dtype) -> Source:
    try:
        state = json.loads(state_source.read().numpy().tobytes())
        (rows, width), block = map(int, state["shape"]), int(state["blocksize"])
        name = {"nf4": "nf4", "fp4": "bnb_fp4"}[state["quant_type"]]
        blocks = -(-rows * width // block)
        nested_block = int(state.get("nested_blocksize", 0))
        offset = float(state["nested_offset"]) if nested_block else 0.0
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The quant_state of {key} is damaged: {error!r}.") from None
    # bitsandbytes' blocks run on from row to row. Groups that divide both never cross a row or a block.
    fmt = Format(name, math.gcd(width, block), torch.float32)
    data = _take(sources, key)
    unit = data.dtype.itemsize
    if math.prod(data.shape) * unit != (rows * width + 1) // 2 or math.prod(data.shape[1:]) != 1:
        raise CheckpointError(
            f"{key} has shape {tuple(data.shape)}, which cannot hold {rows} x {width} codes."
        )
    absmax = _take(sources, f"{key}.absmax", blocks)
    if not torch.allclose(_take(sources, f"{key}.quant_map", 16).read(torch.float32), code_values(fmt).cpu()):
        raise CheckpointError(f"{key}.quant_map is not bitsandbytes' {state['quant_type']} table.")
    if nested_block:
        nested = _take(sources, f"{key}.nested_absmax", -(-blocks // nested_block))
        nested_map = _take(sources, f"{key}.nested_quant_map", 256)
    elif not absmax.dtype.is_floating_point:
        raise CheckpointError(f"{key}.absmax is quantized, but its quant_state has no nested_blocksize.")

    def make(matrix: int, start: int, stop: int) -> Tensor:
        first, last = start * width, stop * width
        low = first // (2 * unit)
        raw = _run(data, low, -(-last // (2 * unit))).view(torch.uint8)
        codes = torch.stack([raw >> 4, raw & 15], dim=1).view(-1)[first - 2 * unit * low :][: last - first]
        owner = torch.arange(first, last, fmt.group_size, device="cpu") // block
        scales = _run(absmax, first // block, (last - 1) // block + 1)[owner - first // block]
        if nested_block:
            scales = nested_map.read()[scales.long()] * nested.read()[owner // nested_block] + offset
        return _pack_checked(key, codes.view(-1, width), scales.float().view(stop - start, -1), fmt)

    return Quantized(fmt, _Repacked((rows, fmt.row_bytes(width)), make), width, dtype, is_matrix=True)


def _block_fp8(key: str, sources: dict[str, Source], block: Any, dtype: torch.dtype) -> Source:
    data, scale = sources[key], _take(sources, f"{key}_scale_inv")
    *stack, rows, width = data.shape
    block_rows, block_width = block or (rows, width)
    grid = (*stack, -(-rows // block_rows), -(-width // block_width))
    if tuple(scale.shape) != grid and not (block is None and math.prod(scale.shape) == math.prod(grid)):
        raise CheckpointError(f"{key}_scale_inv has shape {tuple(scale.shape)}, but {grid} is needed.")
    if not scale.dtype.is_floating_point:
        raise UnsupportedError(f"{key}_scale_inv is {scale.dtype}; only floating-point scales can be read.")
    fmt = Format("fp8", block_width, torch.float32)

    def make(matrix: int, start: int, stop: int) -> Tensor:
        codes = torch.empty(*[1] * len(stack), stop - start, width, dtype=data.dtype, device="cpu")
        data.read_into(codes, (*[matrix] * len(stack), start, 0))
        scales = scale.read(torch.float32).view(-1, *grid[-2:])[matrix]
        by_row = scales[torch.arange(start, stop, device="cpu") // block_rows]
        return _pack_checked(key, codes.view(torch.uint8).view(-1, width), by_row, fmt)

    sources.pop(key)
    return Quantized(
        fmt, _Repacked((*stack, rows, fmt.row_bytes(width)), make), width, dtype, is_matrix=False
    )
