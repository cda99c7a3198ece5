import re

import peft
import pytest
import torch
import transformers
from torch import nn

import optlinear
from optlinear import ConfigError, Init, LoRAConfig, get_peft_regex, init_lora, report
from tests.support import (
    LORA,
    NF4,
    PROJECTIONS,
    close,
    enable_checkpointing,
    gradients,
    load,
    logits,
    perturb,
    plain,
    save_random,
)

VLM = transformers.AutoModelForImageTextToText


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    from tests.support import llama_config

    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_config(), image_token_id=5, vision_feature_layer=-1
    )
    return save_random(config, tmp_path_factory.mktemp("llava"), VLM)


@pytest.mark.parametrize(
    ("targets", "count"),
    [(None, 14), (["q_proj"], 2), (["mlp"], 6), (["1.self_attn.v_proj"], 1), (r".*\.(k|up)_proj", 4)],
)
def test_targets_match_whole_segments_or_a_regex_and_the_rest_is_still_quantized(llama, targets, count):
    found = report(load(llama, LoRAConfig(2, target_mods=targets), NF4))
    assert (len(found.adapted), len(found.quantized)) == (count, 14)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["q_prj", "v_proj"], "Near names: .*q_proj"),
        (["proj"], "matches no"),
        ("q_proj", "matches no"),
        (["input_layernorm"], "matches no linear layer"),
    ],
)
def test_a_target_that_adapts_nothing_is_an_error(llama, targets, message):
    with pytest.raises(ConfigError, match=message):
        load(llama, LoRAConfig(2, target_mods=targets))


def test_the_report_says_what_was_skipped_and_why(llama):
    with pytest.warns(UserWarning, match="stay dense"):
        model = load(llama, LORA, NF4, init={"skip_modules": ["down_proj"]})
    found = report(model)
    assert type(model.model.layers[0].mlp.down_proj) is nn.Linear
    assert "skip_modules" in found.skipped["model.layers.1.mlp.down_proj"]
    assert "model.layers.0.mlp.gate_proj" in found.quantized
    assert found.trainable_parameters == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert found.base_bytes == 2 * (40 + 20 + 20 + 40 + 70 + 70) * (40 // 2 + 2 * 2)
    assert all(word in str(found) for word in ("nf4", "lm_head", "Kernel", "no tokenizer"))


def test_a_layer_whose_weight_is_read_directly_gets_no_adapter_only_when_it_is(tmp_path):
    config = transformers.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1, n_head=2, pretraining_tp=2)
    save_random(config, tmp_path)
    assert len(report(load(tmp_path)).adapted) == 4
    model = load(tmp_path, slow_but_exact=True)
    notes = {layer.name: layer.note for layer in report(model).layers if layer.format and not layer.adapters}
    assert "reads its weight" in notes["transformer.h.0.self_attention.dense"]
    assert len(notes) == 2
    close(logits(model), logits(plain(tmp_path, slow_but_exact=True)))


class Mixed(nn.Module):
    """Has a layer that is only read, and modules that are no linear layers."""

    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(4, 4), nn.Linear(4, 4)
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.LayerNorm(4)
        self.attention, self.table = nn.MultiheadAttention(4, 2), nn.Embedding(4, 4)

    def forward(self, x):
        return self.called(x) @ self.read.weight


def as_peft(*targets, **fields):
    return peft.LoraConfig(r=2, target_modules=["called", *targets], **fields)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (as_peft("read"), r"read, which cannot have an adapter.*exclude_modules=\['read'\]"),
        (LoRAConfig(2, target_mods="called|read"), "reads its weight"),
        (as_peft("conv"), "conv, a Conv1d.*modules_to_save"),
        (as_peft("attention"), "attention, a MultiheadAttention"),
        (as_peft("norm"), "norm, a LayerNorm"),
        (LoRAConfig(2, target_mods="called|conv"), "conv, a Conv1d"),
        (as_peft(target_parameters=["norm.weight"]), "cannot be adapted as a bare matrix"),
        (as_peft(target_parameters=["table.weight"]), "embedding in target_modules"),
        (as_peft(target_parameters=["in_prj_weight"]), "Near names: in_proj_weight"),
        (as_peft(modules_to_save=["nrom"]), "matches no module. Near names: norm"),
    ],
)
def test_a_named_layer_that_would_go_untrained_is_refused(config, message):
    model = Mixed()
    with pytest.raises(ConfigError, match=message):
        optlinear.add_adapter(model, config, "default")
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    "config",
    [
        as_peft("read", "conv", "absent", exclude_modules=["read", "conv"]),
        as_peft("conv", modules_to_save=["conv", "score"]),
        LoRAConfig(2, target_mods="called|read", exclude_modules=["read"]),
        peft.LoraConfig(r=2, target_modules="all-linear"),
    ],
)
def test_following_that_advice_or_naming_no_layer_works(config):
    with Init(config, device="cpu"):
        assert report(init_lora(Mixed())).adapted == ["called"]


def adapted_parts(model):
    return {name.rpartition(".")[2] for name in report(model).adapted}


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        (peft.LoraConfig(r=2, target_modules=PROJECTIONS), {*PROJECTIONS[:4], "gate_up_proj", "down_proj"}),
        (LoRAConfig(2, target_mods=PROJECTIONS), {*PROJECTIONS[:4], "gate_up_proj", "down_proj"}),
        (LoRAConfig(2, target_mods=PROJECTIONS[4:]), {"gate_up_proj", "down_proj"}),
        (LoRAConfig(2, target_modules=r".*\.(q|gate|up)_proj"), {"q_proj", "gate_up_proj"}),
        (LoRAConfig(2, target_modules=["q_proj", "gate_up_proj"]), {"q_proj", "gate_up_proj"}),
        (LoRAConfig(2, target_modules=PROJECTIONS, exclude_modules=["experts"]), set(PROJECTIONS[:4])),
        (LoRAConfig(2, target_modules=".*attn", target_parameters=["down_proj"]), None),
        (LoRAConfig(2, target_modules=["q_proj", "up_proj"]), None),
        (LoRAConfig(2, target_modules=["q_proj", "w1"]), None),
        (LoRAConfig(2, target_modules="all-linear", use_dora=True), None),
        (peft.PveraConfig(r=2, target_modules=PROJECTIONS), None),
        (LoRAConfig(2, target_mods=r".*(q_proj|lm_head)"), {"q_proj", "lm_head"}),
        (LoRAConfig(2, target_mods=r".*mlp.*"), {"gate_up_proj", "down_proj"}),
    ],
)
def test_experts_and_dense_layers_that_are_named_are_adapted_or_refused(mixtral, config, parts):
    if parts is None:
        with pytest.raises(ConfigError, match=r"cannot store|gate_up_proj|matches no"):
            load(mixtral, config)
    else:
        assert adapted_parts(load(mixtral, config)) == parts


def test_a_name_that_a_shared_expert_has_too_still_reaches_the_routed_ones(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 96}
    base = save_random(transformers.Llama4TextConfig(pad_token_id=0, **sizes), tmp_path / "base")
    model = perturb(load(base, peft.LoraConfig(r=2, target_modules=PROJECTIONS, lora_dropout=0.05)))
    assert sum(".experts." in name for name in report(model).adapted) == 2
    model.save_pretrained(tmp_path / "adapter")
    close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "adapter")), logits(model), 1e-4)


def test_the_usual_names_of_the_token_tables_serve_any_model(gpt2, llama, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head", "embed_tokens"])
    model = perturb(load(gpt2, config))
    assert {"transformer.wte", "lm_head"} <= {name.partition(".adapters")[0] for name in gradients(model)}
    model.save_pretrained(tmp_path)
    close(logits(peft.PeftModel.from_pretrained(plain(gpt2), tmp_path)), logits(model), 1e-4)
    headless = load(llama, config, auto=transformers.AutoModel)
    assert headless.embed_tokens.weight.requires_grad


@pytest.mark.filterwarnings("ignore:.*stay dense", "ignore:.*before init_lora")
def test_each_name_in_skip_modules_must_match_in_one_model_of_the_block(llama, gpt2, mixtral):
    with Init(LORA, NF4, skip_modules=["c_fc", "up_proj"], device="cpu"):
        models = [plain(llama), plain(gpt2)]
    assert [len(report(model).quantized) for model in models] == [12, 6]
    with pytest.raises(ConfigError, match=r"'up_prj', which matches no module.*Near names: up_proj"):
        load(llama, LORA, NF4, init={"skip_modules": ["q_proj", "up_prj"]})
    with pytest.raises(ConfigError, match="'gate_up_proj', which matches no module"):
        load(mixtral, LORA, NF4, init={"skip_modules": ["gate_up_proj"]})
    with pytest.raises(ConfigError, match="'up_prj'"):
        optlinear.plan(llama, LORA, NF4, skip_modules=["up_prj"])

    with Init(LORA, skip_modules=["read", "absent"], device="cpu"):
        first, last = nn.Sequential(nn.Linear(4, 4)), Mixed()
    init_lora(first)
    with pytest.raises(ConfigError, match="'absent'"):
        init_lora(last)
    assert last.called.base is None


def test_subclasses_keep_their_behaviour():
    class Same(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    x = torch.randn(3, 4)
    with Init(LORA, device="cpu"):
        model = nn.Sequential(Same(4, 4), Doubled(4, 4))
        expected = model(x)
        init_lora(model)
    assert isinstance(model[0], Same)
    assert (report(model).adapted, list(report(model).skipped)) == (["0"], ["1"])
    close(model(x), expected)


@pytest.mark.parametrize(
    ("switches", "pattern"),
    [
        ({}, r"(vision_tower|language_model).*\d"),
        ({"finetune_vision_layers": False}, "language_model"),
        ({"finetune_language_layers": False, "finetune_mlp_modules": False}, "vision_tower.*self_attn"),
        ({"finetune_attention_modules": False}, r"\.mlp\."),
    ],
)
def test_the_regex_and_the_switches_select_the_same_layers_here_and_in_peft(llava, switches, pattern):
    stock = VLM.from_pretrained(llava)
    expected = [n for n, m in stock.named_modules() if isinstance(m, nn.Linear) and re.search(pattern, n)]
    regex = get_peft_regex(stock, **switches)
    assert report(load(llava, LoRAConfig(2, target_mods=regex), auto=VLM)).adapted == expected
    assert report(load(llava, LoRAConfig(2, **switches), auto=VLM)).adapted == expected
    assert peft.get_peft_model(stock, peft.LoraConfig(target_modules=regex)).targeted_module_names == expected


def test_a_text_model_counts_as_language_and_selecting_nothing_is_an_error(llama):
    model = plain(llama)
    assert re.fullmatch(get_peft_regex(model, target_modules=["q_proj"]), "model.layers.1.self_attn.q_proj")
    with pytest.raises(ConfigError, match="No layer is selected"):
        get_peft_regex(model, finetune_language_layers=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "switches", [{}, {"finetune_language_layers": False}, {"finetune_vision_layers": False}]
)
def test_checkpointing_reaches_every_adapter_vision_towers_included(llava, reentrant, switches):
    model = perturb(load(llava, LoRAConfig(2, **switches), NF4, auto=VLM))
    assert all("projector" not in name for name in report(model).quantized)
    ids, image = torch.tensor([[5, 5, 5, 5, 7, 8, 9]]), torch.randn(1, 3, 8, 8)
    expected = gradients(model, ids, pixel_values=image)
    enable_checkpointing(model, reentrant)
    close(gradients(model, ids, pixel_values=image), expected)
    assert all(gradient.any() for gradient in expected.values())


def test_checkpointing_hooks_are_idempotent_and_serve_hand_built_models():
    with Init(LORA, device="cpu"):
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
        own = model[0].register_forward_hook(lambda *args: None)
        perturb(init_lora(model))
    optlinear.requires_grad_for_gradient_checkpointing(model)
    assert len(model[0]._forward_hooks) == 2
    assert own.id in model[0]._forward_hooks
    torch.utils.checkpoint.checkpoint(
        model[1], model[0](torch.arange(5)), use_reentrant=True
    ).sum().backward()
    assert model[1].adapters["default"].lora_A.grad.any()


def test_pefts_lora_linear_classes_are_listed():
    found = optlinear.get_lora_layer_modules()
    assert (peft.tuners.lora.Linear, "peft.tuners.lora.layer", "Linear") in found
    assert "Linear4bit" in {name for _, _, name in found}
