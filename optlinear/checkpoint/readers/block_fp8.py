"""FP8 checkpoints with one scale for each block of a weight, as DeepSeek-V3 ships."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.readers.quantized import Quantized, Repacked, pack_checked, take
from optlinear.checkpoint.readers.reader import Reader, register_reader, unsupported
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError, UnsupportedError
from optlinear.formats import Format


@register_reader
class BlockFP8(Reader):
    method = "fp8"
    description = "block-scaled FP8"
    companions = ("_scale_inv",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if config.get("activation_scheme", "dynamic") != "dynamic":
            raise unsupported(f"fp8 with activation_scheme={config['activation_scheme']}")
        self.block = config.get("weight_block_size")

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for key in [key for key, source in sources.items() if source.dtype == torch.float8_e4m3fn]:
            sources[key] = _weight(key, sources, self.block, dtype)

    def planned_format(self, width: int, is_experts: bool) -> Format:
        return Format("fp8", self.block[1] if self.block else width, torch.float32)


def _weight(key: str, sources: dict[str, Source], block: Sequence[int] | None, dtype: torch.dtype) -> Source:
    data, scale = sources[key], take(sources, f"{key}_scale_inv")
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
        return pack_checked(key, codes.view(torch.uint8).view(-1, width), by_row, fmt)

    sources.pop(key)
    return Quantized(fmt, Repacked((*stack, rows, fmt.row_bytes(width)), make), width, dtype, is_matrix=False)
