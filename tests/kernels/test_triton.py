"""The Triton kernels: interpreted, compiled, and on a GPU where there is one."""

import json
import os
import subprocess
import sys
import warnings
from importlib.util import find_spec

import pytest
import torch

from optlinear import kernels
from optlinear.formats import get_format, reference
from optlinear.kernels.dispatch import backend_for
from tests import emulated_gpu
from tests.kernels import cases
from tests.kernels.toolchain import ROOT, require

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def triton_is_installed():
    require(find_spec("triton"), "the Python package triton")


def run_checks(module, kind, **variables):
    command = [sys.executable, "-m", f"tests.kernels.{module}", kind]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


@pytest.mark.builds
@pytest.mark.parametrize("kind", ["fast", "plain"])
def test_interpreted_kernels_match_the_reference(kind):
    run_checks("triton_checks", kind, TRITON_INTERPRET="1")


@pytest.mark.builds
def test_fast_kernels_take_few_instructions_and_fit_every_gpu():
    run_checks("triton_compiles", "fast", TRITON_INTERPRET="0")


@pytest.mark.builds
def test_plain_kernels_compile_with_exact_arithmetic_and_fit_every_gpu():
    run_checks("triton_compiles", "plain", TRITON_INTERPRET="0")


@pytest.mark.builds
def test_the_fastest_tile_is_kept_on_disk_and_launched_as_triton_would(tmp_path):
    run_checks("triton_tuning", "nf4", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.builds
def test_the_costs_command_prints_a_json_line_for_each_kernel_format_and_target():
    command = [
        sys.executable,
        "-m",
        "benchmarks.kernel_costs",
        "--json",
        "--formats",
        "nf4",
        "--targets",
        "90",
    ]
    printed = subprocess.check_output([*command, "--kernels", "decode", "rows_1"], cwd=ROOT, text=True)
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [(line["kernel"], line["format"], line["target"]) for line in lines] == [
        ("decode", "nf4", "sm_90"),
        ("rows_1", "nf4", "sm_90"),
    ]
    # One row takes a shift, a shuffle and a multiply-add for each weight, and a little more.
    assert 3 <= lines[1]["instructions_per_weight"] <= 5 and lines[1]["registers"] > 16


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter can run on a CPU")
def test_kernel_that_cannot_run_warns_once_and_gives_the_reference_result():
    from optlinear.kernels.gpu import TritonBackend

    backend, fmt = TritonBackend(torch.device("cpu")), get_format("nf4")

    def use_every_kernel():
        cases.check_round_trip(backend, cases.gaussian(3, 70), fmt)
        cases.check_matmuls(backend, fmt, (1, 5, 70), torch.float32, torch.float32)

    with pytest.warns(RuntimeWarning, match="failed its self-check") as caught:
        use_every_kernel()
    assert {str(warning.message).split()[2] for warning in caught} >= {"encode", "decode", "matmul"}
    assert "reference" in backend.name
    with warnings.catch_warnings(action="error"):
        use_every_kernel()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("fmt", cases.DEFAULTS + cases.UNUSUAL + cases.SHIPPED, ids=cases.label)
def test_gpu_matches_the_reference(fmt):
    cases.check_backend(backend_for(torch.device("cuda")), fmt, "cuda")
    assert kernels.describe("cuda") == "Triton"


@pytest.mark.gpu
@needs_cuda
@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("fmt", cases.BLOCKS, ids=cases.label)
def test_gpu_matches_the_reference_in_ggufs_blocks(fmt):
    cases.check_blocks(backend_for(torch.device("cuda")), fmt, "cuda")


@pytest.mark.gpu
@needs_cuda
def test_gpu_offsets_pass_2_to_the_31():
    if emulated_gpu.is_active() or torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs a real GPU with 8 GiB of free memory")
    fmt, width = get_format("int8"), 4096
    last = cases.gaussian(2, width, torch.bfloat16)
    weights = torch.zeros(2**19 + 2, width, dtype=torch.bfloat16, device="cuda")
    weights[-2:] = last
    packed = kernels.encode(weights, fmt)
    expected = reference.decode(reference.encode(last, fmt), fmt, width, torch.bfloat16)
    cases.assert_same_bits(kernels.decode(packed, fmt, width, torch.bfloat16, weights)[-2:], expected)
    y = kernels.matmul(last.cuda(), packed, fmt, width, torch.bfloat16)
    cases.assert_product(y[:, -2:], last, expected.T, cases.rounding(torch.bfloat16, torch.bfloat16))
