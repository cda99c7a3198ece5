"""Recognising the ways in which torch differentiates or batches a call, other than by a backward pass."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def may_be_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is in use."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def transform_of(*values: object) -> str | None:
    """The name of the transform that a call with these arguments is under, or None."""
    if not may_be_transformed():
        return None
    if torch._C._are_functorch_transforms_active():
        return "torch.func's transforms (grad, vjp, jvp, vmap and those built on them)"
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "forward-mode differentiation"
    return None


def is_batched(grad: Tensor) -> bool:
    """Whether it stands for several gradients, as with `is_grads_batched=True`."""
    return not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad)


def is_in_function() -> bool:
    """Whether this runs inside an autograd function's forward, as reentrant checkpointing does."""
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
