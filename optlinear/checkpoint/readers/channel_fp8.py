"""FP8 checkpoints with one scale for each output, as Meta ships Llama."""

from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.readers.entries import NAMES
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
from optlinear.formats import Format
from optlinear.formats.format import E4M3


@register_reader
class ChannelFP8(Reader):
    method = "fbgemm_fp8"
    description = "per-channel FP8"

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for key in [key for key, source in sources.items() if source.dtype == E4M3]:
            sources[key] = _weight(key, sources, dtype)
        drop_activation_scales(sources)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        is_dense = layer.is_among(NAMES.read(self.config, "modules_to_not_convert"))
        return None if is_dense else Format("fp8", layer.width, torch.float32)


def _weight(key: str, sources: Sources, dtype: torch.dtype) -> Source:
    codes = as_stream(take_matrix(sources, key, E4M3))
    # The only stacks are Llama 4's experts, which are `[experts, in, out]`.
    rows = codes.transpose(1, 2) if codes.ndim == 3 else codes
    scales = Grid(sources, f"{key}_scale", rows.shape, (1, rows.shape[-1]))
    fmt = Format("fp8", rows.shape[-1], torch.float32)
    weight = from_parts(fmt, rows.shape, dtype, stream=rows_of(rows), scales=scales)
    return weight.transpose(1, 2) if codes.ndim == 3 else weight
