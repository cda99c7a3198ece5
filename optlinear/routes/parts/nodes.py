"""The autograd nodes of norms, rotary embeddings and gates. Each saves only its inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlinear.errors import StateError
from optlinear.interop.checkpoints import has_saving_hooks
from optlinear.kernels.parts.choice import parts_for
from optlinear.kernels.parts.specs import Gating, Norm, Rotation
from optlinear.weight.derivatives import apply_node, plain_backward

_DENSE = torch.contiguous_format


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix that the kernels can read. It is a view where that is possible."""
    rows = x.reshape(-1, x.shape[-1])
    row_stride, column_stride = rows.stride()
    return rows if column_stride == 1 and row_stride >= rows.shape[1] else rows.clone(memory_format=_DENSE)


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """With the leading sizes of `x`. It is no view to autograd, which would forbid changing it in place."""
    return rows.view(*x.shape[:-1], rows.shape[1]).data


def changed_since_forward() -> StateError:
    return StateError("A module's weights were cast, moved or replaced between its forward and its backward.")


# Norms


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    spec: Norm

    def rows(self) -> Tensor:
        return parts_for(self.x.device).norm(as_rows(self.x), self.weight, self.bias, self.spec)

    def checked(self) -> "NormCall":
        """For tensors that were saved, since the kernels trust their sizes."""
        for tensor in (self.weight, self.bias):
            if tensor is not None and (tensor.shape != self.x.shape[-1:] or tensor.device != self.x.device):
                raise changed_since_forward()
        return self


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Norm, may_repeat: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.norm, ctx.may_repeat_norm = spec, may_repeat and not has_saving_hooks()
        return shaped_like(NormCall(x, weight, bias, spec).rows(), x)

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _, spec = NormCall._make((*ctx.saved_tensors, ctx.norm)).checked()
        grad_x = parts_for(x.device).norm_backward(as_rows(x), weight, as_rows(grad), spec)
        return grad_x.view(x.shape), None, None, None, None


def norm(call: NormCall, may_repeat: bool) -> Tensor:
    """With `may_repeat`, the weights will be there for any later node that asks `norm_behind`."""
    x = call.x
    if x.dim() == 4 and x.stride(1) < x.stride(2):
        # Heads that have been moved before the tokens are read where they lie.
        return norm(call._replace(x=x.transpose(1, 2)), may_repeat).transpose(1, 2)
    if x.requires_grad and torch.is_grad_enabled():
        return apply_node(_Normed, *call, may_repeat)
    return call.rows().view(x.shape)


def forget_norm(y: Tensor) -> None:
    """For a tensor that other code has seen, and may have changed without a trace."""
    node: Any = y.grad_fn
    if getattr(node, "may_repeat_norm", False):
        node.may_repeat_norm = False


def norm_behind(y: Tensor) -> NormCall | None:
    """The fused norm that made `y`. Saving its input, which is saved anyway, costs no memory.

    None inside a checkpoint, where only one block's tensors are held and the time matters more.
    """
    node: Any = y.grad_fn
    if not getattr(node, "may_repeat_norm", False) or y._version or has_saving_hooks():
        return None
    try:
        return NormCall._make((*node.saved_tensors, node.norm))
    except RuntimeError:
        # A backward has freed them, or the norm's input has been changed in place.
        return None


# Rotary embeddings


def _rotated(
    tensors: Sequence[Tensor], cos: Tensor, sin: Tensor, spec: Rotation, dtype: torch.dtype, backward: bool
) -> list[Tensor]:
    readable = [x if x.stride(3) == 1 else x.clone(memory_format=_DENSE) for x in tensors]
    return parts_for(cos.device).rotate(readable, cos.contiguous(), sin.contiguous(), spec, dtype, backward)


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, spec: Rotation, dtype: torch.dtype, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.spec, ctx.dtype = spec, tensors[0].dtype
        return tuple(y.data for y in _rotated(tensors, cos, sin, spec, dtype, False))

    @staticmethod
    @plain_backward
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, None, None, *_rotated(grads, cos, sin, ctx.spec, ctx.dtype, True)


def rotate(
    tensors: Sequence[Tensor], cos: Tensor, sin: Tensor, spec: Rotation, dtype: torch.dtype
) -> Sequence[Tensor]:
    """For tensors `[batch, tokens, heads, width]`."""
    if torch.is_grad_enabled():
        return apply_node(_Rotated, cos, sin, spec, dtype, *tensors)
    return _rotated(tensors, cos, sin, spec, dtype, False)


# Gates


def gated_rows(gating: Gating, sources: Sequence[Tensor]) -> Tensor:
    gates, ups = gating.split([as_rows(source) for source in sources])
    return parts_for(gates.device).gate(gates, ups, gating.spec)


def gate_gradients(
    gating: Gating, sources: Sequence[Tensor], grad: Tensor, active: Tensor | None
) -> list[Tensor]:
    """Those of the sources, as columns of one matrix. It fills `active` with what `gated_rows` gives."""
    gates, ups = gating.split([as_rows(source) for source in sources])
    outs = grad.new_empty(len(grad), gating.pieces * grad.shape[1]).chunk(len(sources), 1)
    parts_for(grad.device).gate_backward(gates, ups, grad, gating.spec, (*gating.split(outs), active))
    return [out.view(source.shape) for out, source in zip(outs, sources, strict=True)]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gating: Gating, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*sources)
        ctx.gating = gating
        return shaped_like(gated_rows(gating, sources), sources[0])

    @staticmethod
    @plain_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gate_gradients(ctx.gating, ctx.saved_tensors, as_rows(grad), None)


def gate(gating: Gating, sources: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled():
        return apply_node(_Gated, gating, *sources)
    return shaped_like(gated_rows(gating, sources), sources[0])
