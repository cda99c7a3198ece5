"""The Triton form of a block's parts on the device: its values, its self-checks and its launches."""

import warnings

import pytest
import torch

from optlinear import LoRAConfig
from optlinear.formats import dense_format
from tests.gpu.twins import host_gradients, twins
from tests.kernels.fused_cases import assert_near
from tests.routes.fused_models import refusals
from tests.support import enable_checkpointing

pytest.importorskip("triton")

from optlinear.kernels.gpu import TritonBackend
from optlinear.kernels.parts.gpu import GpuParts
from optlinear.kernels.triton_launch import Launch
from tests.kernels import triton_part_cases as part_cases

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
CUDA = torch.device("cuda", 0)


def new_parts():
    """They have not checked anything yet. Their panels are small, so that some layers need several."""
    torch.manual_seed(0)
    backend = TritonBackend(CUDA)
    backend.panel_weights = 64 * 32
    return GpuParts(backend)


def check_everything(parts, stacks):
    part_cases.check_elementwise(parts, CUDA)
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
    parts, layer = new_parts(), part_cases.LayerCase(8, (4,), dense_format(torch.float16))
    x = torch.ones(70, 32, dtype=torch.float16, device=CUDA)
    layers = part_cases.make_layers(part_cases.StackCase((layer, layer)), CUDA, [])
    for weight, _, _ in layers:
        weight.use = lambda compute, rows=weight.packed: compute(rows)
    parts.stack(layers, x).forward(x)
    with watch() as events:
        parts.stack(layers, x).forward(x)
    assert [event.what for event in events] == ["mm", "mm", "triton panel_kernel", "mm", "addmm_"]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_fused_model_gives_the_cpus_gradients(llama, dropout):
    """One seed gives both devices the same masks."""
    model, expected = twins(llama, LoRAConfig(4, lora_dropout=dropout), dtype=torch.float16)
    enable_checkpointing(model.train(), reentrant=False)
    torch.manual_seed(0)
    right = host_gradients(expected.train())
    # The second step knows which outputs its recomputation needs.
    for _ in range(2):
        torch.manual_seed(0)
        for name, gradient in host_gradients(model).items():
            assert_near(gradient, right[name].double(), 0.02)
    assert not refusals(model)
