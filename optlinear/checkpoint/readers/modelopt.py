"""NVIDIA ModelOpt's checkpoints: NVFP4, and the FP8 that some of their layers are in."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Any

import torch

from optlinear.checkpoint.readers.block_fp8 import BlockFP8
from optlinear.checkpoint.readers.entries import NAMES, SECTION, SECTIONS
from optlinear.checkpoint.readers.parts import (
    Grid,
    Sources,
    as_stream,
    drop_activation_scales,
    from_parts,
    global_factor,
    rows_of,
    take_matrix,
)
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, method_of, register_reader, unsupported
from optlinear.checkpoint.sources import Source
from optlinear.formats import Format, get_format
from optlinear.formats.format import E4M3

# Some checkpoints have their settings here alone, and none in `config.json`.
SETTINGS_FILE = "hf_quant_config.json"
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


@register_reader
class ModelOpt(Reader):
    """Reads ModelOpt's layers, and leaves the others to `rest`.

    Attributes:
        rest: Set if the model was block FP8 before, and ModelOpt has replaced only some of its layers.
    """

    method = "modelopt"
    description = "ModelOpt NVFP4 and FP8"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(SECTION.read(config, "quantization") or config)
        self.rest = BlockFP8(config) if method_of(config) == BlockFP8.method else None
        layers = SECTIONS.read(self.config, "quantized_layers", {})
        self.by_layer = {name: own.get("quant_algo") for name, own in layers.items()}
        self.algorithm = None if self.by_layer else self.config.get("quant_algo", "NVFP4")
        for algorithm in self.by_layer.values() or [self.algorithm]:
            if algorithm not in _NVFP4 + _FP8:
                raise unsupported(f"ModelOpt's {algorithm}")

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        inner = config.get("quantization")
        settings = inner if inner and isinstance(inner, Mapping) else config
        return method_of(config).startswith(cls.method) or "quant_algo" in settings

    @classmethod
    def recognises(cls, keys: Collection[str]) -> bool:
        return any(key.endswith("weight_scale_2") for key in keys)

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for key, source in list(sources.items()):
            # Llama 4's and gpt-oss's experts stay fused, as `[experts, in, out]`.
            is_fused = source.ndim == 3 and f"{key}_weight_scale" in sources
            if not is_fused and not key.endswith(".weight"):
                continue
            scale_key = f"{key}_weight_scale" if is_fused else f"{key}_scale"
            if source.dtype == torch.uint8:
                read = _nvfp4
            elif source.dtype == E4M3 and self.rest is None:
                read = _fp8
            else:
                continue
            codes = as_stream(take_matrix(sources, key, source.dtype))
            weight = read(codes.transpose(1, 2) if is_fused else codes, scale_key, sources, dtype)
            sources[key] = weight.transpose(1, 2) if is_fused else weight
        if self.rest is not None:
            self.rest.combine(sources, dtype, metadata)
        drop_activation_scales(sources)

    def planned_format(self, layer: StoredLayer) -> Format | None:
        def is_named(pattern: str) -> bool:
            # It may name a module above the layer, and may leave the model's own prefix out.
            return any(fnmatch(f".{name}.", f"*.{pattern}.*") for name in layer.names)

        algorithm = next((own for name, own in self.by_layer.items() if is_named(name)), self.algorithm)
        spared = NAMES.read(self.config, "ignore") or NAMES.read(self.config, "exclude_modules", ())
        if algorithm is None or any(map(is_named, spared)):
            return None if self.rest is None else self.rest.planned_format(layer)
        return get_format("nvfp4") if algorithm in _NVFP4 else Format("fp8", layer.width, torch.float32)


def _nvfp4(codes: Source, scale_key: str, sources: Sources, dtype: torch.dtype) -> Source:
    fmt, shape = get_format("nvfp4"), (*codes.shape[:-1], 2 * codes.shape[-1])
    scales = Grid(sources, scale_key, shape, (1, fmt.group_size), (E4M3,), E4M3, transposed=codes.ndim == 3)
    factors = global_factor(sources, f"{scale_key}_2", shape, divides=False)
    return from_parts(fmt, shape, dtype, stream=rows_of(codes), scales=scales, factors=factors)


def _fp8(codes: Source, scale_key: str, sources: Sources, dtype: torch.dtype) -> Source:
    rows, width = codes.shape[-2:]
    is_single = scale_key in sources and sources[scale_key].shape.numel() == 1
    scales = Grid(sources, scale_key, codes.shape, (rows if is_single else 1, width))
    fmt = Format("fp8", width, torch.float32)
    return from_parts(fmt, codes.shape, dtype, stream=rows_of(codes), scales=scales)
