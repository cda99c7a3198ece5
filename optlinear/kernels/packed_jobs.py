"""The jobs of `triton_fast.py`. No tile spills, or exceeds shared memory, on any GPU from the T4 on."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from optlinear.formats import Format, reference
from optlinear.formats.tables import tables
from optlinear.kernels import triton_fast
from optlinear.kernels.backend import Copies
from optlinear.kernels.coding import RUN, Coding
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import GpuTile, Grid, Job
from optlinear.kernels.low_rank_jobs import Terms, ceil_div
from optlinear.kernels.self_checks import as_checked, is_near, repeated_rows, sample_like, shortened

# The numbers of input rows for which the tensor-core kernel is compiled.
TOKEN_TILES = (16, 64)
DECODE_TILES = [GpuTile((4, 32), 4), GpuTile((8, 32), 8)]
_TRIAL_ROWS = 141
# The rows of a trial's first experts. It has one more row, which belongs to none.
_TRIAL_COUNTS = (3, 0, 18)
# The values that one program casts.
_COPIED = 2048
# A product is split along its width at multiples of this many runs, which every tile divides.
_SPLIT_RUNS = 8


class Coded(NamedTuple):
    """A packed matrix that the fast kernels can read."""

    packed: Tensor
    format: Format
    width: int
    coding: Coding

    @property
    def rows(self) -> int:
        return self.packed.shape[0]

    @property
    def runs(self) -> int:
        return self.width // RUN

    def values(self, rows: int) -> tuple[Any, ...]:
        """The first arguments of every kernel."""
        packed, fmt = self.packed, self.format
        device = packed.device
        orders = fmt.orders and fmt.orders.on(device)
        row_units = packed.shape[1] // self.coding.alignment
        return packed, tables(fmt, device).values, orders, rows, self.runs, row_units

    def trial(self, rows: int = _TRIAL_ROWS) -> "Coded":
        fmt = as_checked(self.format, self.width)
        return self._replace(packed=repeated_rows(rows, fmt, self.width).to(self.packed.device), format=fmt)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """By the reference, on the CPU."""
        return reference.decode(self.packed.cpu(), self.format, self.width, dtype)


class DecodeJob(Job):
    """Fills `out` with the columns that follow the first `skipped`, and makes the `copies`."""

    name, kernel, tuned_by = "fast decode", triton_fast.decode_runs_kernel, ("rows", "out_runs", "row_units")

    def __init__(self, matrix: Coded, out: Tensor, skipped: int = 0, copies: Copies = ()) -> None:
        self.matrix, self.out, self.skipped, self.copies = matrix, out, skipped, copies
        self.weights, self.runs = out.numel(), out.shape[1] // RUN
        cast: list[Tensor | int | None]
        cast = [value for source, target in copies for value in (source, target, source.numel())]
        cast = cast or [None, None, 0] * 2
        self.values = (
            *matrix.values(matrix.rows),
            out,
            skipped // RUN,
            self.runs,
            *cast,
            matrix.coding,
            _COPIED,
        )
        self.variant = matrix.coding, out.dtype, *(tensor.dtype for pair in copies for tensor in pair)

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        return DECODE_TILES

    def grid(self, *sizes: int) -> Grid:
        copied = max((source.numel() for source, _ in self.copies), default=0)
        tiles = ceil_div(self.matrix.rows, sizes[0]) * ceil_div(self.runs, sizes[1])
        return tiles + ceil_div(copied, _COPIED), 1, 1

    def trial(self) -> "DecodeJob":
        matrix = self.matrix.trial(19)
        skipped = RUN if matrix.width > RUN else 0
        copies = [
            (sample_like(source, count), target.new_zeros(count))
            for (source, target), count in zip(self.copies, (5, _COPIED + 9), strict=False)
        ]
        return DecodeJob(matrix, self.out.new_empty(matrix.rows, matrix.width - skipped), skipped, copies)

    def is_right(self) -> bool:
        expected = self.matrix.decoded(self.out.dtype)[:, self.skipped : self.skipped + self.out.shape[1]]
        are_cast = all(torch.equal(source.to(target.dtype), target) for source, target in self.copies)
        return are_cast and torch.equal(self.out.cpu().view(torch.int16), expected.view(torch.int16))


class OneRowJob(Job):
    """`out = x @ W.T + terms`, for one row of `x`."""

    name, kernel, tuned_by = "one-row matmul", triton_fast.one_row_kernel, ("rows", "runs", "row_units")

    def __init__(self, matrix: Coded, x: Tensor, terms: Terms) -> None:
        self.matrix, self.x, self.terms, self.rows = matrix, x, terms, matrix.rows
        self.out, self.weights = x.new_empty(1, self.rows), self.rows * matrix.width
        self.values = (
            *matrix.values(self.rows),
            x,
            *terms[:3],
            self.out,
            terms.scale,
            terms.rank,
            matrix.coding,
        )
        # The warps that share a row set the order of its sum, so they follow from the shape alone.
        self.warps = 1 if matrix.runs < 128 else 4
        self.variant = matrix.coding, x.dtype, self.warps, *terms.variant

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        heights = (1, 2) if self.matrix.format.orders else (4, 8) if self.matrix.coding.bits <= 4 else (4, 2)
        return [GpuTile((rows, 32 * self.warps), self.warps) for rows in heights]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.rows, sizes[0]), 1, 1

    def trial(self) -> "OneRowJob":
        matrix = self.matrix.trial()
        # A small input keeps the product from drowning out the terms.
        x = sample_like(self.x, 1, matrix.width) * matrix.width**-0.5
        return OneRowJob(matrix, x, self.terms.trial(1, matrix.rows))

    def is_right(self) -> bool:
        product = self.x.cpu().double() @ self.matrix.decoded(torch.float32).double().T
        return is_near(self.out, self.terms.added_to(product), self.out.dtype)


class RowsJob(Job):
    """fp32 parts `[splits, m, rows]` that add up to `x @ W.T`, for a few rows of `x`.

    The width is split so that every multiprocessor has work. That follows from the matrix's shape alone.
    """

    name, kernel, tuned_by = (
        "few-row matmul",
        triton_fast.rows_kernel,
        ("rows", "runs", "row_units", "TOKENS"),
    )

    def __init__(self, matrix: Coded, x: Tensor, gpu: Gpu, tokens: int | None = None) -> None:
        self.matrix, self.x, self.gpu, self.weights = matrix, x, gpu, matrix.rows * matrix.width
        m = x.shape[0]
        self.tokens = tokens or next(tokens for tokens in TOKEN_TILES if m <= tokens)
        wanted = max(1, 4 * gpu.multiprocessors // ceil_div(matrix.rows, 64))
        share = ceil_div(matrix.runs, min(wanted, 8) * _SPLIT_RUNS) * _SPLIT_RUNS
        self.out = x.new_empty(ceil_div(matrix.runs, share), m, matrix.rows, dtype=torch.float32)
        self.values = *matrix.values(matrix.rows), x, self.out, m, share, matrix.coding, self.tokens
        self.variant = matrix.coding, x.dtype, self.tokens

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        # Three stages of wider codes would not fit in a 4090's shared memory.
        stages = 3 if self.matrix.coding.bits <= 4 else 2
        # Gathering the columns of an act-order matrix takes registers, so its largest tiles are narrower.
        runs = 2 if self.matrix.format.orders is not None and self.tokens == 64 else 4
        return [GpuTile((64, runs), 4, 3), GpuTile((128, runs), 8, stages)]

    def grid(self, *sizes: int) -> Grid:
        return ceil_div(self.matrix.rows, sizes[0]), self.out.shape[0], 1

    def trial(self) -> "RowsJob":
        x = sample_like(self.x, self.tokens - 1, self.matrix.width)
        return RowsJob(self.matrix.trial(), x, self.gpu, self.tokens)

    def is_right(self) -> bool:
        product = self.x.cpu().double() @ self.matrix.decoded(self.x.dtype).double().T
        return is_near(self.out.cpu().sum(0), product, torch.float16)


class ExpertsJob(Job):
    """`out = x @ W.T`, or `x @ W` if `backward`, each expert on its own rows of `x`."""

    name, kernel = "fast grouped matmul", triton_fast.experts_kernel
    tuned_by = "height", "runs", "experts", "row_units", "BACKWARD", "TOKENS"

    def __init__(
        self, matrix: Coded, x: Tensor, groups: Groups, backward: bool, gpu: Gpu, tokens: int | None = None
    ) -> None:
        self.matrix, self.x, self.groups, self.backward, self.gpu = matrix, x, groups, backward, gpu
        m, experts = x.shape[0], groups.experts
        self.height, self.weights = matrix.rows // experts, matrix.rows * matrix.width
        self.tokens = tokens or (16 if m <= 16 * experts or not gpu.has_bf16 else 64)
        self.out = x.new_empty(m, matrix.width if backward else self.height)
        constants = matrix.coding, backward, triton.next_power_of_2(experts + 1), self.tokens
        self.values = *matrix.values(self.height), x, self.out, groups.offsets, m, experts, *constants
        self.variant = *constants, x.dtype, shortened(self.height)

    def tiles(self, gpu: Gpu) -> list[GpuTile]:
        if not gpu.has_bf16:
            return [GpuTile((32, 1), 4)]
        if self.backward:
            return [GpuTile((32, 4), 4, 3), GpuTile((64, 4), 4, 2)]
        return [GpuTile((64, 2), 4, 3), GpuTile((64, 4), 4, 3)]

    def grid(self, *sizes: int) -> Grid:
        across = ceil_div(self.matrix.runs, sizes[1]) if self.backward else ceil_div(self.height, sizes[0])
        # Each expert's last tile may be nearly empty, and so may that of the rows which have none.
        m = self.x.shape[0]
        return min(m, m // self.tokens + self.groups.experts + 1) * across, 1, 1

    def trial(self) -> "ExpertsJob":
        counts, height = _TRIAL_COUNTS[: self.groups.experts], shortened(self.height)
        matrix = self.matrix.trial(len(counts) * height)
        x = sample_like(self.x, sum(counts) + 1, height if self.backward else matrix.width)
        trial = ExpertsJob(
            matrix, x, Groups.of_counts(counts, x.device), self.backward, self.gpu, self.tokens
        )
        # The constants stay those of all the experts.
        trial.values = *trial.values[:-4], *self.values[-4:]
        return trial

    def is_right(self) -> bool:
        stack = self.matrix.decoded(self.x.dtype).double().unflatten(0, (-1, self.height))
        x, expected = self.x.cpu().double(), stack.new_zeros(self.out.shape)
        for expert, rows in self.groups.spans():
            expected[rows] = x[rows] @ (stack[expert] if self.backward else stack[expert].T)
        return is_near(self.out, expected, self.out.dtype)
