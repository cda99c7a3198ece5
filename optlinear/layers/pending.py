"""The parameters of a layer that waits for `init_lora`: its dense weight exists only once it is touched."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.layers.packed_table import with_table


class ReplayedParameters(dict[str, Any]):
    """A module's `_parameters`, whose weight is drawn again from `rng_state` when it is first read.

    The values are those that plain torch gave the layer, and a large model that nobody writes to is
    never dense as a whole.
    """

    def __init__(self, parameters: dict[str, Any], rng_state: Tensor) -> None:
        super().__init__(parameters, weight=nn.Parameter(parameters["weight"].to("meta")))
        self.rng_state: Tensor | None = rng_state

    def draw(self) -> Tensor:
        """The weight, without keeping it."""
        if self.rng_state is None:
            return super().__getitem__("weight")
        weight = torch.empty_like(super().__getitem__("weight"), device="cpu")
        return nn.init.kaiming_uniform_(
            weight, math.sqrt(5), generator=torch.Generator().set_state(self.rng_state)
        )

    def _materialize(self) -> None:
        if self.rng_state is not None and "weight" in self:
            self["weight"] = nn.Parameter(self.draw())

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "weight":
            self.rng_state = None
        super().__setitem__(key, value)

    def __getitem__(self, key: str) -> Any:
        if key == "weight":
            self._materialize()
        return super().__getitem__(key)

    def items(self) -> Any:
        self._materialize()
        return super().items()

    def values(self) -> Any:
        self._materialize()
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def peek_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's own parameters as they are now.

    An untouched weight shows as a meta tensor, and a packed table as its view.
    """
    own = {name: value for name, value in dict.items(module._parameters) if value is not None}
    return with_table(module, own)


def read_parameter(module: nn.Module, name: str) -> Tensor:
    """The values of a parameter. An untouched weight is drawn, and not kept."""
    parameters: Any = module._parameters
    return parameters.draw() if isinstance(parameters, ReplayedParameters) else parameters[name]
