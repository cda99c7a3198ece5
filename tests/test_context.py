import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils

import optlinear
from optlinear import Init, LoRAConfig, OptimizedLinear, StateError, init_lora, report
from tests.support import (
    LORA,
    NF4,
    close,
    gpt2_config,
    gradients,
    layers,
    llama_config,
    load,
    logits,
    mixtral_config,
    perturb,
    plain,
    run_python,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 10)
        self.fc1, self.fc2 = nn.Linear(10, 20), nn.Linear(20, 10, bias=False)
        self.router, self.out = nn.Linear(10, 3), nn.Linear(10, 12, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.fc2(self.fc1(self.embed(ids)).relu()))


def patchable():
    owners = (nn, nn.Linear, PreTrainedModel, AutoModelForCausalLM, modeling_utils)
    return [
        {name: value for name, value in vars(owner).items() if name[:2] != "__" or name == "__init__"}
        for owner in owners
    ]


def test_leaving_by_any_path_restores_everything(llama):
    load(llama)
    before, block = patchable(), Init(LORA)
    with pytest.raises(KeyError), block, block, Init(quant_config=NF4):
        assert patchable() != before
        raise KeyError
    assert patchable() == before
    assert type(nn.Linear(2, 2)) is nn.Linear
    assert not layers(plain(llama))


def test_the_innermost_block_decides_and_a_block_can_be_reused(llama):
    outer = Init(LORA)
    with outer:
        with Init(quant_config=NF4):
            inner = report(plain(llama))
        after = report(plain(llama))
    with outer:
        again = report(plain(llama))
    assert (len(inner.quantized), len(inner.adapted)) == (14, 0)
    assert (len(after.quantized), len(after.adapted)) == (0, 14) == (len(again.quantized), len(again.adapted))


def test_other_threads_are_left_alone(llama):
    made = []
    with Init(LORA):
        thread = threading.Thread(target=lambda: made.extend([nn.Linear(2, 2), plain(llama)]))
        thread.start()
        thread.join()
    assert len(made) == 2
    assert not any(layers(module) for module in made)


def test_importing_patches_nothing_and_loads_no_extra():
    code = (
        "import sys, torch; before = torch.nn.Linear.__init__; import optlinear;"
        "print(before is torch.nn.Linear.__init__,"
        "{'deepspeed', 'bitsandbytes', 'transformers'} & set(sys.modules))"
    )
    assert run_python("-c", code).strip() == "True set()"


def test_a_moved_seam_in_transformers_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", lambda renamed: None)
    with pytest.raises(optlinear.UnsupportedError, match="get_hf_quantizer"), Init(LORA):
        pass
    assert type(nn.Linear(2, 2)) is nn.Linear


def test_a_hand_built_model_waits_then_equals_plain_torch():
    torch.manual_seed(0)
    expected = Net()
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="init_lora"), Init(LORA, device="cpu"):
        net = Net()
    ids = torch.arange(12)
    with pytest.raises(StateError, match="init_lora"):
        net(ids)
    for model in (net, expected):
        nn.init.constant_(model.fc1.weight[:3], 0.5)
    init_lora(net)
    assert torch.equal(net(ids), expected(ids))
    assert list(layers(net)) == ["fc1", "fc2"]
    assert type(net.router) is nn.Linear
    assert net.out.weight is net.embed.weight
    assert {name.rpartition(".")[2] for name, p in net.named_parameters() if p.requires_grad} == {
        "lora_A",
        "lora_B",
    }
    trained = perturb(net)(ids)
    init_lora(net)
    assert torch.equal(net(ids), trained)


@pytest.mark.parametrize("when", ["before", "after"])
def test_dense_weights_load_at_any_time(when):
    source = Net()
    with Init(LORA, device="cpu"):
        net = Net()
        if when == "before":
            net.load_state_dict(source.state_dict())
        init_lora(net)
    if when == "after":
        net.load_state_dict(source.state_dict())
    assert torch.equal(net(torch.arange(12)), source(torch.arange(12)))


def test_a_failed_init_lora_leaves_the_model_waiting():
    with Init(LORA, NF4, device="cpu"):
        net = Net()
        net.fc2.weight.data[0, 0] = torch.nan
        with pytest.raises(optlinear.NonFiniteError, match=r"fc2\.weight"):
            init_lora(net)
        net.fc2.weight.data[0, 0] = 0
        init_lora(net)
    assert report(net).quantized == ["fc1", "fc2"]


def test_a_transformers_class_built_by_hand_works(gpt2):
    with Init(LORA, device="cpu"):
        model = init_lora(transformers.GPT2LMHeadModel(gpt2_config()))
    model.load_state_dict(plain(gpt2).state_dict())
    assert len(layers(model)) == 8
    close(logits(model), logits(plain(gpt2)))


def test_nested_blocks_give_each_hand_built_layer_its_own_settings():
    with Init(LORA, device="cpu"):
        first = nn.Linear(4, 4)
        with pytest.warns(UserWarning), Init(LoRAConfig(lora_r=2), NF4, device="cpu"):
            second = nn.Linear(4, 4)
        model = init_lora(nn.Sequential(first, second))
    assert [(m.base.format.name, m.adapters["default"].r) for m in model] == [("dense", 4), ("nf4", 2)]


@pytest.mark.parametrize("make", [llama_config, gpt2_config, mixtral_config])
def test_from_config_follows_the_models_own_initialisation(make):
    config = make()
    before = copy.deepcopy(config.to_dict())

    def build(seed):
        torch.manual_seed(seed)
        with Init(LORA, device="cpu"):
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    model = build(0)
    assert config.to_dict() == before
    assert torch.equal(logits(model), logits(build(0)))
    assert not torch.equal(logits(model), logits(build(1)))
    stock = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    ours = optlinear.merge_and_dequantize_lora(model).state_dict()
    for name, expected in stock.state_dict().items():
        assert ours[name].std().item() == pytest.approx(expected.std().item(), rel=0.3, abs=1e-6), name
    assert all(gradient.any() for gradient in gradients(perturb(model)).values())


def test_with_no_config_at_all_the_model_stays_plain_and_trainable(llama):
    model = load(llama, None)
    assert not layers(model)
    assert all(p.requires_grad for p in model.parameters())
    assert torch.equal(logits(model), logits(plain(llama)))


def test_a_standalone_layer_is_ready_unless_delayed():
    x = torch.randn(3, 8, dtype=torch.bfloat16)
    ready = OptimizedLinear(8, 6, True, LORA, NF4, "cpu")
    assert isinstance(ready, nn.Linear)
    close(ready(x), nn.functional.linear(x, ready.full_weight(), ready.bias), 1e-2)
    delayed = OptimizedLinear(8, 6, lora_config=LoRAConfig(delay_lora_init=True), device="cpu")
    nn.init.ones_(delayed.weight)
    with pytest.raises(StateError, match="init_lora"):
        delayed(x)
    init_lora(delayed)
    close(delayed(x), x.float().sum(1, keepdim=True).expand(3, 6).bfloat16(), 1e-2)
    ordinary = OptimizedLinear(8, 6, device="cpu")
    ordinary(x).sum().backward()
    assert ordinary.weight.grad.any()
