"""`generate` on a quantized bf16 model, whose known blocks take a fused route on the CPU."""

import functools

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, QuantizationConfig
from optlinear.adapters.lora import LoRA
from optlinear.interop import decoder_blocks
from optlinear.routes import block_step
from tests.routes.fused_models import trained
from tests.support import (
    LORA,
    decoded_twin,
    enable_checkpointing,
    load,
    perturb,
    plain,
    tokens,
)

NEW = 5


def generate(model, batch=2, **options):
    """With the first row padded on the left. Returns the tokens, their mask and each step's logits."""
    ids = tokens(batch, 3)
    ids[0, 0] = 0
    counts = {
        "max_new_tokens": NEW,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    out = model.generate(ids, attention_mask=ids.ne(0).long(), **counts, **options)
    mask = torch.ones_like(out.sequences)
    mask[0, 0] = 0
    return out.sequences, mask, torch.stack(out.logits, 1)


@torch.no_grad()
def error(reference, ids, mask, steps):
    """How far the steps' logits are from those of one pass of `reference` over the whole text."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    whole = reference(ids, attention_mask=mask, position_ids=positions).logits[:, -NEW - 1 : -1].float()
    return (steps - whole).norm() / whole.norm()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_steps_match_stock_peft_in_fp32(family_folder, family, options, fused_steps, tmp_path):
    peft = pytest.importorskip("peft")
    model = trained(family_folder(family))
    model.save_pretrained(tmp_path)
    twin = decoded_twin(model, family_folder(family), dtype=torch.bfloat16).float()
    assert error(peft.PeftModel.from_pretrained(twin, tmp_path).eval(), *generate(model, **options)) < 0.02
    assert len(fused_steps) == 2 * NEW


@pytest.mark.parametrize("name", ["nf3", "int4", "nvfp4", "int8", "fp8"])
@pytest.mark.parametrize("batch", [2, 5])
def test_each_format_and_eager_attention_match_the_models_own_forward(
    family_folder, name, batch, fused_steps
):
    model = trained(
        family_folder("llama"), quant=QuantizationConfig(format=name), attn_implementation="eager"
    )
    assert error(model, *generate(model, batch)) < 0.02
    assert len(fused_steps) == 2 * NEW


def test_a_model_in_training_with_checkpointing_and_autocast_generates_as_in_eval(family_folder, fused_steps):
    model = trained(family_folder("llama"))
    expected = generate(model)[2]
    model.train()
    # Earlier versions of transformers drop the cache of any checkpointed block in training mode.
    if hasattr(model, "activation_checkpointing_enable"):
        enable_checkpointing(model, reentrant=False)
    with torch.autocast("cpu", torch.bfloat16):
        steps = generate(model)[2]
    assert (steps - expected).norm() < 0.02 * expected.norm()
    assert len(fused_steps) == 4 * NEW


@pytest.mark.parametrize(
    "adapter",
    [
        LoRAConfig(4, use_dora=True),
        PVeRAConfig(r=8),
        LoRAConfig(4, bias="all"),
        LoRAConfig(4, modules_to_save=["input_layernorm", "lm_head"]),
        LoRAConfig(4, offload=True, offload_ratio=0.5),
    ],
    ids=["dora", "pvera", "bias", "copies", "offload"],
)
def test_what_the_fused_route_cannot_do_is_left_to_the_model(family_folder, adapter, fused_steps):
    model = trained(family_folder("llama"), adapter)
    assert error(model, *generate(model)) < 0.02
    assert not fused_steps


def test_another_activation_two_adapters_and_dropout_are_left_to_the_model(family_folder, fused_steps):
    gelu, both = trained(family_folder("gelu")), trained(family_folder("llama"))
    optlinear.add_adapter(both, LORA, "second")
    optlinear.set_adapter(both, ["default", "second"])
    for model in (gelu, perturb(both, std=0.03)):
        assert error(model, *generate(model)) < 0.02
    generate(trained(family_folder("llama"), LoRAConfig(4, lora_dropout=0.5)).train())
    assert not fused_steps


def test_an_unquantized_model_generates_transformers_own_logits(family_folder):
    model = load(family_folder("llama"), dtype=torch.bfloat16)
    assert torch.equal(generate(model)[2], generate(plain(family_folder("llama"), dtype=torch.bfloat16))[2])


def test_a_hook_on_any_module_runs_at_each_step(family_folder):
    model = trained(family_folder("qwen3"))
    modules = [m for m in model.model.layers[0].modules() if not isinstance(m, nn.ModuleDict)]
    for module in (*modules, model.lm_head):
        for register in (module.register_forward_hook, module.register_forward_pre_hook):
            calls = []
            with register(lambda *_, calls=calls: calls.append(1)):
                generate(model)
            assert len(calls) == NEW, module


def test_a_global_hook_and_a_replaced_forward_run_at_each_step(family_folder):
    model, calls = trained(family_folder("llama")), []
    mlp = model.model.layers[0].mlp
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        generate(model)
    assert calls.count(mlp) == NEW
    mlp.forward = torch.zeros_like
    assert error(model, *generate(model)) < 0.02


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama, "rotate_half"),
        (optlinear.OptimizedLinear, "forward"),
        (LoRA, "forward"),
    ],
)
def test_code_that_is_patched_after_a_first_generate_runs(family_folder, monkeypatch, owner, name):
    model, stock = trained(family_folder("llama")), getattr(owner, name)
    generate(model)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *args: -stock(*args)))
    assert error(model, *generate(model)) < 0.02


def test_a_block_that_has_changed_is_noticed_at_first_use(family_folder, monkeypatch, fused_steps):
    monkeypatch.setattr(block_step, "_trials", {})
    monkeypatch.setattr(decoder_blocks, "is_written_in", lambda *_: True)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    model = trained(family_folder("llama"))
    with pytest.warns(UserWarning, match="LlamaDecoderLayer has changed in this transformers"):
        assert error(model, *generate(model)) < 0.02
    assert not fused_steps


def test_a_nan_in_an_adapter_reaches_the_logits_and_is_no_changed_block(family_folder, monkeypatch):
    monkeypatch.setattr(block_step, "_trials", {})
    model = trained(family_folder("llama"))
    factor = model.model.layers[0].mlp.up_proj.adapters["default"].lora_A
    factor.data.view(torch.int32)[0, 0] = -1
    for _ in range(2):
        assert generate(model)[2].isnan().all()
        generate(trained(family_folder("llama")))
    assert list(block_step._trials.values()) == [True]


def test_a_change_between_two_steps_takes_effect(family_folder):
    model, seen = trained(family_folder("llama")), []
    ids = tokens(2, 3)

    def probe(_, scores):
        with optlinear.adapters_disabled(model):
            seen.append(model(ids).logits)
        return scores

    generate(model, logits_processor=[probe])
    with torch.no_grad():
        adapted = model(ids).logits
        with optlinear.adapters_disabled(model):
            bare = model(ids).logits
    assert (seen[-1] - bare).norm() < 0.02 * bare.norm() < (adapted - bare).norm() / 3


def test_hidden_states_and_attentions_are_returned(family_folder):
    model, counts = (
        trained(family_folder("llama"), attn_implementation="eager"),
        {"max_new_tokens": 2, "min_new_tokens": 2},
    )
    wanted = {"output_hidden_states": True, "output_attentions": True}
    out = model.generate(tokens(2, 3), return_dict_in_generate=True, **wanted, **counts)
    with torch.no_grad():
        whole = model(out.sequences[:, :4], **wanted)
    for steps, expected in (
        (out.hidden_states[1], whole.hidden_states),
        (out.attentions[1], whole.attentions),
    ):
        for own, its in zip(steps, expected, strict=True):
            assert (own - its[..., -1:, :]).norm() < 0.02 * own.norm()


def test_the_model_is_left_as_it_was_even_after_an_error(family_folder):
    model = trained(family_folder("llama"))
    before = [vars(module).get("forward") for module in model.modules()]
    with pytest.raises(ZeroDivisionError):
        generate(model, logits_processor=[lambda *_: 1 / 0])
    assert [vars(module).get("forward") for module in model.modules()] == before
