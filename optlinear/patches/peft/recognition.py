"""Having accelerate's `is_peft_model`, which TRL asks, take a model with our adapters for PEFT's."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import nn

from optlinear.basics.scoped import scoped
from optlinear.interop.engines import unwrap
from optlinear.layers.state import state_of
from optlinear.patches.patch import Function

_plain: ContextVar[tuple[object, ...]] = ContextVar("optlinear_plain", default=())


def passing_as_plain(*models: object) -> AbstractContextManager[None]:
    """Inside the block, hide that these are adapter models from code that would look for PEFT's structure."""
    modules = [unwrap(model) for model in models if isinstance(model, nn.Module)]
    return scoped(_plain, (*_plain.get(), *modules))


def pass_as_plain(model: nn.Module) -> None:
    """Hide one more model, until the innermost `passing_as_plain` ends."""
    _plain.set((*_plain.get(), unwrap(model)))


def passes_as_plain(model: nn.Module) -> bool:
    return any(model is other for other in _plain.get())


def is_peft_model(stock: Function) -> Function:
    def answer(model: nn.Module) -> bool:
        own = unwrap(model)
        return not passes_as_plain(own) and not state_of(own).references.is_reference

    return answer


def is_not_peft_model(stock: Function) -> Function:
    """For accelerate's FSDP checkpoints, which would otherwise change their format."""
    return lambda model: False
