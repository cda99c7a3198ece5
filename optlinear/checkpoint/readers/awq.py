"""AWQ checkpoints in the GEMM layout. Each int32 holds one input's 4-bit codes for eight outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.readers.entries import GROUP, NAMES, SIZE, check_group
from optlinear.checkpoint.readers.parts import Sources, finite, from_parts, rows_of, take_matrix
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader, unsupported
from optlinear.checkpoint.sources import Source
from optlinear.formats import FLOAT_DTYPES, Format


@register_reader
class AWQ(Reader):
    method = "awq"
    description = "AWQ (GEMM)"
    companions = (".qzeros",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        for field in ("version", "format", "checkpoint_format"):
            layout = str(getattr(config.get(field), "value", config.get(field)) or "gemm").lower()
            if layout != "gemm":
                raise unsupported(f"awq in the {layout} layout")
        bits = SIZE.read(config, "bits") or SIZE.read(config, "w_bit", 4)
        if bits != 4:
            raise unsupported(f"awq of {bits} bits")
        self.group_size = GROUP.read(config, "group_size") or GROUP.read(config, "q_group_size", 128)

    def _format(self, width: int, scale_dtype: torch.dtype) -> Format:
        return Format(
            "int4", width if self.group_size == -1 else self.group_size, scale_dtype, zero_point=True
        )

    def combine(self, sources: Sources, dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        for stem in [key.removesuffix(".qweight") for key in sources if key.endswith(".qweight")]:
            sources[f"{stem}.weight"] = self._weight(stem, sources, dtype)

    def _weight(self, stem: str, sources: Sources, dtype: torch.dtype) -> Source:
        codes = take_matrix(sources, f"{stem}.qweight", torch.int32)
        width, words = codes.shape[-2:]
        check_group(f"{stem}.scales", self._format(width, torch.float16).group_size, width)
        groups = self._format(width, torch.float16).groups(width)
        scales = take_matrix(sources, f"{stem}.scales", *FLOAT_DTYPES, shape=(groups, 8 * words))
        zeros = take_matrix(sources, f"{stem}.qzeros", torch.int32, shape=(groups, words))

        def read_codes(matrix: int, start: int, stop: int) -> Tensor:
            data = _by_output(codes, start, stop)
            stream = data[:, ::2].contiguous()
            stream[:, : width // 2] |= data[:, 1::2] << 4
            return stream

        return from_parts(
            self._format(width, scales.dtype),
            (8 * words, width),
            dtype,
            is_matrix=True,
            stream=read_codes,
            scales=lambda *rows: finite(f"{stem}.scales", rows_of(scales.transpose(0, 1))(*rows)),
            zeros=lambda _, start, stop: _by_output(zeros, start, stop),
        )

    def planned_format(self, layer: StoredLayer) -> Format | None:
        # AutoAWQ leaves out a layer whose name has one of these anywhere in it.
        spared = NAMES.read(self.config, "modules_to_not_convert", ())
        is_dense = any(part in name for part in spared for name in layer.names)
        return None if is_dense else self._format(layer.width, torch.float16)


def _by_output(source: Source, start: int, stop: int) -> Tensor:
    """The codes of these outputs, a byte each: `[outputs, inputs]`."""
    words = rows_of(source.transpose(0, 1))(0, start // 8, -(-stop // 8))
    data = words.view(torch.uint8).unflatten(1, (-1, 4))
    out = data.new_empty(len(data), 8, data.shape[1])
    for nibble, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        out[:, output] = data[:, :, nibble // 2] >> 4 * (nibble % 2) & 15
    return out.flatten(0, 1)[start % 8 :][: stop - start]
