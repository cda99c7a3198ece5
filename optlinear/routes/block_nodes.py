"""The two autograd nodes of a fused decoder block: what comes before its attention, and what comes after."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlinear.kernels.decoder_block import AFTER, BEFORE, FusedBlock
from optlinear.weight.derivatives import apply_node, plain_backward
from optlinear.weight.postponing import complete, may_be_last, postpone


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: FusedBlock, x: Tensor, cos: Tensor, sin: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.block, kept = block, block.new_kept(BEFORE, x)
        ctx.save_for_backward(x, cos, sin, kept, *factors)
        return block.before_attention(x, cos, sin, kept)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, cos, sin, kept, *factors = ctx.saved_tensors
        block, needs_x = ctx.block.renewed(BEFORE, factors), ctx.needs_input_grad[1]
        grad_x, grad_factors = block.before_attention_backward(x, cos, sin, kept, grads, needs_x)
        return None, grad_x, None, None, *grad_factors


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: FusedBlock, x: Tensor, attended: Tensor, *factors: Tensor) -> Tensor:
        ctx.block, kept = block, block.new_kept(AFTER, x)
        ctx.save_for_backward(attended, kept, *factors)
        if not may_be_last(ctx, x):
            return block.after_attention(x, attended, kept)
        block.prepare_output(x, attended, kept)
        return postpone(ctx, x, block.width, partial(block.finish, kept))

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attended, kept, *factors = ctx.saved_tensors
        *grads, grad_factors = ctx.block.renewed(AFTER, factors).after_attention_backward(
            attended, kept, grad
        )
        return None, *grads, *grad_factors


def before_attention(block: FusedBlock, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not torch.is_grad_enabled():
        return block.before_attention(x, cos, sin)
    return apply_node(_BeforeAttention, block, x, cos, sin, *block.factors(BEFORE))


def after_attention(block: FusedBlock, x: Tensor, attended: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return block.after_attention(x, attended)
    complete(out := apply_node(_AfterAttention, block, x, attended, *block.factors(AFTER)))
    return out
