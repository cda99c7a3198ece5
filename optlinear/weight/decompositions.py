"""The leading parts of a frozen weight's SVD and QR decompositions, whether or not it is sharded.

Each function gives fp32 `(left [rows, rank], right [rank, width])`, with fewer ranks if the weight is smaller
than that. With a sharded weight every rank must call it.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from optlinear.weight import ranks
from optlinear.weight.frozen import FrozenWeight

Pair = tuple[Tensor, Tensor]
# Gives this rank's rows of a matrix in fp32, a few megabytes at a time, each run with its place.
OwnRows = Callable[[], Iterator[tuple[slice, Tensor]]]

_SPARE_COLUMNS = 16


def decoded_rows(weight: FrozenWeight) -> Iterator[tuple[slice, Tensor]]:
    for start, rows in weight.own_chunks():
        yield slice(start, start + len(rows)), rows.float()


def random_basis(weight: FrozenWeight, rank: int) -> Tensor:
    """Equal on all ranks and devices."""
    shape = weight.width, min(rank + _SPARE_COLUMNS, weight.width)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(weight.device)


def _balanced(u: Tensor, s: Tensor, vh: Tensor, rank: int) -> Pair:
    """The leading part of an SVD, with the root of each singular value on either side."""
    root = s[:rank].sqrt()
    return (u[:, :rank] * root).contiguous(), (root[:, None] * vh[:rank]).contiguous()


def iterated_svd(weight: FrozenWeight, own_rows: OwnRows, rank: int, passes: int) -> Pair:
    """Estimate the truncated SVD of a matrix that is sharded as `weight` is, without holding it whole.

    It is subspace iteration over each rank's rows. Ranks add up their small partial sums.
    """
    basis = random_basis(weight, rank)
    for _ in range(passes):
        image = torch.zeros_like(basis)
        for _, rows in own_rows():
            image.addmm_(rows.T, rows @ basis)
        basis = torch.linalg.qr(weight.sum_over_shards(image)).Q
    projected = basis.new_zeros(weight.rows, basis.shape[1])
    for place, rows in own_rows():
        projected[place] = rows @ basis
    u, s, vh = torch.linalg.svd(weight.sum_over_shards(projected), full_matrices=False)
    return _balanced(u, s, vh[:rank] @ basis.T, rank)


def truncated_qr(weight: FrozenWeight, rank: int) -> Pair:
    """The first columns of Q and rows of R.

    Those of Q depend only on as many of the weight's columns, so the weight is never held whole.
    """
    shape = weight.rows, min(rank, weight.width)
    columns = torch.zeros(shape, dtype=torch.float32, device=weight.device)
    for place, rows in decoded_rows(weight):
        columns[place] = rows[:, :rank]
    q = torch.linalg.qr(weight.sum_over_shards(columns)).Q
    r = q.new_zeros(q.shape[1], weight.width)
    for place, rows in decoded_rows(weight):
        r.addmm_(q[place].T, rows)
    return q, weight.sum_over_shards(r)


def exact_svds(wanted: Sequence[tuple[FrozenWeight, int]]) -> Iterator[Pair]:
    """The truncated SVD of each weight, at the rank beside it.

    A rank holds one dense weight at a time. The ranks that share a base each take another weight.
    """
    turns = max((weight.placement.shards for weight, _ in wanted), default=1)
    for first in range(0, len(wanted), turns):
        yield from _side_by_side(wanted[first : first + turns])


def _side_by_side(wanted: Sequence[tuple[FrozenWeight, int]]) -> list[Pair]:
    mine = {}
    for turn, (weight, _) in enumerate(wanted):
        if weight.placement.shards > 1:
            ranks.current_task().meet()
        # A simulated rank has nobody to share the work with.
        is_mine = turn % weight.placement.shards == weight.placement.index or ranks.is_simulated()
        packed = weight.use(Tensor.clone if is_mine else _nothing)
        if packed is not None:
            mine[turn] = packed
    found = []
    for turn, (weight, rank) in enumerate(wanted):
        if turn in mine:
            found.append(_exact_svd(weight.decode(mine.pop(turn)).float(), rank))
        else:
            kept = min(rank, weight.rows, weight.width)
            blank = torch.zeros(0, dtype=torch.float32, device=weight.device)
            found.append((blank.new_zeros(weight.rows, kept), blank.new_zeros(kept, weight.width)))
    for (weight, _), pair in zip(wanted, found, strict=True):
        for factor in pair:
            weight.sum_over_shards(factor)
    return found


def _exact_svd(dense: Tensor, rank: int) -> Pair:
    u, s, vh = torch.linalg.svd(dense, full_matrices=False)
    return _balanced(u, s, vh, rank)


def _nothing(packed: Tensor) -> None:
    return None


def exact_svd_bytes(rows: int, width: int) -> int:
    """About what `exact_svds` holds for such a weight.

    That is the weight, the solver's copy and the longer factor, then the shorter one and the workspace.
    """
    return 4 * (3 * rows * width + 5 * min(rows, width) ** 2)
