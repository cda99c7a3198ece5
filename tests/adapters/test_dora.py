"""The answer is always stock PEFT's DoRA, on a dense model that holds the decoded weights."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import ConfigError, LoRAConfig, OptimizedLinear, QuantizationConfig, StateError
from tests.support import (
    LORA,
    NF4,
    PROJECTIONS,
    close,
    decoded_twin,
    enable_checkpointing,
    gradients,
    layers,
    load,
    logits,
    perturb,
    plain,
    tokens,
    with_dropout,
)

DORA = LoRAConfig(4, 8, use_dora=True)
WEIGHTS = "adapter_model.safetensors"


def in_peft(model, base, folder):
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(decoded_twin(model, base), folder, is_trainable=True)


def seeded_gradients(model):
    torch.manual_seed(0)
    return list(gradients(model).values())


@pytest.mark.parametrize("base", ["llama", "gpt2"], indirect=True)
@pytest.mark.parametrize("quant", [None, NF4, QuantizationConfig(format="int8")])
@pytest.mark.parametrize("fields", [{}, {"use_rslora": True, "rank_pattern": {"0.*proj": 2}}])
def test_logits_and_gradients_equal_pefts(base, quant, fields, tmp_path):
    model = perturb(load(base, LoRAConfig(4, 8, use_dora=True, **fields), quant))
    stock = in_peft(model, base, tmp_path)
    assert not torch.allclose(logits(model), logits(decoded_twin(model, base)), atol=1e-2)
    close(logits(model), logits(stock), 1e-4)
    ours = seeded_gradients(model)
    assert len(ours) == 3 * len(layers(model))
    close(ours, seeded_gradients(stock), 1e-4)


@pytest.mark.parametrize("quant", [None, NF4])
def test_it_starts_as_the_base_with_pefts_magnitudes_and_files(llama, quant, tmp_path):
    model = load(llama, peft.LoraConfig(r=4, use_dora=True, target_modules=PROJECTIONS), quant)
    twin = decoded_twin(model, llama)
    close(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "ours")
    peft.get_peft_model(
        twin, peft.LoraConfig(r=4, use_dora=True, target_modules=PROJECTIONS)
    ).save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / side / WEIGHTS) for side in ("ours", "theirs"))
    assert {key: t.shape for key, t in ours.items()} == {key: t.shape for key, t in theirs.items()}
    for key in (key for key in ours if "magnitude" in key):
        close(ours[key], theirs[key])


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_pefts_file_loads_here_under_either_name_for_the_magnitudes(llama, suffix, tmp_path):
    stock = perturb(peft.get_peft_model(plain(llama), peft.LoraConfig(use_dora=True)))
    stock.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file(
        {key + suffix * ("magnitude" in key): t.clone() for key, t in tensors.items()}, tmp_path / WEIGHTS
    )
    model = load(llama)
    optlinear.load_adapter(model, tmp_path)
    close(logits(model), logits(stock), 1e-4)


@pytest.mark.parametrize("second", [False, True])
def test_dropout_follows_pefts_rule(llama, second, tmp_path):
    config = LoRAConfig(4, 8, lora_dropout=0.25, use_dora=True, target_mods=["q_proj"])
    model = perturb(load(llama, config, NF4))
    stock, names = in_peft(model, llama, tmp_path), ["default"]
    if second:
        optlinear.add_adapter(model, LORA, "first")
        optlinear.set_adapter(model, names := ["first", "default"])
        optlinear.save_adapter(perturb(model), tmp_path / "first", "first")
        optlinear.load_adapter(model, tmp_path)
        stock.load_adapter(tmp_path / "first", "first", is_trainable=True)
        stock.base_model.set_adapter(names)
    for module in stock.modules():
        if isinstance(module, torch.nn.Dropout):
            module.forward = lambda x: with_dropout(x, 0.25)
    close(*(sorted(seeded_gradients(m), key=torch.norm) for m in (model, stock)), 1e-4)


@pytest.mark.parametrize("order", [["default", "lora"], ["lora", "default"], ["default", "dora"]])
def test_stacked_adapters_apply_and_merge_in_pefts_order(llama, order, tmp_path):
    model = load(llama, DORA)
    optlinear.add_adapter(model, LORA, "lora")
    optlinear.add_adapter(model, DORA, "dora")
    optlinear.set_adapter(model, order)
    stock = in_peft(perturb(model), llama, tmp_path)
    for name in ("lora", "dora"):
        stock.load_adapter(tmp_path / name, name)
    stock.base_model.set_adapter(order)
    expected = logits(stock)
    close(logits(model), expected, 1e-4)
    close(logits(optlinear.merge_and_dequantize_lora(model)), expected, 1e-4)
    with pytest.raises(StateError, match="in one call"):
        optlinear.merge_adapters(model, order[0])
    optlinear.merge_adapters(model, order[::-1])
    close(logits(model), expected, 1e-4)
    with pytest.raises(StateError, match="unmerge_adapters"):
        optlinear.add_adapter(model, DORA, "late")
    optlinear.unmerge_adapters(model)
    for name, layer in layers(model).items():
        assert torch.equal(layer.full_weight(), plain(llama).get_submodule(name).weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_offload_change_no_gradient(llama, reentrant):
    models = []
    for fields in ({}, {"offload": True, "offload_ratio": 0.5}):
        torch.manual_seed(0)
        models.append(perturb(load(llama, LoRAConfig(4, lora_dropout=0.1, use_dora=True, **fields), NF4)))
    enable_checkpointing(models[1], reentrant)
    close(seeded_gradients(models[1]), seeded_gradients(models[0]), 0)


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_as_bf16_allows(autocast, either_route):
    torch.manual_seed(0)
    exact = perturb(OptimizedLinear(64, 48, True, DORA, NF4, "cpu", torch.float32))
    layer, x = copy.deepcopy(exact), torch.randn(20, 64)
    if not autocast:
        layer.base.dtype, layer.bias.data = torch.bfloat16, layer.bias.data.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        y = layer(x if autocast else x.bfloat16())
    assert y.dtype == torch.bfloat16
    for result in (y, exact(x)):
        result.float().square().sum().backward()
    assert (y - exact(x)).norm() < 0.02 * y.float().norm()
    for narrow, wide in zip(layer.adapters.parameters(), exact.adapters.parameters(), strict=True):
        assert narrow.grad.dtype == torch.float32
        assert (narrow.grad - wide.grad).norm() < 0.03 * wide.grad.norm()


def test_a_new_base_weight_is_measured_again_and_a_row_of_zeros_stays_finite():
    layer, x = perturb(OptimizedLinear(8, 6, False, DORA, None, "cpu", torch.float32)), torch.randn(3, 8)
    layer(x)
    weight, dora = torch.randn(6, 8), layer.adapters["default"]
    weight[0] = dora.lora_B.data[0] = 0
    layer.load_state_dict({"weight": weight})
    direction = weight + 2 * dora.lora_B @ dora.lora_A
    expected = x @ (torch.nn.functional.normalize(direction) * dora.lora_magnitude_vector[:, None]).T
    close(y := layer(x), expected)
    y.sum().backward()
    assert all(p.grad.isfinite().all() for p in dora.parameters())


def test_it_compiles_whole(llama):
    torch._dynamo.reset()
    model = perturb(load(llama, DORA, NF4, num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ours = compiled.eval()(input_ids=tokens(), use_cache=False).logits
    close(ours, logits(model), 1e-4)


def test_what_pefts_format_cannot_hold_is_refused(mixtral):
    with pytest.raises(ConfigError, match="use_dora"):
        load(mixtral, LoRAConfig(2, use_dora=True, target_mods=["experts"]))
    with pytest.raises(ConfigError, match="loftq"):
        LoRAConfig(use_dora=True, init="loftq")
