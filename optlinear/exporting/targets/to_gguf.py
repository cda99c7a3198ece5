"""The base and the adapter as GGUF files, for llama.cpp and what is built on it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from optlinear.checkpoint.gguf.architecture import Piece, no_gguf, taken
from optlinear.checkpoint.gguf.container import part_names
from optlinear.checkpoint.gguf.families import architecture_of
from optlinear.checkpoint.gguf.rows import BLOCK, FORMATS, TYPE_OF, as_blocks
from optlinear.errors import UnsupportedError
from optlinear.exporting.targets import merged_layers
from optlinear.exporting.targets.gguf_mixes import MIXES, find_quantizer, quantize
from optlinear.exporting.targets.gguf_original import Original
from optlinear.exporting.targets.gguf_vocabulary import StoredVocabulary, Vocabulary
from optlinear.exporting.targets.modelfile import MODELFILE, modelfile_for
from optlinear.exporting.targets.target import (
    ExportTarget,
    argument,
    command,
    regrouped,
    warn_of_other_errors,
)
from optlinear.exporting.trained import Trained, TrainedLayer, Weight
from optlinear.formats import Fields, Format, dense_format, get_format
from optlinear.interop.architectures import language_path, output_embedding, towers
from optlinear.interop.gguf_package import package

if TYPE_CHECKING:
    from gguf import GGUFWriter

_Q8_0 = FORMATS["Q8_0"]
_INT4_ZERO = 8
# It stands near the start of each file. A later export deletes only what has it.
_MARK = "optlinear export"
_MARKED_BYTES = 512
TEMPLATE_FILE = "served_chat_template.jinja"
# Ollama 0.24 runs the other families in an engine of its own, which has no LoRA.
_LORA_IN_OLLAMA = ("llama", "qwen2")


def is_our_file(file: Path) -> bool:
    """Whether a GGUF file, a Modelfile or a chat template is an export's."""
    with file.open("rb") as opened:
        return _MARK.encode() in opened.read(_MARKED_BYTES)


class GGUFTarget(ExportTarget):
    """It writes the language model alone. llama.cpp keeps a vision tower in another file."""

    name = "gguf"
    formats = ("iq4_nl", "int4")
    mixes = MIXES

    def __init__(self, trained: Trained, merge_format: str | None) -> None:
        package()
        # Our own 8 bits are this type, and keep more of a fine-tune.
        merge_format = "int8" if merge_format == "q8_0" else merge_format
        self.mix = merge_format if merge_format in MIXES else None
        if self.mix is not None:
            find_quantizer(self.mix)
        self.original = Original.of(trained.base)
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
        self.has_modelfile = self.has_template = False
        # The file that was trained on, if the adapter is to be served on that.
        self.served: Path | None = None
        coarse = [layer.format for layer in self.trained.layers if self._needs_originals(layer)]
        if self.mix is not None and coarse:
            warn_of_other_errors(coarse[0].spec, self.mix)

    def _text_key(self, key: str) -> str:
        is_inside = self.language and key.startswith(f"{self.language}.")
        return f"model{key.removeprefix(self.language)}" if is_inside else key

    def obstacle(self, fmt: Format, width: int) -> str | None:
        if fmt in FORMATS.values():
            return None
        if fmt.name not in self.formats or fmt.orders:
            return f"it is {fmt.spec}"
        if fmt.group_size < width and fmt.group_size % BLOCK:
            return f"its group size {fmt.group_size} must be a multiple of {BLOCK}"
        return None

    def merged_format(self, name: str, width: int, dtype: torch.dtype) -> Format:
        if name in MIXES:
            return dense_format(dtype)
        return _Q8_0 if name == "int8" else get_format(name)

    def choose_packed(self, layers: Sequence[TrainedLayer], formats: dict[str, Format]) -> set[str]:
        packed = {
            layer.key
            for layer in layers
            if layer.width % BLOCK == 0 and all(map(_keeps_blocks, self.pieces[layer.key]))
        }
        if layers and not packed:
            raise self.inexact("this model", f"none of its widths are multiples of {BLOCK}")
        return packed

    def _needs_originals(self, layer: TrainedLayer) -> bool:
        """For a mix. What is in one of GGUF's types has none, and stays on its own grid instead."""
        return layer.format.bits < 6 and layer.format not in FORMATS.values()

    def unpacked(self, layer: TrainedLayer, merge: bool) -> Weight:
        if self.mix is not None and self._needs_originals(layer):
            return merged_layers.for_a_quantizer(layer, self.originals(layer, self.mix))
        if self.mix is not None and layer.format.bits < 8 and layer.format in FORMATS.values():
            return merged_layers.for_a_quantizer(layer, None)
        return super().unpacked(layer, merge)

    def folders_in_use(self) -> dict[str, Path]:
        return {} if self.original is None else {"base": self.original.file.path.parent}

    def applies(self, layer: TrainedLayer) -> bool:
        return self.architecture.applies(layer.key)

    # Writing

    def write_merged(self, folder: Path, shard_bytes: int) -> None:
        vocabulary = self._vocabulary()
        if self.mix is None:
            self._write_model(folder / "model.gguf", vocabulary)
        else:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                self._write_model(Path(scratch, "unquantized.gguf"), vocabulary)
                quantize(Path(scratch, "unquantized.gguf"), folder / "model.gguf", self.mix)
        self._write_modelfile(vocabulary, folder, "./model.gguf")

    def write_apart(self, folder: Path, shard_bytes: int) -> None:
        vocabulary = self._vocabulary()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if self._is_original(vocabulary, Path(scratch)):
                self._serve_original(vocabulary, folder)
            else:
                self._write_model(folder / "base.gguf", vocabulary)
                self._write_modelfile(vocabulary, folder, "./base.gguf")
        if self.lora:
            self._write_adapter(folder / "adapter.gguf")

    def _vocabulary(self) -> Vocabulary | None:
        with tempfile.TemporaryDirectory() as scratch:
            self.trained.write_companions(Path(scratch))
            return Vocabulary.read(Path(scratch), self.architecture.config.vocab_size, self.original)

    def _is_original(self, vocabulary: Vocabulary | None, scratch: Path) -> bool:
        """Whether the base is still the GGUF file that it came from. What is, is taken from there."""
        original = self.original
        if original is None:
            return False
        dtype = self.weights[0].like.dtype
        self.weights, is_same = original.compare(self.weights, dtype, scratch)
        if vocabulary is not None:
            is_same &= isinstance(vocabulary, StoredVocabulary) and not vocabulary.has_new_stops
        return is_same and bool(self.lora) and original.has_settings_of(self.architecture.config)

    def _serve_original(self, vocabulary: Vocabulary | None, folder: Path) -> None:
        assert self.original is not None
        self.served = path = self.original.file.path
        if isinstance(vocabulary, StoredVocabulary) and vocabulary.new_template:
            (folder / TEMPLATE_FILE).write_text(f"{{# {_MARK} #}}{vocabulary.new_template}", encoding="utf-8")
            self.has_template = True
        if len(part_names(path.name)) > 1:
            self.notes.append("There is no Modelfile, since Ollama opens no file in parts. Pass merge=True.")
        elif not str(path).isprintable() or '"' in str(path):
            self.notes.append("There is no Modelfile, since it could not spell the path of the base.")
        else:
            self._write_modelfile(vocabulary, folder, str(path))

    def advice(self, folder: Path) -> list[str]:
        model = self.served or folder / ("base.gguf" if self.merge_format is None else "model.gguf")
        adapter = argument(folder / "adapter.gguf")
        # llama.cpp reads this option as a row of comma-separated values.
        if "," in adapter or '"' in adapter:
            adapter = '"{}"'.format(adapter.replace('"', '""'))
        options: list[str | Path] = ["--lora", adapter] if self.lora else []
        if self.has_template:
            options += ["--jinja", "--chat-template-file", folder / TEMPLATE_FILE]
        lines = [command("llama-server", "-m", model, *options)]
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

    def _write_model(self, path: Path, vocabulary: Vocabulary | None) -> None:
        import gguf

        config = self.trained.model.config
        name = Path(config.name_or_path).name or config.model_type
        with self._writer(path, gguf.GGUFType.MODEL) as writer:
            if vocabulary is None:
                writer.add_tokenizer_model("none")
            else:
                writer.add_name(vocabulary.model_name(name, "model"))
                vocabulary.write(writer)
                self.notes += vocabulary.notes
            self._describe(writer)
            self._write_tensors(writer)

    def _write_modelfile(self, vocabulary: Vocabulary | None, folder: Path, model: str) -> None:
        if vocabulary is None:
            return
        if not self.architecture.is_right_in_ollama:
            self.notes.append("There is no Modelfile, since Ollama computes this family in another way.")
            return
        text = modelfile_for(vocabulary, model, "./adapter.gguf" if self.lora else None)
        self.has_modelfile = text is not None
        if text is None:
            self.notes.append(
                "There is no Modelfile, since the chat template has no form in Ollama's language."
            )
        else:
            (folder / MODELFILE).write_text(f"# Written by {_MARK}.\n{text}", encoding="utf-8")

    def _describe(self, writer: "GGUFWriter") -> None:
        import gguf

        usual = next((weight for weight in self.weights if weight.format is not None), self.weights[0])
        kind = _kind(usual, self.pieces[usual.key][0])
        # Some types are known only in mixes, such as Q4_K_S.
        names = (f"ALL_{kind}", f"MOSTLY_{kind}", f"MOSTLY_{kind}_S", f"MOSTLY_{kind}_MOE")
        writer.add_file_type(
            next(gguf.LlamaFileType[name] for name in names if hasattr(gguf.LlamaFileType, name))
        )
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
        matrices = packed.unflatten(0, (len(weight.like) if weight.like.dim() == 3 else 1, -1))
        rows = taken(matrices, 1, piece.rows).flatten(0, 1)
        if fmt.is_blocks:
            blocks = rows.unflatten(1, (-1, fmt.group_bytes))
        else:
            fields = regrouped(Fields.of(rows, fmt, width), fmt, width, BLOCK)
            if fields.zeros is not None and (fields.zeros != _INT4_ZERO).any():
                raise self.inexact(weight.key, "it has zero points")
            if fmt != FORMATS["MXFP4"]:
                fields = fields._replace(scales=self.exactly(weight.key, fields.scales, torch.float16))
            blocks = as_blocks(fields, fmt.bits)
        size = width // blocks.shape[1]
        return taken(blocks, 1, None if piece.columns is None else piece.columns[::size] // size)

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
                    writer.add_tensor(f"{piece.name}.lora_a", taken(right, -1, piece.columns).numpy())
                    writer.add_tensor(f"{piece.name}.lora_b", taken(left, -2, piece.rows).numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _keeps_blocks(piece: Piece) -> bool:
    """Whether the piece can be made of whole quantized blocks."""
    if piece.convert is not None:
        return False
    return piece.columns is None or bool((piece.columns.view(-1, BLOCK).diff() == 1).all())


def _is_fp32(weight: Weight, piece: Piece) -> bool:
    """llama.cpp needs norms, biases and the like in fp32."""
    is_vector = weight.like.dim() == 1 or piece.name.endswith(".bias")
    return weight.site is None and (is_vector or piece.convert is not None)


def _values(weight: Weight, tensor: Tensor, piece: Piece) -> Tensor:
    """A piece of a weight whose values are `tensor`."""
    return piece.of(tensor).to(torch.float32 if _is_fp32(weight, piece) else weight.like.dtype)


def _kind(weight: Weight, piece: Piece) -> str:
    """GGUF's name for how it is stored."""
    if weight.format is not None:
        return TYPE_OF[weight.format.name]
    return "F32" if _is_fp32(weight, piece) else TYPE_OF[weight.like.dtype]
