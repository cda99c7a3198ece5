"""A few trainable rows that stand in for those of a frozen embedding or head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from optlinear.weight.matmul import widen


class TokenRows(nn.Module):
    """The rows' full values, not their changes, as in PEFT's trainable tokens. Tied tables share one."""

    def __init__(self, ids: Sequence[int], values: Tensor) -> None:
        super().__init__()
        self.ids = tuple(ids)
        self.token_rows = nn.Parameter(values.detach().to(torch.float32, copy=True))

    def forward(self, dtype: torch.dtype) -> Tensor:
        # Copy the rows here, because ZeRO-3 gathers the parameter only during this module's call.
        return self.token_rows.to(dtype, copy=True)

    def index(self, device: torch.device) -> Tensor:
        return torch.tensor(self.ids, device=device)

    def extra_repr(self) -> str:
        return f"{len(self.ids)} rows"


def patch_embeddings(embedded: Tensor, tokens: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """`embedded`, with `rows[i]` wherever the token is `ids[i]`."""
    ordered, order = ids.sort()
    position = torch.searchsorted(ordered, tokens.contiguous()).clamp(max=len(ids) - 1)
    replacement = nn.functional.embedding(order[position], rows)
    return torch.where((ordered[position] == tokens)[..., None], replacement, embedded)


def patch_logits(logits: Tensor, x: Tensor, ids: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """`logits`, with the columns `ids` computed from `rows`."""
    wide = widen(x)
    columns = nn.functional.linear(
        wide, rows.to(wide.dtype), None if bias is None else bias[ids].to(wide.dtype)
    )
    return logits.index_copy(-1, ids, columns.to(logits.dtype))
