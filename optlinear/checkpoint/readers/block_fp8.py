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
from optlinear.checkpoint.readers.quantized import Quantized, take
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
        if data.dtype != E4M3:
            shape = (*data.shape[:-1], 2 * data.shape[-1])
            scales = Grid(sources, name, shape, (1, _MXFP4.group_size), (E8M0,), E8M0)
            return from_parts(_MXFP4, shape, dtype, stream=rows_of(as_stream(data)), scales=scales)
        stored_scales = take(sources, name)

        def packed(transposed: bool) -> Quantized:
            codes = as_stream(data).transpose(1, 2) if transposed else as_stream(data)
            block = self.block or data.shape[-2:]
            block = block[::-1] if transposed else block
            allowed = (*FLOAT_DTYPES, E8M0)
            scales = Grid({name: stored_scales}, name, codes.shape, block, allowed, E8M0, transposed)
            fmt = Format("fp8", block[1], torch.float32)
            return from_parts(fmt, codes.shape, dtype, stream=rows_of(codes), scales=scales)

        weight = packed(transposed=False)
        # Some models store fused experts as `[experts, in, out]`. Only the model can tell.
        if data.ndim == 3:
            weight.other_way = packed(transposed=True)
            weight.other_way.other_way = weight
        return weight

    def planned_format(self, layer: StoredLayer) -> Format | None:
        spared = NAMES.read(self.config, "modules_to_not_convert") or NAMES.read(
            self.config, "ignored_layers"
        )
        if layer.is_among(spared):
            return None
        if layer.is_experts and self.config.get("expert_dtype") == "fp4":
            return _MXFP4
        return Format("fp8", self.block[1] if self.block else layer.width, torch.float32)
