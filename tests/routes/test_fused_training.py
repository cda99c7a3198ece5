"""Training a frozen model, whose norms, MLPs and attention modules run as fused parts."""

import copy
from collections import Counter

import peft
import pytest
import torch
import transformers

import optlinear
from optlinear import ActivationConfig, LoRAConfig, PVeRAConfig, QuantizationConfig
from optlinear.errors import StateError
from tests.routes.fused_models import (
    FAMILIES,
    assert_alike,
    config_of,
    gradients,
    loss_of,
    refusals,
    trained,
    unfused,
    vary_norms,
)
from tests.support import LORA, NF4, decoded_twin, enable_checkpointing, load, perturb, save_random, tokens

DROPPING = LoRAConfig(4, 8, lora_dropout=0.2)
F32 = torch.float32


def stock_twin(model, path, folder):
    """Stock PEFT on the decoded weights, in fp32."""
    model.save_pretrained(folder)
    twin = decoded_twin(model, path, dtype=model.dtype).float()
    return peft.PeftModel.from_pretrained(twin, folder, is_trainable=True).train()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_trains_as_on_the_plain_route(family_folder, family, kernel_calls):
    models = [trained(family_folder(family), DROPPING, dtype=F32).train()]
    models.append(unfused(models[0]))
    curves = []
    for model in models:
        optimizer, curve = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3), []
        for step in range(6):
            loss = loss_of(model, seed=step)
            gradients(model, loss)
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
        if model is models[0]:
            fused_calls = kernel_calls.copy()
    assert curves[0] == pytest.approx(curves[1], rel=1e-4) and curves[0][-1] < 0.98 * curves[0][0]
    assert kernel_calls == fused_calls and min(fused_calls[name] for name in ("norm", "rotate", "stack")) >= 6
    # A gated delta net is no MLP, and its norm takes a second input.
    others = {("fused gate", "Qwen3_5GatedDeltaNet"), ("fused norm", "Qwen3_5RMSNormGated")}
    assert refusals(models[0]).keys() == (others if family == "qwen3_5_text" else set())


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "olmo2", "glm4"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.006), (F32, 1e-5)]
)
def test_loss_and_gradients_match_stock_peft_in_fp32(family_folder, family, dtype, tolerance, tmp_path):
    model = trained(family_folder(family), dtype=dtype).train()
    stock = stock_twin(model, family_folder(family), tmp_path)
    assert loss_of(model).item() == pytest.approx(loss_of(stock).item(), rel=tolerance / 10)
    assert_alike(gradients(model), gradients(stock), tolerance)
    assert not refusals(model)


def two_adapters(path, **options):
    model = trained(path, DROPPING, **options)
    optlinear.add_adapter(model, LoRAConfig(2, target_mods=["k_proj", "down_proj"]), "second")
    optlinear.set_adapter(model, ["default", "second"])
    return perturb(model, std=0.03)


def stock_peft_on_top(path, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.0)
    return perturb(peft.get_peft_model(trained(path, None, **options), config), std=0.03)


def with_adapter(adapter, quant=NF4):
    return lambda path, **options: trained(path, adapter, quant, **options)


SOME_DORA = LoRAConfig(4, use_dora=True, lora_dropout=0.1, target_mods=["k_proj", "gate_proj"])
# How the model is made, and how many of a block's seven layers are fused.
SETTINGS = {
    "dropout": (with_adapter(DROPPING), 7),
    "two adapters": (two_adapters, 7),
    "PiSSA": (with_adapter(LoRAConfig(4, lora_dropout=0.2, init="pissa")), 7),
    "stock PEFT": (stock_peft_on_top, 7),
    "unquantized": (with_adapter(DROPPING, None), 7),
    "offload": (with_adapter(LoRAConfig(4, lora_dropout=0.1, offload=True, offload_ratio=0.5)), 7),
    "nf3 on one layer": (
        with_adapter(LoRAConfig(4, target_mods=["v_proj"]), QuantizationConfig(format="nf3")),
        7,
    ),
    "DoRA": (with_adapter(LoRAConfig(4, use_dora=True, lora_dropout=0.1)), 0),
    "DoRA on some": (with_adapter(SOME_DORA), 5),
    "PVeRA": (with_adapter(PVeRAConfig(r=16, pvera_dropout=0.1, kl_weight=0.5)), 0),
    "trained biases": (with_adapter(LoRAConfig(4, bias="lora_only", target_mods=["q_proj", "down_proj"])), 5),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (F32, 1e-5)])
def test_each_setting_is_fused_and_matches_the_plain_route(
    family_folder, name, dtype, tolerance, kernel_calls
):
    make, layers = SETTINGS[name]
    model = make(family_folder("llama"), dtype=dtype).train()
    loss = loss_of(model)
    assert kernel_calls == +Counter(norm=5, rotate=2, gate=2, stack=2 * layers)
    assert_alike(gradients(model, loss), gradients(unfused(model)), tolerance)


def test_stock_pefts_dropout_is_ours_with_the_same_seeds(family_folder, tmp_path):
    model = trained(family_folder("llama"), DROPPING, dtype=F32).train()
    model.save_pretrained(tmp_path)
    base = trained(family_folder("llama"), None, dtype=F32)
    stock = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).train()
    assert_alike(gradients(stock), gradients(unfused(model)), 1e-5)


def test_packed_sequences_give_the_loss_of_each_on_its_own(family_folder, kernel_calls):
    model, ids = trained(family_folder("qwen3"), dtype=F32).train(), tokens(2, 6)
    packed = model(ids.view(1, -1), position_ids=torch.arange(6).repeat(2)[None], use_cache=False).logits
    assert kernel_calls["rotate"] == 2
    torch.testing.assert_close(packed.view(2, 6, -1), unfused(model)(ids).logits)


def test_a_vision_models_text_blocks_and_its_tower_are_fused(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    text = config_of("gemma3_text").to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=5
    )
    auto = transformers.AutoModelForImageTextToText
    path = save_random(config, tmp_path, auto)
    adapter = LoRAConfig(4, target_mods=r".*layers.*(_proj|fc\d)")
    model = vary_norms(perturb(load(path, adapter, NF4, auto=auto, dtype=F32))).train()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight.data)
    ids, pixels = tokens(1, 9).clamp(min=6), torch.randn(1, 3, 16, 16)
    ids[0, 1:5] = 5
    found = [
        gradients(own, own(ids, pixel_values=pixels, labels=ids).loss) for own in (model, unfused(model))
    ]
    assert_alike(*found, 1e-4)
    taken = {use.kind for use in optlinear.report(model).routes if use.is_taken}
    assert taken >= {"Gemma3MLP", "Gemma3Attention", "Gemma3RMSNorm", "SiglipMLP", "SiglipAttention"}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_checkpointing_and_autocast_change_no_bit(family_folder, family, reentrant, stops_early):
    model = trained(family_folder(family), DROPPING).train()
    expected = gradients(model)
    enable_checkpointing(model, reentrant)
    with torch.autocast("cpu", torch.bfloat16), torch.utils.checkpoint.set_checkpoint_early_stop(stops_early):
        loss = loss_of(model)
    assert all(map(torch.equal, gradients(model, loss), expected))


def test_an_fp32_model_under_autocast_matches_the_plain_route(family_folder, kernel_calls):
    model, found = trained(family_folder("llama"), dtype=F32).train(), []
    for own in (model, unfused(model)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(own)
        found.append(gradients(own, loss))
    assert_alike(*found)
    assert kernel_calls["rotate"] == 4


def test_tiles_are_fused_and_get_the_masks_of_the_whole_batch(family_folder, kernel_calls):
    init = {"activations": ActivationConfig(tile_tokens=30)}
    model = trained(family_folder("llama"), DROPPING, dtype=F32, init=init).train()
    loss = loss_of(model, 40)
    assert (kernel_calls["gate"], kernel_calls["norm"]) == (2 * 3, 5)
    whole = unfused(trained(family_folder("llama"), DROPPING, dtype=F32).train())
    assert_alike(gradients(model, loss), gradients(whole, loss_of(whole, 40)), 1e-5)


@pytest.mark.parametrize("length", [12, 40], ids=["whole", "tiled"])
def test_eval_before_backward_changes_no_bit(family_folder, length):
    init = {"activations": ActivationConfig(tile_tokens=30)}
    model = trained(family_folder("llama"), DROPPING, init=init).train()
    expected, loss = gradients(model, loss_of(model, length)), loss_of(model, length)
    assert all(map(torch.equal, gradients(model.eval(), loss), expected))


def saved_bytes(loss):
    """What the graph keeps beside the parameters."""
    nodes, seen, storages = [loss.grad_fn], set(), {}
    for node in nodes:
        saved = [
            *getattr(node, "saved_tensors", ()),
            *(getattr(node, n) for n in dir(node) if "_saved_" in n),
        ]
        own = (t for t in saved if isinstance(t, torch.Tensor) and not isinstance(t, torch.nn.Parameter))
        storages |= {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in own}
        following = {n for n, _ in node.next_functions if n is not None} - seen
        seen |= following
        nodes += following
    return sum(storages.values())


def test_a_block_keeps_no_mask_no_norms_output_and_no_activation(family_folder):
    def kept(blocks, length):
        model = trained(
            family_folder("mistral", num_hidden_layers=blocks, sliding_window=None), DROPPING, dtype=F32
        )
        return saved_bytes(model.train().model(tokens(1, length), use_cache=False).last_hidden_state.sum())

    floats = (kept(2, 20) - kept(2, 10) - kept(1, 20) + kept(1, 10)) / 10 / 4
    # The norms' two inputs, attention's four tensors and its sums, the gates and ups, and seven of rank 4.
    assert floats <= 2 * 160 + 4 * 96 + 4 + 2 * 200 + 7 * 4


@pytest.mark.parametrize("what", ["input_layernorm.weight", "self_attn.k_norm.weight", "mlp.up_proj.bias"])
def test_a_norm_or_bias_that_the_user_unfreezes_gets_its_gradient(family_folder, what):
    model = trained(family_folder("llama" if "bias" in what else "qwen3"), dtype=F32).train()
    model.model.layers[1].get_parameter(what).requires_grad_()
    assert_alike(gradients(model), gradients(unfused(model)), 1e-5)
    assert ["trained" in reason for reason in refusals(model).values()] == [True]


def test_a_frozen_a_gets_no_gradient_and_the_bs_get_theirs(family_folder):
    model = trained(family_folder("llama"), dtype=F32).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    assert_alike(gradients(model), gradients(unfused(model)), 1e-5)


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
    model.model.layers[0].mlp.float()
    with pytest.raises(StateError, match="between its forward and its backward"):
        loss.backward()


def test_eval_mode_keeps_the_models_own_code(family_folder, kernel_calls):
    gradients(trained(family_folder("llama"), LORA))
    assert not kernel_calls


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_pvera_in_bf16_matches_itself_in_fp32(family_folder, dropout):
    model = trained(family_folder("llama"), PVeRAConfig(r=16, pvera_dropout=dropout, kl_weight=0.5)).train()
    assert_alike(gradients(model), gradients(copy.deepcopy(model).float()))


def test_pvera_sees_an_input_that_was_changed_between_two_layers(family_folder):
    attention = trained(family_folder("llama"), PVeRAConfig(r=16)).model.layers[0].self_attn
    x = torch.randn(2, 12, 160).bfloat16()
    expected = attention.k_proj(-x)
    # Its graph keeps the hidden values, which the next layer may share.
    earlier = attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.neg_()), expected) and earlier.requires_grad
