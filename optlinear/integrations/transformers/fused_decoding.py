"""Cheaper steps of `generate` for a quantized bf16 model on a CPU: fused blocks, and our own head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optlinear import kernels
from optlinear.integrations.transformers import fused_blocks
from optlinear.layers.host import WeaklyBound
from optlinear.layers.linear import OptimizedLinear
from optlinear.training.loss import head_forward


def _head_forward(head: Any, input: Tensor) -> Tensor:
    is_plain = type(head) is nn.Linear and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    backend = fused_blocks.backend_for(input) if is_plain else None
    if backend is None or head.weight.dtype != input.dtype or not kernels.cpp_backend(head.weight, head.bias):
        return head_forward(head, input)
    rows = input.reshape(-1, input.shape[-1])
    if len(rows) > 8 and not backend.fuses:
        return head_forward(head, input)
    return backend.multiply([(rows, head.weight.T, 1.0)], input.dtype, head.bias).view(*input.shape[:-1], -1)


@contextmanager
def fused_decoding(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, the model's known blocks and its head take the cheaper route where they can."""
    modules = list(model.modules()) if model.device.type == "cpu" else []
    bases = (module.base for module in modules if isinstance(module, OptimizedLinear))
    # An unquantized model gives transformers' own results, bit for bit.
    if all(base is None or base.format.is_dense for base in bases):
        yield
        return
    known = {*filter(fused_blocks.is_unchanged, {*map(type, modules)})}
    changed = []
    for module in modules:
        function = getattr(before := vars(module).get("forward"), "function", None)
        if type(module) in known and (before is None or function is fused_blocks.training_forward):
            changed.append((module, before, WeaklyBound(fused_blocks.Decoding(), module)))
        elif function is head_forward:
            changed.append((module, before, WeaklyBound(_head_forward, module)))
    try:
        for module, _, forward in changed:
            vars(module)["forward"] = forward
        yield
    finally:
        for module, before, forward in changed:
            if vars(module).get("forward") is forward:
                vars(module).pop("forward") if before is None else vars(module).update(forward=before)
