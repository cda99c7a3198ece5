"""MXFP4 experts, as gpt-oss ships: blocks of 32 codes, and a power of two for each."""

from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.readers.entries import NAMES
from optlinear.checkpoint.readers.parts import Grid, Sources, from_parts, rows_of
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader
from optlinear.errors import CheckpointError
from optlinear.formats import Format, get_format
from optlinear.formats.format import E8M0

_FORMAT = get_format("mxfp4")


@register_reader
class MXFP4(Reader):
    method = "mxfp4"
    description = "MXFP4"

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for name in [name for name in sources if name.endswith("_blocks")]:
            key, blocks = name.removesuffix("_blocks"), sources.pop(name)
            if blocks.dtype != torch.uint8 or blocks.ndim != 4 or blocks.shape[3] != 16:
                raise CheckpointError(
                    f"{name} is {blocks.dtype} of shape {tuple(blocks.shape)}, but torch.uint8 of shape "
                    "(experts, outputs, blocks, 16) is needed."
                )
            experts, rows, count, _ = blocks.shape
            shape, stream = (
                (experts, rows, 32 * count),
                blocks.viewed((experts, rows, 16 * count), torch.uint8),
            )
            scales = Grid(sources, f"{key}_scales", shape, (1, 32), (E8M0,), E8M0)
            # The dense model's experts are `[experts, in, out]`.
            sources[key] = from_parts(_FORMAT, shape, dtype, stream=rows_of(stream), scales=scales).transpose(
                1, 2
            )

    def planned_format(self, layer: StoredLayer) -> Format | None:
        is_packed = layer.is_experts and not layer.is_among(NAMES.read(self.config, "modules_to_not_convert"))
        return _FORMAT if is_packed else None
