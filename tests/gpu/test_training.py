"""Training on one GPU."""

import gc

import datasets
import peft
import pytest
import torch
import transformers
import trl

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, QuantizationConfig
from optlinear.formats import FORMAT_NAMES
from tests.gpu.twins import assert_alike, gpu_arguments, host_gradients, on_cpu, on_gpu, twins
from tests.support import (
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    gradients,
    layers,
    llama_config,
    load,
    logits,
    losses,
    mixtral_config,
    perturb,
    plain,
    rows,
    save_random,
    tokens,
    training_arguments,
    word_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
ON_GPU = {"device": "cuda"}


@pytest.mark.parametrize("name", [None, *FORMAT_NAMES])
def test_each_format_trains_as_on_the_cpu_and_moves_both_ways(llama, name):
    model, expected = twins(llama, LoRAConfig(4), name and QuantizationConfig(format=name))
    assert optlinear.report(model).kernel == "Triton"
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert_alike(model, expected, 1)
    assert_alike(model.cpu(), expected.cuda(), 1)


@pytest.mark.parametrize("base", ["tied", "gpt2"], indirect=True)
def test_generate_gives_the_cpus_tokens(base):
    model, expected = (one.eval() for one in twins(base))
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
        assert torch.equal(
            model.generate(tokens().cuda(), **options).cpu(), expected.generate(tokens(), **options)
        )


@pytest.mark.parametrize(
    "adapter", [LoRAConfig(4, lora_dropout=0.2), PVeRAConfig(r=8, pvera_dropout=0.1, kl_weight=0.1)]
)
@pytest.mark.parametrize("reentrant", [False, True])
def test_noise_is_replayed_under_checkpointing(llama, adapter, reentrant):
    model = on_gpu(llama, adapter)
    torch.manual_seed(0)
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    torch.manual_seed(0)
    close(gradients(model), expected, 1e-4)


def test_dropout_on_experts_and_routers_is_replayed(mixtral):
    config = LoRAConfig(2, target_parameters=["down_proj", "gate.weight"], lora_dropout=0.3)
    model = on_gpu(mixtral, config, num_hidden_layers=1)
    torch.manual_seed(0)
    expected = gradients(model)
    name = next(name for name in expected if "experts" in name)
    assert not torch.allclose(gradients(model)[name], expected[name])
    enable_checkpointing(model, reentrant=False)
    torch.manual_seed(0)
    close(gradients(model), expected, 1e-4)


@pytest.mark.parametrize("r", [4, 70])
def test_pvera_with_the_same_noise_trains_as_on_the_cpu(llama, r, monkeypatch):
    def noise(adapter, x):
        return torch.randn(x[..., 0].numel(), r, generator=torch.Generator().manual_seed(0)).to(x.device)

    monkeypatch.setattr(optlinear.adapters.pvera.PVeRA, "_noise", noise)
    model, expected = twins(llama, PVeRAConfig(r=r, kl_weight=0.5, target_mods=["q_proj", "down_proj"]))
    assert_alike(model, expected, 1)
    close(optlinear.pvera_kl(model).cpu(), optlinear.pvera_kl(expected), 1e-4)


def test_loftq_finds_the_cpus_start(llama):
    model, expected = (
        load(llama, LoRAConfig(4, init="loftq"), NF4, init={"device": d}) for d in ("cuda", "cpu")
    )
    close(logits(model), logits(expected), 1e-3)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora", "eva"])
def test_pefts_starts_are_the_cpus(llama, start):
    found = []
    for device in ("cuda", "cpu"):
        config = LoRAConfig(4, 8, offload=True, offload_ratio=0.5, init=start)
        model = load(llama, config, NF4, init={"device": device})
        if start == "eva":
            peft.initialize_lora_eva_weights(model, [{"input_ids": tokens(4, 16)}], show_progress_bar=False)
        # A singular vector may have either sign.
        found.append([logits(model), *(grad.abs().cpu() for grad in gradients(model).values())])
    close(*found, 1e-2)


@pytest.mark.parametrize(("config", "name"), [(llama_config, "nf3"), (mixtral_config, "int8")])
def test_calibration_is_as_good_as_on_the_cpu(config, name, tmp_path):
    exact = logits(plain(save_random(config(num_hidden_layers=1), tmp_path)), ids := tokens(8, 32))
    adapter, quant = (
        LoRAConfig(4, init="residual", offload=True, offload_ratio=0.5),
        QuantizationConfig(format=name),
    )
    found, expected = (
        (logits(load(tmp_path, adapter, quant, init={"device": d, "calibration": ids}), ids) - exact).norm()
        for d in ("cuda", "cpu")
    )
    assert abs(found / expected - 1) < 0.1


def test_a_default_device_changes_nothing(llama):
    options = {"init": {"tokenizer": word_tokenizer(), "new_tokens": ["<a>"]}}
    adapter = LoRAConfig(4, offload=True, offload_ratio=0.5)
    with torch.device("cuda"):
        torch.manual_seed(0)
        model = load(llama, adapter, NF4, init={"device": None} | options["init"])
        model.train()(ids := torch.ones(2, 9, dtype=torch.long), labels=ids).loss.backward()
    options["init"]["tokenizer"] = word_tokenizer()
    assert_alike(perturb(model), on_cpu(llama, adapter, **options))


@pytest.mark.parametrize("kind", ["from_config", "by hand"])
def test_a_random_model_is_the_cpus(kind):
    def build(device):
        torch.manual_seed(0)
        with optlinear.Init(LoRAConfig(4), NF4, device=device):
            if kind == "from_config":
                return transformers.AutoModelForCausalLM.from_config(llama_config())
            return optlinear.init_lora(torch.nn.Sequential(torch.nn.Linear(40, 9), torch.nn.LayerNorm(9)))

    model, expected = build(None), build("cpu")
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    close(model.cpu().state_dict(), expected.state_dict(), 0)
    close(*([layer.full_weight() for layer in layers(one).values()] for one in (model, expected)), 0)


def fit(model, output, sft, data=None, **changes):
    arguments = gpu_arguments if model.device.type == "cuda" else training_arguments
    data = datasets.Dataset.from_list(data or rows())
    if sft:
        settings = arguments(output, trl.SFTConfig, **changes)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=word_tokenizer())
    else:
        trainer = transformers.Trainer(model, arguments(output, **changes), train_dataset=data)
    trainer.train()
    type(trainer.accelerator.state)._reset_state(True)
    return losses(trainer)


@pytest.mark.parametrize("sft", [False, True], ids=["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_trainers_give_the_cpus_losses_with_token_rows_and_copies(llama, tmp_path, sft, precision):
    adapter = LoRAConfig(
        4, modules_to_save=["norm"], trainable_token_indices=tokens(16).unique()[:20].tolist()
    )
    dtype = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    model = on_gpu(llama, adapter, dtype=dtype)
    found = fit(model, tmp_path, sft, **{precision: True} if precision else {})
    close(found, fit(on_cpu(llama, adapter), tmp_path, sft), 2e-2 if precision else 1e-3)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}


def test_a_classifier_trains_in_fp16(llama, tmp_path):
    data, auto = [row | {"labels": 1} for row in rows()], transformers.AutoModelForSequenceClassification
    found = fit(on_gpu(llama, auto=auto, dtype=torch.float16), tmp_path, False, data, fp16=True, max_steps=8)
    assert found[-1] < found[0] / 2


def test_offloaded_activations_change_nothing(llama):
    model = on_gpu(llama)
    expected = host_gradients(model)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        close(host_gradients(model), expected)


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
    vocabulary = 1 << 14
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
