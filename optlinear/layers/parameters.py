"""Adapters on one dense parameter: a method's on a weight that stays dense, or an own copy of a bias.

Each such parameter has a host of its own, the child `adapted_<parameter>` of its module.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.basics.scoped import scoped
from optlinear.interop.engines import is_partitioned, unsharded, whole, within_call
from optlinear.layers.drawn_weight import DrawnWeight, is_random
from optlinear.layers.frozen_host import as_rows, as_stored
from optlinear.layers.host import DenseHost

_bookkeeping: ContextVar[bool] = ContextVar("optlinear_bookkeeping", default=False)


def registered_tensors() -> AbstractContextManager[None]:
    """Inside the block `module.weight` is the frozen original, for code that ties, shards or looks it up."""
    return scoped(_bookkeeping, True)


def wants_registered() -> bool:
    return not torch.compiler.is_compiling() and _bookkeeping.get()


class OwnBias(nn.Module):
    """An adapter's own version of a bias, in fp32."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.bias = nn.Parameter(values.detach().to(torch.float32, copy=True))

    def forward(self, dtype: torch.dtype) -> Tensor:
        return unsharded(self.bias.to(dtype, copy=True))


class ParameterHost(DenseHost):
    """The adapters on one parameter of its parent.

    Attributes:
        transposed: The parameter is `[in, out]`, as an embedding is.
    """

    is_added = True

    def __init__(self, transposed: bool) -> None:
        super().__init__()
        self.start_hosting()
        self.transposed = transposed

    def value(self, stored: Tensor) -> Tensor:
        """The parameter as the active adapters make it, differentiable.

        If they have dropout or noise, a product with the result draws those.
        """
        adapters = self.active_adapters()
        if isinstance(adapters[-1], OwnBias):
            return adapters[-1](stored.dtype)
        stored = whole(stored) if is_partitioned(stored) else stored
        with torch.autocast(stored.device.type if not stored.is_meta else "cpu", enabled=False):
            matrix = as_rows(stored, self.transposed).float()
            for adapter in adapters:
                matrix = within_call(adapter, adapter.adapted_weight, matrix)
        mean = as_stored(matrix.to(stored.dtype).contiguous(), tuple(stored.shape), self.transposed)
        # An embedding has no dropout, as in PEFT.
        is_table = self.transposed and stored.dim() == 2
        if is_table or not any(map(is_random, adapters)):
            return mean
        return DrawnWeight.of(mean, stored, adapters)

    def add_to_embeddings(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        """For additive adapters on an embedding, which need no whole copy of the table."""
        for adapter in self.active_adapters():
            left, right = within_call(adapter, adapter.term_factors)
            embedded = embedded + F.linear(F.embedding(tokens, right.T), left).to(embedded.dtype)
        return embedded


def child_name(parameter: str) -> str:
    return f"adapted_{parameter}"


def parameter_host(module: nn.Module, parameter: str) -> ParameterHost | None:
    host: Any = module._modules.get(child_name(parameter))
    return host if isinstance(host, ParameterHost) else None


def active_host(module: nn.Module, parameter: str) -> ParameterHost | None:
    """The parameter's host, if one of its adapters is on."""
    host = parameter_host(module, parameter)
    return host if host is not None and host.active else None
