"""TRL's fused head on a packed table.

TRL goes through the table once for every few thousand tokens. A sharded table would be gathered each time,
and more often by a rank with more tokens. So its own code is run with all tokens against narrower tiles.
"""

from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.errors import UnsupportedError
from optlinear.patches.patch import Function
from optlinear.weight import sliced

_LIMIT = "TOKEN_CHUNK_SIZE"
_TILE_LOGITS = 1 << 25


def _without_limit(method: Any) -> Any:
    scope = method.__globals__ | {_LIMIT: 1 << 62}
    return staticmethod(FunctionType(method.__code__, scope, None, method.__defaults__, method.__closure__))


def sweeping_once(function: Any) -> Function:
    """`function.apply`, for TRL's autograd function, reading each row of the table once in each direction."""
    methods = {name: getattr(function, name) for name in ("forward", "backward")}
    unlimited: Any = type(function.__name__, (function,), {n: _without_limit(m) for n, m in methods.items()})

    def apply(hidden: Tensor, table: Tensor, bias: Tensor | None, targets: Tensor, *others: Any) -> Any:
        if not all(_LIMIT in method.__code__.co_names for method in methods.values()):
            raise UnsupportedError(
                "This version of TRL has changed how its fused head reads the table. Upgrade optlinear, or "
                "leave embedding_format out."
            )
        (temperature, chunk, *rest), tokens, width = others, len(hidden), table.shape[1]
        if not tokens:
            # A rank with no label must still give the others its shards.
            hidden, targets, *rest = (
                _with_one_row(v) if isinstance(v, Tensor) else v for v in (hidden, targets, *rest)
            )
        most = max(1, min(sliced.SLICE_WEIGHTS // width, max(width // 2, _TILE_LOGITS // len(hidden))))
        chunk = min(chunk, 1 << most.bit_length() - 1)
        # A hook that offloads what is saved for backward would build the whole table.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            outputs = unlimited.apply(hidden, table, bias, targets, temperature, chunk, *rest)
        return outputs if tokens else tuple(None if output is None else output[:0] for output in outputs)

    return apply


def _with_one_row(empty: Tensor) -> Tensor:
    return F.pad(empty, (0, 0) * (empty.dim() - 1) + (0, 1))
