"""GPTQ checkpoints of 4 or 8 bits. Each tensor has the outputs along its last dimension."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.checkpoint.readers.entries import (
    FLAG,
    GROUP,
    NAME_LISTS,
    NAMES,
    SECTIONS,
    SIZE,
    check_group,
    pattern_of,
)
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


class _Settings(NamedTuple):
    """How some layers are stored. A `group_size` of -1 stands for whole rows."""

    bits: int
    group_size: int
    has_order: bool
    has_static_groups: bool
    is_symmetric: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_Settings":
        bits = SIZE.read(config, "bits")
        if bits not in (4, 8):
            raise unsupported(f"gptq of {bits} bits")
        group_size = GROUP.read(config, "group_size", -1 if "group_size" in config else 128)
        flags = (FLAG.read(config, name, False) for name in ("desc_act", "static_groups", "sym"))
        return cls(bits, group_size, *flags)

    def group(self, width: int) -> int:
        return width if self.group_size == -1 else self.group_size


@register_reader
class GPTQ(Reader):
    method = "gptq"
    description = "GPTQ of 4 or 8 bits"
    companions = (".qzeros", ".g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        named = {str(config[field]).lower() for field in ("checkpoint_format", "format") if config.get(field)}
        other = sorted(named - set(_VERSIONS)) or ["marlin"] * bool(config.get("is_marlin_format"))
        if other:
            raise unsupported(f"gptq in the {other[0]} format")
        if len(named) > 1 or ("gptq" in named and method_of(config) == "gptq_v2"):
            raise CheckpointError(
                "The checkpoint's quantization_config names both gptq and gptq_v2 as its format."
            )
        if config.get("adapter") or not str(config.get("pack_dtype") or "int32").endswith("int32"):
            raise unsupported("gptq with an EoRA adapter, or with words other than int32")
        self.is_first_version = "gptq_v2" not in (*named, method_of(config))
        self.usual = _Settings.of(config)
        self.exceptions: list[tuple[re.Pattern[str], _Settings | None]] = []
        for pattern, changes in SECTIONS.read(config, "dynamic", {}).items():
            own = None if pattern.startswith("-:") else _Settings.of({**config, **changes})
            self.exceptions.append((pattern_of(re.sub(r"^[-+]:", "", pattern)), own))

    @classmethod
    def matches(cls, config: Mapping[str, Any]) -> bool:
        return method_of(config) in _VERSIONS

    def _settings(self, *names: str) -> _Settings | None:
        """One layer's settings, with the first per-layer override applied. None if the layer is excluded."""
        for pattern, settings in self.exceptions:
            if any(map(pattern.match, names)):
                return settings
        return self.usual

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        orders, found = Orders(), []
        for stem in [key.removesuffix(".qweight") for key in sources if key.endswith(".qweight")]:
            settings = self._settings(stem) or self.usual
            codes = take_matrix(sources, f"{stem}.qweight", torch.int32)
            width, key = codes.shape[0] * 32 // settings.bits, f"{stem}.g_idx"
            order = take(sources, key) if key in sources or settings.has_order else None
            if order is None:
                check_group(f"{stem}.scales", settings.group(width), width)
            orders.add(key, order, width, settings.group(width))
            found.append((stem, codes, settings))
        for stem, codes, settings in found:
            sources[f"{stem}.weight"] = self._weight(stem, codes, settings, sources, orders, dtype)

    def _weight(
        self,
        stem: str,
        codes: Source,
        settings: _Settings,
        sources: Sources,
        orders: Orders,
        dtype: torch.dtype,
    ) -> Source:
        bits, per_word = settings.bits, 32 // settings.bits
        width, rows = codes.shape[0] * per_word, codes.shape[-1]
        group = settings.group(width)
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
            points = unpack_bits(data, bits, first + stop - start)[:, first:].T
            if settings.is_symmetric:
                self._check_version(stem, points, bits)
            return points ^ flip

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

    def _check_version(self, stem: str, points: Tensor, bits: int) -> None:
        """A symmetric weight's zero points are the middle code. The wrong version moves them all by one."""
        named, other = _VERSIONS if self.is_first_version else reversed(_VERSIONS)
        moved = 2 ** (bits - 1) + (1 if self.is_first_version else -1)
        if (points == moved).all():
            raise CheckpointError(
                f"{stem}.qzeros is in the {other} format, but the checkpoint's quantization_config names "
                f"{named}. Set its checkpoint_format and format to {other!r}."
            )

    def planned_format(self, layer: StoredLayer) -> Format | None:
        settings, listed = (
            self._settings(*layer.names),
            NAME_LISTS.read(self.config, "modules_in_block_to_quantize"),
        )
        is_listed = not listed or layer.is_among(name for names in listed for name in names)
        # GPTQ's makers quantize the language model alone.
        if (
            settings is None
            or layer.is_in_tower
            or not is_listed
            or layer.is_among(NAMES.read(self.config, "modules_to_not_convert"))
        ):
            return None
        group = settings.group(layer.width)
        is_ordered = settings.has_order and not settings.has_static_groups and group < layer.width
        orders = planned_orders(layer.width) if is_ordered else None
        return Format(f"int{settings.bits}", group, torch.float16, zero_point=True, orders=orders)
