import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, PVeRAConfig, StateError
from tests.support import (
    LORA,
    NF4,
    PROJECTIONS,
    close,
    decoded_twin,
    gradients,
    load,
    logits,
    perturb,
    plain,
    trainable,
)

OURS = [
    LORA,
    LoRAConfig(4, 8, target_mods=r".*\.0\..*attn.*proj", use_rslora=True, lora_dropout=0.1),
    LoRAConfig(4, 8, rank_pattern={"0.*proj": 2}, alpha_pattern={"1.*proj": 3}, modules_to_save=["lm_head"]),
    PVeRAConfig(r=8),
    PVeRAConfig(r=8, save_projection=False, projection_prng_key=5),
]
THEIRS = [
    peft.LoraConfig(r=4, target_modules="all-linear", use_rslora=True),
    peft.LoraConfig(
        r=4, target_modules=PROJECTIONS, rank_pattern={"up_proj": 2}, alpha_pattern={"q_proj": 1}
    ),
    peft.LoraConfig(
        r=4, target_modules=["q_proj"], layers_to_transform=[1], modules_to_save=["norm", "lm_head"]
    ),
    peft.LoraConfig(r=4, target_modules=["q_proj"], trainable_token_indices=list(range(40, 10, -1))),
    peft.PveraConfig(r=8, target_modules=PROJECTIONS),
    peft.PveraConfig(
        r=8, target_modules=["v_proj", "down_proj"], save_projection=False, projection_prng_key=3
    ),
]


@pytest.mark.parametrize("base", ["llama", "tied", "gpt2", "mixtral"], indirect=True)
@pytest.mark.parametrize("config", OURS)
def test_a_saved_adapter_gives_the_same_logits_in_peft_and_here(base, config, tmp_path):
    model = perturb(load(base, config))
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert not torch.allclose(logits(model), logits(plain(base)), atol=1e-3)
    close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path)), logits(model), 1e-4)
    for target in (load(base, LoRAConfig(2)), plain(base)):
        optlinear.load_adapter(target, tmp_path)
        close(logits(target), logits(model))


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
@pytest.mark.parametrize("config", THEIRS)
def test_pefts_adapter_gives_the_same_logits_here_and_back_again(base, config, tmp_path):
    stock = perturb(peft.get_peft_model(plain(base), config))
    stock.save_pretrained(tmp_path / "theirs")
    model = load(base)
    optlinear.load_adapter(model, tmp_path / "theirs")
    close(logits(model), logits(stock), 1e-4)
    model.save_pretrained(tmp_path / "ours")
    close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "ours")), logits(stock), 1e-4)


def test_pefts_bin_file_with_a_resized_vocabulary_loads(tied, tmp_path):
    resized = plain(tied)
    resized.resize_token_embeddings(100)
    stock = perturb(peft.get_peft_model(resized, peft.LoraConfig(target_modules=["q_proj"])))
    stock.save_pretrained(tmp_path, safe_serialization=False, save_embedding_layers=True)
    model = load(tied)
    optlinear.load_adapter(model, tmp_path)
    close(logits(model), logits(stock))
    assert all("lora_" in name for name in trainable(model))


def test_lora_gradients_equal_pefts_on_the_decoded_base(llama, tmp_path):
    model = perturb(load(llama, LORA, NF4))
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(decoded_twin(model, llama), tmp_path, is_trainable=True)
    close(list(gradients(model).values()), list(gradients(stock).values()), 1e-4)


@pytest.mark.parametrize("targets", [["experts"], ["q_proj", "experts.down_proj"], ["gate_up_proj"]])
def test_expert_adapters_equal_pefts_target_parameters(mixtral, tmp_path, targets):
    model = perturb(load(mixtral, LoRAConfig(2, 4, target_mods=targets), NF4))
    model.save_pretrained(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(decoded_twin(model, mixtral), tmp_path / "ours", is_trainable=True)
    close(logits(stock), logits(model), 1e-4)
    close(list(gradients(model).values()), list(gradients(stock).values()), 1e-4)
    perturb(stock, 2).save_pretrained(tmp_path / "theirs")
    optlinear.load_adapter(model, tmp_path / "theirs")
    close(logits(model), logits(stock), 1e-4)


def test_named_adapters_switch_add_up_and_go(llama, tmp_path):
    model = perturb(load(llama, LoRAConfig(4, modules_to_save=["lm_head"])))
    base, first = logits(plain(llama)), logits(model)
    optlinear.add_adapter(model, LoRAConfig(2, target_mods=["q_proj"]), "second")
    assert torch.equal(logits(model), first)
    optlinear.set_adapter(model, "second")
    assert torch.equal(logits(model), base)
    assert all(".second." in name for name in trainable(perturb(model)))
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(plain(llama), tmp_path)
    stock.load_adapter(tmp_path / "second", "second")
    stock.base_model.set_adapter(["default", "second"])
    optlinear.set_adapter(model, ["default", "second"])
    close(logits(model), logits(stock), 1e-4)
    with optlinear.adapters_disabled(model):
        assert torch.equal(logits(model), base)
    optlinear.delete_adapter(model, "second")
    assert torch.equal(logits(model), first)
    optlinear.delete_adapter(model, "default")
    assert torch.equal(logits(model), base)
    assert type(model.lm_head) is torch.nn.Linear


def test_wrong_adapter_requests_are_clear_errors(llama):
    config = LoRAConfig(2, modules_to_save=["lm_head"])
    model = load(llama, config)
    optlinear.add_adapter(model, config, "twin")
    for call, message in (
        (lambda: optlinear.add_adapter(model, LORA, "twin"), "already"),
        (lambda: optlinear.add_adapter(model, LORA, "a.b"), "cannot name"),
        (lambda: optlinear.add_adapter(model, LoRAConfig(modules_to_save=["q_proj"]), "b"), "skip_modules"),
        (lambda: optlinear.set_adapter(model, "absent"), "no adapter 'absent'"),
        (lambda: optlinear.set_adapter(model, ["default", "twin"]), "only one can be active"),
    ):
        with pytest.raises(ConfigError, match=message):
            call()
    assert optlinear.report(model).adapters == ("default", "twin")


def test_loading_over_an_adapter_keeps_the_optimizers_parameters(llama, tmp_path):
    source = perturb(load(llama, LoRAConfig(4, 20)))
    source.save_pretrained(tmp_path)
    model = load(llama)
    held = list(model.parameters())
    optlinear.load_adapter(model, tmp_path)
    assert all(a is b for a, b in zip(held, model.parameters(), strict=True))
    assert torch.equal(logits(model), logits(source))


LAST = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"use_dora": True}, None, "lora_magnitude_vector is missing"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"a_future_feature": 3}, None, "a_future_feature"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"lora_alpha": None}, None, "lora_alpha"),
        ({"r": 5}, None, "has shape"),
        ({"r": 10**12}, None, "lora_r"),
        ({"target_modules": [*PROJECTIONS, "embed_tokens"]}, None, "embed_tokens"),
        ({"trainable_token_indices": [10**12]}, None, "limit"),
        ({}, lambda t: t.update({"base_model.model.stray.weight": torch.ones(1)}), "stray"),
        ({}, lambda t: t.pop(LAST), LAST),
        ({}, lambda t: t.update({LAST: t[LAST][1:].clone()}), LAST),
        ({}, lambda t: t[LAST].fill_(torch.nan), LAST),
    ],
)
def test_a_bad_adapter_is_refused_by_name_and_changes_nothing(llama, tmp_path, fields, change, message):
    load(llama).save_pretrained(tmp_path)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    if change is not None:
        tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
        change(tensors)
        save_file(tensors, weights)
    model = perturb(load(llama))
    before = logits(model)
    with pytest.raises(CheckpointError, match=message):
        optlinear.load_adapter(model, tmp_path)
    assert torch.equal(logits(model), before)


def test_saving_never_replaces_a_models_own_files(llama, tmp_path):
    plain(llama).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="another folder"):
        load(llama).save_pretrained(tmp_path, state_dict=None)
    assert torch.equal(logits(plain(tmp_path)), logits(plain(llama)))


def test_the_reference_model_is_the_base_and_shares_its_tensors(llama):
    model = perturb(load(llama, LoRAConfig(4, modules_to_save=["lm_head"]), NF4))
    trained, reference = logits(model), optlinear.reference_model(model)
    close(logits(reference), logits(decoded_twin(model, llama)), 1e-4)
    assert {id(p) for p in reference.parameters()} < {id(p) for p in model.parameters()}
    assert reference.model.layers[0].mlp.up_proj.base is model.model.layers[0].mlp.up_proj.base
    assert torch.equal(logits(model), trained)


@pytest.mark.parametrize("base", ["llama", "gpt2"], indirect=True)
@pytest.mark.parametrize("dora", [False, True])
def test_stock_peft_works_on_top_of_a_quantized_base(base, dora, tmp_path):
    quantized = load(base, None, NF4)
    twin = decoded_twin(quantized, base)
    model = perturb(peft.get_peft_model(quantized, peft.LoraConfig(r=2, use_dora=dora)))
    assert all(gradient.any() for gradient in gradients(model).values())
    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(load(base, None, NF4), tmp_path)
    close(logits(reloaded), logits(model))
    if not (dora and "gpt2" in base.name):
        close(logits(peft.PeftModel.from_pretrained(twin, tmp_path)), logits(model), 1e-4)
    with pytest.raises(StateError, match="merge_and_dequantize_lora"):
        reloaded.merge_and_unload()
    merged = optlinear.merge_and_dequantize_lora(model)
    merged.save_pretrained(tmp_path / "merged")
    close(logits(plain(tmp_path / "merged")), logits(model), 1e-4)
