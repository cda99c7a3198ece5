"""`generate` on a quantized bf16 model, whose modules run as fused parts."""

import functools
from types import FunctionType

import peft
import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, QuantizationConfig
from optlinear.adapters.lora import LoRA
from optlinear.routes.parts.tapes import Tape
from tests.routes.fused_models import FAMILIES, refusals, trained, unfused
from tests.support import (
    LORA,
    decoded_twin,
    enable_checkpointing,
    load,
    logits,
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
    out = model.generate(input_ids=ids, attention_mask=ids.ne(0).long(), **counts, **options)
    mask = torch.ones_like(out.sequences)
    mask[0, 0] = 0
    return out.sequences, mask, torch.stack(out.logits, 1)


@torch.no_grad()
def error(reference, ids, mask, steps):
    """How far the steps' logits are from those of one pass of `reference` over the whole text."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    whole = reference(ids, attention_mask=mask, position_ids=positions).logits[:, -NEW - 1 : -1].float()
    return (steps - whole).norm() / whole.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_what_one_plain_pass_gives(family_folder, family, kernel_calls):
    model = trained(family_folder(family), dtype=torch.float32)
    assert error(model, *generate(model)) < 1e-4
    assert min(kernel_calls["norm"], kernel_calls["rotate"]) >= NEW and kernel_calls["stack"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_steps_match_stock_peft_in_fp32(family_folder, family, options, kernel_calls, tmp_path):
    model = trained(family_folder(family))
    model.save_pretrained(tmp_path)
    twin = decoded_twin(model, family_folder(family), dtype=torch.bfloat16).float()
    assert error(peft.PeftModel.from_pretrained(twin, tmp_path).eval(), *generate(model, **options)) < 0.02
    assert kernel_calls["gate"] == 2 * NEW


@pytest.mark.parametrize("name", ["nf3", "int4", "nvfp4", "int8", "fp8"])
@pytest.mark.parametrize("batch", [2, 5])
def test_each_format_and_eager_attention_match_the_models_own_forward(
    family_folder, name, batch, kernel_calls
):
    model = trained(
        family_folder("llama"), quant=QuantizationConfig(format=name), attn_implementation="eager"
    )
    assert error(model, *generate(model, batch)) < 0.02
    assert kernel_calls["gate"] == 2 * NEW


def test_a_model_in_training_with_checkpointing_and_autocast_generates_as_in_eval(
    family_folder, kernel_calls
):
    model = trained(family_folder("llama"))
    expected = generate(model)[2]
    model.train()
    # Earlier versions of transformers drop the cache of any checkpointed block in training mode.
    if hasattr(model, "activation_checkpointing_enable"):
        enable_checkpointing(model, reentrant=False)
    with torch.autocast("cpu", torch.bfloat16):
        steps = generate(model)[2]
    assert (steps - expected).norm() < 0.02 * expected.norm()
    assert kernel_calls["gate"] == 4 * NEW


@pytest.mark.parametrize(
    "adapter",
    [
        LoRAConfig(4, use_dora=True),
        PVeRAConfig(r=8),
        LoRAConfig(4, bias="all"),
        LoRAConfig(4, modules_to_save=["input_layernorm", "lm_head"]),
        LoRAConfig(4, offload=True, offload_ratio=0.5),
        LoRAConfig(4, init="pissa"),
    ],
    ids=["dora", "pvera", "bias", "copies", "offload", "pissa"],
)
def test_other_adapters_and_offload_are_fused_around(family_folder, adapter, kernel_calls):
    model = trained(family_folder("llama"), adapter)
    assert error(model, *generate(model)) < 0.02
    assert kernel_calls["gate"] == kernel_calls["rotate"] == 2 * NEW


def test_two_adapters_and_stock_pefts_are_fused(family_folder):
    both = trained(family_folder("llama"))
    optlinear.add_adapter(both, LORA, "second")
    optlinear.set_adapter(both, ["default", "second"])
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    for model in (both, peft.get_peft_model(trained(family_folder("llama"), None), config).eval()):
        assert error(perturb(model, std=0.03), *generate(model)) < 0.02
        assert not refusals(model)


def test_dropout_in_training_mode_draws_the_plain_routes_masks_at_each_step(family_folder):
    model, found = trained(family_folder("llama"), LoRAConfig(4, lora_dropout=0.5), dtype=torch.float32), []
    for own in (model.train(), unfused(model)):
        torch.manual_seed(0)
        found.append(generate(own)[2])
    torch.testing.assert_close(*found)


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


@pytest.fixture
def plays(monkeypatch):
    seen, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape, inputs: seen.append(tape) or play(tape, inputs))
    return seen


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "granite"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_a_played_tape_gives_the_bits_of_the_blocks_own_code(family_folder, family, options, plays):
    model = trained(family_folder(family))
    found = generate(model, **options)[2]
    assert len(plays) == 2 * (NEW - 2)
    for block in model.model.layers:
        del block.forward
    assert torch.equal(found, generate(model, **options)[2]) and len(plays) == 2 * (NEW - 2)


def test_a_block_that_reads_its_cache_gets_no_tape(family_folder, plays):
    model, block_class = trained(family_folder("llama")), modeling_llama.LlamaDecoderLayer

    def forward(block, x, **options):
        cache = options["cache" if "cache" in options else "past_key_values"]
        return block_class.forward(block, x * (1 + cache.get_seq_length()), **options)

    # As if transformers had written it.
    forward = FunctionType(forward.__code__, vars(modeling_llama), closure=forward.__closure__)
    reading = type("Reading", (block_class,), {"forward": forward, "__module__": modeling_llama.__name__})
    model.model.layers[1].__class__ = reading
    generate(model)
    assert len(plays) == NEW - 2


def test_a_nan_in_an_adapter_reaches_the_logits(family_folder):
    model = trained(family_folder("llama"))
    model.model.layers[0].mlp.up_proj.adapters["default"].lora_A.data.view(torch.int32)[0, 0] = -1
    assert generate(model)[2].isnan().all()


def first_adapter(model):
    return model.model.layers[0].mlp.up_proj.adapters["default"]


CHANGES = {
    "adapters switched off": lambda model: model.disable_adapters(),
    "a scale": lambda model: setattr(first_adapter(model), "scale", 50.0),
    "a factor's memory": lambda model: setattr(first_adapter(model).lora_B, "data", torch.ones(200, 4)),
    "a new factor": lambda model: setattr(first_adapter(model), "lora_B", nn.Parameter(torch.ones(200, 4))),
    "a norm's weight": lambda model: setattr(
        model.model.norm, "weight", nn.Parameter(torch.ones(160), False)
    ),
    "an epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
    "a hook": lambda model: first_adapter(model).register_forward_hook(lambda module, args, y: 2 * y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_steps_takes_effect(family_folder, name):
    def steps_of(model):
        def change(ids, scores):
            if ids.shape[1] == 5:
                CHANGES[name](model)
            return scores

        return generate(model, logits_processor=[change])[2]

    model = trained(family_folder("llama"), dtype=torch.float32)
    unchanged, expected = generate(model)[2], steps_of(unfused(model))
    torch.testing.assert_close(steps_of(model), expected, atol=1e-4, rtol=1e-4)
    assert (expected - unchanged).norm() > 0.01 * expected.norm()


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


def test_the_model_runs_its_own_code_again_even_after_an_error(family_folder, kernel_calls):
    model = trained(family_folder("llama"))
    with pytest.raises(ZeroDivisionError):
        generate(model, logits_processor=[lambda *_: 1 / 0])
    kernel_calls.clear()
    assert logits(model).isfinite().all() and not kernel_calls
