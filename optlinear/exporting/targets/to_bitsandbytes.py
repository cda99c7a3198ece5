"""The base as transformers saves a bitsandbytes model: 4 bits, or 8 for a merged one."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.atomic import link_or_copy
from optlinear.checkpoint.companions import GENERATION_FILE
from optlinear.checkpoint.readers.bitsandbytes_int8 import row_format
from optlinear.exporting.targets.model_folder import Matrix, ModelFolder
from optlinear.exporting.targets.served_lora import Term, write_for_transformers
from optlinear.exporting.targets.target import regrouped
from optlinear.exporting.trained import Trained, TrainedLayer
from optlinear.formats import Format, code_values, get_format
from optlinear.formats.format import dtype_name
from optlinear.interop.architectures import auto_class

_QUANT_TYPES = {"nf4": "nf4", "bnb_fp4": "fp4"}
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 4096


class BitsAndBytesTarget(ModelFolder):
    name = "bitsandbytes"
    formats = ("nf4", "bnb_fp4")

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        super().__init__(trained, merge_format)
        if not self.quantized:
            raise self.inexact(
                "this model", "it has no quantized linear layer whose width is a multiple of 32"
            )
        kinds = {
            _QUANT_TYPES.get(weight.format.name) for weight in self.quantized if weight.format is not None
        }
        if len(kinds) > 1:
            raise self.inexact("this model", "its layers are in several formats")
        self.quant_type, self.dtype = kinds.pop(), dtype_name(self.quantized[0].like.dtype)

    def obstacle(self, fmt: Format, width: int) -> str | None:
        if fmt.name not in self.formats:
            return None if fmt == row_format(width) else f"it is {fmt.name}"
        if fmt.group_size < width and fmt.group_size % _SMALLEST_BLOCK:
            return f"its group size {fmt.group_size} must be a multiple of {_SMALLEST_BLOCK}"
        return None

    def merged_format(self, name: str, width: int, dtype: torch.dtype) -> Format:
        return row_format(width) if name == "int8" else get_format(name)

    def choose_packed(self, layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> set[str]:
        def fits(layer: TrainedLayer) -> bool:
            has_whole_blocks = formats[layer.key].bits == 8 or layer.width % _SMALLEST_BLOCK == 0
            return has_whole_blocks and not layer.site.is_experts and self.is_linear_in_files(layer)

        return {layer.key for layer in layers if fits(layer)}

    def write_lora(self, folder: Path) -> None:
        """transformers opens an adapter's folder on the model that lies in it, wherever it is moved."""
        terms = [Term(layer.site, *self.padded(layer)) for layer in self.lora]
        write_for_transformers(self.trained.model, terms, folder, self.published.paths())
        for file in (folder.parent / "base").iterdir():
            is_config = file.name in ("config.json", GENERATION_FILE)
            if is_config or file.name.startswith("model") or file.suffix == ".py":
                link_or_copy(file, folder / file.name)

    def advice(self, folder: Path) -> list[str]:
        if self.merge_format is None:
            folder = folder / ("adapter" if self.lora else "base")
        name = auto_class(self.trained.model, self.published.outer_config is not None)
        return [f"  model = transformers.{name}.from_pretrained({str(folder)!r})"]

    def tensors(self, matrices: list[Matrix]) -> Iterator[tuple[str, Tensor]]:
        for path, fields, fmt, width in matrices:
            if self.quant_type is None:
                yield f"{path}.weight", fields.stream.contiguous().view(torch.int8)
                yield f"{path}.SCB", fields.scales[:, 0]
                yield f"{path}.weight_format", torch.zeros((), dtype=torch.uint8, device="cpu")
                continue
            block, shape = _block(fmt, width), [len(fields.stream), width]
            state = {"quant_type": self.quant_type, "blocksize": block, "dtype": self.dtype, "shape": shape}
            text = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
            # The first of two codes is in the high nibble.
            yield f"{path}.weight", (fields.stream << 4 | fields.stream >> 4).reshape(-1, 1)
            yield f"{path}.weight.absmax", regrouped(fields, fmt, width, block).full_scales().flatten()
            yield f"{path}.weight.quant_map", code_values(fmt)
            yield f"{path}.weight.quant_state.bitsandbytes__{self.quant_type}", text

    def quantization_config(self, dense: list[str]) -> dict[str, Any]:
        config = {"quant_method": "bitsandbytes", "llm_int8_skip_modules": dense}
        if self.quant_type is None:
            return config | {"load_in_8bit": True, "load_in_4bit": False, "llm_int8_threshold": 6.0}
        return config | {
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.quant_type,
            "bnb_4bit_compute_dtype": self.dtype,
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_quant_storage": "uint8",
        }


def _block(fmt: Format, width: int) -> int:
    """bitsandbytes' blocks are a power of two long, and must end where rows and groups do."""
    return math.gcd(fmt.group_width(width), width, _LARGEST_BLOCK)
