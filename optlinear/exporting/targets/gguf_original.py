"""The GGUF file that a model was trained on. What training has left alone is served from it as it is."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from optlinear.checkpoint.base_source import gguf_view
from optlinear.checkpoint.gguf.architecture import Architecture
from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.checkpoint.gguf.families import architecture_of
from optlinear.checkpoint.gguf.view import View
from optlinear.checkpoint.sources import Source, Staging
from optlinear.errors import CheckpointError
from optlinear.exporting.trained import Weight
from optlinear.layers.state import BaseSource
from optlinear.weight.frozen import row_chunks

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Original:
    """The file, as it is now.

    Attributes:
        stops: The ids at which llama.cpp ends an answer with it.
    """

    def __init__(self, view: View) -> None:
        self.view, self.file = view, GGUFFile(view.path)
        self.stops = view.generation["eos_token_id"] or []

    @classmethod
    def of(cls, base: BaseSource | None) -> Self | None:
        """None if the base is no GGUF file, or if that is gone. A live model is whole without it."""
        if base is not None and base.gguf_file is not None:
            with suppress(CheckpointError):
                return cls(gguf_view(base))
        return None

    def has_settings_of(self, config: "PreTrainedConfig") -> bool:
        return _settings(architecture_of(config)) == _settings(architecture_of(self.view.config()))

    def compare(
        self, weights: Sequence[Weight], dtype: torch.dtype, scratch: Path
    ) -> tuple[list[Weight], bool]:
        """Read each weight once. Those that differ from the file's wait in `scratch`.

        Returns:
            The same weights, to be read again, and whether the file has just these.
        """
        sources, settled = self.view.sources(dtype), []
        is_same = sources.keys() == {weight.key for weight in weights}
        for number, weight in enumerate(weights):
            tensor, source = weight.read(), sources.get(weight.key)
            stored = None if source is None else _if_same(weight, tensor, source)
            if stored is None:
                is_same, file = False, scratch / str(number)
                torch.save(tensor, file)
                stored = dataclasses.replace(weight, read=partial(torch.load, file, weights_only=True))
            settled.append(stored)
        return settled, is_same


def _settings(architecture: Architecture) -> tuple[Any, ...]:
    from gguf import GGUFWriter

    with closing(GGUFWriter(None, architecture.name)) as writer:
        architecture.describe(writer)
    more = {name: tensor.tolist() for name, tensor in architecture.more_tensors().items()}
    return writer.kv_data, more, getattr(architecture.config, "query_pre_attn_scalar", None)


def _if_same(weight: Weight, tensor: Tensor, source: Source) -> Weight | None:
    """The weight as the file has it, if `tensor` is that."""
    if source.shape != weight.like.shape:
        return None
    is_transposed = weight.site is not None and weight.site.transposed
    packed = (source.transpose(-1, -2) if is_transposed else source).packed()
    if weight.format is None:
        is_same = _are_equal(source, tensor)
    else:
        is_same = packed is not None and packed[0] == weight.format and _are_equal(packed[1], tensor)
    if not is_same:
        return None
    if packed is None:
        return dataclasses.replace(weight, read=partial(source.read, weight.like.dtype))
    fmt, rows = packed
    return dataclasses.replace(weight, format=fmt, read=lambda: rows.read().flatten(0, -2))


def _are_equal(source: Source, tensor: Tensor) -> bool:
    if source.ndim == 1:
        return torch.equal(source.read(tensor.dtype), tensor)
    rows, read = tensor.flatten(0, -2), source.row_reader(Staging())
    chunks = row_chunks(range(len(rows)), rows.shape[1])
    return all(torch.equal(read(start, stop).to(rows.dtype), rows[start:stop]) for start, stop in chunks)
