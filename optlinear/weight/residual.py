"""Low-rank repairs of a weight's quantization error, found without ever holding the error whole."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optlinear.weight.frozen import FrozenWeight, RowReader

_PASSES = 3
_SPARE_COLUMNS = 16


def _errors(weight: FrozenWeight, read: RowReader) -> Iterator[tuple[slice, Tensor]]:
    for start, held in weight.own_chunks():
        stop = start + len(held)
        yield slice(start, stop), read(start, stop).to(weight.device, torch.float32) - held


def _random_basis(weight: FrozenWeight, rank: int) -> Tensor:
    shape, generator = (
        (weight.width, min(rank + _SPARE_COLUMNS, weight.width)),
        torch.Generator().manual_seed(0),
    )
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(weight.device)


@torch.no_grad()
def fit_residual(weight: FrozenWeight, read: RowReader, rank: int) -> tuple[Tensor, Tensor]:
    """`(left [rows, rank], right [rank, width])` whose product is nearest to `original - decoded`.

    Subspace iteration over this rank's rows, a chunk at a time; ranks add up their small partial sums.
    """
    basis = _random_basis(weight, rank)
    for _ in range(_PASSES):
        image = torch.zeros_like(basis)
        for _, error in _errors(weight, read):
            image.addmm_(error.T, error @ basis)
        basis = torch.linalg.qr(weight.sum_over_shards(image)).Q
    projected = basis.new_zeros(weight.rows, basis.shape[1])
    for rows, error in _errors(weight, read):
        projected[rows] = error @ basis
    u, s, vh = torch.linalg.svd(weight.sum_over_shards(projected), full_matrices=False)
    kept = min(rank, len(s))
    root = s[:kept].sqrt()
    return u[:, :kept] * root, root[:, None] * (vh[:kept] @ basis.T)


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

    right = _random_basis(weight, rank)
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
