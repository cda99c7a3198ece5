"""LoRA's autograd nodes: on a linear layer, and on fused experts."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear import kernels
from optlinear.adapters.fused import add_product, input_gradient, native_input_gradient
from optlinear.kernels import grouped
from optlinear.kernels.backend import GPU_FEW_ROWS
from optlinear.kernels.groups import Groups
from optlinear.weight import scratch
from optlinear.weight.derivatives import plain_backward
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import bias_gradient, native_backend, native_product, widen
from optlinear.weight.postponing import may_be_last, postpone


class FusedLoRA(torch.autograd.Function):
    """Base and LoRA in one node. It saves `x` as it came, and the `[rows, r]` hidden values."""

    @staticmethod
    def _outputs(
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
        scale: float,
        mask: Tensor | None,
        exact: bool,
        replayed: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `y`, the hidden values, and the A and B to save for backward.

        Args:
            replayed: The node, if `y` may turn out not to be needed.
        """
        if (backend := native_backend(x, base, exact, a, b, bias)) is not None:
            hidden = backend.multiply([(x if mask is None else x * mask, a.T, 1.0)], torch.float32)
            summed = partial(native_product, backend, x, base, [(hidden, b.T, scale)], bias)
            return summed() if replayed is None else postpone(replayed, x, len(b), summed), hidden, a, b
        wide, on_gpu = widen(x, scratch.INPUT), base is not None and x.is_cuda
        if base is not None and on_gpu and (replayed is None or base.experience.was_needed()):
            # A GPU waits for the host at each launch, so the casts are made with the decoding, and only once.
            y, a, b = base.product_and_casts(x, wide, bias, exact, a, b)
            hidden = F.linear(wide if mask is None else wide * mask, a)
            return y.addmm_(hidden, b.t(), alpha=scale).to(x.dtype), hidden, a, b
        near_a, near_b = a.to(wide.dtype), b.to(wide.dtype)
        hidden = F.linear(wide if mask is None else wide * mask, near_a)
        factors = (near_a, near_b) if on_gpu else (a, b)
        if replayed is None:
            return add_product(base, x, wide, bias, exact, hidden, near_b.t(), scale), hidden, *factors

        def product() -> Tensor:
            if base is not None:
                base.experience.note_need()
            return add_product(base, x, wide, bias, exact, hidden, near_b.t(), scale)

        return postpone(replayed, x, len(b), product), hidden, *factors

    @staticmethod
    def compute(
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
        scale: float,
        mask: Tensor | None,
        exact: bool,
    ) -> Tensor:
        if mask is not None or not kernels.has_few_rows(x):
            return FusedLoRA._outputs(x, a, b, bias, base, scale, mask, exact)[0]
        lora = kernels.LoRAFactors(a, b, scale)
        if base is None or base.format.is_dense:
            return kernels.add_lora(None if base is None else base.product(x, x, bias, exact), x, lora)
        layout = base.format, base.width, base.dtype
        return base.use(lambda packed: kernels.adapted_matmul(x, packed, *layout, lora, bias))

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        base: FrozenWeight | None,
        scale: float,
        mask: Tensor | None,
        exact: bool,
    ) -> Tensor:
        replayed = ctx if may_be_last(ctx, x) else None
        y, hidden, *factors = FusedLoRA._outputs(x, a, b, bias, base, scale, mask, exact, replayed)
        ctx.save_for_backward(x if a.requires_grad else None, hidden, mask, *factors)
        ctx.base, ctx.scale, ctx.dtype = base, scale, a.dtype
        return y

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, mask, a, b = ctx.saved_tensors
        need_x, need_a, need_b, need_bias = ctx.needs_input_grad[:4]
        grad_x = grad_a = grad_b = None
        if (backend := native_backend(grad, ctx.base, False, x, hidden, a, b)) is not None:
            grad_hidden = backend.multiply([(grad, b, ctx.scale)], torch.float32)
            if need_a:
                grad_a = backend.multiply([(grad_hidden.T, x if mask is None else x * mask, 1.0)], ctx.dtype)
            if need_b:
                grad_b = backend.multiply([(hidden.T, grad, ctx.scale)], ctx.dtype).T
            if need_x:
                grad_x = native_input_gradient(backend, ctx.base, grad, grad_hidden, a, mask)
            return grad_x, grad_a, grad_b, bias_gradient(grad, need_bias), None, None, None, None
        wide = widen(grad, scratch.INPUT)
        grad_hidden = kernels.scaled_product(wide, b.to(wide.dtype), ctx.scale, wide.dtype)
        if need_a:
            kept = widen(x if mask is None else x * mask, scratch.SPARE)
            grad_a = kernels.scaled_product(grad_hidden.T, kept, 1.0, ctx.dtype)
        if need_b:
            grad_b = kernels.scaled_product(wide.T, hidden, ctx.scale, ctx.dtype)
        if need_x:
            grad_x = input_gradient(ctx.base, wide, grad_hidden, a.to(wide.dtype), mask, grad.dtype)
        return grad_x, grad_a, grad_b, bias_gradient(wide, need_bias), None, None, None, None


class GroupedLoRA(torch.autograd.Function):
    """`y` plus each expert's term for its own rows, with `a [experts, r, in]` and `b [experts, out, r]`."""

    @staticmethod
    def _outputs(
        x: Tensor, y: Tensor, a: Tensor, b: Tensor, groups: Groups, scale: float, copies_b: bool = True
    ) -> tuple[Tensor, ...]:
        # In PEFT's layout the experts' values of B are interleaved, which kernels read slowly.
        if (backend := native_backend(x, None, False, y, a, b)) is not None:
            b = grouped.swap_ends(b.permute(1, 2, 0)).mT
            hidden = backend.multiply([(x, a.mT, 1.0)], torch.float32, groups=groups)
            return backend.multiply([(hidden, b.mT, scale)], y.dtype, y, groups), hidden, b
        b = b.contiguous() if x.is_cuda and copies_b else b
        hidden = grouped.matmul(widen(x), a, groups)
        return grouped.matmul(hidden, b, groups, scale, y).to(y.dtype), hidden, b

    @staticmethod
    def compute(x: Tensor, y: Tensor, a: Tensor, b: Tensor, groups: Groups, scale: float) -> Tensor:
        # A few rows reach few experts, and reading those slowly costs less than copying all.
        return GroupedLoRA._outputs(x, y, a, b, groups, scale, copies_b=len(x) > GPU_FEW_ROWS)[0]

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, a: Tensor, b: Tensor, groups: Groups, scale: float) -> Tensor:
        out, hidden, b = GroupedLoRA._outputs(x, y, a, b, groups, scale)
        ctx.save_for_backward(x, hidden, a, b)
        ctx.groups, ctx.scale = groups, scale
        return out

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden, a, b), groups = ctx.saved_tensors, ctx.groups
        need_x, _, need_a, need_b = ctx.needs_input_grad[:4]
        if (backend := native_backend(x, None, False, grad, hidden, a, b)) is not None:
            grad_hidden = backend.multiply([(grad, b, ctx.scale)], torch.float32, groups=groups)
            grad_x = backend.multiply([(grad_hidden, a, 1.0)], x.dtype, groups=groups) if need_x else None
            grad_a = grouped.outer_sums(grad_hidden, x, groups) if need_a else None
            turned = grouped.outer_sums(hidden, grad, groups, ctx.scale) if need_b else None
            grad_b = None if turned is None else grouped.swap_ends(turned).permute(2, 0, 1)
            return grad_x, grad, grad_a, grad_b, None, None
        wide = grad.to(hidden.dtype)
        grad_hidden = grouped.matmul(wide, b.mT, groups, ctx.scale)
        grad_x = grouped.matmul(grad_hidden, a.mT, groups) if need_x else None
        grad_a = grouped.outer_sums(grad_hidden, x.to(hidden.dtype), groups) if need_a else None
        grad_b = grouped.outer_sums(wide, hidden, groups, ctx.scale) if need_b else None
        return grad_x, grad, grad_a, grad_b, None, None
