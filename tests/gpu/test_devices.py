"""Which GPU a model goes on, and dividing one among several."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import optlinear
from optlinear import ConfigError, LoRAConfig, PVeRAConfig
from optlinear.kernels import hardware
from tests.gpu.test_training import fit
from tests.gpu.twins import assert_alike, gpu_arguments, on_cpu, on_gpu, twins
from tests.support import (
    close,
    enable_checkpointing,
    gradients,
    layers,
    llama_config,
    logits,
    rows,
    save_random,
    tokens,
)

pytestmark = pytest.mark.two_gpus


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_random(
        llama_config(num_hidden_layers=4, tie_word_embeddings=True), tmp_path_factory.mktemp("deep")
    )


def places(model):
    """The GPU of each block, all of whose tensors must be there."""
    held = [
        [*block.parameters(), *(layer.base for layer in layers(block).values())]
        for block in model.model.layers
    ]
    return [index for tensors in held for index in {tensor.device.index for tensor in tensors}]


@pytest.mark.parametrize(
    "options", [{}, {"device": "cuda"}, {"device_map": "cuda"}, {"device_map": "auto"}], ids=str
)
def test_under_a_launcher_a_process_takes_its_own_gpu(llama, options, monkeypatch):
    for rank in (1, torch.cuda.device_count(), torch.cuda.device_count() + 1):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        model = on_gpu(llama, **options)
        assert {model.device.index, *places(model)} == {rank % torch.cuda.device_count()}
    assert_alike(model, on_cpu(llama), 1)


def test_a_model_that_fits_stays_on_one_gpu(deep):
    model = on_gpu(deep, device_map="auto")
    assert places(model) == [0] * 4 and not hasattr(model, "hf_device_map")
    assert places(on_gpu(deep, device_map="auto", max_memory={1: "1GB", "cpu": "1GB"})) == [1] * 4


def test_a_model_that_needs_it_is_spread_over_the_free_memory(deep, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (200_000, 10**9))
    monkeypatch.setattr(torch.accelerator, "memory_reserved", torch.accelerator.memory_allocated)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert places(on_gpu(deep, device_map="auto")) == [0, 0, 1, 1]


TWO = {0: 200_000, 1: 200_000}


def test_a_spread_model_is_calibrated_as_on_one_gpu(llama):
    init = {"calibration": tokens(4, 32)}
    model = on_gpu(llama, init=init, device_map="balanced", max_memory=TWO)
    assert places(model) == [0, 1]
    close(logits(model), logits(on_gpu(llama, init=init)))


@pytest.mark.parametrize(
    ("strategy", "memory", "expected"),
    [
        ("auto", TWO, [0, 0, 1, 1]),
        ("auto", {0: 100_000, 1: 300_000}, [0, 1, 1, 1]),
        ("sequential", TWO, [0, 0, 0, 1]),
        ("balanced", {0: "1GB", 1: "1GB"}, [0, 0, 1, 1]),
        ("balanced_low_0", TWO, [0, 1, 1, 1]),
    ],
)
def test_strategies_and_limits(deep, strategy, memory, expected):
    assert places(on_gpu(deep, device_map=strategy, max_memory=memory)) == expected


def test_what_cannot_be_placed_is_refused(deep):
    with pytest.raises(ConfigError, match=r"do not fit in 100.* on cuda:0.*offload"):
        on_gpu(deep, device_map="auto", max_memory={0: 100_000, 1: 60_000})
    with pytest.raises(ConfigError, match="names no GPU"):
        on_gpu(deep, device_map="auto", max_memory={"cpu": "1GB"})
    with pytest.raises(ConfigError, match="not one device"):
        on_gpu(deep, device_map={"model": 0, "lm_head": 1})


SPREAD = {"device_map": "balanced", "max_memory": {0: "1GB", 1: "1GB"}}


@pytest.mark.parametrize(
    "adapter", [LoRAConfig(4), LoRAConfig(4, offload=True, offload_ratio=0.5, use_dora=True)]
)
def test_a_spread_model_trains_generates_and_merges_as_on_the_cpu(deep, adapter, tmp_path):
    model, expected = twins(deep, adapter, **SPREAD)
    assert_alike(model, expected)
    for cache in ("dynamic", "static"):
        options = {
            "max_new_tokens": 3,
            "cache_implementation": cache,
            "disable_compile": True,
            "num_beams": 2,
        }
        assert torch.equal(
            model.generate(tokens().cuda(), **options).cpu(), expected.generate(tokens(), **options)
        )
    optlinear.save_adapter(model, tmp_path)
    optlinear.load_adapter(reloaded := on_gpu(deep, None, **SPREAD), tmp_path)
    copies = copy.deepcopy(model), optlinear.reference_model(model, ["default"])
    for same in (reloaded, *copies, optlinear.merge_and_dequantize_lora(model)):
        close(logits(same), logits(expected), 1e-3)
    assert_alike(model.to("cuda:1"), expected, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_noise_on_every_gpu(deep, reentrant):
    model = on_gpu(
        deep, PVeRAConfig(r=4, pvera_dropout=0.3, kl_weight=0.1, target_mods=["up_proj"]), **SPREAD
    )
    torch.manual_seed(0)
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    torch.manual_seed(0)
    close(gradients(model), expected, 1e-4)


@pytest.mark.parametrize("sft", [False, True], ids=["Trainer", "SFTTrainer"])
def test_trainers_leave_a_spread_model_where_it_is(deep, tmp_path, sft):
    model, expected = twins(deep, **SPREAD)
    before = places(model)
    close(fit(model, tmp_path, sft), fit(expected, tmp_path, sft), 1e-3)
    assert places(model) == before


def test_a_spread_model_is_freed_at_once(deep):
    gc.disable()
    try:
        block = weakref.ref(on_gpu(deep, **SPREAD).model.layers[0])
        assert block() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("given", ["model", "model_init"])
def test_trainer_never_uses_data_parallel(llama, tmp_path, given):
    on_gpu(llama)
    source = {given: on_gpu(llama) if given == "model" else lambda: on_gpu(llama)}
    trainer = transformers.Trainer(args=gpu_arguments(tmp_path), train_dataset=rows(), **source)
    trainer.train()
    assert trainer.model_wrapped is trainer.model and trainer.get_train_dataloader().total_batch_size == 2
    stock = transformers.Trainer(transformers.LlamaForCausalLM(llama_config()), gpu_arguments(tmp_path))
    assert stock.args.n_gpu == torch.cuda.device_count()


@pytest.fixture
def without_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    hardware._compute_dtype.cache_clear()
    yield
    hardware._compute_dtype.cache_clear()


@pytest.mark.usefixtures("without_bf16")
def test_without_bf16_it_warns_and_is_right(mixtral, recwarn):
    adapter = LoRAConfig(4, target_mods=["q_proj", "experts"])
    on_gpu(mixtral, adapter, dtype=torch.float16)
    assert not [warning for warning in recwarn if "bfloat16" in str(warning.message)]
    with pytest.warns(UserWarning, match="no bfloat16.*float16"):
        model, expected = twins(mixtral, adapter, dtype=torch.bfloat16)
    found, right = (
        torch.cat([g.cpu().view(-1) for g in gradients(one).values()]) for one in (model, expected)
    )
    assert (found - right).norm() < 0.1 * right.norm()
