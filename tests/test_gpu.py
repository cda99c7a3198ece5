"""The whole path on a CUDA device, against the same model on the CPU."""

import gc

import peft
import pytest
import torch

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.support import (
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    gradients,
    llama_config,
    load,
    logits,
    mixtral_config,
    perturb,
    plain,
    save_random,
    tokens,
    word_tokenizer,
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


ON_GPU = {"device": "cuda"}


@pytest.mark.parametrize("offload", [{}, {"offload": True, "offload_ratio": 0.5}])
def test_dora_equals_pefts_and_merges(offload, tmp_path):
    base = save_random(llama_config(attention_bias=True), tmp_path / "base")
    model = perturb(load(base, LoRAConfig(4, 8, use_dora=True, **offload), NF4, init=ON_GPU))
    model.save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(
        decoded_twin(model, base).cuda(), tmp_path / "adapter", is_trainable=True
    )
    close(list(gradients(model).values()), list(gradients(stock).values()), 1e-3)
    optlinear.merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "merged")
    for same in (stock, optlinear.merge_and_dequantize_lora(model), plain(tmp_path / "merged")):
        close(logits(same), logits(model), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dora", [False, True])
def test_16_bit_gradients_are_near_those_of_fp32(dtype, dora, tmp_path):
    base, flat = save_random(llama_config(), tmp_path), []
    for own in (dtype, torch.float32):
        torch.manual_seed(0)
        model = perturb(load(base, LoRAConfig(4, use_dora=dora), init=ON_GPU, dtype=own), std=0.02)
        flat.append(torch.cat([gradient.view(-1) for gradient in gradients(model).values()]))
    assert (flat[0] - flat[1]).norm() < 0.05 * flat[1].norm()


def test_training_logits_take_no_memory_until_they_are_touched(tmp_path):
    vocabulary = 1 << 17
    model = perturb(load(save_random(llama_config(vocab_size=vocabulary), tmp_path), init=ON_GPU)).train()
    ids, results = tokens(4, 512).cuda(), []
    for touched in (False, True):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before, out = torch.cuda.memory_allocated(), model(input_ids=ids, labels=ids)
        if touched:
            out.logits.register_hook(lambda grad: 2 * grad)
        out.loss.backward()
        assert (torch.cuda.max_memory_allocated() - before > 4 * ids.numel() * vocabulary) == touched
        results.append([p.grad / (1 + touched) for p in model.parameters() if p.requires_grad])
    close(*results, 1e-4)
    close(torch.from_dlpack(out.logits.detach())[:1].cpu(), logits(model, ids[:1]), 1e-4)


def test_del_gives_the_memory_back_at_once(tmp_path):
    base = save_random(mixtral_config(), tmp_path)

    def use():
        repairs = {"tokenizer": word_tokenizer(), "new_tokens": ["<new>"]}
        gradients(load(base, PVeRAConfig(r=4, kl_weight=0.1), NF4, init=ON_GPU | repairs))

    use()
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        use()
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
