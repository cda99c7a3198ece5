"""The base as transformers saves a bitsandbytes model: 4 bits, or 8 for a merged one."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optlinear.checkpoint.atomic import link_or_copy
from optlinear.checkpoint.companions import GENERATION_FILE
from optlinear.checkpoint.readers.bitsandbytes_int8 import row_format
from optlinear.checkpoint.writers.model_folder import Matrix, ModelFolder
from optlinear.checkpoint.writers.target import Trained, regrouped
from optlinear.formats import Format, code_values, get_format
from optlinear.formats.format import dtype_name
from optlinear.layers.sites import Site

_QUANT_TYPES = {"nf4": "nf4", "bnb_fp4": "fp4"}
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 4096


class BitsAndBytesTarget(ModelFolder):
    name = "bitsandbytes"
    formats = ("nf4", "bnb_fp4")

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        kinds = set()
        for weight in self.quantized:
            assert weight.format is not None
            fmt, width = weight.format, weight.width
            if fmt.name not in self.formats and fmt != row_format(width):
                raise self.inexact(weight.key, f"it is {fmt.name}")
            if fmt.bits == 4 and _block(fmt, width) < _SMALLEST_BLOCK:
                why = f"its width {width} and its group size {fmt.group_size} must be multiples of 32"
                raise self.inexact(weight.key, why)
            kinds.add(_QUANT_TYPES.get(fmt.name))
        if len(kinds) > 1:
            raise self.inexact("this model", "its layers are in several formats")
        self.quant_type, self.dtype = kinds.pop(), dtype_name(self.quantized[0].like.dtype)

    @classmethod
    def merged_format(cls, name: str, width: int, dtype: torch.dtype) -> Format:
        return row_format(width) if name == "int8" else get_format(name)

    @classmethod
    def packs(cls, site: Site) -> bool:
        return not site.is_experts

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        """transformers opens an adapter's folder on the model that lies in it, wherever it is moved."""
        super().write_apart(folder, shard_bytes)
        for file in (folder / "base").iterdir() if self.trained.terms else ():
            if (
                file.name.startswith("model")
                or file.name in ("config.json", GENERATION_FILE)
                or file.suffix == ".py"
            ):
                link_or_copy(file, folder / "adapter" / file.name)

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
