"""How transformers' attention modules reach the function that attends, and their cache.

Nothing here imports transformers: whoever holds such a module has done that.
"""

import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn
from wrapt import ObjectProxy

from optlinear.interop.own_code import is_written_in

# The global in which their `forward` looks that function up.
FUNCTION_TABLE = "ALL_ATTENTION_FUNCTIONS"
_SDPA_HOME = "transformers.integrations.sdpa_attention"

# It takes the module, queries, keys, values, a mask and options.
Attend = Callable[..., Any]


class WrappedTable:
    """Stands in for that table, and gives `wrap(function)` for each function in it."""

    def __init__(self, table: Any, wrap: Callable[[Attend], Attend]) -> None:
        self._table, self._wrap = table, wrap

    def get_interface(self, *args: Any, **kwargs: Any) -> Attend:
        return self._wrap(self._table.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Attend:
        return self._wrap(self._table[name])

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


class WatchedCache(ObjectProxy):
    """Stands in for a cache.

    Args:
        run: Makes each call of `update`. It gets the function, the cache and the arguments.
        note: Is called at any other use.
    """

    def __init__(self, cache: object, run: Callable[..., Any], note: Callable[[], None]) -> None:
        super().__init__(cache)
        # wrapt keeps an attribute with this prefix on the proxy.
        self._self_run, self._self_note = run, note

    def update(self, *args: Any, **kwargs: Any) -> Any:
        cache = self.__wrapped__
        return self._self_run(type(cache).update, cache, *args, **kwargs)

    def _used(self) -> Any:
        self._self_note()
        return self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._used(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_self_"):
            super().__setattr__(name, value)
        else:
            setattr(self._used(), name, value)

    def __getitem__(self, key: object) -> Any:
        return self._used()[key]

    def __len__(self) -> int:
        return len(self._used())


def attends(module: nn.Module) -> bool:
    return "is_causal" in vars(module)


def attention_implementation(attention: nn.Module) -> str | None:
    return getattr(getattr(attention, "config", None), "_attn_implementation", None)


def has_hub_function(attention: nn.Module) -> bool:
    """Whether a kernel from the hub has taken the place of a function that this module calls."""
    return any("forward" in vars(own) for own in vars(attention).get("_kernel_funcs", {}).values())


def cache_among(options: Mapping[str, object]) -> str | None:
    """The name of the cache among a block's arguments. Later versions have renamed it."""
    return next((name for name in ("cache", "past_key_values") if options.get(name) is not None), None)


def is_stock_sdpa(attend: Attend) -> bool:
    """Whether it is transformers' own call of torch's attention."""
    if attend is not sys.modules[_SDPA_HOME].sdpa_attention_forward or not is_written_in(attend, _SDPA_HOME):
        return False
    return isinstance(F.scaled_dot_product_attention, BuiltinFunctionType)
