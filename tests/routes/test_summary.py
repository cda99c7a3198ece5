"""What `report` says of the routes, against what the model is seen to do."""

import peft
import pytest
import torch

import optlinear
from optlinear import ActivationConfig, LoRAConfig, PVeRAConfig, kernels
from tests.routes.fused_models import trained
from tests.support import NF4, enable_checkpointing, load, plain, tokens

needs_fusing = pytest.mark.skipif(
    kernels.fusing_backend(torch.ones(1)) is None, reason="needs an x86 CPU without hardware bf16"
)


def uses(model, route):
    return [use for use in optlinear.report(model).routes if use.route == route]


def step(model, length=12):
    ids = tokens(2, length)
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def with_stock_peft(path):
    return peft.get_peft_model(trained(path, None), peft.LoraConfig(r=4))


SLOW = {
    "dropout": (lambda path: trained(path, LoRAConfig(4, lora_dropout=0.05)), "lora_dropout=0"),
    "DoRA": (lambda path: trained(path, LoRAConfig(4, use_dora=True)), "DoRA adapter"),
    "PVeRA": (lambda path: trained(path, PVeRAConfig(r=4, pvera_dropout=0.1)), "PVeRA adapter"),
    "fp32": (lambda path: load(path, quant=NF4, dtype=torch.float32), "dtype=torch.bfloat16"),
    "unquantized": (lambda path: trained(path, quant=None), "quant_config"),
    "offload": (lambda path: trained(path, LoRAConfig(4, offload=True, offload_ratio=1.0)), "offloaded"),
    "stock PEFT": (with_stock_peft, "peft_config="),
}


@needs_fusing
@pytest.mark.parametrize("name", SLOW)
def test_a_slow_block_says_why_before_and_after_a_step(name, family_folder, fused_steps):
    make, words = SLOW[name]
    model = make(family_folder("llama"))
    for _ in range(2):
        (use,) = uses(model, "fused block")
        assert not use.is_taken and len(use.modules) == 2
        assert words in f"{use.reason} {use.advice}" and use.reason in repr(optlinear.report(model))
        step(model)
    assert not fused_steps


@needs_fusing
def test_one_hooked_block_is_named_until_the_hook_goes(family_folder, fused_steps):
    model = trained(family_folder("llama"))
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        step(model)
        found = [(use.modules, use.reason) for use in uses(model, "fused block")]
    assert found == [(("model.layers.0",), ""), (("model.layers.1",), "its LlamaMLP has a hook")]
    assert len(fused_steps) == 1
    assert [use.is_taken for use in uses(model, "fused block")] == [True]


@needs_fusing
def test_a_long_checkpointed_batch_is_tiled_and_the_advice_makes_it_fused(family_folder, fused_steps):
    model = trained(family_folder("llama"))
    assert uses(model, "tiles") == []
    enable_checkpointing(model, False)
    step(model, 300)
    assert all(use.is_taken for use in uses(model, "tiles")) and not fused_steps
    (use,) = uses(model, "fused block")
    assert "more than 512 tokens" in use.reason and "ActivationConfig(tile_tokens=None)" in use.advice
    advised = trained(family_folder("llama"), init={"activations": ActivationConfig(tile_tokens=None)})
    step(advised, 300)
    assert uses(advised, "fused block")[0].is_taken and fused_steps


@needs_fusing
def test_a_checkpoint_of_the_users_own_is_recomputed_by_the_route_that_it_took(family_folder, fused_steps):
    model = trained(family_folder("llama")).train()
    block, x = model.model.layers[0], torch.randn(2, 5, 160).bfloat16().requires_grad_()

    def run():
        angles = model.model.rotary_emb(x, torch.arange(5)[None])
        return torch.utils.checkpoint.checkpoint(block, x, position_embeddings=angles, use_reentrant=False)

    fused = run()
    with block.mlp.register_forward_hook(lambda *_: None):
        watched = run()
    (fused + watched).sum().backward()
    assert len(fused_steps) == 2


def test_the_logits_are_lazy_only_for_a_frozen_head_and_the_models_own_loss(llama):
    model, ids = load(llama, quant=NF4).train(), tokens(2, 5)
    assert type(model(ids, labels=ids).logits) is not torch.Tensor
    assert uses(model, "lazy logits")[0].is_taken
    assert type(model(ids).logits) is torch.Tensor
    assert "labels=" in uses(model, "lazy logits")[0].advice
    copied = load(llama, LoRAConfig(4, modules_to_save=["lm_head"]), NF4).train()
    assert type(copied(ids, labels=ids).logits) is torch.Tensor
    assert "trained" in uses(copied, "lazy logits")[0].reason


def test_another_family_a_compiled_model_and_a_plain_one(gpt2, llama):
    assert "Llama, Mistral" in uses(load(gpt2, quant=NF4), "fused decoding")[0].reason
    routes = optlinear.report(torch.compile(load(llama, quant=NF4))).routes
    assert routes and all("torch.compile" in use.reason for use in routes)
    model = plain(llama)
    before = set(vars(model))
    assert optlinear.report(model).routes == () and set(vars(model)) == before
