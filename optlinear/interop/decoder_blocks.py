"""transformers' decoder blocks that are like Llama's, and the code that they run.

Nothing here imports transformers: whoever holds such a block has done that.
"""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from optlinear.interop.own_code import is_written_in

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
# What the names of each family's classes start with, by the module that has them.
_PREFIXES = {f"transformers.models.{name.lower()}.modeling_{name.lower()}": name for name in FAMILIES}
_SDPA_HOME = "transformers.integrations.sdpa_attention"


def is_known(cls: type) -> bool:
    return cls.__module__ in _PREFIXES and cls.__name__ == f"{_PREFIXES[cls.__module__]}DecoderLayer"


def is_of_family(part: nn.Module, block: nn.Module) -> bool:
    return type(part).__module__ == type(block).__module__


def silu_classes() -> tuple[type, type]:
    return sys.modules["transformers.activations"].SiLUActivation, nn.SiLU


def classes_of(block_class: type) -> list[type]:
    """The classes whose code a known block runs, beside its linear layers'."""
    family, home = _PREFIXES[block_class.__module__], sys.modules[block_class.__module__]
    names = (f"{family}{part}" for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm"))
    return [*(getattr(home, name, object) for name in names), *silu_classes()]


def patched_function(block_class: type) -> str | None:
    """The name of a function that a known block calls, and that has been replaced."""
    home = sys.modules[block_class.__module__]
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        if not is_written_in(getattr(home, name, None), home.__name__):
            return name
    if not is_written_in(F.silu, F.__name__):
        return "torch's silu"
    return None if isinstance(torch.rsqrt, BuiltinFunctionType) else "torch's rsqrt"


def attention_implementation(attention: nn.Module) -> str | None:
    return getattr(getattr(attention, "config", None), "_attn_implementation", None)


def attention_function(attention: nn.Module) -> Callable[..., Any]:
    home = sys.modules[type(attention).__module__]
    name = attention_implementation(attention)
    return home.ALL_ATTENTION_FUNCTIONS.get_interface(name, home.eager_attention_forward)


def window_options(attention: Any) -> dict[str, int | None]:
    """What the family's attention tells its function of a sliding window."""
    family = _PREFIXES[type(attention).__module__]
    if family == "Llama":
        return {}
    holder = attention.config if family == "Mistral" else attention
    return {"sliding_window": holder.sliding_window}


def is_stock_sdpa(attend: Callable[..., Any]) -> bool:
    """Whether it is transformers' own call of torch's attention."""
    if attend is not sys.modules[_SDPA_HOME].sdpa_attention_forward or not is_written_in(attend, _SDPA_HOME):
        return False
    return isinstance(F.scaled_dot_product_attention, BuiltinFunctionType)
