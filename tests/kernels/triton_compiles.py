"""The Triton kernels, compiled for GPUs that are not here. test_triton.py runs this in its own process."""

import itertools
import re
import sys

import torch

from benchmarks import kernel_costs
from benchmarks.machine_code import SHARED_MEMORY, compile_launch, read_code
from optlinear.formats import FLOAT_DTYPES, dense_format, get_format
from optlinear.kernels import LoRAFactors, gpu_gaussian, gpu_grouped, triton_launch
from optlinear.kernels.coding import coding_of
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import Gpu
from optlinear.kernels.packed_jobs import Coded
from optlinear.kernels.parts.dropout_jobs import (
    MaskedAGradientJob,
    MaskedHiddenJob,
    MaskedXGradientJob,
    MaskJob,
)
from optlinear.kernels.parts.panel_job import Factors, PanelJob
from optlinear.kernels.parts.specs import GateKind, LoRATerm, Mask, Norm, Pairing, Rotation
from optlinear.kernels.parts.strided_jobs import GateJob, NormBackwardJob, NormJob, RotationJob
from tests.kernels import cases

MOST_INSTRUCTIONS = {"decode": 10, "rows_1": 5, "rows_16": 7, "rows_64": 8}
WIDTH = 1024


def fitting(launch, capability):
    """The compiled kernel, which must neither spill nor need more shared memory than that GPU has."""
    compiled = compile_launch(launch, capability)
    code = read_code(compiled)
    print(launch.kernel.__name__, capability, code, flush=True)
    assert code.spilled_bytes == 0 and code.shared_bytes <= SHARED_MEMORY[capability]
    return compiled


def assert_fits(line):
    print(line, flush=True)
    assert line["spills"] == 0 and line["shared_memory"] <= SHARED_MEMORY[int(line["target"][3:])]


def fast():
    for kernel, most in MOST_INSTRUCTIONS.items():
        for line in kernel_costs.costs(kernel, "nf4", 90, all_tiles=True):
            assert_fits(line)
            assert 1 < line["instructions_per_weight"] <= most
    # Each kernel meets each other target, with the formats that reach other branches in turn.
    formats = itertools.cycle(["nvfp4", "int4_act_order", "nf3", "fp8", "int4_zero_point"])
    for kernel, capability in itertools.product(kernel_costs.KERNELS, (75, 89)):
        for line in kernel_costs.costs(kernel, next(formats), capability):
            assert_fits(line)
    x = torch.zeros(9, WIDTH, dtype=torch.float16)
    lora = LoRAFactors(torch.zeros(16, WIDTH), torch.zeros(WIDTH, 16), 1.0)
    for rows, capability in ((x[:1], 75), (x, 80)):
        for launch in kernel_costs.launches_of(
            lambda gpu, rows=rows: gpu.add_lora(rows, rows, lora), capability
        ):
            fitting(launch, capability)
    # In this process, since starting another would take longer than they do.
    parts()


def part_jobs(dtype, rank):
    """One for each of the parts' kernels, at a real model's widths."""
    x, weight = torch.empty(64, 5120, dtype=dtype), torch.empty(5120, dtype=dtype)
    norm = Norm(1e-5, offset=1.0, centers=True)
    heads, angles, halves = x.view(1, 64, 40, 128), x.new_empty(1, 64, 128), Pairing(1, 64)
    a, hidden, mask = torch.empty(rank, 5120), x.new_empty(64, rank), Mask(0, 0.1)
    fmt = get_format("nf4")
    matrix = Coded(torch.empty(64, fmt.row_bytes(5120), dtype=torch.uint8), fmt, 5120, coding_of(fmt, 5120))
    return {
        "norm": NormJob(x, weight, weight, norm),
        "norm gradient": NormBackwardJob(x, weight, x, norm),
        "rotation": RotationJob([heads], angles, angles, Rotation(64, halves, halves, halves), dtype, True),
        "gate": GateJob(x, x, x, GateKind("gelu_tanh", limit=7.0), (x, x, x)),
        "panel": PanelJob([matrix], x, Factors([LoRATerm(a, a.T, 1.0)], x)),
        "mask": MaskJob(mask, *x.shape, x.device),
        "hidden": MaskedHiddenJob(x, a, hidden, mask),
        "A's gradient": MaskedAGradientJob(x, a, hidden, mask),
        "x's gradient": MaskedXGradientJob(x, a.to(dtype), hidden, mask),
    }


def parts():
    # The products with dropout have tiles for tensor cores, and others for a T4.
    for capability, dtype, rank, names in (
        (90, torch.bfloat16, 64, ("norm gradient", "panel", "A's gradient")),
        (89, torch.bfloat16, 16, ("rotation", "hidden")),
        (80, torch.float16, 16, ("norm", "mask", "x's gradient")),
        (75, torch.float16, 16, ("gate", "hidden")),
    ):
        for job in map(part_jobs(dtype, rank).get, names):
            ptx = fitting(job.launch(job.tiles(Gpu(capability))[0]), capability).asm["ptx"]
            # If Triton lost the promise of alignment, it would load 16-bit values one at a time.
            assert job.name == "panel" or not re.search(r"ld\.global\S*\.b16", ptx)


def plain():
    # Formats with the same bits, scale dtype and kind share their code, so these reach every branch.
    encoded = map(get_format, ("int4", "mxfp4", "nvfp4", "int8", "fp8", "fp6", "fp12"))
    shipped = (cases.at_width(cases.SHIPPED[index], WIDTH) for index in (2, 6, 8))
    targets = itertools.cycle(SHARED_MEMORY)
    for turn, fmt in enumerate((*encoded, *shipped)):
        capability = next(targets)
        weights = cases.gaussian(2, WIDTH, FLOAT_DTYPES[turn % 3])
        packed = torch.empty(2, fmt.row_bytes(WIDTH), dtype=torch.uint8)
        non_finite = torch.zeros(1, dtype=torch.int32)
        copies = [(weights.float(), weights)] * (turn % 2 * 2)
        launches = [
            *(triton_launch.encode(weights, fmt, packed, non_finite) if fmt.is_encodable else ()),
            triton_launch.decode(packed, fmt, WIDTH, weights, 0, copies),
            triton_launch.matmul(weights[: 1 + turn % 2], packed, fmt, WIDTH, weights),
        ]
        for launch in launches:
            ptx = fitting(launch, capability).asm["ptx"]
            # The interpreter cannot show these, and each would change the bits.
            for inexact in () if launch.fuse else (".ftz", "fma.", "div.full", "div.approx"):
                assert inexact not in ptx, inexact
    for turn, fmt in enumerate(cases.BLOCKS):
        packed = torch.empty(2, fmt.row_bytes(WIDTH), dtype=torch.uint8)
        launch = triton_launch.decode(packed, fmt, WIDTH, weights, 0, [])
        fitting(
            launch if turn % 2 else triton_launch.matmul(weights[:1], packed, fmt, WIDTH, weights),
            next(targets),
        )
    formats = (
        get_format("nf4"),
        get_format("nvfp4"),
        cases.at_width(cases.SHIPPED[2], 256),
        get_format("mxfp4"),
    )
    for turn, (capability, fmt) in enumerate(zip((90, 89, 75, 80), formats, strict=True)):
        for launch in adapter_and_expert_launches(
            fmt, FLOAT_DTYPES[turn % 3], turn % 2 == 1, Gpu(capability)
        ):
            fitting(launch, capability)


def adapter_and_expert_launches(quantized, dtype, backward, gpu):
    """Every branch of the plain grouped and the Gaussian kernels."""
    groups = Groups.of_counts([40] * 4, torch.device("cpu"))
    x = torch.empty(160, 256, dtype=dtype)
    for fmt, matrix, addend in (
        (quantized, torch.empty(1024, quantized.row_bytes(256), dtype=torch.uint8), None),
        (dense_format(torch.float32), torch.empty(1024, 256), x if backward else None),
    ):
        product = gpu_grouped.Product.of(x, fmt, matrix, 256, groups, backward, addend, gpu)
        yield product.launch(x, matrix, groups, 1.0, addend)
    yield gpu_grouped.outer_launch(x, x[:, :16], groups, 1.0, gpu)
    gains, maybe = torch.empty(256), x if backward else None
    yield gpu_gaussian.draw_launch([x, gains, maybe, maybe, gains])[0]
    yield gpu_gaussian.gradients_launch([x, gains, maybe, x, maybe, gains[0], maybe], 1.0)[0]


if __name__ == "__main__":
    {"fast": fast, "plain": plain, "parts": parts}[sys.argv[1]]()
