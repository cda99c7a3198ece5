"""A truncated SVD of a weight's quantization error, found without ever holding the error whole."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight, RowReader, row_chunks

_PASSES = 3
_SPARE_COLUMNS = 16


@torch.no_grad()
def fit_residual(weight: FrozenWeight, read: RowReader, rank: int) -> tuple[Tensor, Tensor]:
    """`(left [rows, rank], right [rank, width])` whose product is nearest to `original - decoded`.

    Subspace iteration over this rank's rows, a chunk at a time; ranks add up their small partial sums.
    """

    def errors() -> Iterator[tuple[slice, Tensor]]:
        for start, stop in row_chunks(weight.own, weight.width):
            held = weight.decode(weight.own_packed(start - weight.own.start, stop - weight.own.start))
            yield slice(start, stop), read(start, stop).to(weight.device, torch.float32) - held

    def total(partial: Tensor) -> Tensor:
        if weight.placement.shards > 1:
            ranks.current_task().meet()
            dist.all_reduce(partial, group=weight.placement.gatherer.data_group)
        return partial

    columns = min(rank + _SPARE_COLUMNS, weight.width)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(weight.width, columns, generator=generator, dtype=torch.float32, device="cpu")
    basis = basis.to(weight.device)
    for _ in range(_PASSES):
        image = torch.zeros_like(basis)
        for _, error in errors():
            image.addmm_(error.T, error @ basis)
        basis = torch.linalg.qr(total(image)).Q
    projected = basis.new_zeros(weight.rows, columns)
    for rows, error in errors():
        projected[rows] = error @ basis
    u, s, vh = torch.linalg.svd(total(projected), full_matrices=False)
    kept = min(rank, len(s))
    root = s[:kept].sqrt()
    return u[:, :kept] * root, root[:, None] * (vh[:kept] @ basis.T)
