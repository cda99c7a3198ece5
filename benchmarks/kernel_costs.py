"""What each compiled GPU kernel costs: instructions for each weight, registers, spills and shared memory.

    python -m benchmarks.kernel_costs [--json] [--formats nf4] [--targets 90] [--kernels decode rows_1]

It needs no GPU. It asks the Triton backend for each product of a layer of width 4,096, and compiles what the
backend would launch, in bf16, or in fp16 for a T4. A kernel takes a second or two until Triton has it cached.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch

from benchmarks.machine_code import SHARED_MEMORY, compile_launch, read_code
from optlinear.formats import FORMAT_NAMES, ColumnOrders, Format, get_format
from optlinear.kernels import LoRAFactors
from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.groups import Groups
from optlinear.kernels.hardware import Gpu
from optlinear.kernels.jobs import JobRunner
from optlinear.kernels.self_checks import SelfChecks
from optlinear.kernels.triton_launch import Launch

WIDTH, ROWS, EXPERTS, RANK = 4096, 256, 2, 16
_ORDERS = ColumnOrders((torch.arange(WIDTH) % (WIDTH // 128)).to(torch.int16)[None])
FORMATS = {name: get_format(name) for name in FORMAT_NAMES} | {
    "int4_zero_point": Format("int4", 128, torch.float16, zero_point=True),
    "int4_act_order": Format("int4", 128, torch.float16, zero_point=True, orders=_ORDERS),
}


def _decode(backend, packed, fmt, dtype):
    backend.decode(packed, fmt, WIDTH, torch.empty(ROWS, WIDTH, dtype=dtype))


def _rows(m, backend, packed, fmt, dtype):
    lora = LoRAFactors(torch.zeros(RANK, WIDTH), torch.zeros(ROWS, RANK), 1.0)
    backend.adapted_matmul(torch.zeros(m, WIDTH, dtype=dtype), packed, fmt, WIDTH, dtype, lora, None)


def _experts(backward, backend, packed, fmt, dtype):
    x = torch.zeros(64 * EXPERTS, ROWS // EXPERTS if backward else WIDTH, dtype=dtype)
    backend.experts_matmul(x, packed, fmt, WIDTH, Groups.of_counts([64] * EXPERTS, x.device), backward)


KERNELS = {
    "decode": _decode,
    "rows_1": partial(_rows, 1),
    "rows_16": partial(_rows, 16),
    "rows_64": partial(_rows, 64),
    "experts": partial(_experts, False),
    "experts_backward": partial(_experts, True),
}


def launches_of(work, capability, all_tiles=False):
    """What `work(backend)` would launch on such a GPU. Nothing is run or checked."""
    gpu, launches = Gpu(capability), []

    def record_job(runner, job):
        launches.extend(job.launch(tile) for tile in job.tiles(gpu)[: None if all_tiles else 1])
        return True

    with (
        mock.patch.object(JobRunner, "run", record_job),
        mock.patch.object(Launch, "run", lambda launch, device: launches.append(launch)),
        mock.patch.object(SelfChecks, "passes", return_value=True),
    ):
        work(TritonBackend(torch.device("cpu"), gpu))
    return launches


def costs(kernel, name, capability, all_tiles=False):
    """A line for each launch that reads the packed weights."""
    fmt, dtype = FORMATS[name], torch.bfloat16 if Gpu(capability).has_bf16 else torch.float16
    packed = torch.zeros(ROWS, fmt.row_bytes(WIDTH), dtype=torch.uint8)
    lines = []
    for launch in launches_of(lambda b: KERNELS[kernel](b, packed, fmt, dtype), capability, all_tiles):
        if "packed" not in launch.arguments:
            continue
        code = read_code(compile_launch(launch, capability))
        rows, columns = launch.arguments["ROWS"], 32 * launch.arguments["RUNS"]
        weights = rows * columns / (32 * launch.warps)
        line = {"kernel": kernel, "format": name, "target": f"sm_{capability}"}
        line["instructions_per_weight"] = round((code.in_loop or code.instructions) / weights, 2)
        line |= {
            "registers": code.registers,
            "spills": code.spilled_bytes,
            "shared_memory": code.shared_bytes,
        }
        lines.append(line | {"tile": f"{rows}x{columns}", "function": launch.kernel.__name__})
    return lines


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print each line as a JSON object")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--targets", nargs="+", type=int, choices=SHARED_MEMORY, default=[90, 89, 80, 75])
    parser.add_argument("--all-tiles", action="store_true", help="every tile that the autotuner may choose")
    args = parser.parse_args()
    cases = [
        (kernel, name, target) for name in args.formats for target in args.targets for kernel in args.kernels
    ]
    row = "{:<17}{:<17}{:<7}{:>11}{:>10}{:>7}{:>8}  {:<8}{}".format
    if not args.json:
        print(
            row(
                "kernel",
                "format",
                "target",
                "per weight",
                "registers",
                "spills",
                "shared",
                "tile",
                "function",
            )
        )
    workers = min(len(cases), torch.get_num_threads())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for lines in pool.map(partial(costs, all_tiles=args.all_tiles), *zip(*cases, strict=True)):
            for line in lines:
                print(json.dumps(line) if args.json else row(*line.values()), flush=True)


if __name__ == "__main__":
    main()
