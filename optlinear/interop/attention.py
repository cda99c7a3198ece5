"""How transformers' attention modules reach the function that attends.

Nothing here imports transformers: whoever holds such a module has done that.
"""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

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


def attends(module: nn.Module) -> bool:
    return "is_causal" in vars(module)


def attention_implementation(attention: nn.Module) -> str | None:
    return getattr(getattr(attention, "config", None), "_attn_implementation", None)


def has_hub_function(attention: nn.Module) -> bool:
    """Whether a kernel from the hub has taken the place of a function that this module calls."""
    return any("forward" in vars(own) for own in vars(attention).get("_kernel_funcs", {}).values())


def is_stock_sdpa(attend: Attend) -> bool:
    """Whether it is transformers' own call of torch's attention."""
    if attend is not sys.modules[_SDPA_HOME].sdpa_attention_forward or not is_written_in(attend, _SDPA_HOME):
        return False
    return isinstance(F.scaled_dot_product_attention, BuiltinFunctionType)
