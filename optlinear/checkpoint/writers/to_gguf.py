"""The base and the adapter as GGUF files, for llama.cpp and what is built on it."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from optlinear.checkpoint.writers.gguf_models import Architecture
from optlinear.checkpoint.writers.gguf_vocabulary import add_vocabulary
from optlinear.checkpoint.writers.target import ExportTarget, Trained, Weight, regrouped
from optlinear.errors import UnsupportedError
from optlinear.formats import Fields, Format, get_format
from optlinear.formats.packing import as_bytes, unpack_bits

if TYPE_CHECKING:
    from gguf import GGUFWriter

# A block is an fp16 scale and the codes of this many weights.
_BLOCK = 32
_Q8_0 = Format("int8", _BLOCK, torch.float16)
_TYPES: dict[object, str] = {
    **{"iq4_nl": "IQ4_NL", "int4": "Q4_0", "int8": "Q8_0"},
    **{torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
}
_INT4_ZERO = 8
# It stands near the start of each file. A later export deletes only what has it.
_MARK = "optlinear export"
_MARKED_BYTES = 512


def is_our_gguf(file: Path) -> bool:
    with file.open("rb") as opened:
        return _MARK.encode() in opened.read(_MARKED_BYTES)


class GGUFTarget(ExportTarget):
    name = "gguf"
    formats = ("iq4_nl", "int4")

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        if find_spec("gguf") is None:
            raise UnsupportedError("Writing GGUF needs the gguf package. Run `pip install gguf`.")
        self.architecture = Architecture(trained.model.config, [weight.key for weight in trained.weights])
        for weight in trained.weights:
            if (fmt := weight.format) is None:
                continue
            if (fmt.name not in self.formats and fmt != _Q8_0) or fmt.orders:
                raise self.inexact(weight.key, f"it is {fmt.spec}")
            if weight.width % _BLOCK or fmt.group_width(weight.width) % _BLOCK:
                why = f"its width {weight.width} and its group size {fmt.group_size} must be multiples of 32"
                raise self.inexact(weight.key, why)

    @classmethod
    def merged_format(cls, name: str, width: int, dtype: torch.dtype) -> Format:
        return _Q8_0 if name == "int8" else get_format(name)

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        self._write_model(folder / "model.gguf")

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        self._write_model(folder / "base.gguf")
        if self.trained.terms:
            self._write_adapter(folder / "adapter.gguf")

    @contextmanager
    def _writer(self, path: Path, kind: str) -> Iterator["GGUFWriter"]:
        from gguf import GGUFWriter

        with closing(GGUFWriter(path, self.architecture.name)) as writer:
            writer.add_type(kind)
            writer.add_quantized_by(_MARK)
            yield writer

    def _write_model(self, path: Path) -> None:
        import gguf

        weights = self.trained.weights
        with self._writer(path, gguf.GGUFType.MODEL) as writer:
            kinds = [_kind(weight) for weight in weights]
            usual = next(
                (kind for weight, kind in zip(weights, kinds, strict=True) if weight.format), kinds[0]
            )
            writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            extra = self.architecture.describe(writer)
            with tempfile.TemporaryDirectory() as scratch:
                self.trained.write_companions(Path(scratch))
                add_vocabulary(writer, Path(scratch), self.trained.model.config.vocab_size)
            entries = [
                (self.architecture.tensor_name(w.key), w.like, k) for w, k in zip(weights, kinds, strict=True)
            ]
            for name, like, kind in entries + [(name, tensor, "F32") for name, tensor in extra.items()]:
                block, size = gguf.GGML_QUANT_SIZES[ggml_type := gguf.GGMLQuantizationType[kind]]
                writer.add_tensor_info(
                    name, like.shape, np.dtype("f4"), like.numel() // block * size, ggml_type
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for weight in weights:
                writer.write_tensor_data(self._data(weight).contiguous().view(torch.uint8).numpy())
            for tensor in extra.values():
                writer.write_tensor_data(tensor.numpy())

    def _data(self, weight: Weight) -> Tensor:
        rows, fmt = self.architecture.reordered(weight.key, weight.read()), weight.format
        if fmt is None:
            return rows.float() if rows.dim() == 1 else rows
        fields = regrouped(Fields.of(rows, fmt, weight.width), fmt, weight.width, _BLOCK)
        if fields.zeros is not None and (fields.zeros != _INT4_ZERO).any():
            raise self.inexact(weight.key, "it has zero points")
        scales = as_bytes(self.exactly(weight.key, fields.scales, torch.float16)).view(len(rows), -1, 2)
        codes = unpack_bits(fields.stream, fmt.bits, weight.width).view(len(rows), -1, _BLOCK)
        if fmt.bits == 4:
            # Byte j holds the weights j and j + 16.
            codes = codes[:, :, :16] | codes[:, :, 16:] << 4
        return torch.cat([scales, codes], dim=2)

    def _write_adapter(self, path: Path) -> None:
        import gguf

        with self._writer(path, gguf.GGUFType.ADAPTER) as writer:
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            # llama.cpp multiplies by alpha over the rank, and the factors have their scale in them already.
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.trained.rank)
            for site, factors in self.trained.terms:
                name, (left, right) = self.architecture.tensor_name(site.key), self.trained.padded(factors)
                writer.add_tensor(f"{name}.lora_a", right[0].numpy())
                writer.add_tensor(f"{name}.lora_b", self.architecture.reordered(site.key, left[0]).numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _kind(weight: Weight) -> str:
    """GGUF's name for how it is stored. llama.cpp needs norms and biases in fp32."""
    if weight.format is not None:
        return _TYPES[weight.format.name]
    return "F32" if weight.like.dim() == 1 else _TYPES[weight.like.dtype]
