"""Deciding which models count as adapter models, and patching accelerate's `is_peft_model` to agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from optlinear.interop.engines import unwrap
from optlinear.interop.stock_peft import has_stock_adapters
from optlinear.layers.host import AdapterHost
from optlinear.layers.state import find_record, state_of
from optlinear.patches.patching import Function, Patch, Redirect

_plain: ContextVar[tuple[object, ...]] = ContextVar("optlinear_plain", default=())


@contextmanager
def passing_as_plain(*models: object) -> Iterator[None]:
    """Inside the block, hide that these are adapter models from code that would look for PEFT's structure."""
    token = _plain.set((*_plain.get(), *(unwrap(m) for m in models if isinstance(m, nn.Module))))
    try:
        yield
    finally:
        _plain.reset(token)


def passes_as_plain(model: nn.Module) -> bool:
    return any(model is other for other in _plain.get())


def is_frozen_model(model: object) -> bool:
    """Whether it is a whole transformers model with a frozen base."""
    record = find_record(model) if isinstance(model, nn.Module) else None
    return record is not None and record.role == "whole"


def has_own_adapters(model: nn.Module) -> bool:
    """Whether it has adapters of ours, and none of stock PEFT's."""
    is_adapted = any(isinstance(module, AdapterHost) and module.adapters for module in model.modules())
    return is_adapted and not has_stock_adapters(model)


def adapter_model(model: object) -> Any:
    """The frozen transformers model inside any engine, if it has adapters and they are ours. Else None."""
    inner: Any = unwrap(model) if isinstance(model, nn.Module) else None
    return inner if is_frozen_model(inner) and has_own_adapters(inner) else None


def _is_peft_model(stock: Function) -> Function:
    def is_peft_model(model: Any) -> bool:
        if (own := adapter_model(model)) is None:
            return stock(model)
        state = state_of(own)
        return not passes_as_plain(own) and not (state is not None and state.is_reference)

    return is_peft_model


def _only_stock(is_peft_model: Function) -> Function:
    """Let only stock PEFT's models count as such.

    Otherwise accelerate's FSDP checkpoints would change format.
    """

    def is_stock(model: Any) -> bool:
        return adapter_model(model) is None and is_peft_model(model)

    return is_stock


def patches(accelerate: Any) -> list[Patch]:
    return [
        Redirect(accelerate.utils, "is_peft_model", "model", _is_peft_model),
        Patch(accelerate.utils.fsdp_utils, "is_peft_model", "model", _only_stock),
    ]
