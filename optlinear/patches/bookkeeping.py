"""Letting the code that ties, shards or looks up parameters see the registered ones.

On a module with trained token rows or an adapter's own copy, `module.weight` is the adapter's version, so
that whoever computes with it is right. These functions mean the frozen original. No other module is affected.
"""

from typing import Any

import torch

from optlinear.layers.parameters import registered_tensors
from optlinear.patches.patch import Function


def on_registered(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        with registered_tensors():
            return stock(*args, **kwargs)

    return call
