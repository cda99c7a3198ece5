"""FP8 checkpoints with one scale for each block of a weight, as DeepSeek ships. Experts may be MXFP4."""

from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.readers.entries import BLOCK, NAMES
from optlinear.checkpoint.readers.parts import (
    Grid,
    Sources,
    as_stream,
    drop_activation_scales,
    from_parts,
    rows_of,
    take_matrix,
)
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader
from optlinear.checkpoint.sources import Source
from optlinear.formats import FLOAT_DTYPES, Format, get_format
from optlinear.formats.format import E4M3, E8M0

_MXFP4 = get_format("mxfp4")


@register_reader
class BlockFP8(Reader):
    method = "fp8"
    description = "block-scaled FP8"
    companions = ("_scale_inv",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.block = BLOCK.read(config, "weight_block_size")

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for key in [key for key, source in sources.items() if source.dtype in (E4M3, torch.int8)]:
            sources[key] = self._weight(key, sources, dtype)
        drop_activation_scales(sources)

    def _weight(self, key: str, sources: Sources, dtype: torch.dtype) -> Source:
        data, stem = take_matrix(sources, key, E4M3, torch.int8), key.removesuffix("weight")
        names = (f"{key}_scale_inv", f"{key}_scale", f"{stem}scale", f"{stem}qscale_weight")
        name = next((name for name in names if name in sources), names[0])
        if data.dtype == E4M3:
            shape, fmt = tuple(data.shape), self._format(data.shape[-1])
            scales = Grid(sources, name, shape, self.block or shape[-2:], (*FLOAT_DTYPES, E8M0), E8M0)
        else:
            shape, fmt = (*data.shape[:-1], 2 * data.shape[-1]), _MXFP4
            scales = Grid(sources, name, shape, (1, fmt.group_size), (E8M0,), E8M0)
        return from_parts(fmt, shape, dtype, stream=rows_of(as_stream(data)), scales=scales)

    def _format(self, width: int) -> Format:
        return Format("fp8", self.block[1] if self.block else width, torch.float32)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        spared = NAMES.read(self.config, "modules_to_not_convert") or NAMES.read(
            self.config, "ignored_layers"
        )
        if layer.is_among(spared):
            return None
        return (
            _MXFP4
            if layer.is_experts and self.config.get("expert_dtype") == "fp4"
            else self._format(layer.width)
        )
