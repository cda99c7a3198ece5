"""The dense tensors of a frozen base that training changes all the same.

These are weights that the user unfroze, and buffers such as a batch norm's statistics.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from optlinear.interop.engines import is_partitioned
from optlinear.layers.host import plain_modules
from optlinear.layers.pending import peek_parameters
from optlinear.layers.state import ModelState, find_state

_MARK = "optlinear_trained"
# Larger buffers are tables and masks, and a copy of them would cost memory.
_MOST_WATCHED_VALUES = 1 << 20


def mark_trained(parameter: Tensor) -> None:
    setattr(parameter, _MARK, True)


def was_trained(parameter: Tensor) -> bool:
    """Whether it has had a gradient, or has been given trained values. It may be frozen again by now."""
    return getattr(parameter, _MARK, False)


def dense_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The base's own parameters, by key. A tied one has several keys."""
    return {
        f"{path}.{name}".lstrip("."): parameter
        for path, module in plain_modules(model).items()
        for name, parameter in peek_parameters(module).items()
        if name in module._parameters
    }


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in plain_modules(model).items():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set and not buffer.is_meta:
                yield f"{path}.{name}".lstrip("."), buffer


def watch_parameters(model: nn.Module) -> None:
    """Have each frozen parameter marked if it ever gets a gradient. Idempotent."""
    for parameter in dense_parameters(model).values():
        can_train = parameter.is_floating_point() and not parameter.is_inference() and not parameter.is_meta
        is_watched = mark_trained in (parameter._post_accumulate_grad_hooks or {}).values()
        if can_train and not (is_watched or parameter.requires_grad or is_partitioned(parameter)):
            # torch takes the hook only from a trainable parameter, but keeps it on a frozen one.
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(mark_trained)
            parameter.requires_grad_(False)


def remember_buffers(model: nn.Module, state: ModelState) -> None:
    for key, buffer in persistent_buffers(model):
        if buffer.numel() <= _MOST_WATCHED_VALUES:
            state.base.buffers.setdefault(key, buffer.detach().clone())


def changed_buffers(model: nn.Module) -> dict[str, Tensor]:
    """One whose shape has changed follows the vocabulary, and is left to that."""
    state, changed = find_state(model), {}
    originals = {} if state is None else state.base.buffers
    for key, buffer in persistent_buffers(model):
        original = originals.get(key)
        if original is None or original.shape != buffer.shape:
            continue
        if not torch.allclose(buffer, original.to(buffer), rtol=0, atol=0, equal_nan=True):
            changed[key] = buffer
    return changed


def unfrozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Those that are trainable or were trained, by key. A tied one has several keys."""
    return {key: p for key, p in dense_parameters(model).items() if p.requires_grad or was_trained(p)}


def outer_parameters(wrapper: nn.Module, inner: nn.Module) -> dict[str, Tensor]:
    """Those that a module of the user's has beside the model that it wraps, such as a value head."""
    inside = {id(parameter) for parameter in inner.parameters()}
    return {key: parameter for key, parameter in wrapper.named_parameters() if id(parameter) not in inside}
