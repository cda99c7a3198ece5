"""LoRA: `y = base(x) + scale * B @ A @ dropout(x)`, with `A [r, in]` and `B [out, r]`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.adapters.base import Base, LinearAdapter, add_product, dropout_mask, input_gradient
from optlinear.config import LoRAConfig
from optlinear.weight import scratch
from optlinear.weight.matmul import bias_gradient, plain_backward, run, widen
from optlinear.weight.partitioned import whole


class _Fused(torch.autograd.Function):
    """Base and LoRA in one node. It saves `x` as it came, and the `[rows, r]` hidden values."""

    @staticmethod
    def _outputs(
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        base: Base | None,
        scale: float,
        mask: Tensor | None,
        exact: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = widen(x, scratch.INPUT)
        if a.dtype != wide.dtype:
            a, b = a.to(wide.dtype), b.to(wide.dtype)
        hidden = F.linear(wide if mask is None else wide * mask, a)
        return add_product(base, x, wide, bias, exact, hidden, b.t(), scale), hidden

    @staticmethod
    def compute(*args: Any) -> Tensor:
        return _Fused._outputs(*args)[0]

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        base: Base | None,
        scale: float,
        mask: Tensor | None,
        exact: bool,
    ) -> Tensor:
        y, hidden = _Fused._outputs(x, a, b, bias, base, scale, mask, exact)
        ctx.save_for_backward(x if a.requires_grad else None, hidden, mask, a, b)
        ctx.base, ctx.scale = base, scale
        return y

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, mask, a, b = ctx.saved_tensors
        need_x, need_a, need_b, need_bias = ctx.needs_input_grad[:4]
        wide = widen(grad, scratch.INPUT)
        grad_hidden = (wide @ b.to(wide.dtype)).mul_(ctx.scale)
        grad_x = grad_a = grad_b = None
        if need_a:
            grad_a = (grad_hidden.T @ widen(x if mask is None else x * mask, scratch.SPARE)).to(a.dtype)
        if need_b:
            grad_b = (wide.T @ hidden).to(b.dtype).mul_(ctx.scale)
        if need_x:
            grad_x = input_gradient(ctx.base, wide, grad_hidden, a.to(wide.dtype), mask, grad.dtype)
        return grad_x, grad_a, grad_b, bias_gradient(wide, need_bias), None, None, None, None


class LoRA(LinearAdapter):
    """One layer's LoRA. For `experts` fused matrices it has PEFT's layout: A `[experts * r, in]` with
    the expert outermost, and B `[out, r * experts]` with the expert innermost.

    Attributes:
        start: With a LoftQ start, the `(A, B)` that only repair the quantization error.
    """

    def __init__(self, config: LoRAConfig, name: str, a: Tensor, b: Tensor, experts: int = 1) -> None:
        super().__init__()
        self.config, self.experts = config, experts
        self.r, self.alpha = config.rank_for(name), config.alpha_for(name)
        self.scale = self.alpha / (math.sqrt(self.r) if config.use_rslora else self.r)
        self.dropout = config.lora_dropout
        self.out_features = b.shape[0]
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self.start: tuple[Tensor, Tensor] | None = None

    @classmethod
    def fresh(
        cls, config: LoRAConfig, name: str, shape: tuple[int, int, int], generator: torch.Generator | None
    ) -> "LoRA":
        """A Kaiming-uniform and B zero, for `shape = (experts, out, in)`. No generator: no storage."""
        experts, out_features, in_features = shape
        rank, device = config.rank_for(name) * experts, "meta" if generator is None else "cpu"
        a = torch.empty(rank, in_features, dtype=torch.float32, device=device)
        if generator is not None:
            nn.init.kaiming_uniform_(a, a=math.sqrt(5), generator=generator)
        return cls(config, name, a, a.new_zeros(out_features, rank), experts)

    @torch.no_grad()
    def start_at(self, left: Tensor, right: Tensor) -> None:
        """Make the adapter's term equal `left @ right`."""
        root = math.sqrt(self.scale)
        self.lora_A[: len(right)] = right / root
        self.lora_B[:, : len(right)] = left / root
        self.start = (self.lora_A.detach().cpu().clone(), self.lora_B.detach().cpu().clone())

    def forward(
        self,
        x: Tensor,
        base: Base | None = None,
        bias: Tensor | None = None,
        counts: Sequence[int] | None = None,
    ) -> Tensor:
        if counts is not None:
            return self._by_expert(x, counts)
        mask = dropout_mask(x, self.dropout, self.training)
        scale = self.scale if mask is None else self.scale / (1 - self.dropout)
        y = run(_Fused, x, self.lora_A, self.lora_B, bias, base, scale, mask, not self.training)
        return y.view(*x.shape[:-1], self.out_features)

    def _by_expert(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        a = self.lora_A.view(self.experts, self.r, -1).unbind(0)
        b = self.lora_B.view(-1, self.r, self.experts).unbind(2)
        parts = [
            run(_Fused, rows, a[expert], b[expert], None, None, self.scale, None, False)
            for expert, rows in enumerate(x.split(list(counts)))
            # Expert 0 always runs, so that the parameters get a gradient on a rank with no tokens.
            if len(rows) or expert == 0
        ]
        return torch.cat(parts)

    def factors(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        a = whole(self.lora_A).view(self.experts, self.r, -1)[expert]
        b = whole(self.lora_B).view(-1, self.r, self.experts)[:, :, expert]
        return b.float() * self.scale, a.to(torch.float32, copy=True)

    def extra_repr(self) -> str:
        return f"r={self.r}, scale={self.scale:g}" + (f", experts={self.experts}" if self.experts > 1 else "")
