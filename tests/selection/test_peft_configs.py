"""A PEFT config, or a file that PEFT wrote, means here what it means in PEFT."""

import copy
import json
import re
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, PVeRAConfig, QuantizationConfig, report
from optlinear.layers.sites import packed_sites
from tests.patches.twins import adapter_values
from tests.support import (
    NF4,
    PROJECTIONS,
    VOCAB,
    close,
    layers,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
    tokens,
    word_tokenizer,
)

VLM = transformers.AutoModelForImageTextToText
Q = {"target_modules": ["q_proj"]}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama_config(), image_token_id=1)
    return save_random(config, tmp_path_factory.mktemp("llava"), VLM)


@pytest.fixture(scope="module")
def qwen_moe(tmp_path_factory):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": VOCAB}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    return save_random(
        transformers.Qwen3MoeConfig(initializer_range=0.1, **sizes), tmp_path_factory.mktemp("moe")
    )


def auto_for(base):
    return VLM if "llava" in base.name else transformers.AutoModelForCausalLM


def decoded(base):
    return optlinear.merge_and_dequantize_lora(load(base, None, NF4, auto=auto_for(base)))


def step(model):
    """One step of plain gradient descent, so that equal outputs after it mean equal gradients."""
    torch.manual_seed(0)
    ids = tokens()
    inputs = {"input_ids": ids, "labels": ids}
    if model.config.model_type == "llava":
        ids[:, :4], inputs["pixel_values"] = 1, torch.randn(2, 3, 16, 16)
    model.train()(**inputs).loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.grad is not None], 0.1).step()
    return inputs


@torch.no_grad()
def outputs(model, inputs):
    return model.eval()(**inputs).logits


CASES = {
    "no targets": ("llama", {}),
    "names that the model lacks": ("llama", {"target_modules": ["q_proj", "fc1", "wo"]}),
    "a regex": ("llama", {"target_modules": r".*\.1\.mlp\.(up|down)_proj"}),
    "layers": ("llama", {"layers_to_transform": [1], "layers_pattern": "layers", **Q}),
    "exclusions": ("llama", {"target_modules": "all-linear", "exclude_modules": ["k_proj", "0.mlp.up_proj"]}),
    "all biases": ("gpt2", {"bias": "all"}),
    "own biases": ("llama", {"bias": "lora_only", "use_dora": True, **Q}),
    "token rows": ("tied", {"trainable_token_indices": [5, 9], **Q}),
    "rows of two tables": (
        "llama",
        {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 8]}, **Q},
    ),
    "head and embedding": ("llama", {"target_modules": ["lm_head", "embed_tokens"]}),
    "DoRA on them": ("llama", {"target_modules": ["lm_head", "embed_tokens", "q_proj"], "use_dora": True}),
    "a tied head alone": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "tied copies": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, **Q}),
    "a vision tower": ("llava", {"target_modules": PROJECTIONS}),
    "a projector": ("llava", {"target_modules": "all-linear"}),
    "experts by their old names": ("qwen_moe", {"target_modules": PROJECTIONS}),
    "experts and routers": ("mixtral", {"target_modules": "all-linear"}),
    "parameters": ("mixtral", {"target_modules": [], "target_parameters": ["down_proj", "gate.weight"]}),
}


@pytest.mark.parametrize(("base", "fields"), CASES.values(), ids=CASES, indirect=["base"])
def test_a_config_selects_trains_saves_and_merges_as_in_peft(base, fields, tmp_path):
    config, auto = peft.LoraConfig(r=4, lora_alpha=8, **fields), auto_for(base)
    theirs = perturb(peft.get_peft_model(decoded(base), copy.deepcopy(config)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*stay dense")
        ours = load(base, config, NF4, auto=auto)
    assert ours.get_nb_trainable_parameters()[0] == theirs.get_nb_trainable_parameters()[0]
    close(logits(ours), logits(decoded(base)), 1e-4)

    theirs.save_pretrained(tmp_path / "theirs")
    parameters = list(ours.parameters())
    optlinear.load_adapter(ours, tmp_path / "theirs")
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    close(logits(ours), logits(theirs), 1e-4)
    close(logits(load(tmp_path / "theirs", None, NF4, auto=auto)), logits(theirs), 1e-4)
    step(theirs)
    inputs = step(ours)
    close(outputs(ours, inputs), expected := outputs(theirs, inputs), 1e-4)

    ours.save_pretrained(tmp_path / "ours")
    merged = optlinear.merge_and_overwrite_lora(base, tmp_path / "ours", tmp_path / "merged")
    optlinear.merge_and_dequantize_lora(ours).save_pretrained(tmp_path / "in memory")
    for again in (
        peft.PeftModel.from_pretrained(decoded(base), tmp_path / "ours"),
        auto.from_pretrained(merged),
        auto.from_pretrained(tmp_path / "in memory"),
    ):
        close(outputs(again, inputs), expected, 1e-4)


@pytest.mark.parametrize("tables", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids="+".join)
def test_one_adapter_serves_both_ends_of_a_tie(tables, tied, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=[*tables, "q_proj"], ensure_weight_tying=True)
    theirs = perturb(peft.get_peft_model(decoded(tied), copy.deepcopy(config)))
    theirs.save_pretrained(tmp_path / "theirs")
    close(logits(load(tmp_path / "theirs", None, NF4)), logits(theirs), 1e-4)
    ours = perturb(load(tied, config, NF4))
    step(ours)
    expected = logits(ours)
    ours.save_pretrained(tmp_path / "ours")
    merged = plain(optlinear.merge_and_overwrite_lora(tied, tmp_path / "ours", tmp_path / "merged"))
    for again in (merged, optlinear.merge_and_dequantize_lora(ours)):
        assert again.lm_head.weight is again.model.embed_tokens.weight
        close(logits(again), expected, 1e-4)
    close(logits(peft.PeftModel.from_pretrained(decoded(tied), tmp_path / "ours")), expected, 1e-4)


@pytest.mark.parametrize(("base", "keeps_tie"), [("llama", False), ("tied", True)], indirect=["base"])
def test_tokens_can_be_added_beside_adapters_on_the_tables(base, keeps_tie, tmp_path):
    config = LoRAConfig(4, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=keeps_tie)
    model, ids = perturb(load(base, config, NF4)), torch.tensor([[5, VOCAB, 7]])
    optlinear.add_new_tokens(model, word_tokenizer(), ["<x>"])
    perturb(model).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="token-rows-that-PEFT-cannot-read"):
        peft.PeftModel.from_pretrained(plain(base), tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "merged")
    for again in (load(tmp_path / "adapter", None, NF4), plain(merged)):
        close(logits(again, ids), logits(model, ids), 1e-4)


@pytest.mark.parametrize("base", ["llava", "qwen_moe", "tied"], indirect=True)
def test_the_planner_counts_what_the_config_selects(base):
    targets = [*PROJECTIONS, "embed_tokens", "lm_head"]
    config = peft.LoraConfig(r=4, target_modules=targets, bias="all", ensure_weight_tying="tied" in base.name)
    model = load(base, config, NF4, auto=auto_for(base))
    assert optlinear.plan(base, config, NF4).trainable_parameters == model.get_nb_trainable_parameters()[0]


def test_no_adapter_is_trained_that_peft_would_leave_out(tmp_path):
    """Jamba's mixer multiplies by the weight of its `dt_proj`, and so passes PEFT's wrapper by."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_experts": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCAB, "mamba_dt_rank": 4}
    base = save_random(
        transformers.JambaConfig(initializer_range=0.5, use_cache=False, **sizes), tmp_path / "base"
    )
    model = perturb(load(base, peft.LoraConfig(r=2, target_modules="all-linear")), std=0.5)
    assert {"in_proj", "x_proj"} < {name.rpartition(".")[2] for name in report(model).adapted}
    model.save_pretrained(tmp_path / "adapter")
    close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "adapter")), logits(model), 1e-3)


def test_our_own_configs_keep_their_meaning(llava):
    import deepspeed.linear

    def adapted(config):
        return {name.rpartition(".")[2] for name in report(load(llava, config, NF4, auto=VLM)).adapted}

    every = {*PROJECTIONS, "out_proj", "fc1", "fc2"}
    assert adapted(LoRAConfig(r=4)) == adapted(deepspeed.linear.LoRAConfig(lora_r=4)) == every
    assert adapted(peft.LoraConfig(target_modules=PROJECTIONS)) == set(PROJECTIONS)


def test_a_sensitive_module_that_gets_an_adapter_stays_unquantized(llava):
    model = load(llava, peft.LoraConfig(target_modules=["linear_1", "lm_head"]), NF4, auto=VLM)
    assert not [site for site in packed_sites(model) if "projector" in site.path or "lm_head" in site.path]
    close(
        model.model.multi_modal_projector.linear_1.weight,
        VLM.from_pretrained(llava).model.multi_modal_projector.linear_1.weight,
        0,
    )


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian"),
        peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False),
        peft.PveraConfig(r=512, target_modules=PROJECTIONS, init_weights=False),
    ],
    ids=["gaussian", "random", "random PVeRA"],
)
def test_the_start_is_drawn_as_in_peft(config, llama):
    def moments(model):
        kinds = {}
        for key, value in adapter_values(model).items():
            if found := re.search(r"lora_.|lambda_.", key):
                kinds.setdefault(found[0], []).append(value.flatten())
        return {kind: torch.stack(torch.std_mean(torch.cat(values))) for kind, values in kinds.items()}

    torch.manual_seed(0)
    theirs = moments(peft.get_peft_model(plain(llama), copy.deepcopy(config)))
    for kind, ours in moments(load(llama, config)).items():
        torch.testing.assert_close(ours, theirs.pop(kind), atol=0.1 * float(ours[0]), rtol=0)
    assert not theirs


def test_a_bitsandbytes_config_spares_layers_from_quantization_alone(llama):
    spared = ["lm_head", "model.layers.1.mlp"]
    four = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_storage="bfloat16", llm_int8_skip_modules=spared
    )
    model = load(llama, peft.LoraConfig(target_modules=["q_proj", "up_proj"]), four)
    assert (len(report(model).adapted), len(report(model).quantized)) == (4, 11)
    close(model.model.layers[1].mlp.up_proj.weight, plain(llama).model.layers[1].mlp.up_proj.weight, 0)
    eight = load(llama, quant=BitsAndBytesConfig(load_in_8bit=True))
    close(logits(eight), logits(load(llama, quant=QuantizationConfig(format="int8"))), 0)


# Files that other versions wrote


def test_keys_from_before_transformers_renamed_its_modules(llava, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["o_proj", "linear_1"], modules_to_save=["lm_head"])
    right = perturb(peft.get_peft_model(VLM.from_pretrained(llava), config))
    right.save_pretrained(tmp_path)
    renames = {
        "model.model.language_model.": "model.language_model.model.",
        "model.model.multi": "model.multi",
    }
    renames["model.lm_head"] = "model.language_model.lm_head"
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    for new, old in renames.items():
        assert any(new in key for key in tensors)
        tensors = {key.replace(f"base_model.{new}", f"base_model.{old}"): t for key, t in tensors.items()}
    save_file(tensors, file)
    close(logits(load(tmp_path, None, auto=VLM)), logits(right), 1e-4)
    merged = VLM.from_pretrained(optlinear.merge_and_overwrite_lora(llava, tmp_path, tmp_path / "merged"))
    close(merged.state_dict(), right.merge_and_unload().state_dict())


def test_one_lora_for_each_expert(mixtral, tmp_path):
    """The answer is the base's own file, which also has a weight for each expert, with each term added."""
    weights, tensors = load_file(mixtral / "model.safetensors"), {}
    torch.manual_seed(0)
    for key in [key for key in weights if re.search(r"\.(w1|w2|w3|q_proj|gate)\.weight", key)]:
        a, b = 0.2 * torch.randn(2, weights[key].shape[1]), 0.2 * torch.randn(len(weights[key]), 2)
        weights[key] = weights[key] + 3 * b @ a
        path = f"base_model.model.{key.removesuffix('.weight')}"
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    assert any("experts.3.w3" in key for key in tensors)
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3", "q_proj", "gate"]).save_pretrained(
        tmp_path / "old"
    )
    save_file(tensors, tmp_path / "old/adapter_model.safetensors")
    plain(mixtral).config.save_pretrained(tmp_path / "right")
    save_file(weights, tmp_path / "right/model.safetensors", {"format": "pt"})

    model = load(mixtral, None)
    optlinear.load_adapter(model, tmp_path / "old")
    model.save_pretrained(tmp_path / "new")
    for again in (
        model,
        peft.PeftModel.from_pretrained(plain(mixtral), tmp_path / "new"),
        plain(optlinear.merge_and_overwrite_lora(mixtral, tmp_path / "old", tmp_path / "merged")),
    ):
        close(logits(again), logits(plain(tmp_path / "right")), 1e-4)


def test_subfolders_and_revisions_of_a_repository(llama, tmp_path):
    """A repository in the hub's cache, read without the network."""
    repository, expected = tmp_path / "models--someone--adapters", {}
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate({"main": "a" * 40, "old": "b" * 40}.items()):
        (repository / "refs" / revision).write_text(commit)
        for subfolder in ("", "inner"):
            model = perturb(load(llama), seed=2 * seed + len(subfolder))
            model.save_pretrained(repository / "snapshots" / commit / subfolder)
            expected[revision, subfolder] = logits(model)
    hub = {"cache_dir": tmp_path, "local_files_only": True}
    for (revision, subfolder), right in expected.items():
        model, where = load(llama, None), {"revision": revision, "subfolder": subfolder}
        optlinear.load_adapter(model, "someone/adapters", **where, **hub)
        close(logits(model), right, 0)
        close(logits(load("someone/adapters", None, adapter_kwargs=where | hub)), right, 0)
    folder = repository / "snapshots" / ("b" * 40)
    merged = optlinear.merge_and_overwrite_lora(llama, folder, tmp_path / "merged", subfolder="inner")
    close(logits(plain(merged)), expected["old", "inner"], 1e-4)


@pytest.mark.parametrize("typed", [str, float])
def test_layers_and_token_ids_as_people_type_them(typed, llama, tmp_path):
    config = peft.LoraConfig(r=4, layers_to_transform=[1], trainable_token_indices={"embed_tokens": [5]}, **Q)
    right = perturb(peft.get_peft_model(plain(llama), config))
    right.save_pretrained(tmp_path)
    fields = json.loads((file := tmp_path / "adapter_config.json").read_text())
    fields |= {"layers_to_transform": [typed(1)], "trainable_token_indices": {"embed_tokens": [typed(5)]}}
    file.write_text(json.dumps(fields))
    close(logits(load(tmp_path, None)), logits(right), 1e-4)


# Refusals, and following their advice


@pytest.mark.parametrize(
    "config", [peft.IA3Config(), peft.LoraConfig(r=4, lora_bias=True)], ids=["method", "field"]
)
def test_what_only_peft_does_works_on_top_as_the_refusal_says(config, llama, tmp_path):
    with pytest.raises(ConfigError, match="no adapter, and use PEFT on top"):
        load(llama, config, NF4)
    model = perturb(peft.get_peft_model(load(llama, None, NF4), copy.deepcopy(config)))
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="no adapter, and use PEFT on top"):
        load(tmp_path, None, NF4)
    close(logits(peft.PeftModel.from_pretrained(load(llama, None, NF4), tmp_path)), logits(model), 0)


def test_a_packed_module_can_be_trained_whole_as_the_refusal_says(llama, tmp_path):
    config = peft.LoraConfig(r=4, modules_to_save=["o_proj"], **Q)
    right = perturb(peft.get_peft_model(plain(llama), copy.deepcopy(config)))
    right.save_pretrained(tmp_path)
    for use in (
        lambda m: optlinear.load_adapter(m, tmp_path),
        lambda m: optlinear.add_adapter(m, config, "a"),
    ):
        with pytest.raises(ValueError, match="skip_modules"):
            use(load(llama, None, NF4))
        use(load(llama, None, NF4, init={"skip_modules": ["o_proj"]}))
    close(logits(load(tmp_path, None)), logits(right), 1e-4)


def test_a_start_that_rewrote_the_base_is_refused_with_advice_that_works(llama, tmp_path):
    right = perturb(peft.get_peft_model(plain(llama), peft.LoraConfig(r=4, init_lora_weights="pissa")))
    right.save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["init_lora_weights"] == "pissa"
    with pytest.raises(CheckpointError, match="merge it with PEFT outside Init"):
        load(tmp_path / "adapter", None)
    peft.PeftModel.from_pretrained(plain(llama), tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "new"
    )
    close(logits(load(tmp_path / "new")), logits(right), 1e-4)


# What the original tools offer


def test_fields_can_be_assigned_and_are_checked(llama):
    lora, quant = LoRAConfig(), QuantizationConfig()
    lora.lora_r, lora.target_mods, quant.q_bits, quant.group_size = 2, ["q_proj"], 4, 32
    assert (lora, quant) == (LoRAConfig(r=2, target_mods=["q_proj"]), QuantizationConfig(4, group_size=32))
    for config, field, value in (
        (lora, "r", 0),
        (lora, "rank", 2),
        (quant, "q_bits", 5),
        (PVeRAConfig(), "r", -1),
    ):
        before = copy.copy(config)
        with pytest.raises(ConfigError):
            setattr(config, field, value)
        assert config == before
    model = load(llama, lora, quant)
    lora.lora_alpha = 1000
    assert (model.peft_config["default"].r, model.peft_config["default"].lora_alpha) == (2, 16)


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_layer_merges_and_unmerges_as_pefts_does(use_dora, llama, tmp_path):
    model = perturb(load(llama, LoRAConfig(4, 8, use_dora=use_dora)))
    model.save_pretrained(tmp_path)
    theirs = (
        peft.PeftModel.from_pretrained(plain(llama), tmp_path).get_base_model().model.layers[0].mlp.up_proj
    )
    ours, before = layers(model)["model.layers.0.mlp.up_proj"], theirs.weight.detach().clone()
    delta = ours.get_delta_weight("default")
    ours.merge(safe_merge=True)
    theirs.merge()
    close(ours.full_weight(), theirs.weight.detach())
    close(delta, theirs.weight.detach() - before)
    ours.unmerge()
    close(ours.full_weight(), before, 0)
