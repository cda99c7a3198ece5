"""A truncated SVD of a weight's quantization error, found without ever holding the error whole."""

from collections.abc import Iterator

import torch
from torch import Tensor

from optlinear.weight.frozen import FrozenWeight, RowReader

_PASSES = 3
_SPARE_COLUMNS = 16


@torch.no_grad()
def fit_residual(weight: FrozenWeight, read: RowReader, rank: int) -> tuple[Tensor, Tensor]:
    """`(left [rows, rank], right [rank, width])` whose product is nearest to `original - decoded`.

    Subspace iteration over this rank's rows, a chunk at a time; ranks add up their small partial sums.
    """

    def errors() -> Iterator[tuple[slice, Tensor]]:
        for start, held in weight.own_chunks():
            stop = start + len(held)
            yield slice(start, stop), read(start, stop).to(weight.device, torch.float32) - held

    columns = min(rank + _SPARE_COLUMNS, weight.width)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(weight.width, columns, generator=generator, dtype=torch.float32, device="cpu")
    basis = basis.to(weight.device)
    for _ in range(_PASSES):
        image = torch.zeros_like(basis)
        for _, error in errors():
            image.addmm_(error.T, error @ basis)
        basis = torch.linalg.qr(weight.sum_over_shards(image)).Q
    projected = basis.new_zeros(weight.rows, columns)
    for rows, error in errors():
        projected[rows] = error @ basis
    u, s, vh = torch.linalg.svd(weight.sum_over_shards(projected), full_matrices=False)
    kept = min(rank, len(s))
    root = s[:kept].sqrt()
    return u[:, :kept] * root, root[:, None] * (vh[:kept] @ basis.T)
