"""Counting the parameters of a model whose base is packed, and which ranks may share."""

import math

from torch import Tensor, nn

from optlinear.interop.engines import full_shape
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.overlays import copies
from optlinear.layers.packed_table import packed_table
from optlinear.layers.parameters import OwnBias, parameter_host
from optlinear.weight.matmul import Matrix


def count_parameters(model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Count the whole model, however it is split among ranks, as transformers counts a `PeftModel`.

    A tied weight counts once, and is an embedding's if the first module that holds it is one. `Trainer` asks
    for each batch, so this walks the modules once.
    """
    sizes: dict[int, int] = {}
    embedding_copies: set[nn.Module] = set()
    for module in model.modules():
        is_embedding = isinstance(module, nn.Embedding)
        if is_embedding:
            embedding_copies.update(copies(module))
        skips_weight = exclude_embeddings and (is_embedding or module in embedding_copies)
        for name, parameter in dict.items(module._parameters):
            if parameter is None:
                continue
            is_counted = parameter.requires_grad or not (only_trainable or _has_own_bias(module, name))
            is_skipped = not is_counted or (skips_weight and name == "weight")
            sizes.setdefault(id(parameter), 0 if is_skipped else _size(parameter))
        packed = _packed_weight(module)
        if packed is not None:
            sizes.setdefault(id(packed), 0 if only_trainable or skips_weight else packed.rows * packed.width)
    return sum(sizes.values())


def _size(parameter: Tensor) -> int:
    # Beside an adapter of ours a model may have layers of bitsandbytes', with two weights in a byte.
    quantized = getattr(parameter, "quant_state", None)
    return full_shape(parameter).numel() if quantized is None else math.prod(quantized.shape)


def _packed_weight(module: nn.Module) -> Matrix | None:
    table = packed_table(module)
    if table is not None:
        return table.weight
    return module.base if isinstance(module, FrozenHost) else None


def _has_own_bias(module: nn.Module, name: str) -> bool:
    """Whether an adapter's version counts in this parameter's place. PEFT trains a bias with no copy."""
    host = parameter_host(module, name)
    return host is not None and any(isinstance(adapter, OwnBias) for adapter in host.adapters.values())
