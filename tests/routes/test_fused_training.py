"""Training a quantized bf16 model, whose known blocks take a fused route on the CPU."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import optlinear
from optlinear import ActivationConfig, LoRAConfig, PVeRAConfig, QuantizationConfig, kernels
from optlinear.errors import StateError
from tests.routes.fused_models import trained
from tests.support import decoded_twin, enable_checkpointing, tokens

pytestmark = pytest.mark.skipif(
    kernels.fusing_backend(torch.ones(1)) is None, reason="needs an x86 CPU without hardware bf16"
)


def loss_of(model, length=12, **options):
    """With the first row padded on the right."""
    ids = tokens(2, length)
    ids[0, -2:] = 0
    labels = ids.masked_fill(ids == 0, -100)
    return model(ids, attention_mask=ids.ne(0).long(), labels=labels, use_cache=False, **options).loss


def gradients(model, loss=None):
    model.zero_grad()
    (loss_of(model) if loss is None else loss).backward()
    return [p.grad for p in model.parameters() if p.requires_grad]


def unfused(model):
    for block in (twin := copy.deepcopy(model)).model.layers:
        del block.forward
    return twin


def assert_alike(actual, expected, tolerance=0.04):
    assert actual
    for own, its in zip(actual, expected, strict=True):
        assert (own.float() - its).norm() <= tolerance * its.norm()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_loss_and_gradients_match_stock_peft_in_fp32(family_folder, family, fused_steps, tmp_path):
    peft = pytest.importorskip("peft")
    model = trained(family_folder(family)).train()
    model.save_pretrained(tmp_path)
    twin = decoded_twin(model, family_folder(family), dtype=torch.bfloat16).float()
    stock = peft.PeftModel.from_pretrained(twin, tmp_path, is_trainable=True).train()
    assert loss_of(model).item() == pytest.approx(loss_of(stock).item(), rel=2e-3)
    assert_alike(gradients(model), gradients(stock))
    assert len(fused_steps) == 4


@pytest.mark.parametrize(
    ("name", "targets"), [("nf3", ["v_proj"]), ("nvfp4", ["up_proj", "q_proj"]), ("fp8", ["down_proj"])]
)
def test_other_formats_and_a_few_adapters_match_the_models_own_forward(
    family_folder, name, targets, fused_steps
):
    quant = QuantizationConfig(format=name)
    model = trained(
        family_folder("qwen3"), LoRAConfig(4, target_mods=targets), quant, attn_implementation="eager"
    )
    assert_alike(gradients(model.train()), gradients(unfused(model)))
    assert len(fused_steps) == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stops_early", [False, True])
def test_checkpointing_and_autocast_change_no_bit(family_folder, reentrant, stops_early, fused_steps):
    model = trained(family_folder("qwen3")).train()
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    with torch.autocast("cpu", torch.bfloat16), torch.utils.checkpoint.set_checkpoint_early_stop(stops_early):
        loss = loss_of(model)
    assert all(map(torch.equal, gradients(model, loss), expected))
    assert len(fused_steps) == 6


def test_each_pass_is_recomputed_by_the_route_that_it_took(family_folder, fused_steps):
    init = {"activations": ActivationConfig(tile_tokens=30)}
    model = trained(family_folder("llama"), init=init).train()

    def three_passes(model):
        plain, tiled = loss_of(model), loss_of(model, 40)
        with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
            watched = loss_of(model, 9)
        return plain + tiled + watched

    twin = unfused(model)
    assert_alike(gradients(model, three_passes(model)), gradients(twin, three_passes(twin)))
    assert sorted(shape[1] for shape in fused_steps) == [9, 9, 12, 12, 12, 12]


@pytest.mark.parametrize("length", [12, 40], ids=["fused", "tiled"])
def test_eval_before_backward_changes_no_bit(family_folder, length):
    model = trained(family_folder("llama"), init={"activations": ActivationConfig(tile_tokens=30)}).train()
    expected, loss = gradients(model, loss_of(model, length)), loss_of(model, length)
    assert all(map(torch.equal, gradients(model.eval(), loss), expected))


@pytest.mark.parametrize("what", ["input_layernorm.weight", "self_attn.k_norm.weight", "mlp.up_proj.bias"])
def test_a_norm_or_bias_that_the_user_unfreezes_gets_its_gradient(family_folder, what, fused_steps):
    model = trained(family_folder("llama" if "bias" in what else "qwen3")).train()
    model.model.layers[1].get_parameter(what).requires_grad_()
    assert_alike(gradients(model), gradients(unfused(model)))
    assert len(fused_steps) == 1


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_any_module_runs(family_folder, kind):
    model = trained(family_folder("qwen3")).train()
    for module in (m for m in model.model.layers[1].modules() if not isinstance(m, nn.ModuleDict)):
        if kind == "full_backward" and module is model.model.layers[1].self_attn:
            # It gets its input by name, which such a hook does not see.
            continue
        calls = []
        # Some versions of torch warn of a backward hook on a module that gets its input by name.
        with (
            getattr(module, f"register_{kind}_hook")(lambda *_, calls=calls: calls.append(1)),
            warnings.catch_warnings(action="ignore"),
        ):
            gradients(model)
        assert calls == [1], module


PATCHES = {
    "a function": (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    "another family's function": (modeling_llama, "rotate_half", modeling_cohere.rotate_half),
    "another family's kernel": (modeling_llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
    "another family's norm": (
        modeling_llama.LlamaRMSNorm,
        "forward",
        modeling_cohere.CohereLayerNorm.forward,
    ),
    "a call": (modeling_llama.LlamaMLP, "__call__", lambda mlp, x: mlp.forward(x) / 2),
    "torch's activation": (nn.functional, "silu", torch.relu),
    "torch's root": (torch, "rsqrt", lambda x: x**-0.4),
}


@pytest.mark.parametrize("name", PATCHES)
def test_code_that_is_patched_after_a_first_step_runs(family_folder, name, monkeypatch, fused_steps):
    model = trained(family_folder("llama")).train()
    gradients(model)
    assert fused_steps
    fused_steps.clear()
    monkeypatch.setattr(*PATCHES[name])
    assert all(map(torch.equal, gradients(model), gradients(unfused(model))))
    assert not fused_steps


def test_asking_for_attention_weights_slows_only_that_pass(family_folder, fused_steps):
    model = trained(family_folder("llama"), attn_implementation="eager").train()
    assert len(model(tokens(2, 5), output_attentions=True).attentions) == 2 and not fused_steps
    assert len(model(tokens(2, 5), output_hidden_states=True).hidden_states) == 3 and len(fused_steps) == 2


def test_a_new_adapter_gives_the_logits_of_the_base_bit_for_bit(family_folder):
    model = trained(family_folder("llama")).train()
    optlinear.add_adapter(model, LoRAConfig(4), "new")
    optlinear.set_adapter(model, "new")
    with torch.no_grad(), optlinear.adapters_disabled(model):
        bare = model(tokens(2, 12)).logits
    assert torch.equal(model(tokens(2, 12)).logits, bare)


def test_a_change_between_forward_and_backward_is_an_error(family_folder):
    model = trained(family_folder("llama")).train()
    loss = loss_of(model)
    with torch.no_grad():
        next(p for p in model.parameters() if p.requires_grad).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = loss_of(model)
    model.model.layers[0].input_layernorm.float()
    with pytest.raises(StateError, match="between its forward and its backward"):
        loss.backward()


def test_eval_mode_and_an_unquantized_model_keep_the_models_own_forward(family_folder, fused_steps):
    gradients(trained(family_folder("llama")))
    gradients(trained(family_folder("llama"), quant=None).train())
    assert not fused_steps


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_pvera_in_bf16_matches_itself_in_fp32(family_folder, dropout):
    model = trained(family_folder("llama"), PVeRAConfig(r=16, pvera_dropout=dropout, kl_weight=0.5)).train()
    results = []
    for own in (model, copy.deepcopy(model).float()):
        torch.manual_seed(0)
        results.append(gradients(own))
    assert_alike(*results)


def test_pvera_sees_an_input_that_was_changed_between_two_layers(family_folder):
    attention = trained(family_folder("llama"), PVeRAConfig(r=16)).model.layers[0].self_attn
    x = torch.randn(2, 12, 160).bfloat16()
    expected = attention.k_proj(-x)
    # Its graph keeps the hidden values, which the next layer may share.
    earlier = attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.neg_()), expected) and earlier.requires_grad
