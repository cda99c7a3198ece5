"""Low-rank repairs of a weight's quantization error, found without ever holding the error whole."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from optlinear.weight.decompositions import iterated_svd, random_basis
from optlinear.weight.frozen import FrozenWeight, RowReader

_PASSES = 3


def _errors(weight: FrozenWeight, read: RowReader) -> Iterator[tuple[slice, Tensor]]:
    for start, held in weight.own_chunks():
        stop = start + len(held)
        yield slice(start, stop), read(start, stop).to(weight.device, torch.float32) - held


@torch.no_grad()
def fit_residual(weight: FrozenWeight, read: RowReader, rank: int) -> tuple[Tensor, Tensor]:
    """`(left [rows, rank], right [rank, width])` whose product is nearest to `original - decoded`."""
    return iterated_svd(weight, partial(_errors, weight, read), rank, _PASSES)


@torch.no_grad()
def fit_to_inputs(
    weight: FrozenWeight, read: RowReader, rank: int, moments: Sequence[tuple[range, Tensor]]
) -> tuple[Tensor, Tensor]:
    """As `fit_residual`, but nearest in its outputs, for inputs with these diagonal blocks of `X.T @ X`.

    With `U` the leading eigenvectors of `error @ X.T @ X @ error.T`, the product is `U @ U.T @ error`.
    The weight must be whole.
    """

    def weighted(vectors: Tensor) -> Tensor:
        return torch.cat([block @ vectors[span.start : span.stop] for span, block in moments])

    right = random_basis(weight, rank)
    for _ in range(_PASSES + 1):
        image = weighted(right)
        left = torch.linalg.qr(torch.cat([error @ image for _, error in _errors(weight, read)])).Q
        right = left.new_zeros(weight.width, left.shape[1])
        for rows, error in _errors(weight, read):
            right.addmm_(error.T, left[rows])
    leading = torch.linalg.eigh(right.T @ weighted(right)).eigenvectors.flip(1)[:, :rank]
    left, right = left @ leading, right @ leading
    root = right.norm(dim=0).sqrt()
    return (left * root).contiguous(), (
        right / root.clamp(min=torch.finfo(torch.float32).tiny)
    ).T.contiguous()
