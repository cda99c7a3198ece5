"""The tensors of a GGUF file under the model's own keys, with llama.cpp's rearrangements undone."""

from typing import TYPE_CHECKING

import torch

from optlinear.checkpoint.gguf.architecture import Architecture, Piece
from optlinear.checkpoint.gguf.container import GGUFFile
from optlinear.checkpoint.gguf.families import architecture_of
from optlinear.checkpoint.sources import InMemory, Joined, Permuted, Source
from optlinear.errors import CheckpointError, UnsupportedError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def model_sources(file: GGUFFile, config: "PreTrainedConfig", dtype: torch.dtype) -> dict[str, Source]:
    """`config` is the file's own, and `dtype` is what the quantized weights decode to."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    architecture = architecture_of(config)
    with torch.device("meta"):
        shapes = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config).state_dict()
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    sources, unused = {}, file.entries.keys() - architecture.more_tensors().keys()
    longest = max(size for entry in file.entries.values() for size in entry.shape)
    for key, like in shapes.items():
        # Before a list of that many rows is made. A tensor may be two of the file's.
        if max(like.shape) > 2 * longest:
            raise CheckpointError(
                f"{file.path} claims sizes that make {key} {list(like.shape)}, and has no such."
            )
        sources[key] = _source(file, architecture, key, like.shape, dtype)
        unused -= {piece.name for piece in architecture.pieces(key, like.shape)}
    if unused:
        raise UnsupportedError(
            f"{file.path} has the tensor {min(unused)}, for which transformers' {config.model_type} has no "
            "place. Load the model's safetensors checkpoint instead."
        )
    return sources


def _source(
    file: GGUFFile, architecture: Architecture, key: str, shape: torch.Size, dtype: torch.dtype
) -> Source:
    pieces = architecture.pieces(key, shape)
    parts = [_part(file, piece, shape, dtype) for piece in pieces]
    piece = pieces[0]
    source = parts[0] if len(parts) == 1 else Joined(parts, piece.axis)
    if piece.rows is not None:
        order = torch.cat([own.rows for own in pieces if own.rows is not None])
        source = source if (order.diff() > 0).all() else Permuted(source, piece.axis, order.argsort())
    if piece.revert is not None:
        source = InMemory(piece.revert(source.read(torch.float32)))
    return source.transpose(1, 2) if piece.transposed else source


def _part(file: GGUFFile, piece: Piece, shape: torch.Size, dtype: torch.dtype) -> Source:
    source = file.source(piece.name, dtype)
    needed = piece.of(torch.empty(shape, device="meta")).shape
    if source.shape != needed:
        raise CheckpointError(
            f"{piece.name} in {file.path} has the shape {list(source.shape)}, but the file's settings need "
            f"{list(needed)}."
        )
    return source
