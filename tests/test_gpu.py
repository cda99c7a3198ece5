"""The whole path on a CUDA device, against the same model on the CPU."""

import pytest
import torch

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.support import (
    NF4,
    close,
    enable_checkpointing,
    gradients,
    llama_config,
    load,
    logits,
    mixtral_config,
    perturb,
    save_random,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("make", [llama_config, mixtral_config])
@pytest.mark.parametrize("offload", [{}, {"offload": True, "offload_ratio": 0.5}])
def test_loading_and_training_equal_the_cpus(make, offload, tmp_path):
    base, models = save_random(make(), tmp_path / "base"), []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        models.append(perturb(load(base, LoRAConfig(4, **offload), NF4, init={"device": device})))
    on_gpu, on_cpu = models
    assert optlinear.report(on_gpu).kernel == "Triton"
    for _ in range(2):
        close({name: grad.cpu() for name, grad in gradients(on_gpu).items()}, gradients(on_cpu), 1e-3)
    close(logits(on_gpu.cpu()), logits(on_cpu))


def test_pvera_replays_under_checkpointing(tmp_path):
    model = perturb(
        load(save_random(llama_config(), tmp_path), PVeRAConfig(r=8), NF4, init={"device": "cuda"})
    )
    torch.manual_seed(0)
    expected = gradients(model)
    enable_checkpointing(model, False)
    torch.manual_seed(0)
    close(gradients(model), expected, 1e-4)
