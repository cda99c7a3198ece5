"""The linear layers that are built inside `Init`: which wait for `init_lora`, and which stay plain."""

from typing import Any

import torch
from torch import nn

from optlinear.layers.linear import OptimizedLinear
from optlinear.loading.scope import current_block, suspended
from optlinear.patches.patch import Function


def waiting_linear(stock: Function) -> Function:
    def __init__(self: nn.Linear, *args: Any, **kwargs: Any) -> None:
        block = current_block()
        if block is None or type(self) is not nn.Linear:
            return stock(self, *args, **kwargs)
        settings = block.settings
        if not settings.freezes:
            return stock(self, *args, **kwargs)
        rng_state = torch.get_rng_state()
        stock(self, *args, **kwargs)
        layer = OptimizedLinear.adopt(self)
        layer.wait(block, settings, rng_state)
        block._note_layer(layer)

    return __init__


def plain_layers(stock: Function) -> Function:
    """The linear layers that this makes are adapters or resized heads, not parts of a model being built."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with suspended():
            return stock(*args, **kwargs)

    return call
