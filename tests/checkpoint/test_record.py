"""What the user leaves unsaid comes from the record."""

import contextlib
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, PVeRAConfig, QuantizationConfig, StateError
from tests.checkpoint.reopening import INT8, changed_copy, merged, negate_a_layer, quiet, with_second_adapter
from tests.prequantized import digests
from tests.support import (
    NF4,
    ROOT,
    close,
    load,
    logits,
    perturb,
    plain,
    tokens,
    word_tokenizer,
)

# Formats, dtype and the base's place


@pytest.mark.filterwarnings("error", "ignore:.*stay dense")
@pytest.mark.parametrize("named", [None, NF4], ids=["nothing named", "the format named"])
@pytest.mark.parametrize(
    ("quant", "init", "options"),
    [
        (QuantizationConfig(format="nf4", group_size=16), {}, {"dtype": torch.bfloat16}),
        (NF4, {"embedding_format": "int8", "skip_modules": ["0.mlp"]}, {"dtype": torch.float16}),
    ],
)
def test_a_reload_takes_formats_and_dtype_from_the_record(named, quant, init, options, llama, tmp_path):
    model = perturb(
        load(llama, LoRAConfig(4, modules_to_save=["1.self_attn.o_proj"]), quant, init=init, **options)
    )
    model.save_pretrained(tmp_path)
    close(logits(load(tmp_path, None, named)), logits(model), 0)


def test_a_format_or_dtype_that_is_named_is_given_with_a_warning(llama, tmp_path):
    perturb(load(llama, quant=NF4)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"as nf4.*here that is unquantized"):
        close(
            logits(load(tmp_path, None, "none")),
            logits(peft.PeftModel.from_pretrained(plain(llama), tmp_path)),
        )
    with pytest.warns(UserWarning, match=r"as nf4.*here that is int8"):
        assert load(tmp_path, None, INT8).model.layers[0].mlp.up_proj.base.format.name == "int8"
    with pytest.warns(UserWarning, match="in float32, and this one is bfloat16"):
        assert load(tmp_path, None, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.fixture
def on_the_hub(llama, tmp_path, monkeypatch):
    """Puts a changed copy of the base into an offline cache, as a branch of `org/model`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache/models--org--model"
    (repository / "refs").mkdir(parents=True)

    def commit(branch, digit, change=lambda tensors: None):
        (repository / "refs" / branch).write_text(digit * 40)
        return changed_copy(llama, repository / "snapshots" / (digit * 40), change)

    return commit


@pytest.mark.parametrize("branch", ["main", "v1"])
def test_a_reload_and_a_merge_get_the_commit_of_training_after_its_branch_has_moved(
    branch, on_the_hub, tmp_path
):
    first, cache = on_the_hub(branch, "1"), {"cache_dir": tmp_path / "cache"}
    model = perturb(load("org/model", quant=NF4, revision=branch, **cache))
    model.save_pretrained(tmp_path / "first")
    on_the_hub(branch, "2", negate_a_layer)
    load(tmp_path / "first", None, **cache).save_pretrained(adapter := tmp_path / "second")
    assert peft.PeftConfig.from_pretrained(adapter).revision == (None if branch == "main" else branch)
    assert huggingface_hub.ModelCard.load(adapter / "README.md").data.base_model == "org/model"
    close(logits(load(adapter, None, **cache)), logits(model), 0)
    shutil.rmtree(first)
    with pytest.raises(CheckpointError, match="another base"):
        load(adapter, None, **cache)


def test_the_bases_subfolder_and_variant_come_back(llama, tmp_path):
    root = changed_copy(llama, tmp_path / "base", negate_a_layer)
    inner = changed_copy(llama, root / "v2", negate_a_layer)
    shutil.copy(llama / "model.safetensors", inner / "model.ema.safetensors")
    model = perturb(load(root, quant=NF4, subfolder="v2", variant="ema"))
    model.save_pretrained(adapter := tmp_path / "adapter")
    for again in (
        load(adapter, None),
        load(adapter, None, auto=transformers.LlamaForCausalLM),
        merged(adapter, root),
    ):
        close(logits(again), logits(model), 1e-4)


def test_a_base_with_a_relative_path_is_found_from_anywhere_and_after_its_project_has_moved(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "project/base")
    with contextlib.chdir(tmp_path / "project"):
        model = perturb(load("base"))
        model.save_pretrained("adapter")
    changed_copy(llama, tmp_path / "base", negate_a_layer)
    with contextlib.chdir(tmp_path):
        for again in (load("project/adapter", None), plain("project/adapter")):
            close(logits(again), logits(model))
    (tmp_path / "project").rename(tmp_path / "old")
    changed_copy(llama, tmp_path / "project/base", negate_a_layer)
    close(logits(load(tmp_path / "old/adapter", None)), logits(model), 0)


def test_no_other_way_into_a_folder_gives_another_model(llama, tmp_path):
    model = perturb(load(llama, quant=NF4, dtype=torch.bfloat16))
    model.save_pretrained(tmp_path)
    auto, own = transformers.AutoModelForCausalLM.from_pretrained, type(model).from_pretrained
    with optlinear.Init():
        piped = transformers.pipeline("text-generation", str(tmp_path), tokenizer=word_tokenizer()).model
        again = [auto(tmp_path), piped]
        with pytest.raises(StateError, match="looked up before the Init block"):
            own(tmp_path)
        with pytest.warns(UserWarning, match="as nf4"), pytest.raises(ConfigError, match="its record"):
            peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    for other in again:
        close(logits(other), logits(model), 0)
    with optlinear.Init(quant_config=NF4):
        stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    close(logits(stock), logits(model), 0.05)


@quiet
def test_a_model_that_was_cast_comes_back_with_the_same_codes(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    expected = digests(model)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    assert digests(load(tmp_path, None)) == expected
    optlinear.load_adapter(model, tmp_path)


def test_a_frozen_weight_that_was_edited_by_hand_comes_back(llama, tmp_path):
    model = perturb(load(llama, quant=NF4))
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    frozen = [key for key in load_file(tmp_path / "adapter_model.safetensors") if "lora_" not in key]
    assert frozen == ["base_model.model.model.norm.weight"]
    close(logits(load(tmp_path, None)), logits(model), 0)


# Init's config around a folder


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoRAConfig(64), "r 4 on .* this script has 64"),
        (LoRAConfig(lora_alpha=16), "lora_alpha 8"),
        (LoRAConfig(lora_dropout=0.1), "lora_dropout=0.0"),
        (LoRAConfig(target_mods=["q_proj"]), "trains .*v_proj, and this script does not"),
        (LoRAConfig(modules_to_save=["lm_head"]), "does not train lm_head"),
        (PVeRAConfig(), "LoRAConfig, and this script has a PVeRAConfig"),
        (peft.LoraConfig(r=16), "this script has 16"),
        (LoRAConfig(offload=True, offload_ratio=0.5), None),
        (LoRAConfig(4, 8, target_mods=["v_proj", "q_proj"], init="gaussian"), None),
        (peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), None),
    ],
)
def test_inits_config_must_agree_with_the_folder_in_what_was_set(config, message, llama, tmp_path):
    model = perturb(load(llama, LoRAConfig(4, 8, target_mods=["q_proj", "v_proj"])))
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        close(logits(load(tmp_path, config)), logits(model))


# Which adapters were active


@pytest.mark.parametrize("active", [["task"], ["task", "default"]])
def test_the_active_adapters_come_back_on_every_way_in(active, llama, tmp_path):
    model = with_second_adapter(llama, active)
    model.save_pretrained(folder := tmp_path / "adapter")
    by_function, by_method = load(llama, quant=NF4), load(llama, None, NF4)
    optlinear.load_adapter(by_function, folder)
    by_method.load_adapter(folder)
    by_state = with_second_adapter(llama, "default")
    by_state.load_state_dict(model.state_dict())
    on_top = peft.PeftModel.from_pretrained(load(llama, None, NF4), folder)
    for again in (load(folder, None), by_function, by_method, by_state, on_top, merged(folder)):
        close(logits(again), logits(model), 1e-4)
    optlinear.set_adapter(model, "default")
    close(logits(merged(folder, subfolder="default")), logits(model), 1e-4)
    with pytest.raises(ConfigError, match="unclear which to load as 'third'"):
        optlinear.load_adapter(model, folder, "third")


# Stored files


def test_files_of_format_version_3_still_give_their_logits():
    folder = ROOT / "tests/fixtures/v3"
    expected = load_file(folder / "logits.safetensors")
    for name in ("group", "blocks"):
        close(logits(load(folder / name, None, use_cache=False), tokens() % 32), expected[name], 1e-4)
    model = load(folder / "base", LoRAConfig(2), NF4, subfolder="inner")
    model.load_state_dict(load_file(folder / "state.safetensors"))
    close(logits(model, tokens() % 32), expected["state"], 1e-4)
