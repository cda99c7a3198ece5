"""Head and cross-entropy in chunks of tokens, so that the `[tokens, vocabulary]` logits never exist whole."""

from typing import Any

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.formats import FLOAT_DTYPES
from optlinear.layers.overlays import Overlaid
from optlinear.training.logits import Head, Project, Recipe
from optlinear.weight.partitioned import is_dtensor

_CHUNK_LOGITS = 1 << 23
# Below this many rows the head's matmul waits for memory.
_MIN_CHUNK_ROWS = 128


def chunk_rows(vocabulary: int) -> int:
    return max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS // vocabulary)


def head_forward(module: Any, input: Tensor) -> Tensor:
    """The `forward` of a dense output embedding. It is torch's own unless the head is frozen and training.

    `module.defer_logits` is set while a loss is to follow; "copy" means that an engine will free the
    weight's memory afterwards.
    """
    stock = type(module).forward
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and input.requires_grad):
        return stock(module, input)
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    overlaid = isinstance(module, Overlaid)
    trains = (
        weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or (overlaid and module.active_copy())
    )
    if trains or is_dtensor(weight) or weight.dtype not in FLOAT_DTYPES or not weight.is_contiguous():
        return stock(module, input)
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    defer = vars(module).get("defer_logits")
    if not defer and kernels.compute_dtype(input.device, dtype) == dtype:
        return stock(module, input)
    ids, rows = (module.active_rows() if overlaid else None) or (None, None)
    frozen: list[Any] = [
        t if t is None else t.detach().clone() if defer == "copy" else t.detach() for t in (weight, bias)
    ]
    head = Head(frozen[0], frozen[1], ids, exact=not module.training)
    with torch.autocast(device, enabled=False):
        hidden = input.to(dtype).reshape(-1, input.shape[-1])
        return Project.apply(hidden, rows, head, (*input.shape[:-1], len(weight)), bool(defer))


def _loss_and_gradient(recipe: Recipe, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is softmax minus one-hot, made in place: autograd's own takes two more passes."""
    with torch.enable_grad():
        final = recipe.finish(logits.requires_grad_())
    log_probs = final.log_softmax(-1, dtype=torch.float32)
    chosen = log_probs.gather(1, labels)
    grad = log_probs.exp_().scatter_(1, labels, chosen.expm1())
    if final is not logits:
        (grad,) = torch.autograd.grad(final, logits, grad.to(final.dtype))
    return -chosen.sum(), grad.to(kernels.compute_dtype(logits.device, logits.dtype))


class _SummedCrossEntropy(torch.autograd.Function):
    """Each chunk's gradients are computed with its loss, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, rows: Tensor | None, recipe: Recipe, labels: Tensor, used: Tensor
    ) -> Tensor:
        head = recipe.head
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.zeros_like(hidden, dtype=kernels.compute_dtype(hidden.device, hidden.dtype))
        grad_rows = None if rows is None else torch.zeros_like(rows, dtype=torch.float32)
        for chunk in used.split(chunk_rows(len(head.weight))):
            part = hidden[chunk]
            loss, grad = _loss_and_gradient(recipe, head.logits(part, rows), labels[chunk, None])
            total += loss
            through, own = head.gradients(grad, part, rows)
            grad_hidden[chunk] = through.to(grad_hidden.dtype)
            if grad_rows is not None and own is not None:
                grad_rows += own
        ctx.save_for_backward(grad_hidden, grad_rows)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_rows = ctx.saved_tensors
        return grad_hidden * grad, None if grad_rows is None else grad_rows * grad, None, None, None


def chunked_cross_entropy(recipe: Recipe, labels: Tensor, ignore_index: int, divisor: Any = None) -> Tensor:
    """The summed loss over `divisor`, by default the number of labels. Ignored tokens cost nothing."""
    labels = labels.reshape(-1).to(recipe.hidden.device)
    if len(labels) != len(recipe.hidden):
        raise ValueError(f"There are {len(labels)} labels for {len(recipe.hidden)} positions.")
    used = labels.ne(ignore_index).nonzero().view(-1)
    with torch.autocast(labels.device.type, enabled=False):
        total = _SummedCrossEntropy.apply(recipe.hidden, recipe.rows, recipe, labels, used)
    if divisor is None:
        # With no label at all the loss is NaN, as torch's is, and like torch's its gradient is zero.
        return total / len(used) if len(used) else total + float("nan")
    return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)
