"""The base as a compressed-tensors checkpoint with unquantized activations, for vLLM and SGLang."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.checkpoint.writers.model_folder import Matrix, ModelFolder
from optlinear.checkpoint.writers.target import Trained, regrouped
from optlinear.formats import Fields, Format, get_format
from optlinear.formats.format import E4M3
from optlinear.formats.packing import pack_bits
from optlinear.layers.sites import Site
from optlinear.log import warn

# For each format: the layout's name, and the group sizes that vLLM has kernels for. None is a whole row.
_LAYOUTS = {
    "int4": ("pack-quantized", (32, 64, 128, None)),
    "int8": ("pack-quantized", (32, 64, 128, None)),
    "fp8": ("float-quantized", (None,)),
    "mxfp4": ("mxfp4-pack-quantized", (32,)),
    "nvfp4": ("nvfp4-pack-quantized", (16,)),
}


# The config names this file, which never exists, so that plain transformers stops and shows the reason.
SERVERS_ONLY_FILE = "transformers-misreads-these-experts--use-vLLM-SGLang-or-optlinear.Init.safetensors"


class CompressedTensorsTarget(ModelFolder):
    """The whole model gets one scheme, as transformers opens no more than one.

    Attributes:
        group_size: The largest that divides every row and every group. None if each row has one scale.
    """

    name = "compressed-tensors"
    formats = tuple(_LAYOUTS)

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        layers = [(w.key, w.format, w.width) for w in self.quantized if w.format is not None]
        self.format, self.dtype = layers[0][1], self.quantized[0].like.dtype
        for key, fmt, width in layers:
            if (why := self._obstacle(fmt, width)) is not None:
                raise self.inexact(key, why)
        sizes = [size for _, fmt, width in layers for size in (fmt.group_width(width), width)]
        by_row = self.format.scale_dtype.itemsize > 1 and all(f.group_size >= width for _, f, width in layers)
        self.group_size = None if by_row else math.gcd(*sizes, self.format.group_size if self._is_fp4 else 0)
        self.layout, served = _LAYOUTS[self.format.name]
        if self.group_size not in served:
            sizes_text = ", ".join("a whole row" if size is None else str(size) for size in served)
            warn(
                f"The base is exported as {self.format.name} in groups of {self.group_size}, which "
                f"transformers opens. vLLM needs groups of {sizes_text}: set group_size before training."
            )
        has_experts = any(weight.site is not None and weight.site.is_experts for weight in self.quantized)
        # transformers leaves out the global scales and the zero points of experts.
        if has_experts and (self.format.name == "nvfp4" or self.format.zero_point):
            self.more_config = {"transformers_weights": SERVERS_ONLY_FILE}
        if self.format.name == "fp8" and self.dtype not in (torch.float32, self.format.scale_dtype):
            warn(
                f"transformers rounds the exported fp8 scales to {self.dtype}, unless it is given "
                "quantization_config=CompressedTensorsConfig(dequantize=True). vLLM keeps them."
            )

    @property
    def _is_fp4(self) -> bool:
        return self.format.name in ("mxfp4", "nvfp4")

    def _obstacle(self, fmt: Format, width: int) -> str | None:
        if fmt.name not in self.formats or fmt.over_127 or (fmt.zero_point and fmt.name == "fp8"):
            return f"it is {fmt.spec}"
        if fmt.orders:
            return "its columns are in GPTQ's act-order"
        if (fmt.name, fmt.zero_point) != (self.format.name, self.format.zero_point):
            return f"it is {fmt.spec} and other layers are {self.format.spec}"
        usual = get_format(fmt.name)
        if self._is_fp4 and (fmt != usual or width % usual.group_size):
            return f"it is {fmt.spec} at width {width}, and the layout has whole groups of {usual.group_size}"
        return None

    @classmethod
    def merged_format(cls, name: str, width: int, dtype: torch.dtype) -> Format:
        if name == "fp8":
            return Format(name, width, torch.float32 if dtype == torch.float16 else dtype)
        return Format(name, 64, dtype) if name == "int8" else get_format(name)

    @classmethod
    def packs(cls, site: Site) -> bool:
        return not site.transposed

    def tensors(self, matrices: list[Matrix]) -> Iterator[tuple[str, Tensor]]:
        for path, fields, fmt, width in matrices:
            fields = regrouped(fields, fmt, width, self.group_size or width)
            if fmt.name == "fp8":
                parts = {"": fields.stream.contiguous().view(E4M3), "_scale": fields.full_scales()}
            elif fmt.name == "mxfp4":
                parts = {"_packed": fields.stream, "_scale": fields.scales.view(torch.uint8)}
            elif fmt.name == "nvfp4":
                parts = self._nvfp4(path, fields, [matrix.fields for matrix in matrices])
            else:
                parts = self._integers(path, fields, fmt.bits, width)
            yield from ((f"{path}.weight{end}", part.contiguous()) for end, part in parts.items())

    def _integers(self, path: str, fields: Fields, bits: int, width: int) -> dict[str, Tensor]:
        # Packed integers count from 0. So do int4's codes, but int8 is two's complement.
        flip = 0x80 if bits == 8 else 0
        parts = {
            "_packed": _as_words(fields.stream ^ flip),
            # Servers cast the scales to the model's dtype.
            "_scale": self.exactly(path, fields.scales, self.dtype),
            "_shape": torch.tensor([len(fields.stream), width], device="cpu"),
        }
        if fields.zeros is not None:
            parts["_zero_point"] = _as_words(pack_bits(fields.zeros.T ^ flip, bits)).T
        return parts

    def _nvfp4(self, path: str, fields: Fields, siblings: list[Fields]) -> dict[str, Tensor]:
        """Convert NVFP4 scales.

        The layout has one factor for a matrix, which matrices that a server fuses must share.
        """
        assert fields.factors is not None
        times, over = fields.factors.unbind(dim=1)
        if (times.frexp().mantissa != 0.5).any() or (over != over[0]).any():
            raise self.inexact(path, "ModelOpt multiplies by its global scale, and this layout divides")
        shared = max(float(own.factors[:, 0].max()) for own in siblings if own.factors is not None)
        scales = self.exactly(path, fields.scales.float() * (times[:, None] / shared), E4M3)
        return {"_packed": fields.stream, "_scale": scales, "_global_scale": over[:1] / shared}

    def quantization_config(self, dense: list[str]) -> dict[str, Any]:
        name, is_integer = self.format.name, self.layout == "pack-quantized"
        weights = {
            "type": "int" if is_integer else "float",
            "num_bits": self.format.bits,
            "symmetric": not self.format.zero_point,
            "strategy": "tensor_group" if name == "nvfp4" else "group" if self.group_size else "channel",
            "group_size": self.group_size,
            "dynamic": False,
        }
        if self._is_fp4:
            weights["scale_dtype"] = str(torch.uint8 if name == "mxfp4" else E4M3)
        return {
            "quant_method": self.name,
            "format": self.layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": self.layout}},
            "ignore": dense,
        }


def _as_words(stream: Tensor) -> Tensor:
    padded = F.pad(stream, (0, -stream.shape[1] % 4))
    return padded.reshape(-1).view(torch.int32).view(len(stream), -1)
