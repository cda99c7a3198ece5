"""Making gradients reach adapters through checkpointed blocks whose inputs are frozen."""

from typing import Any

import torch
from torch import Tensor, nn

from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.engines import unwrap
from optlinear.layers.host import has_hook
from optlinear.layers.token_rows import input_embedding

INPUT_LAYERS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _tracked(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make a positional input require a gradient. Reentrant checkpointing records nothing otherwise."""
    floats = [i for i, value in enumerate(values) if isinstance(value, Tensor) and value.is_floating_point()]
    if not floats or any(values[i].requires_grad for i in floats):
        return values
    # Adding a zero keeps it from being a leaf, which the model could not write to in place.
    start = values[floats[0]] + values[floats[0]].new_zeros((), requires_grad=True)
    return (*values[: floats[0]], start, *values[floats[0] + 1 :])


def _is_recording(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _before_block(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if getattr(module, "gradient_checkpointing", True) and _is_recording(module):
        return _tracked(args) if any(p.requires_grad for p in module.parameters()) else None
    return None


def _after_input_layer(module: nn.Module, args: object, output: Tensor) -> Tensor | None:
    return _tracked((output,))[0] if _is_recording(module) else None


def _track_output(layer: nn.Module) -> None:
    if not has_hook(layer, _after_input_layer):
        layer.register_forward_hook(_after_input_layer)


def track_embeddings(model: nn.Module) -> None:
    """Call this before transformers switches checkpointing on, which would make each embedded input a leaf.

    A leaf is kept through the whole step, with its gradient, and some models go on to write to it.
    """
    for embedding in map(input_embedding, filter(is_transformers_model, model.modules())):
        if isinstance(embedding, nn.Embedding):
            _track_output(embedding)


def requires_grad_for_gradient_checkpointing(model: nn.Module) -> None:
    """Make gradients reach the adapters through checkpointed blocks whose inputs are frozen.

    A model that `Init` made needs no such call. It works in both reentrant modes, and a second call changes
    nothing. A transformers model gets a hook on each block, which acts only while checkpointing is on. Any
    other model gets hooks on its own input, its embeddings and its convolutions.

    Args:
        model: Any model.

    Examples:
        >>> optlinear.requires_grad_for_gradient_checkpointing(model)
    """
    model = unwrap(model)
    switchable = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
    known = bool(switchable) or any(map(is_transformers_model, model.modules()))
    for module in switchable if known else [model]:
        if not has_hook(module, _before_block):
            module.register_forward_pre_hook(_before_block)
    for module in () if known else model.modules():
        if isinstance(module, INPUT_LAYERS):
            _track_output(module)
