"""Where reentrant checkpointing would lose a gradient.

It first runs a block without gradients, and connects only the tensors that go in by position and come out as
results. Any other is cut off in silence: keys and values that a later block reads, or a router's logits.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.errors import UnsupportedError
from optlinear.interop.trainers import is_observed, is_stock_module

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


def bound_keywords(function: Callable[..., Any]) -> list[object]:
    """transformers binds a block's keyword arguments before it checkpoints the block."""
    return list(function.keywords.values()) if isinstance(function, partial) else []


def _is_inert(value: object) -> bool:
    """Whether it needs no gradient, and nothing can be left in it."""
    if isinstance(value, tuple):
        return all(map(_is_inert, value))
    return not value.requires_grad if isinstance(value, Tensor) else isinstance(value, _CONSTANTS)


def is_self_contained(block: nn.Module, function: Callable[..., Any], args: tuple[object, ...]) -> bool:
    """Whether all gradients of this call surely go through its positional tensors and its results.

    The user's own modules and hooks may keep a tensor anywhere, so a block that has one is never sure.
    """
    inputs = [value for value in args if isinstance(value, Tensor)]
    others = [value for value in args if not isinstance(value, Tensor)] + bound_keywords(function)
    if not any(tensor.requires_grad for tensor in inputs) or not all(map(_is_inert, others)):
        return False
    return all(is_stock_module(module) and not is_observed(module) for module in block.modules())


def _floats(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(item)


def refusing_losses(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a checkpoint function that is not torch's, and whose mode cannot be chosen."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return function(*args, **kwargs)
        given = [args, kwargs, bound_keywords(function)]
        before = set(_floats(given))
        result = function(*args, **kwargs)
        if not before.issuperset(_floats(given)):
            raise UnsupportedError(
                "A block leaves tensors for later blocks, and this reentrant checkpoint function would cut "
                "off their gradients. Use the model's own gradient checkpointing, or torch's checkpoint "
                "with use_reentrant=False."
            )
        return result

    return run
