"""PEFT's starts. The answer is stock PEFT on a dense model with the same weights."""

import copy
import json

import peft
import pytest
import torch
from transformers import Trainer

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, as_peft, report
from optlinear.model.manage import changes_nothing
from tests.support import (
    NF4,
    close,
    decoded_twin,
    gradients,
    layers,
    load,
    logits,
    losses,
    perturb,
    plain,
    rows,
    tokens,
    trainable,
    training_arguments,
    with_dropout,
)

BATCHES = [{"input_ids": tokens(4, 16, seed)} for seed in range(3)]


def config(start, **fields):
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    return peft.LoraConfig(init_lora_weights=start, **usual | fields)


def eva(**options):
    return config("eva", eva_config=peft.EvaConfig(**{"tau": 0.9} | options))


def start_eva(model, **options):
    peft.initialize_lora_eva_weights(model, BATCHES, show_progress_bar=False, **options)
    return model


def train(model, steps=2):
    """Plain gradient steps, which show any wrong gradient in proportion."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for step in range(steps):
        gradients(model, tokens(seed=step))
        optimizer.step()
    return model


def same_parameters(model, stock, tolerance=1e-4):
    for ours, theirs in zip(trainable(model).values(), trainable(stock).values(), strict=True):
        close(ours, theirs, tolerance)


# PiSSA and OLoRA


@pytest.mark.parametrize(
    ("start", "quant", "fields"),
    [
        ("pissa", None, {"rank_pattern": {"v_proj": 2}, "use_rslora": True}),
        ("pissa", NF4, {"use_dora": True}),
        ("olora", None, {"target_modules": ["q_proj", "down_proj", "lm_head"]}),
        ("OLoRA", NF4, {"alpha_pattern": {"up_proj": 2}}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using Rank-Stabilized")
def test_a_start_from_the_base_trains_as_pefts(llama, start, quant, fields):
    model, later = load(llama, config(start, **fields), quant), load(llama, None, quant or "none")
    base = decoded_twin(model, llama)
    optlinear.add_adapter(later, config(start, **fields), "default")
    stock = peft.get_peft_model(copy.deepcopy(base), config(start, **fields))
    close(logits(model), logits(base), 1e-4)
    expected = logits(train(stock))
    assert (expected - logits(base)).abs().max() > 0.1
    for ours in (model, as_peft(later)):
        same_parameters(train(ours), stock)
        close(logits(ours), expected, 1e-4)
        with ours.disable_adapter():
            close(logits(ours), logits(base), 1e-4)


def test_gpt2s_transposed_weights_and_an_embedding_start_as_in_peft(gpt2):
    fields = {"target_modules": ["c_fc", "wpe"], "fan_in_fan_out": True}
    model = load(gpt2, config("pissa", **fields))
    stock = peft.get_peft_model(plain(gpt2), config("pissa", **fields))
    ours, theirs = model.transformer.h[0].mlp.c_fc, stock.transformer.h[0].mlp.c_fc
    close(ours.adapters["default"].lora_A, theirs.lora_A["default"].weight)
    close(logits(model), logits(stock), 1e-4)
    assert optlinear.plan(gpt2, config("pissa", **fields)).adapter_bytes == report(model).adapter_bytes


def test_the_iterated_start_comes_as_near_to_the_svd_as_pefts(llama, tmp_path):
    def missed(a, b):
        return (weight - 2 * b @ a).norm()

    weight = plain(llama).model.layers[0].mlp.up_proj.weight
    theirs = peft.get_peft_model(plain(llama), config("pissa_niter_4")).model.model.layers[0].mlp.up_proj
    offloaded = {"offload": True, "offload_ratio": 0.5, "offload_dir": tmp_path}
    found = {}
    for start in ("pissa", "pissa_niter_4"):
        model = load(llama, LoRAConfig(4, 8, init=start, **offloaded))
        adapter = model.model.layers[0].mlp.up_proj.adapters["default"]
        found[start] = missed(adapter.lora_A, adapter.lora_B)
        close(logits(model), logits(plain(llama)), 1e-4)
    close(found["pissa"], torch.linalg.svdvals(weight)[4:].norm())
    assert found["pissa"] <= found["pissa_niter_4"] + 1e-5
    assert found["pissa_niter_4"] <= missed(theirs.lora_A["default"].weight, theirs.lora_B["default"].weight)


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_spares_the_part_that_peft_takes_out_of_the_base(llama, dora, monkeypatch):
    fields = {"target_modules": ["down_proj"], "lora_dropout": 0.5, "use_dora": dora}
    model = perturb(load(llama, config("olora", **fields))).train()
    stock = perturb(peft.get_peft_model(plain(llama), config("olora", **fields))).train()
    x = torch.randn(2, 3, 70)
    torch.manual_seed(0)
    dropped = with_dropout(x, 0.5)
    theirs = stock.model.model.layers[0].mlp.down_proj
    monkeypatch.setattr(theirs.lora_dropout["default"], "forward", lambda _: dropped)
    torch.manual_seed(0)
    close(model.model.layers[0].mlp.down_proj(x), theirs(x), 1e-4)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_ranks_that_the_weight_cannot_fill_still_train(start):
    layer = optlinear.OptimizedLinear(6, 3, False, LoRAConfig(5, init=start), None, "cpu", torch.float32)
    x = torch.randn(4, 6)
    close(layer(x), x @ layer.full_weight().T)
    layer(x).square().sum().backward()
    assert layer.adapters["default"].lora_B.grad.any(0).all()


@pytest.fixture(scope="module", params=["pissa", "olora", "eva"])
def trained(request, llama, tmp_path_factory):
    """The model, and the folder in which a script of PEFT's has saved it."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "eva":
        model = perturb(start_eva(as_peft(load(llama, eva()))))
        model.save_pretrained(folder / "adapter")
    else:
        model = as_peft(load(llama, config(request.param, use_dora=request.param == "olora")))
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(folder / "initial")
        perturb(model).save_pretrained(
            folder / "adapter", path_initial_model_for_weight_conversion=folder / "initial"
        )
    return model.get_base_model(), folder / "adapter"


def test_the_saved_adapter_opens_on_the_original_base(trained, llama):
    model, folder = trained
    assert json.loads((folder / "optlinear.json").read_text())["format_version"] == 1
    close(logits(peft.PeftModel.from_pretrained(plain(llama), folder)), logits(model), 1e-4)
    opened = load(folder, None)
    close(logits(opened), logits(model))
    opened.set_adapter("default")
    close(gradients(opened), gradients(model))


def test_it_merges_and_exports(trained, llama, tmp_path):
    model, folder = trained
    expected = logits(model)
    close(logits(optlinear.merge_and_dequantize_lora(model)), expected, 1e-4)
    optlinear.merge_and_overwrite_lora(llama, folder, tmp_path / "merged")
    close(logits(plain(tmp_path / "merged")), expected, 1e-4)
    optlinear.merge_adapters(model)
    close(logits(model), expected, 1e-4)
    optlinear.unmerge_adapters(model)
    layer, x = model.model.layers[0].mlp.down_proj, torch.randn(3, 70)
    close(x @ layer.weight.clone().T, layer(x), 1e-4)


@pytest.mark.parametrize("saver", [lambda model: model, as_peft], ids=["the model", "as_peft"])
def test_an_adapter_on_a_base_that_peft_has_rewritten_is_converted_for_the_original(llama, tmp_path, saver):
    stock = peft.get_peft_model(plain(llama), config("pissa"))
    stock.peft_config["default"].init_lora_weights = True
    stock.save_pretrained(tmp_path / "initial")
    stock.unload().save_pretrained(tmp_path / "rewritten")
    model, conversion = load(tmp_path / "rewritten", None), "path_initial_model_for_weight_conversion"
    optlinear.load_adapter(model, tmp_path / "initial")
    expected = logits(perturb(model))
    saver(model).save_pretrained(tmp_path / "out", **{conversion: tmp_path / "initial"})
    close(logits(model), expected, 0)
    close(logits(peft.PeftModel.from_pretrained(plain(llama), tmp_path / "out")), expected, 1e-4)
    with pytest.raises(CheckpointError, match="does not name its base"):
        load(tmp_path / "out", None)
    optlinear.load_adapter(original := load(llama, None), tmp_path / "out")
    close(logits(original), expected, 1e-4)
    with pytest.raises(ConfigError, match="one rank and alpha"):
        load(llama, config(True, r=2)).save_pretrained(tmp_path / "no", **{conversion: tmp_path / "initial"})


def test_a_run_resumes_exactly(llama, tmp_path):
    def run(output, checkpoint=None):
        model = load(llama, config("pissa", lora_dropout=0.1), NF4)
        arguments = training_arguments(output, save_strategy="steps", save_steps=2)
        trainer = Trainer(model, arguments, train_dataset=rows())
        trainer.train(checkpoint)
        return trainable(model), losses(trainer)

    whole = run(tmp_path / "whole")
    close(run(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2")), whole, 0)


def test_a_reference_is_the_base_or_the_model_as_it_was(llama):
    model = load(llama, config("pissa"))
    assert changes_nothing(model, ["default"])
    before = logits(perturb(model))
    assert not changes_nothing(model, ["default"])
    bare, kept = optlinear.reference_model(model), optlinear.reference_model(model, ["default"])
    perturb(model, 2)
    close(logits(bare), logits(plain(llama)))
    close(logits(kept), before)


def test_a_state_dict_brings_its_start_and_fits_no_plain_lora(llama):
    model, other = perturb(load(llama, config("pissa"))), load(llama, config("olora"))
    other.load_state_dict(model.state_dict())
    close(logits(other), logits(model))
    with pytest.raises(CheckpointError, match="PiSSA"):
        load(llama, config(True)).load_state_dict(model.state_dict(), strict=False)


def test_the_plan_counts_the_frozen_start(llama):
    usual, pissa = (optlinear.plan(llama, config(start), NF4) for start in (True, "pissa"))
    assert (
        pissa.adapter_bytes == 2 * usual.adapter_bytes == report(load(llama, config("pissa"))).adapter_bytes
    )
    assert (pissa.gradient_bytes, usual.start_bytes) == (usual.gradient_bytes, 0)
    assert pissa.start_bytes > pissa.base_bytes + pissa.dense_bytes + 4 * 70 * 40


def test_what_cannot_have_such_a_start_is_refused(llama, mixtral):
    with pytest.raises(ConfigError, match=r"fused experts.*init='pissa'"):
        load(mixtral, LoRAConfig(4, target_mods=["experts"], init="pissa"))
    model = load(llama, None, NF4)
    with pytest.raises(optlinear.UnsupportedError, match="give Init a LoraConfig"):
        peft.get_peft_model(model, config("pissa"))
    assert not any("lora" in name for name, _ in model.named_modules())


# EVA


def ranks_of(model):
    return {name: p.shape[0] for name, p in trainable(model).items() if "lora_A" in name}


@pytest.mark.parametrize(
    ("quant", "wrap", "options"),
    [
        (None, as_peft, {"rho": 3.0}),
        (NF4, lambda model: model, {"whiten": True, "adjust_scaling_factors": False}),
    ],
)
def test_eva_gives_pefts_ranks_and_start(llama, quant, wrap, options):
    model = load(llama, None, quant or "none")
    optlinear.add_adapter(model, eva(**options), "default")
    stock = start_eva(peft.get_peft_model(decoded_twin(model, llama), eva(**options), low_cpu_mem_usage=True))
    start_eva(wrap(model.train()))
    assert all(module.training for module in model.modules())
    ranks = list(ranks_of(model).values())
    assert ranks == list(ranks_of(stock).values())
    assert len(set(ranks)) > 2
    assert sum(ranks) == 4 * len(layers(model))
    same_parameters(train(model), train(stock), 1e-3)
    close(logits(model), logits(stock), 1e-3)


def test_evas_state_dict_passes_between_the_two_and_may_leave_a_layer_no_rank(llama, tmp_path):
    stock = peft.get_peft_model(plain(llama), eva())
    model = load(llama, LoRAConfig(4, 8, init="eva", eva_config={"tau": 0.9}))
    found = peft.get_eva_state_dict(as_peft(model), BATCHES, show_progress_bar=False)
    close(found, peft.get_eva_state_dict(stock, BATCHES, show_progress_bar=False), 1e-3)
    first = next(iter(found))
    found[first] = found[first][:0]
    peft.initialize_lora_eva_weights(model, eva_state_dict=found)
    peft.initialize_lora_eva_weights(stock, eva_state_dict=found)
    assert not model.model.layers[0].self_attn.q_proj.adapters
    perturb(model).save_pretrained(tmp_path)
    close(logits(model), logits(perturb(stock)), 1e-4)
    close(logits(peft.PeftModel.from_pretrained(plain(llama), tmp_path)), logits(model), 1e-4)


def test_eva_that_fails_leaves_the_model_as_it_was(llama):
    model = load(llama, eva())
    before, path = trainable(model), "model.layers.0.self_attn.q_proj"
    for message, options in (
        ("needs a dataloader", {}),
        ("no directions", {"eva_state_dict": {"other": torch.ones(2, 40)}}),
        ("another model", {"eva_state_dict": {path: torch.ones(2, 41)}}),
        ("NaN", {"eva_state_dict": {path: torch.full((2, 40), torch.nan)}}),
        ("no adapter 'other'", {"dataloader": BATCHES, "adapter_name": "other"}),
        ("does not reach", {"dataloader": BATCHES, "forward_fn": lambda model, batch: None}),
        ("input_ids", {"dataloader": [BATCHES[0], {}], "show_progress_bar": False}),
    ):
        with pytest.raises((ValueError, KeyError), match=message):
            peft.initialize_lora_eva_weights(model, **options)
    close(trainable(model), before, 0)
    close(logits(model), logits(plain(llama)))
    with pytest.raises(ConfigError, match="init_lora_weights='eva'"):
        start_eva(load(llama))


# Those that are only drawn


@pytest.mark.parametrize("start", ["orthogonal", "nora"])
def test_a_drawn_start_has_the_sizes_of_pefts_and_adds_nothing(llama, mixtral, start):
    torch.manual_seed(0)
    model, stock = load(llama, config(start, r=16)), peft.get_peft_model(plain(llama), config(start, r=16))
    for part in ("lora_A", "lora_B"):
        ours, theirs = (
            torch.cat([p.flatten() for name, p in trainable(one).items() if part in name])
            for one in (model, stock)
        )
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.05)
    close(logits(model), logits(plain(llama)), 1e-4)
    experts = load(mixtral, LoRAConfig(4, target_mods=["experts"], init=start))
    close(logits(experts), logits(plain(mixtral)), 1e-4)
