"""Head and cross-entropy in chunks of tokens, so that the `[tokens, vocabulary]` logits never exist whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear import kernels
from optlinear.formats import FLOAT_DTYPES
from optlinear.interop.engines import is_dtensor
from optlinear.interop.transforms import may_be_transformed
from optlinear.layers.overlays import Overlaid
from optlinear.layers.packed_table import table_of
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import record_of
from optlinear.routes.head_stamp import HeadStamp
from optlinear.routes.logits import (
    Head,
    LazyGradient,
    LazyLogits,
    Operation,
    Prepared,
    Project,
    Recipe,
    apply_operations,
)
from optlinear.routes.sliced_loss import SlicedSoftmax
from optlinear.weight.derivatives import apply_node, plain_backward
from optlinear.weight.matmul import native_backend

_CHUNK_LOGITS = 1 << 23
# Below this many rows the head's matmul waits for memory.
_MIN_CPU_ROWS, _MIN_GPU_ROWS = 128, 512


def chunk_rows(vocabulary: int, on_gpu: bool) -> int:
    return max(_MIN_GPU_ROWS if on_gpu else _MIN_CPU_ROWS, _CHUNK_LOGITS // vocabulary)


def head_forward(module: Any, input: Tensor) -> Tensor:
    """The `forward` of an output embedding. It is torch's own unless the head is frozen and training."""
    stock = type(module).forward
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or may_be_transformed():
        return stock(module, input)
    is_recorded = torch.is_grad_enabled() and input.requires_grad
    # In training mode a pass without gradients, such as DPO's reference, takes the same kernel, so that it
    # rounds alike.
    if not is_recorded and not (module.training and native_backend(input, None, False)):
        return stock(module, input)
    weight, bias = peek_parameters(module)["weight"], module._parameters["bias"]
    overlaid = isinstance(module, Overlaid)
    trains = (
        weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or (overlaid and (module.active_copy() or any(h.active for h in module.added_children().values())))
    )
    if trains or is_dtensor(weight) or weight.dtype not in FLOAT_DTYPES or not weight.is_contiguous():
        return stock(module, input)
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    defer = record_of(module).loss_follows if is_recorded else None
    table = table_of(weight)
    if table is not None and not is_recorded:
        return stock(module, input)
    if not defer and table is None and kernels.compute_dtype(input.device, dtype) == dtype:
        return stock(module, input)
    ids, rows = (module.active_rows() if overlaid else None) or (None, None)
    matrix = weight.detach() if table is None else table
    if table is None and defer == "copy":
        matrix = weight.detach().clone()
    if bias is not None:
        bias = bias.detach().clone() if defer else bias.detach()
    stamp = HeadStamp(matrix, keeps_sample=defer == "share")
    head = Head(matrix, bias, ids, exact=not module.training, stamp=stamp)
    with torch.autocast(device, enabled=False):
        hidden = input.to(dtype).reshape(-1, input.shape[-1])
        return apply_node(Project, hidden, rows, head, (*input.shape[:-1], len(weight)), bool(defer))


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
