"""A stack's weights on a GPU, as one matrix that is decoded a panel at a time for cuBLAS."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from optlinear.kernels.coding import coding_of
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.packed_jobs import Coded
from optlinear.kernels.parts.panel_job import SLOTS, Factors, PanelJob
from optlinear.kernels.parts.specs import PackedMatrix
from optlinear.kernels.triton_launch import aligned

# Layers share a panel of up to this many rows for each column. That holds q, k and v, and is about the size
# of one matrix of an MLP, so a model's largest panel does not grow.
_SHARED_HEIGHT = 3


class Panels:
    """The products with `weights`, one under the other, for inputs of `dtype`.

    The first launch that decodes also casts the `factors` that a product is given. After the product they
    have their values, whether there was such a launch or not.
    """

    def __init__(self, backend: TritonBackend, weights: Sequence[PackedMatrix], dtype: torch.dtype) -> None:
        self._backend, self._dtype, self._width = backend, dtype, weights[0].width
        self._groups = self._grouped(weights)
        self._heights = [sum(weight.rows for weight in group) for group in self._groups]

    def product(self, x: Tensor, outs: Sequence[Tensor], factors: Factors | None) -> None:
        """Fill `outs`, which side by side are `x @ W.T`."""
        first = 0
        for group, height in zip(self._groups, self._heights, strict=True):
            if len(group) == 1:
                group[0].use(partial(self._lone_product, x, group[0], first, outs, factors))
            else:
                _multiply(x, self._shared_panel(group, x, factors, backward=False), first, outs)
            first += height
        self.cast(factors)

    def input_gradient(self, grad: Tensor, factors: Factors | None) -> Tensor:
        """`grad @ W`."""
        total = None
        for group, own in zip(reversed(self._groups), reversed(columns_of(grad, self._heights)), strict=True):
            if len(group) == 1:
                total = group[0].use(partial(self._lone_gradient, own, group[0], total, factors))
            else:
                total = _add_product(total, own, self._shared_panel(group, grad, factors, backward=True))
        self.cast(factors)
        assert total is not None
        return total

    def cast(self, factors: Factors | None) -> None:
        """Give `factors` their values, unless they have them."""
        if factors is None or factors.is_cast:
            return
        if not self._backend.jobs.run(PanelJob((), None, factors)):
            factors.a, factors.b = factors.by_torch()
        factors.is_cast = True

    def _grouped(self, weights: Sequence[PackedMatrix]) -> list[list[PackedMatrix]]:
        """Runs of weights that share a panel."""
        most_rows = min(self._backend.panel_weights // self._width, _SHARED_HEIGHT * self._width)
        groups: list[list[PackedMatrix]] = []
        room = 0
        for weight in weights:
            is_fast = self._is_fast(weight)
            if not is_fast or weight.rows > room:
                groups.append([])
                room = most_rows if is_fast else 0
            groups[-1].append(weight)
            room -= weight.rows
        return groups

    def _is_fast(self, weight: PackedMatrix) -> bool:
        """Whether `PanelJob` can decode it. That rounds once, from fp32 to the dtype of the inputs."""
        rounds_once = weight.dtype in (self._dtype, torch.float32)
        has_kernel = self._dtype in self._backend.fast_dtypes
        return rounds_once and has_kernel and coding_of(weight.format, weight.width) is not None

    def _lone_product(
        self,
        x: Tensor,
        weight: PackedMatrix,
        first: int,
        outs: Sequence[Tensor],
        factors: Factors | None,
        packed: Tensor,
    ) -> None:
        step = self._panel_rows(weight, packed)
        for index, piece in enumerate((packed,) if step >= weight.rows else packed.split(step)):
            _multiply(x, self._lone_panel(weight, piece, factors), first + index * step, outs)

    def _lone_gradient(
        self,
        grad: Tensor,
        weight: PackedMatrix,
        total: Tensor | None,
        factors: Factors | None,
        packed: Tensor,
    ) -> Tensor:
        if self._panel_rows(weight, packed) >= weight.rows:
            return _add_product(total, grad, self._lone_panel(weight, packed, factors))
        # The backend divides a large weight by columns. Panels of rows would each round the sum again.
        own = self._backend.matmul_backward(grad, packed, weight.format, weight.width, weight.dtype)
        return own if total is None else total.add_(own)

    def _panel_rows(self, weight: PackedMatrix, packed: Tensor) -> int:
        return self._backend.panel_rows(packed, weight.format, weight.width, weight.dtype, self._dtype)

    def _lone_panel(self, weight: PackedMatrix, packed: Tensor, factors: Factors | None) -> Tensor:
        if not self._is_fast(weight):
            return self._backend.panel(packed, weight.format, weight.width, weight.dtype, self._dtype)
        panel = packed.new_empty(packed.shape[0], self._width, dtype=self._dtype)
        self._decode(weight, panel, factors, packed)
        return panel

    def _shared_panel(
        self, group: Sequence[PackedMatrix], like: Tensor, factors: Factors | None, backward: bool
    ) -> Tensor:
        heights = [weight.rows for weight in group]
        panel, first = like.new_empty(sum(heights), self._width), group[0]
        are_alike = first.format.orders is None and all(weight.format == first.format for weight in group)
        if are_alike and len(group) <= SLOTS and all(weight.is_whole for weight in group):
            self._decode(first, panel, factors, *(weight.resident for weight in group))
            return panel
        targets = list(zip(group, panel.split(heights), strict=True))
        for weight, target in reversed(targets) if backward else targets:
            weight.use(partial(self._decode, weight, target, factors))
        return panel

    def _decode(self, like: PackedMatrix, panel: Tensor, factors: Factors | None, *packed: Tensor) -> None:
        """Fill `panel` from matrices that have the format of `like`."""
        coding = coding_of(like.format, self._width)
        assert coding is not None
        matrices = [Coded(aligned(rows), like.format, self._width, coding) for rows in packed]
        waiting = None if factors is None or factors.is_cast else factors
        if not self._backend.jobs.run(PanelJob(matrices, panel, waiting)):
            for rows, target in zip(packed, panel.split([len(rows) for rows in packed]), strict=True):
                self._backend.decode(rows, like.format, self._width, target)
        elif waiting is not None:
            waiting.is_cast = True


def columns_of(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """`matrix.split(widths, 1)`. A lone piece is the matrix itself, which saves the host a view."""
    return (matrix,) if len(widths) == 1 else matrix.split_with_sizes(widths, 1)


def _multiply(x: Tensor, panel: Tensor, first: int, outs: Sequence[Tensor]) -> None:
    """Write `x @ panel.T` from column `first` of `outs`, taken side by side."""
    for out in outs:
        start, stop = max(first, 0), min(first + panel.shape[0], out.shape[1])
        if start < stop:
            torch.mm(x, _run_of(panel, 0, start - first, stop - first).T, out=_run_of(out, 1, start, stop))
        first -= out.shape[1]


def _run_of(matrix: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return matrix if stop - start == matrix.shape[dim] else matrix.narrow(dim, start, stop - start)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right) if total is None else total.addmm_(left, right)
