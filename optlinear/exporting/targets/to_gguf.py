"""The base and the adapter as GGUF files, for llama.cpp and what is built on it."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from optlinear.errors import UnsupportedError
from optlinear.exporting.targets.gguf_families import architecture_of
from optlinear.exporting.targets.gguf_models import Piece, no_gguf
from optlinear.exporting.targets.gguf_vocabulary import Vocabulary
from optlinear.exporting.targets.modelfile import MODELFILE, modelfile_for
from optlinear.exporting.targets.target import ExportTarget, argument, command, regrouped
from optlinear.exporting.trained import Trained, TrainedLayer, Weight
from optlinear.formats import Fields, Format, get_format
from optlinear.formats.packing import as_bytes, unpack_bits
from optlinear.interop.architectures import language_path, output_embedding, towers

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
# llama.cpp strips the spaces after special tokens in a model whose name has this.
_SPECIAL_NAME = re.compile(r"phi-?3", re.IGNORECASE)
# Ollama 0.24 runs the other families in an engine of its own, which has no LoRA.
_LORA_IN_OLLAMA = ("llama", "qwen2")


def is_our_file(file: Path) -> bool:
    """Whether a GGUF file or a Modelfile is an export's."""
    with file.open("rb") as opened:
        return _MARK.encode() in opened.read(_MARKED_BYTES)


class GGUFTarget(ExportTarget):
    """It writes the language model alone. llama.cpp keeps a vision tower in another file."""

    name = "gguf"
    formats = ("iq4_nl", "int4")

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        if find_spec("gguf") is None:
            raise UnsupportedError("Writing GGUF needs the gguf package. Run `pip install gguf`.")
        model = trained.model
        self.architecture = architecture_of(model.config)
        self.language, is_in_tower = language_path(model), towers(model)
        self.pieces = {
            tensor.key: self.architecture.pieces(self._text_key(tensor.key), tensor.like.shape)
            for tensor in trained.tensors
            if not is_in_tower(tensor.key)
        }
        if output_embedding(model) is None:
            raise no_gguf("a model with no language head")
        if trained.changed_in_towers:
            raise UnsupportedError(
                f"{trained.changed_in_towers[0]} was trained, and a GGUF export has the language model "
                "alone. Choose another target, or train with finetune_vision_layers=False."
            )
        super().__init__(trained.without(is_in_tower), merge_format)
        self.notes = ["It has the language model alone, and reads no images."] if self.language else []
        self.has_modelfile = False

    def _text_key(self, key: str) -> str:
        is_inside = self.language and key.startswith(f"{self.language}.")
        return f"model{key.removeprefix(self.language)}" if is_inside else key

    def obstacle(self, fmt: Format, width: int) -> str | None:
        if (fmt.name not in self.formats and fmt != _Q8_0) or fmt.orders:
            return f"it is {fmt.spec}"
        if fmt.group_size < width and fmt.group_size % _BLOCK:
            return f"its group size {fmt.group_size} must be a multiple of {_BLOCK}"
        return None

    def merged_format(self, name: str, width: int, dtype: torch.dtype) -> Format:
        return _Q8_0 if name == "int8" else get_format(name)

    def choose_packed(self, layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> set[str]:
        packed = {
            layer.key
            for layer in layers
            if layer.width % _BLOCK == 0 and all(map(_keeps_blocks, self.pieces[layer.key]))
        }
        if layers and not packed:
            raise self.inexact("this model", f"none of its widths are multiples of {_BLOCK}")
        return packed

    def applies(self, layer: TrainedLayer) -> bool:
        return self.architecture.applies(layer.key)

    # Writing

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        self._write_model(folder / "model.gguf", None)

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        adapter = folder / "adapter.gguf" if self.lora else None
        self._write_model(folder / "base.gguf", adapter)
        if adapter is not None:
            self._write_adapter(adapter)

    def advice(self, folder: Path) -> list[str]:
        model = folder / ("base.gguf" if self.merge_format is None else "model.gguf")
        adapter = argument(folder / "adapter.gguf")
        # llama.cpp reads this option as a row of comma-separated values.
        if "," in adapter or '"' in adapter:
            adapter = '"{}"'.format(adapter.replace('"', '""'))
        lines = [command("llama-server", "-m", model, *(["--lora", adapter] if self.lora else []))]
        if self.has_modelfile:
            create = command("ollama", "create", "tuned", "-f", folder / MODELFILE)
            lines += ["Or with Ollama:", create, command("ollama", "run", "tuned")]
            if self.lora and self.architecture.name not in _LORA_IN_OLLAMA:
                lines.append(
                    "If Ollama says that LoRAs are not implemented, export with merge=True (--merge)."
                )
        return lines + self.notes

    @contextmanager
    def _writer(self, path: Path, kind: str) -> Iterator["GGUFWriter"]:
        from gguf import GGUFWriter

        with closing(GGUFWriter(path, self.architecture.name)) as writer:
            writer.add_type(kind)
            writer.add_quantized_by(_MARK)
            yield writer

    def _write_model(self, path: Path, adapter: Path | None) -> None:
        import gguf

        with tempfile.TemporaryDirectory() as scratch:
            self.trained.write_companions(Path(scratch))
            vocabulary = Vocabulary.read(Path(scratch), self.architecture.config.vocab_size)
        with self._writer(path, gguf.GGUFType.MODEL) as writer:
            self._describe(writer)
            if vocabulary is None:
                writer.add_tokenizer_model("none")
            else:
                vocabulary.write(writer)
            self._write_tensors(writer)
        if vocabulary is not None:
            self.notes += vocabulary.notes
            self._write_modelfile(vocabulary, path, adapter)

    def _write_modelfile(self, vocabulary: Vocabulary, model: Path, adapter: Path | None) -> None:
        if not self.architecture.is_right_in_ollama:
            self.notes.append("There is no Modelfile, since Ollama computes this family in another way.")
            return
        text = modelfile_for(vocabulary, model.name, None if adapter is None else adapter.name)
        self.has_modelfile = text is not None
        if text is None:
            self.notes.append(
                "There is no Modelfile, since the chat template has no form in Ollama's language."
            )
        else:
            (model.parent / MODELFILE).write_text(f"# Written by {_MARK}.\n{text}", encoding="utf-8")

    def _describe(self, writer: "GGUFWriter") -> None:
        import gguf

        config = self.trained.model.config
        name = Path(config.name_or_path).name
        writer.add_name(config.model_type if not name or _SPECIAL_NAME.search(name) else name)
        usual = next((weight for weight in self.weights if weight.format is not None), self.weights[0])
        kind = _kind(usual, self.pieces[usual.key][0])
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.architecture.describe(writer)

    def _write_tensors(self, writer: "GGUFWriter") -> None:
        import gguf

        more = self.architecture.more_tensors()
        entries = [
            (piece.name, _values(weight, weight.like, piece), _kind(weight, piece))
            for weight in self.weights
            for piece in self.pieces[weight.key]
        ]
        for name, like, kind in entries + [(name, tensor, "F32") for name, tensor in more.items()]:
            ggml_type = gguf.GGMLQuantizationType[kind]
            block, size = gguf.GGML_QUANT_SIZES[ggml_type]
            writer.add_tensor_info(name, like.shape, np.dtype("f4"), like.numel() // block * size, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in self.weights:
            tensor = weight.read()
            for piece in self.pieces[weight.key]:
                make = _values if weight.format is None else self._blocks
                writer.write_tensor_data(make(weight, tensor, piece).contiguous().view(torch.uint8).numpy())
        for tensor in more.values():
            writer.write_tensor_data(tensor.numpy())

    def _blocks(self, weight: Weight, packed: Tensor, piece: Piece) -> Tensor:
        """A piece of a quantized weight, as `[rows, blocks, bytes]`."""
        fmt, width = weight.format, weight.width
        assert fmt is not None
        rows = _taken(packed.unflatten(0, weight.like.shape[:-1]), -2, piece.rows).flatten(0, -2)
        fields = regrouped(Fields.of(rows, fmt, width), fmt, width, _BLOCK)
        if fields.zeros is not None and (fields.zeros != _INT4_ZERO).any():
            raise self.inexact(weight.key, "it has zero points")
        scales = as_bytes(self.exactly(weight.key, fields.scales, torch.float16)).view(len(rows), -1, 2)
        codes = unpack_bits(fields.stream, fmt.bits, width).view(len(rows), -1, _BLOCK)
        if fmt.bits == 4:
            # Byte j holds the weights j and j + 16.
            codes = codes[:, :, :16] | codes[:, :, 16:] << 4
        order = None if piece.columns is None else piece.columns[::_BLOCK] // _BLOCK
        return _taken(torch.cat([scales, codes], dim=2), 1, order)

    def _write_adapter(self, path: Path) -> None:
        import gguf

        with self._writer(path, gguf.GGUFType.ADAPTER) as writer:
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            # llama.cpp multiplies by alpha over the rank, and the factors have their scale in them already.
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.rank)
            for layer in self.lora:
                left, right = self.padded(layer)
                if not layer.site.is_experts:
                    left, right = left[0], right[0]
                for piece in self.pieces[layer.key]:
                    writer.add_tensor(f"{piece.name}.lora_a", _taken(right, -1, piece.columns).numpy())
                    writer.add_tensor(f"{piece.name}.lora_b", _taken(left, -2, piece.rows).numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _taken(tensor: Tensor, dim: int, places: Tensor | None) -> Tensor:
    return tensor if places is None else tensor.index_select(dim, places.to(tensor.device))


def _keeps_blocks(piece: Piece) -> bool:
    """Whether the piece can be made of whole quantized blocks."""
    if piece.convert is not None:
        return False
    return piece.columns is None or bool((piece.columns.view(-1, _BLOCK).diff() == 1).all())


def _is_fp32(weight: Weight, piece: Piece) -> bool:
    """llama.cpp needs norms, biases and the like in fp32."""
    return weight.site is None and (weight.like.dim() == 1 or piece.convert is not None)


def _values(weight: Weight, tensor: Tensor, piece: Piece) -> Tensor:
    """A piece of a weight whose values are `tensor`."""
    is_experts = weight.site is not None and weight.site.is_experts
    values = _taken(_taken(tensor, 1 if is_experts else 0, piece.rows), -1, piece.columns)
    if piece.convert is not None:
        values = piece.convert(values.float())
    return values.to(torch.float32 if _is_fp32(weight, piece) else weight.like.dtype)


def _kind(weight: Weight, piece: Piece) -> str:
    """GGUF's name for how it is stored."""
    if weight.format is not None:
        return _TYPES[weight.format.name]
    return "F32" if _is_fp32(weight, piece) else _TYPES[weight.like.dtype]
