"""Calling an attention function in the way that is fastest on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlinear.interop.attention import Attend, is_stock_sdpa
from optlinear.routes.widening import widened_in_training


def attend_well(attend: Attend, module: nn.Module, /, *args: Any, **options: Any) -> Any:
    """`attend(module, *args, **options)`."""
    if len(args) == 4 and _is_one_plain_token(attend, *args, options):
        return _attend_once(*args, options["scaling"]), None
    with widened_in_training(module, F.scaled_dot_product_attention):
        return attend(module, *args, **options)


def _is_one_plain_token(
    attend: Attend,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> bool:
    """Whether `attend` would only call torch's attention, on a CPU and with one mask for all heads."""
    if queries.shape[2] != 1 or not queries.is_cpu or torch.is_grad_enabled() or not is_stock_sdpa(attend):
        return False
    if (
        options.get("position_bias") is not None
        or options.get("softcap") is not None
        or options.get("dropout")
    ):
        return False
    if "scaling" not in options or keys.shape[:2] != values.shape[:2] or keys.shape[0] != queries.shape[0]:
        return False
    return mask is None or mask.shape[1:] == (1, 1, keys.shape[2])


def _attend_once(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The heads that share their keys become the rows of one matrix.

    torch's bf16 product with a single row is up to ten times slower than with a few.
    """
    batch, groups, _, width = keys.shape
    rows = queries.reshape(batch, groups, -1, width)
    if rows.shape[2] > 1:
        attended = F.scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
    else:
        twice = rows.expand(-1, -1, 2, -1)
        attended = F.scaled_dot_product_attention(twice, keys, values, mask, scale=scale)[:, :, 0]
    return attended.reshape(batch, 1, -1, values.shape[3]).contiguous()
