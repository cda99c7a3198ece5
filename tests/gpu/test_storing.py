"""Saving, loading, merging and token repairs, from a GPU."""

import peft
import pytest
import torch

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.gpu.twins import assert_alike, on_cpu, on_gpu
from tests.prequantized import SHAPE, save_layout
from tests.support import (
    close,
    gradients,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
    word_tokenizer,
)


@pytest.mark.parametrize("adapter", [LoRAConfig(4, modules_to_save=["norm"]), PVeRAConfig(r=8)])
def test_what_is_saved_or_merged_gives_the_same_logits(llama, tmp_path, adapter):
    model = on_gpu(llama, adapter)
    optlinear.save_adapter(model, tmp_path / "adapter")
    optlinear.save_base(model, tmp_path / "base")
    reloaded = [load(tmp_path / "base", None, init={"device": device}) for device in ("cuda", "cpu")]
    for one in reloaded:
        optlinear.load_adapter(one, tmp_path / "adapter")
    from_files = plain(optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged"))
    for same in (*reloaded, from_files, optlinear.merge_and_dequantize_lora(model)):
        close(logits(same), logits(model), 1e-3)


def test_merging_in_place_is_undone_exactly(mixtral):
    model = on_gpu(mixtral, LoRAConfig(4, target_mods=["q_proj", "experts"]), None)
    expected = logits(model)
    optlinear.merge_adapters(model, safe_merge=True)
    close(logits(model), expected, 1e-3)
    optlinear.unmerge_adapters(model)
    close(logits(model), expected, 0)


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
def test_new_tokens_train_and_merge_as_on_the_cpu(base):
    model, expected = (
        make(base, init={"tokenizer": word_tokenizer(), "new_tokens": ["<a>", "<b>"]})
        for make in (on_gpu, on_cpu)
    )
    assert_alike(model, expected, 1)
    close(logits(optlinear.merge_and_dequantize_lora(model)), logits(expected), 1e-3)


def test_untrained_tokens_are_found_and_fixed_as_on_the_cpu(tmp_path):
    base, results = save_random(llama_config(vocab_size=600), tmp_path), []
    for make in (on_gpu, on_cpu):
        model, tokenizer = make(base), word_tokenizer()
        tokenizer.add_tokens([f"<{i}>" for i in range(400)])
        model.model.embed_tokens.weight[100:400] = 0.3
        found = optlinear.find_untrained_tokens(model, tokenizer)
        optlinear.fix_untrained_tokens(model, tokenizer, [{"input_ids": [150, 4]}])
        results.append((len(found), logits(model, torch.tensor([[150, 4]]))))
    assert results[0][0] >= 300
    close(*results, 1e-3)


def test_stock_peft_trains_on_a_packed_base(llama):
    results = []
    for make in (on_gpu, on_cpu):
        base = make(llama, None)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4))
        for parameter in (p for p in model.parameters() if p.requires_grad):
            torch.nn.init.zeros_(parameter)
        results.append([gradient.cpu() for gradient in gradients(perturb(model)).values()])
    close(*results, 1e-3)


@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("layout", ["gptq4_ordered_experts", "modelopt_nvfp4_experts"])
def test_shipped_experts_run_in_the_grouped_kernel(layout, tmp_path, real_grouped_kernels):
    save_layout(layout, tmp_path / "base")
    config = LoRAConfig(4, target_mods=["o_proj"])
    models = [make(tmp_path / "base", config, None, dtype=torch.float32) for make in (on_gpu, on_cpu)]
    assert_alike(*models, steps=1)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_from_a_gpu_is_the_one_from_the_cpu(merge, tmp_path):
    source = save_random(llama_config(**SHAPE), tmp_path / "source")
    found = []
    for make in (on_gpu, on_cpu):
        out = optlinear.export(make(source), tmp_path / make.__name__, target="bitsandbytes", merge=merge)
        found.append(logits(load(out if merge else out / "adapter", None)))
    close(*found, 0.02 if merge else 0)
