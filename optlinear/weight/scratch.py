"""Reused fp32 temporaries for layers on a CPU that has no hardware bf16.

glibc seldom reuses an aligned block that is freed between two live ones. Temporaries made between saved
activations therefore stayed resident, and came to as much again as the activations.
"""

import threading

import torch
from torch import Tensor

INPUT, OUTPUT, SPARE = range(3)

# Smaller blocks do no harm, and larger ones are mapped, and returned, on their own.
_SIZES = range(1 << 15, (1 << 23) + 1)
_slots = threading.local()


def borrow(slot: int, like: Tensor, columns: int) -> Tensor | None:
    """An fp32 `[len(like), columns]` that is valid until `slot` is borrowed again, if that would help."""
    if torch.compiler.is_compiling() or not like.is_cpu or type(like) is not Tensor:
        return None
    if torch.jit.is_tracing():
        # A trace would keep this thread's memory as a constant, and write to it from any thread.
        return None
    if (count := len(like) * columns) not in _SIZES:
        return None
    if not hasattr(_slots, "memory"):
        # Pages that are never written to cost nothing.
        with torch.inference_mode(False):
            _slots.memory = torch.empty(3, _SIZES[-1], dtype=torch.float32, device="cpu")
    return _slots.memory[slot, :count].view(-1, columns)
