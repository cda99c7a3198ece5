"""`adapter_names=` in a frozen model's `forward`. transformers would ignore it."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from optlinear.layers.ownership import ownership
from optlinear.model.mixed.calls import KEYWORD, call_by_row
from optlinear.patches.patch import Function


def forwarding_classes(base: type, model_class: type | None) -> list[type]:
    """Each of the model's classes with a `forward`, unless that gives the keyword a meaning of its own."""
    classes = [cls for cls in model_class.__mro__ if cls is not nn.Module] if model_class else []
    methods = {cls: vars(cls).get("forward") for cls in classes}
    return [
        cls
        for cls, method in methods.items()
        if inspect.isfunction(method) and KEYWORD not in inspect.signature(method).parameters
    ]


def forward(stock: Function) -> Function:
    def by_row(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs or ownership(self).role is None:
            return stock(self, *args, **kwargs)
        return call_by_row(self, partial(stock, self), args, kwargs)

    return by_row
