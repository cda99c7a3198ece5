"""Our autograd nodes give first derivatives, in a backward pass. Asking for any other raises.

torch's `once_differentiable` is not enough. Its error is in a node that has no edge to the inputs, which
`torch.autograd.grad` therefore never runs, and the second derivative then lacks those terms.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from optlinear.errors import UnsupportedError
from optlinear.interop.transforms import is_batched, transform_of

# An autograd function's `backward`, which takes its node and the gradients of its outputs.
Backward = Callable[..., tuple[Tensor | None, ...]]


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"optlinear's layers and loss do not support {what}. They give first derivatives only, through "
        "backward() or torch.autograd.grad. For any other, load the model without Init and put the adapter "
        "on it with stock PEFT."
    )


def refuse_transforms(*arguments: object) -> None:
    """Call this before work that autograd cannot see, which would drop a tangent or a batch dimension."""
    if (transform := transform_of(*arguments)) is not None:
        _refuse(transform)


def refuse_tracing(what: str) -> None:
    """Call this before work that differs from call to call in a way that a trace does not record."""
    if torch.jit.is_tracing():
        raise UnsupportedError(
            f"torch.jit.trace cannot record {what}, so the traced model would give other results. Use "
            "torch.compile, or trace the model that optlinear.merge_and_dequantize_lora returns."
        )


def apply_node(function: Any, *arguments: object) -> Any:
    """`function.apply(*arguments)`, for an autograd function whose `backward` is a `plain_backward`."""
    refuse_transforms(*arguments)
    outputs = function.apply(*arguments)
    if torch.compiler.is_compiling():
        return outputs
    node = (outputs[0] if isinstance(outputs, tuple) else outputs).grad_fn
    if node is not None:
        node.sources = [_stand_in(x) for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    return outputs


def _stand_in(tensor: Tensor) -> Tensor:
    """A tensor with an edge to this one in the graph, which keeps no activation in memory."""
    return tensor if tensor.is_leaf else torch.slice_copy(tensor, 0, 0, 0)


class _Final(torch.autograd.Function):
    """Returns the gradients `results`. They now depend on `sources`, and differentiating them raises."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[Tensor], *sources: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        _refuse("second derivatives (differentiating a gradient that was made with create_graph=True)")


def _outside_autocast(backward: Backward, ctx: Any, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
    grad = grads[0] if grads[0] is not None else next(grad for grad in grads if grad is not None)
    if is_batched(grad):
        _refuse("batched gradients (is_grads_batched=True or vectorize=True)")
    device = grad.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return backward(ctx, *grads)
    with torch.autocast(device, enabled=False):
        return backward(ctx, *grads)


def plain_backward(backward: Backward) -> Any:
    """For `backward` methods: they run outside any autocast block, and refuse a second derivative."""

    def wrapper(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_transforms(*grads)
        # In a backward pass, gradients are on only with create_graph=True.
        if not torch.is_grad_enabled():
            return _outside_autocast(backward, ctx, grads)
        with torch.no_grad():
            results = _outside_autocast(backward, ctx, grads)
        if torch.compiler.is_compiling():
            return results
        given = [result for result in results if result is not None]
        final = iter(_Final.apply(given, *grads, *ctx.sources))
        return tuple(None if result is None else next(final) for result in results)

    return wrapper
