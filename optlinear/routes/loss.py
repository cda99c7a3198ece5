"""Cross-entropy in chunks of tokens, so that the `[tokens, vocabulary]` logits never exist whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.routes.logits import (
    LazyGradient,
    LazyLogits,
    Operation,
    Prepared,
    Recipe,
    apply_operations,
)
from optlinear.routes.sliced_loss import SlicedSoftmax
from optlinear.weight.derivatives import apply_node, plain_backward

_CHUNK_LOGITS = 1 << 23
# Below this many rows the head's matmul waits for memory.
_MIN_CPU_ROWS, _MIN_GPU_ROWS = 128, 512


def chunk_rows(vocabulary: int, on_gpu: bool) -> int:
    return max(_MIN_GPU_ROWS if on_gpu else _MIN_CPU_ROWS, _CHUNK_LOGITS // vocabulary)


def _log_probs_and_gradient(
    logits: Tensor, operations: tuple[Operation, ...], labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability, and the gradient of the summed loss. `logits` may be overwritten.

    The gradient is softmax minus one-hot, made in place: autograd's own takes two more passes.
    """
    with torch.enable_grad():
        final = apply_operations(logits.requires_grad_(), operations)
    work = kernels.compute_dtype(logits.device, logits.dtype)
    log_probs = final.detach().to(torch.float32, copy=final is not logits)
    graph = None if final is logits else (final, logits)
    del logits, final
    chosen = torch.log_softmax(log_probs, -1, out=log_probs).gather(1, labels)
    grad = log_probs.exp_().scatter_(1, labels, chosen.expm1())
    if graph is not None:
        (grad,) = torch.autograd.grad(*graph, grad.to(graph[0].dtype))
    return chosen, grad.to(work)


def _results(recipe: Recipe, chunk: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """For the tokens `chunk`: log-probabilities, and the gradients of their hidden states and of the rows."""
    head, part, rows = recipe.head, recipe.hidden[chunk], recipe.rows
    log_probs, grad = _log_probs_and_gradient(head.logits(part, rows), recipe.operations, targets)
    return log_probs, *head.gradients(grad, part, rows)


def _whole_gradient(recipe: Recipe, labels: Tensor, used: Tensor, scale: Tensor, depth: int) -> Tensor:
    """The gradient of the logits after `depth` operations, for someone who reads it."""
    head, before, after = recipe.head, recipe.operations[:depth], recipe.operations[depth:]
    head.check_values()
    whole = None
    # Ranks that share the table must use it equally often.
    for chunk in [used] if head.is_fetched else used.split(chunk_rows(len(head.weight), not used.is_cpu)):
        logits = apply_operations(head.logits(recipe.hidden[chunk], recipe.rows), before)
        if whole is None:
            whole = logits.new_zeros(len(labels), logits.shape[1])
        whole[chunk] = (_log_probs_and_gradient(logits, after, labels[chunk, None])[1] * scale).to(
            whole.dtype
        )
    assert whole is not None
    return whole


class _SummedCrossEntropy(torch.autograd.Function):
    """Each chunk's gradients are computed with its loss, while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, labels: Tensor, used: Tensor) -> Tensor:
        recipe = logits.recipe
        head, hidden, rows = recipe.head, recipe.hidden, recipe.rows
        head.check_version()
        results = (
            SlicedSoftmax(recipe, labels, used).results if head.is_fetched else partial(_results, recipe)
        )
        step, chosen = chunk_rows(len(head.weight), not used.is_cpu), []
        grad_hidden = torch.zeros_like(hidden, dtype=kernels.compute_dtype(hidden.device, hidden.dtype))
        grad_rows = None if rows is None else torch.zeros_like(rows, dtype=torch.float32)
        for chunk, targets in zip(used.split(step), labels[used, None].split(step), strict=True):
            log_probs, through, own = results(chunk, targets)
            chosen.append(log_probs)
            grad_hidden[chunk] = through.to(grad_hidden.dtype)
            if grad_rows is not None and own is not None:
                grad_rows += own
        ctx.save_for_backward(hidden, rows, labels, used, grad_hidden, grad_rows)
        ctx.head, ctx.operations, ctx.shape, ctx.dtype = head, recipe.operations, logits.shape, logits.dtype
        return -torch.cat(chosen).sum()

    @staticmethod
    @plain_backward
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, labels, used, grad_hidden, grad_rows = ctx.saved_tensors
        recipe = Recipe(ctx.head, hidden, rows, ctx.operations)
        prepared = Prepared(
            recipe,
            lambda: (grad_hidden * scale, None if grad_rows is None else grad_rows * scale),
            partial(_whole_gradient, recipe, labels, used, scale),
        )
        return LazyGradient.of(prepared, len(ctx.operations), ctx.shape, ctx.dtype), None, None


def chunked_cross_entropy(
    logits: LazyLogits, labels: Tensor, ignore_index: int, divisor: Tensor | int | None = None
) -> Tensor:
    """The summed loss over `divisor`, by default the number of labels. Ignored tokens cost nothing."""
    labels, positions = labels.reshape(-1).to(logits.device), len(logits.recipe.hidden)
    if len(labels) != positions:
        raise ValueError(f"There are {len(labels)} labels for {positions} positions.")
    used = labels.ne(ignore_index).nonzero().view(-1)
    with torch.autocast(labels.device.type, enabled=False):
        total = apply_node(_SummedCrossEntropy, logits, labels, used)
    if divisor is None:
        # With no label at all the loss is NaN, as torch's is, and like torch's its gradient is zero.
        return total / len(used) if len(used) else total + float("nan")
    return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)
