"""bitsandbytes' 4-bit checkpoints: NF4 or FP4, with or without double quantization."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.readers.entries import NAMES, check_group, is_size
from optlinear.checkpoint.readers.parts import finite
from optlinear.checkpoint.readers.quantized import Quantized, Repacked, pack_checked, take
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, method_of, register_reader
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.formats import Format, code_values

_STATE = ".quant_state.bitsandbytes__"
_USUAL_BLOCK = 64


@register_reader
class BitsAndBytes(Reader):
    method = "bitsandbytes"
    description = "bitsandbytes 4-bit"
    companions = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        # The oldest checkpoints name no method.
        return method_of(config) == cls.method if config.get("quant_method") else "load_in_4bit" in config

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for state_key in [key for key in sources if _STATE in key]:
            key = state_key.partition(_STATE)[0]
            sources[key] = _weight(key, sources.pop(state_key), sources, dtype)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        # bitsandbytes quantizes linear layers only.
        if layer.is_experts or layer.is_among(NAMES.read(self.config, "llm_int8_skip_modules")):
            return None
        return Format("nf4", math.gcd(layer.width, _USUAL_BLOCK), torch.float32)


def _weight(key: str, state_source: Source, sources: dict[str, Source], dtype: torch.dtype) -> Source:
    try:
        state = json.loads(state_source.read().numpy().tobytes())
        (rows, width), block = state["shape"], state["blocksize"]
        name = {"nf4": "nf4", "fp4": "bnb_fp4"}[state["quant_type"]]
        nested_block = state.get("nested_blocksize", 0)
        if not all(map(is_size, (rows, width, block, nested_block or 1))):
            raise ValueError("its shape and block sizes must be positive integers")
        offset = float(state["nested_offset"]) if nested_block else 0.0
    except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"The quant_state of {key} is damaged: {error!r}.") from None
    blocks = -(-rows * width // block)
    # bitsandbytes' blocks run on from row to row. Groups that divide both never cross a row or a block.
    fmt = Format(name, math.gcd(width, block), torch.float32)
    data = take(sources, key)
    unit = data.dtype.itemsize
    if math.prod(data.shape) * unit != (rows * width + 1) // 2 or math.prod(data.shape[1:]) != 1:
        raise CheckpointError(
            f"{key} has shape {tuple(data.shape)}, which cannot hold {rows} x {width} codes."
        )
    absmax = take(sources, f"{key}.absmax", blocks)
    check_group(f"{key}.absmax", block, rows * width)
    if not torch.allclose(take(sources, f"{key}.quant_map", 16).read(torch.float32), code_values(fmt).cpu()):
        raise CheckpointError(f"{key}.quant_map is not bitsandbytes' {state['quant_type']} table.")
    if nested_block:
        nested = take(sources, f"{key}.nested_absmax", -(-blocks // nested_block))
        check_group(f"{key}.nested_absmax", nested_block, blocks)
        nested_map = take(sources, f"{key}.nested_quant_map", 256)
    elif not absmax.dtype.is_floating_point:
        raise CheckpointError(f"{key}.absmax is quantized, but its quant_state has no nested_blocksize.")

    def make(matrix: int, start: int, stop: int) -> Tensor:
        first, last = start * width, stop * width
        low = first // (2 * unit)
        raw = data.read_rows(low, -(-last // (2 * unit))).view(-1).view(torch.uint8)
        codes = torch.stack([raw >> 4, raw & 15], dim=1).view(-1)[first - 2 * unit * low :][: last - first]
        owner = torch.arange(first, last, fmt.group_size, device="cpu") // block
        scales = absmax.read_rows(first // block, (last - 1) // block + 1).view(-1)[owner - first // block]
        if nested_block:
            outer = finite(f"{key}.nested_absmax", nested.read()[owner // nested_block])
            scales = nested_map.read()[scales.long()] * outer + offset
        finite(f"{key}.absmax", scales)
        return pack_checked(key, codes.view(-1, width), scales.float().view(stop - start, -1), fmt)

    return Quantized(fmt, Repacked((rows, fmt.row_bytes(width)), make), width, dtype, is_matrix=True)
