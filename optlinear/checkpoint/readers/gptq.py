"""GPTQ checkpoints of 4 or 8 bits. Each tensor has the outputs along its last dimension."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.readers.parts import (
    Orders,
    Sources,
    finite,
    from_parts,
    planned_orders,
    rows_of,
    take_matrix,
)
from optlinear.checkpoint.readers.quantized import take
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, method_of, register_reader, unsupported
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.formats import FLOAT_DTYPES, Format
from optlinear.formats.packing import unpack_bits

_VERSIONS = ("gptq", "gptq_v2")


@register_reader
class GPTQ(Reader):
    method = "gptq"
    description = "GPTQ of 4 or 8 bits"
    companions = (".qzeros", ".g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        named = {str(config[field]).lower() for field in ("checkpoint_format", "format") if config.get(field)}
        if other := sorted(named - set(_VERSIONS)) or ["marlin"] * bool(config.get("is_marlin_format")):
            raise unsupported(f"gptq in the {other[0]} format")
        if len(named) > 1:
            raise CheckpointError(
                "The checkpoint's quantization_config names both gptq and gptq_v2 as its format."
            )
        if config.get("adapter") or not str(config.get("pack_dtype") or "int32").endswith("int32"):
            raise unsupported("gptq with an EoRA adapter, or with words other than int32")
        self.is_first_version = "gptq_v2" not in (*named, method_of(config))
        self.exceptions: Mapping[str, Mapping[str, Any]] = config.get("dynamic") or {}
        for own in (config, *({**config, **changes} for changes in self.exceptions.values())):
            if own.get("bits") not in (4, 8):
                raise unsupported(f"gptq of {own.get('bits')} bits")

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        return method_of(config) in _VERSIONS

    def _settings(self, *names: str) -> Mapping[str, Any] | None:
        """One layer's settings, with the first per-layer override applied. None if the layer is excluded."""
        for pattern, changes in self.exceptions.items():
            if any(re.match(re.sub(r"^[-+]:", "", pattern), name) for name in names):
                return None if pattern.startswith("-:") else {**self.config, **changes}
        return self.config

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        orders, found = Orders(), []
        for stem in [key.removesuffix(".qweight") for key in sources if key.endswith(".qweight")]:
            settings = self._settings(stem) or self.config
            codes = take_matrix(sources, f"{stem}.qweight", torch.int32)
            width, key = codes.shape[0] * 32 // settings["bits"], f"{stem}.g_idx"
            group = _group_size(settings, width)
            orders.add(
                key, take(sources, key) if key in sources or settings.get("desc_act") else None, width, group
            )
            found.append((stem, codes, settings["bits"], group))
        for stem, codes, bits, group in found:
            sources[f"{stem}.weight"] = self._weight(stem, codes, bits, group, sources, orders, dtype)

    def _weight(
        self,
        stem: str,
        codes: Source,
        bits: int,
        group: int,
        sources: Sources,
        orders: Orders,
        dtype: torch.dtype,
    ) -> Source:
        per_word = 32 // bits
        width, rows = codes.shape[0] * per_word, codes.shape[-1]
        groups = -(-width // group)
        scales = take_matrix(sources, f"{stem}.scales", *FLOAT_DTYPES, shape=(groups, rows))
        zeros = take_matrix(sources, f"{stem}.qzeros", torch.int32, shape=(groups, -(-rows // per_word)))
        # GPTQ counts 8-bit codes from 0, and int8 is two's complement.
        flip = 0x80 if bits == 8 else 0

        def read_codes(matrix: int, start: int, stop: int) -> Tensor:
            return rows_of(codes.transpose(0, 1))(matrix, start, stop).view(torch.uint8).bitwise_xor_(flip)

        def read_scales(matrix: int, start: int, stop: int) -> Tensor:
            return finite(f"{stem}.scales", rows_of(scales.transpose(0, 1))(matrix, start, stop))

        def read_zeros(matrix: int, start: int, stop: int) -> Tensor:
            words = rows_of(zeros.transpose(0, 1))(matrix, start // per_word, -(-stop // per_word))
            if self.is_first_version:
                # Zero points are stored minus 1. GPTQModel subtracts from whole words, so a 0 borrows from
                # its neighbour.
                words += 0x11111111 if bits == 4 else 0x01010101
            data = words.T.reshape(-1).view(torch.uint8).view(groups, -1)
            first = start % per_word
            return unpack_bits(data, bits, first + stop - start)[:, first:].T ^ flip

        table, read_order = orders.of(f"{stem}.g_idx")
        fmt = Format(f"int{bits}", group, scales.dtype, zero_point=True, orders=table)
        return from_parts(
            fmt,
            (rows, width),
            dtype,
            True,
            stream=read_codes,
            scales=read_scales,
            zeros=read_zeros,
            order=read_order,
        )

    def planned_format(self, layer: StoredLayer) -> Format | None:
        settings, listed = self._settings(*layer.names), self.config.get("modules_in_block_to_quantize")
        is_listed = not listed or layer.is_among(name for names in listed for name in names)
        if settings is None or not is_listed or layer.is_among(self.config.get("modules_to_not_convert")):
            return None
        group = _group_size(settings, layer.width)
        is_ordered = settings.get("desc_act") and not settings.get("static_groups") and group < layer.width
        orders = planned_orders(layer.width) if is_ordered else None
        return Format(f"int{settings['bits']}", group, torch.float16, zero_point=True, orders=orders)


def _group_size(settings: Mapping[str, Any], width: int) -> int:
    size = settings.get("group_size", 128)
    return width if size in (-1, None) else size
