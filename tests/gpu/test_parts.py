"""The Triton form of a block's parts on the device: its values, its self-checks and its launches."""

import warnings

import pytest
import torch

pytest.importorskip("triton")

from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.parts.gpu import GpuParts
from optlinear.kernels.triton_launch import Launch
from tests.kernels import triton_part_cases as part_cases

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
CUDA = torch.device("cuda", 0)
CHECKS = part_cases.check_norms, part_cases.check_rotations, part_cases.check_gates, part_cases.check_masks


def new_parts():
    """They have not checked anything yet. Their panels are small, so that some layers need several."""
    torch.manual_seed(0)
    backend = TritonBackend(CUDA)
    backend.panel_weights = 64 * 32
    return GpuParts(backend)


def check_everything(parts, stacks):
    for check in CHECKS:
        check(parts, CUDA)
    for case in stacks:
        if case.dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False):
            part_cases.check_stack(parts, case, CUDA)


def test_every_part_gives_its_formula():
    check_everything(new_parts(), part_cases.KERNEL_STACKS + part_cases.OTHER_STACKS)


def test_a_part_that_is_wrong_on_this_gpu_is_named_and_not_used(monkeypatch):
    run = Launch.run

    def skip_the_parts(launch, device):
        return None if ".parts." in launch.kernel.fn.__module__ else run(launch, device)

    monkeypatch.setattr(Launch, "run", skip_the_parts)
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_everything(new_parts(), part_cases.OTHER_STACKS[:3])
    assert len({str(warning.message).partition(" kernel failed")[0] for warning in caught}) == 9


@pytest.mark.emulated
def test_dense_weights_are_multiplied_where_they_are(watch):
    parts, layer = new_parts(), part_cases.LayerCase(8, (4,), part_cases.dense_format(torch.float16))
    x = torch.ones(70, 32, dtype=torch.float16, device=CUDA)
    layers = part_cases.make_layers(part_cases.StackCase((layer, layer), is_whole=True), CUDA, [])
    for weight, _, _ in layers:
        weight.use = lambda compute, rows=weight.packed: compute(rows)
    parts.stack(layers, x).forward(x)
    with watch() as events:
        parts.stack(layers, x).forward(x)
    assert [event.what for event in events] == ["mm", "mm", "triton panel_kernel", "mm", "addmm_"]
