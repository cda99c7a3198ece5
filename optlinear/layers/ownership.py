"""The one way to ask whether a model is ours, and in what sense."""

from collections.abc import Iterable
from typing import Literal

from torch import nn

from optlinear.interop.engines import unwrap
from optlinear.interop.stock_peft import has_stock_adapters
from optlinear.layers.frozen_host import FrozenHost
from optlinear.layers.host import AdapterHost
from optlinear.layers.packed_table import packed_table
from optlinear.layers.parameters import ParameterHost
from optlinear.layers.state import Role, find_marks, loaded_states

Adapters = Literal["ours", "stock", "both", "none"]


def _is_frozen(module: nn.Module) -> bool:
    if isinstance(module, FrozenHost) and module.base is not None:
        return True
    return isinstance(module, ParameterHost) or packed_table(module) is not None


class Ownership:
    """Answers about one model. Each is worked out when it is read."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model

    def _modules(self) -> Iterable[nn.Module]:
        return [] if self._model is None else self._model.modules()

    @property
    def has_base(self) -> bool:
        """Whether it has a frozen weight, or failing that an adapter of ours on a dense one."""
        return any(map(_is_frozen, self._modules()))

    @property
    def is_from_init(self) -> bool:
        """Like `has_base`, but also true of a model that a bare `Init()` has loaded and left plain."""
        return self.has_base or (self._model is not None and bool(loaded_states(self._model)))

    @property
    def role(self) -> Role | None:
        """For a transformers model with a frozen base, whether it is inside another. None for all else."""
        marks = None if self._model is None else find_marks(self._model)
        return None if marks is None else marks.role

    @property
    def adapters(self) -> Adapters:
        """Whose adapters it has: optlinear's, stock PEFT's, both or none."""
        has_ours = any(isinstance(module, AdapterHost) and module.adapters for module in self._modules())
        if self._model is not None and has_stock_adapters(self._model):
            return "both" if has_ours else "stock"
        return "ours" if has_ours else "none"

    @property
    def has_stock_adapters(self) -> bool:
        return self.adapters in ("stock", "both")

    @property
    def is_adapter_model(self) -> bool:
        """Whether PEFT and the trainers should take it for an adapter model, and leave its adapters to us."""
        return self.role == "whole" and self.adapters == "ours"


def ownership(model: object) -> Ownership:
    """Ask about a model, through DDP, DeepSpeed, `torch.compile` and `as_peft`. It may be any object."""
    # In its own `__init__` a module has no children yet.
    is_module = isinstance(model, nn.Module) and "_modules" in model.__dict__
    return Ownership(unwrap(model) if is_module else None)  # type: ignore[arg-type]
