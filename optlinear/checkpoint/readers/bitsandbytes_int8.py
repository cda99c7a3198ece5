"""bitsandbytes' 8-bit checkpoints: int8 codes, and each row's largest magnitude."""

from collections.abc import Mapping
from typing import Any

import torch

from optlinear.checkpoint.readers.entries import NAMES
from optlinear.checkpoint.readers.parts import Grid, Sources, as_stream, from_parts, rows_of, take_matrix
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, method_of, register_reader, unsupported
from optlinear.formats import Format


@register_reader
class BitsAndBytesInt8(Reader):
    method = "bitsandbytes"
    description = "bitsandbytes 8-bit"
    companions = (".SCB",)

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        # The oldest checkpoints name no method.
        return method_of(config) in (cls.method, "None") and bool(config.get("load_in_8bit"))

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for key in [
            k for k, source in sources.items() if source.dtype == torch.int8 and k.endswith(".weight")
        ]:
            data, order = take_matrix(sources, key, torch.int8), sources.pop(f"{key}_format", None)
            if order is not None and order.read().any():
                raise unsupported(f"bitsandbytes 8-bit, with {key} in an order for one kind of GPU")
            scales = Grid(sources, key.removesuffix("weight") + "SCB", data.shape, (1, data.shape[-1]))
            fmt, stream = row_format(data.shape[-1]), rows_of(as_stream(data))
            sources[key] = from_parts(fmt, data.shape, dtype, True, stream=stream, scales=scales)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        is_dense = layer.is_experts or layer.is_among(NAMES.read(self.config, "llm_int8_skip_modules"))
        return None if is_dense else row_format(layer.width)


def row_format(width: int) -> Format:
    return Format("int8", width, torch.float32, over_127=True)
