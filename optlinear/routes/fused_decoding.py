"""Cheaper steps of `generate` for a quantized bf16 model on a CPU: fused blocks, and our own head."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optlinear import kernels
from optlinear.layers.host import WeaklyBound
from optlinear.layers.linear import OptimizedLinear
from optlinear.routes import fused_blocks
from optlinear.routes.loss import head_forward
from optlinear.weight import forks

_turn = forks.Lock()
_replacements: WeakKeyDictionary[nn.Module, "_Replacement"] = WeakKeyDictionary()


def _head_forward(head: Any, input: Tensor) -> Tensor:
    is_plain = type(head) is nn.Linear and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    backend = fused_blocks.backend_for(input) if is_plain else None
    if backend is None or head.weight.dtype != input.dtype or not kernels.cpp_backend(head.weight, head.bias):
        return head_forward(head, input)
    rows = input.reshape(-1, input.shape[-1])
    if len(rows) > 8 and not backend.fuses:
        return head_forward(head, input)
    return backend.multiply([(rows, head.weight.T, 1.0)], input.dtype, head.bias).view(*input.shape[:-1], -1)


@dataclass
class _Replacement:
    """A module's `forward` while `users` calls of `generate` run, and the one that it had before."""

    forward: WeaklyBound
    before: object
    users: int = 0


def _replace(module: nn.Module, known: set[type]) -> _Replacement | None:
    before = vars(module).get("forward")
    replacement = _replacements.get(module)
    if replacement is not None and replacement.forward is before:
        return replacement
    function = getattr(before, "function", None)
    if type(module) in known and (before is None or function is fused_blocks.training_forward):
        forward = WeaklyBound(fused_blocks.Decoding(), module)
    elif function is head_forward:
        forward = WeaklyBound(_head_forward, module)
    else:
        return None
    vars(module)["forward"] = forward
    replacement = _replacements[module] = _Replacement(forward, before)
    return replacement


def _restore(module: nn.Module, replacement: _Replacement) -> None:
    if _replacements.get(module) is replacement:
        del _replacements[module]
    if vars(module).get("forward") is not replacement.forward:
        return
    if replacement.before is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = replacement.before


@contextmanager
def fused_decoding(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, the model's known blocks and its head take the cheaper route where they can.

    Of calls that overlap, the last to end restores the modules, so that none changes its route midway.
    """
    modules = list(model.modules()) if model.device.type == "cpu" else []
    bases = (module.base for module in modules if isinstance(module, OptimizedLinear))
    # An unquantized model gives transformers' own results, bit for bit.
    if all(base is None or base.format.is_dense for base in bases):
        yield
        return
    known = {*filter(fused_blocks.is_unchanged, {*map(type, modules)})}
    used: list[tuple[nn.Module, _Replacement]] = []
    try:
        with _turn:
            for module in modules:
                if (replacement := _replace(module, known)) is not None:
                    replacement.users += 1
                    used.append((module, replacement))
        yield
    finally:
        with _turn:
            for module, replacement in used:
                replacement.users -= 1
                if not replacement.users:
                    _restore(module, replacement)
