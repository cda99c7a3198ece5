"""A GGUF file as the folder of a model, so that all which opens a checkpoint opens this one too.

The folder is temporary. It has the configs, a file of no weights, and on demand the tokenizer. Its
`quantization_config` names the reader below, which takes every tensor from the GGUF file.
"""

import copy
import tempfile
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file

from optlinear.checkpoint.companions import GENERATION_FILE
from optlinear.checkpoint.files import write_json
from optlinear.checkpoint.gguf.config import config_fields, generation_fields
from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.checkpoint.gguf.tensors import model_sources
from optlinear.checkpoint.gguf.tokenizer import save_tokenizer
from optlinear.checkpoint.readers.reader import Reader, StoredLayer, register_reader
from optlinear.checkpoint.sources import Source
from optlinear.errors import CheckpointError
from optlinear.formats import Format

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class View:
    """Made by `view_of`."""

    def __init__(self, path: Path, number: int) -> None:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

        file = GGUFFile(path)
        self.path, self.is_quantized, self.fields = file.path, file.is_quantized, config_fields(file)
        self.generation = generation_fields(file, self.fields)
        self._scratch = tempfile.TemporaryDirectory(prefix="optlinear-gguf-")
        self.folder, self._has_tokenizer = Path(self._scratch.name), False
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[self.fields["model_type"]]]
        layout = {"quant_method": GGUFReader.method, "view": number}
        more = {"architectures": [model_class.__name__], "quantization_config": layout}
        write_json(self.folder / "config.json", self.fields | more)
        write_json(self.folder / GENERATION_FILE, self.generation)
        save_file({}, self.folder / "model.safetensors", {"format": "pt"})

    def config(self) -> "PreTrainedConfig":
        from transformers import AutoConfig

        return AutoConfig.for_model(**copy.deepcopy(self.fields))

    def sources(self, dtype: torch.dtype) -> dict[str, Source]:
        return model_sources(GGUFFile(self.path), self.config(), dtype)

    def with_tokenizer(self) -> Path:
        with _lock:
            if not self._has_tokenizer:
                save_tokenizer(GGUFFile(self.path), self.folder)
                self._has_tokenizer = True
        return self.folder


_lock = threading.RLock()
# A config names its view by its place here, so a stranger's config cannot name a file to be read.
_views: list[View] = []
_by_file: dict[tuple[Path, int, int], View] = {}


def view_of(path: Path) -> View:
    """The same for as long as the file is."""
    status = path.stat()
    key = path, status.st_size, status.st_mtime_ns
    with _lock:
        if key not in _by_file or not (_by_file[key].folder / "config.json").exists():
            _by_file[key] = View(path, len(_views))
            _views.append(_by_file[key])
        return _by_file[key]


@register_reader
class GGUFReader(Reader):
    method = "gguf"
    description = "GGUF files, given as gguf_file="
    has_model_keys = keeps_tables = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        number = config.get("view")
        if type(number) is not int or not 0 <= number < len(_views):
            raise CheckpointError(
                "This config is a GGUF file's. Give from_pretrained that file as gguf_file=."
            )
        self.view = _views[number]
        self.is_quantized = self.view.is_quantized

    def combine(self, sources: dict[str, Source], dtype: torch.dtype, metadata: Mapping[str, Any]) -> None:
        if sources:
            raise CheckpointError("This config is a GGUF file's, and cannot go with other weights.")
        sources |= self.view.sources(dtype)

    @cached_property
    def _formats(self) -> dict[str, Format | None]:
        formats = {}
        for key, source in self.view.sources(torch.float32).items():
            packed = source.packed() or (source.transpose(1, 2).packed() if source.ndim == 3 else None)
            formats[key.removesuffix(".weight")] = packed and packed[0]
        return formats

    def planned_format(self, layer: StoredLayer) -> Format | None:
        return self._formats.get(layer.names[-1])
