"""The second moments `X.T @ X` of a matrix's inputs, which calibration fits its weights to."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_PANEL = 512
# The share by which the diagonal grows when there is one input for each column.
_DAMPING = 0.25
# The least share, which covers the rounding of float32 sums.
_ROUNDING = 1e-3


class Moments:
    """Only the diagonal blocks of `spans` are summed. Inputs are kept as they are while that is smaller."""

    def __init__(self, spans: list[range]) -> None:
        self.spans, self.count = spans, 0
        self._inputs: list[Tensor] = []
        self._sums: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        self.count += len(x)
        if self._sums:
            for span, total in zip(self.spans, self._sums, strict=True):
                _add_products(total, x, span)
            return
        self._inputs.append(x.clone())
        if self.count * x[0].nbytes >= moment_bytes(self.spans):
            self._sums = [self.lower_half(index) for index in range(len(self.spans))]
            self._inputs = []

    def lower_half(self, index: int) -> Tensor:
        """A new matrix for one span. What it has above the diagonal is incomplete."""
        if self._sums:
            return self._sums[index].clone()
        span = self.spans[index]
        total = self._inputs[0].new_zeros(len(span), len(span), dtype=torch.float32)
        _add_products(
            total, torch.cat([x[:, span.start : span.stop] for x in self._inputs]), range(len(span))
        )
        return total


def moment_bytes(spans: Sequence[range]) -> int:
    return 4 * sum(len(span) ** 2 for span in spans)


def _add_products(total: Tensor, x: Tensor, span: range) -> None:
    """The matrix is symmetric, so the panels below the diagonal are enough, at about half the work."""
    x = x[:, span.start : span.stop].float()
    for start in range(0, len(span), _PANEL):
        stop = start + _PANEL
        total[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])


def damped(parts: Sequence[Moments]) -> Iterator[tuple[range, Tensor]]:
    """Yield each span with its moments, summed over `parts` and with their diagonal increased.

    A sample says nothing of the directions that it lacks, and error must not be piled up there. So the fewer
    inputs there are for each column, the nearer the result comes to treating all columns alike.
    The measure is the median column, since a few huge inputs rule the mean.
    """
    count = sum(part.count for part in parts)
    for index, span in enumerate(parts[0].spans):
        total = parts[0].lower_half(index)
        for part in parts[1:]:
            total += part.lower_half(index)
        total.tril_()
        total += total.tril(-1).T
        energy = total.diagonal()
        total /= energy.max().clamp(min=torch.finfo(torch.float32).tiny)
        doubt = _DAMPING * len(span) / count
        energy += max(doubt, _ROUNDING) * energy + doubt * energy.median() + 1e-4 * energy.mean() + 1e-9
        yield span, total
