"""Raising when a forward pass in fp16 overflows, which would otherwise give NaN and no cause.

Only forward values are looked at. The gradients that a scaler makes overflow on purpose pass unseen.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from optlinear.errors import StateError
from optlinear.interop.architectures import is_transformers_model
from optlinear.interop.transforms import may_be_transformed

_IGNORED_LABEL = -100


class _Reading:
    """One number on its way to the host."""

    def __init__(self, what: str, value: Tensor) -> None:
        self.what, self.value, self._arrival = what, value, None
        if value.is_cuda:
            self.value = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
            self.value.copy_(value, non_blocking=True)
            self._arrival = torch.accelerator.current_stream(value.device).record_event()

    def has_arrived(self) -> bool:
        if self._arrival is None:
            return True
        return not torch.cuda.is_current_stream_capturing() and self._arrival.query()


def _is_fp16(tensor: Tensor) -> bool:
    device = tensor.device.type
    if tensor.is_meta or not torch.is_autocast_enabled(device):
        return tensor.dtype == torch.float16
    return torch.float16 in (tensor.dtype, torch.get_autocast_dtype(device))


def _is_readable(tensor: object) -> TypeGuard[Tensor]:
    if type(tensor) is not Tensor or tensor.is_meta or may_be_transformed() or torch.jit.is_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_gpu_token(hidden: Tensor) -> bool:
    """Whether it is a GPU's step of `generate`, whose time is in its launches. Its prompt was looked at."""
    return hidden.is_cuda and hidden.shape[1:-1] == (1,) and not hidden.requires_grad


def _labelled_loss(loss: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
    """The loss, or zero for a batch with no label, whose loss is NaN in any dtype."""
    labels = kwargs.get("shift_labels")
    if labels is None:
        labels = kwargs["labels"]
        labels = labels[..., 1:] if labels.dim() > 1 else labels
    has_labels = labels.ne(_IGNORED_LABEL).any().to(loss.device, non_blocking=loss.is_cuda)
    return loss.detach().sum().where(has_labels, 0)


def _read(model: nn.Module, kwargs: Mapping[str, Any], output: object) -> _Reading | None:
    """Start reading a number that is finite unless this pass overflowed. None if it was not in fp16."""
    name = type(model).__name__
    hidden, logits, loss = (getattr(output, field, None) for field in ("last_hidden_state", "logits", "loss"))
    if isinstance(hidden, Tensor) and _is_fp16(hidden) and _is_readable(hidden) and not _is_gpu_token(hidden):
        # No sum of fp16 values overflows fp32.
        return _Reading(f"The output of {name}", hidden.detach().sum(dtype=torch.float32))
    has_labels = isinstance(kwargs.get("labels"), Tensor)
    if has_labels and isinstance(logits, Tensor) and _is_fp16(logits) and _is_readable(loss):
        return _Reading(f"The loss of {name}", _labelled_loss(loss, kwargs))
    return None


def _overflow(what: str) -> StateError:
    return StateError(
        f"{what} became NaN or infinite in fp16 (float16), which holds no value above 65504. Some models, "
        "such as Gemma 3 and T5, have larger activations. Load the model with dtype=torch.bfloat16 or "
        "torch.float32, and train without fp16=True. If training was going well until now, lower the "
        "learning rate and resume from a checkpoint."
    )


class OverflowGuard:
    """A forward hook for a transformers model and those inside it.

    The host never waits for a GPU. A value that has not reached it yet is looked at by a later hook.
    """

    def __init__(self) -> None:
        self._unread: list[_Reading] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OverflowGuard, ()

    def __call__(self, model: nn.Module, args: object, kwargs: Mapping[str, Any], output: object) -> None:
        if torch.compiler.is_compiling():
            return
        readings, self._unread = self._unread, []
        newest = _read(model, kwargs, output)
        if newest is not None:
            readings = [*readings, newest]
        unread = []
        for reading in readings:
            if not reading.has_arrived():
                unread.append(reading)
            elif not math.isfinite(reading.value):
                raise _overflow(reading.what)
        self._unread += unread


def guard_against_overflow(model: nn.Module) -> None:
    """For a transformers model and those inside it. Idempotent."""
    guard = OverflowGuard()
    for inner in filter(is_transformers_model, model.modules()):
        if not any(isinstance(hook, OverflowGuard) for hook in inner._forward_hooks.values()):
            inner.register_forward_hook(guard, with_kwargs=True)
