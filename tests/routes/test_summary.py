"""What `report` says of the routes, against what the model is seen to do."""

import peft
import pytest
import torch

import optlinear
from optlinear import LoRAConfig, PVeRAConfig
from tests.routes.fused_models import refusals, trained
from tests.support import NF4, enable_checkpointing, load, plain, tokens


def uses(model, route):
    return [use for use in optlinear.report(model).routes if use.route == route]


def step(model, length=12):
    ids = tokens(2, length)
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def with_stock_dora(path):
    return peft.get_peft_model(
        trained(path, None), peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True)
    )


SLOW = {
    "DoRA": (lambda path: trained(path, LoRAConfig(4, use_dora=True)), "DoRA adapter"),
    "PVeRA": (lambda path: trained(path, PVeRAConfig(r=4, pvera_dropout=0.1)), "PVeRA adapter"),
    "biases": (lambda path: trained(path, LoRAConfig(4, bias="all")), "bias is trained"),
    "stock PEFT's DoRA": (with_stock_dora, "Give the config to Init"),
}


@pytest.mark.parametrize("name", SLOW)
def test_a_layer_on_its_own_says_why_before_and_after_a_step(name, family_folder, kernel_calls):
    make, words = SLOW[name]
    model = make(family_folder("llama"))
    for _ in range(2):
        (use,) = uses(model, "fused layer")
        assert not use.is_taken and len(use.modules) == 14
        assert words in f"{use.reason} {use.advice}" and use.reason in repr(optlinear.report(model))
        step(model)
    assert kernel_calls["gate"] and not kernel_calls["stack"]


def test_one_hooked_layer_is_named_until_the_hook_goes(family_folder):
    model = trained(family_folder("llama"))
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None):
        step(model)
        found = [(use.modules, use.reason) for use in uses(model, "fused layer") if not use.is_taken]
    assert found == [(("model.layers.1.mlp.up_proj",), "its OptimizedLinear has a hook")]
    assert [use.is_taken for use in uses(model, "fused layer")] == [True]


def test_a_long_checkpointed_batch_is_both_tiled_and_fused(family_folder):
    model = trained(family_folder("llama"))
    assert uses(model, "tiles") == []
    enable_checkpointing(model, False)
    step(model, 300)
    assert {use.kind: use.is_taken for use in uses(model, "tiles")} == {
        "LlamaMLP": True,
        "LlamaRMSNorm": False,
    }
    assert not refusals(model)


def test_the_logits_are_lazy_only_for_a_frozen_head_and_the_models_own_loss(llama):
    model, ids = load(llama, quant=NF4).train(), tokens(2, 5)
    assert type(model(ids, labels=ids).logits) is not torch.Tensor
    assert uses(model, "lazy logits")[0].is_taken
    assert type(model(ids).logits) is torch.Tensor
    assert "labels=" in uses(model, "lazy logits")[0].advice
    copied = load(llama, LoRAConfig(4, modules_to_save=["lm_head"]), NF4).train()
    assert type(copied(ids, labels=ids).logits) is torch.Tensor
    assert "trained" in uses(copied, "lazy logits")[0].reason


def test_a_compiled_model_and_a_plain_one(llama):
    routes = optlinear.report(torch.compile(load(llama, quant=NF4))).routes
    assert routes and all("torch.compile" in use.reason for use in routes)
    model = plain(llama)
    before = set(vars(model))
    assert optlinear.report(model).routes == () and set(vars(model)) == before
