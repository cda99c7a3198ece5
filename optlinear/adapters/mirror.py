"""An embedding's adapter as the head that is tied to that embedding uses it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optlinear.adapters.method import Adapter
from optlinear.adapters.updates import Chunks, LowRank, RowUpdate
from optlinear.integrations.internals.engines import within_call
from optlinear.weight.frozen import FrozenWeight


class Mirror(Adapter):
    """Adds the transpose of the term of `source`, so that both ends of the tie stay one table."""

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
        """The source grows with its own table."""

    @torch.no_grad()
    def row_update(self, original: Chunks) -> RowUpdate:
        return LowRank([self.term_factors()])
