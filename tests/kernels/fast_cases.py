"""Checks of the fast GPU kernels, for Triton's interpreter and for a GPU. Widths are multiples of 32."""

import torch

from optlinear.formats import Format, reference
from optlinear.kernels import LoRAFactors
from optlinear.kernels.coding import coding_of
from optlinear.kernels.groups import Groups
from optlinear.kernels.low_rank_jobs import Terms
from optlinear.kernels.packed_jobs import Coded, DecodeJob, ExpertsJob, OneRowJob, RowsJob
from tests.kernels import cases

DTYPES = torch.bfloat16, torch.float16
# At a width of 96 their rows start at odd addresses, and at multiples of 2, 4 and more.
FORMATS = [
    *cases.QUANTIZED,
    *(fmt for fmt in cases.SHIPPED if fmt.spec != "int4/32/float16"),
    Format("nf4", 48, torch.float32),
]


def assert_near(result, expected, dtype):
    errors = (result.cpu().double() - expected).norm(dim=1)
    assert (errors <= 2 * cases.rounding(dtype, dtype) * expected.norm(dim=1)).all(), errors.max()


def _sample(fmt, dtype, width, rows):
    fmt = cases.at_width(fmt, width)
    assert coding_of(fmt, width) is not None
    packed = cases.some_rows(rows, fmt, width)
    return fmt, packed, reference.decode(packed, fmt, width, dtype).double()


def check_decode(backend, fmt, dtype, width, rows, device="cpu"):
    fmt, packed, _ = _sample(fmt, dtype, width, rows)
    cases.check_decode(backend, packed, fmt, width, dtype, device)
    # The rows above have every code of a table.
    if fmt.bits > 4:
        cases.check_every_code(backend, fmt, device, [dtype])


def check_products(backend, fmt, dtype, width, rows, device="cpu", counts=(1,)):
    """With LoRA and a bias, for each of these `counts` of input rows."""
    fmt, packed, weights = _sample(fmt, dtype, width, rows)
    a, b = cases.gaussian(20, width, seed=3), cases.gaussian(rows, 20, seed=4)
    lora, bias = LoRAFactors(a.to(device), b.to(device), 0.25), weights[:, 0].to(dtype)
    for m in counts:
        x = cases.gaussian(m, width, dtype, seed=m)
        y = backend.adapted_matmul(x.to(device), packed.to(device), fmt, width, dtype, lora, bias.to(device))
        assert_near(y, x.double() @ (weights + 0.25 * b.double() @ a.double()).T + bias, dtype)


def check_experts(backend, fmt, dtype, width, rows, device="cpu"):
    """The first expert is idle, and the last row has no expert."""
    fmt, packed, weights = _sample(fmt, dtype, width, 2 * rows)
    groups = Groups.of_counts([0, 2], torch.device(device))
    for backward in (False, True):
        x = cases.gaussian(3, rows if backward else width, dtype)
        y = backend.experts_matmul(x.to(device), packed.to(device), fmt, width, groups, backward)
        assert_near(y[:2], x[:2].double() @ (weights[rows:] if backward else weights[rows:].T), dtype)
        assert not y[2].any()


def jobs(matrix, dtype, gpu):
    """One job of each kind that has tiles to choose from."""
    device, height = matrix.packed.device, matrix.rows // 2

    def inputs(m, width=matrix.width):
        return cases.gaussian(m, width, dtype).to(device)

    yield DecodeJob(matrix, torch.empty(matrix.rows, matrix.width - 32, dtype=dtype, device=device), 32)
    yield OneRowJob(matrix, inputs(1), Terms())
    yield from (RowsJob(matrix, inputs(m), gpu) for m in ((3, 17) if gpu.has_bf16 else ()))
    groups = Groups.of_counts([0, 34], device)
    yield ExpertsJob(matrix, inputs(34), groups, False, gpu)
    yield ExpertsJob(matrix, inputs(34, height), groups, True, gpu)


def check_other_tiles(backend, fmt, dtype, width, rows, device="cpu"):
    """Every tile that the autotuner may choose is right. Returns each job's results."""
    packed = cases.some_rows(2 * rows, fmt, width).to(device)
    gpu, results = backend.checks.gpu, []
    for job in jobs(Coded(packed, fmt, width, coding_of(fmt, width)), dtype, gpu):
        results.append([])
        for tile in job.tiles(gpu):
            job.out.fill_(torch.nan)
            job.launch(tile).run(torch.device(device))
            assert job.is_right(), (job.name, tile)
            results[-1].append(job.out.clone())
    return results
