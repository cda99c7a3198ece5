"""An embedding's adapter, applied to the output head that is tied to that embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.adapters.method import Adapter
from optlinear.adapters.updates import Chunks, LowRank, RowUpdate
from optlinear.interop.engines import within_call
from optlinear.weight.frozen import FrozenWeight


class Mirror(Adapter):
    """Adds the transposed term of `source` to the head, so that embedding and head stay equal."""

    is_additive = can_grow = True

    def __init__(self, source: Adapter) -> None:
        super().__init__()
        self.source = source

    def term_factors(self) -> tuple[Tensor, Tensor]:
        left, right = within_call(self.source, self.source.term_factors)
        return right.T, left.T

    def forward(self, x: Tensor, base: FrozenWeight, bias: Tensor | None, y: Tensor) -> Tensor:
        left, right = self.term_factors()
        dropped = F.dropout(x, self.source.dropout, self.training)
        return y + F.linear(F.linear(dropped.float(), right), left).to(y.dtype)

    def grow(self, outputs: int, inputs: int) -> None:
        """Do nothing: `source` is resized along with the embedding."""

    @torch.no_grad()
    def row_update(self, original: Chunks) -> RowUpdate:
        return LowRank([self.term_factors()])
