"""Adapters, merges and exports have the names, the layouts and the tensors of the published checkpoint."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import optlinear
from benchmarks.sweep.checks import save_tiny
from benchmarks.sweep.tasks import TASKS
from optlinear import CheckpointError, LoRAConfig, QuantizationConfig
from tests.exporting import families
from tests.exporting.families import FAMILIES, SIZES, add_tensors, fine_tuned, save_checkpoint, save_family
from tests.exporting.servers import export
from tests.prequantized import save_layout
from tests.support import LORA, NF4, ROOT, close, load, logits, perturb, plain, tokens

CT, BNB = "compressed-tensors", "bitsandbytes"


def tensors_of(folder):
    (file,) = folder.glob("model*.safetensors")
    return load_file(file)


def shapes_of(folder):
    return {key: tensor.shape for key, tensor in tensors_of(folder).items()}


def layers_of(folder):
    return {key.rpartition(".")[0] for key in tensors_of(folder)}


def adapted_layers(folder):
    keys = load_file(folder / "adapter_model.safetensors")
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}


def whole_model(folder, **options):
    """As the class that the checkpoint names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, name).from_pretrained(folder, device_map="cpu", **options)
    # In its first forward, compressed-tensors gives each layer the weight that PEFT looks for.
    logits(model)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_and_an_export_keep_all_of_the_checkpoint(family, tmp_path):
    source = save_family(family, tmp_path / "source")
    model = fine_tuned(source, "int4")
    model.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    assert shapes_of(merged) == shapes_of(source)
    close(logits(whole_model(merged)), logits(model), 1e-4)
    for trained in (model, tmp_path / "adapter"):
        out = optlinear.export(trained, tmp_path / "out", target=CT, overwrite=True)
        assert layers_of(out / "base") == layers_of(source)
        assert adapted_layers(out / "adapter") <= layers_of(source)
        if family in families.UNBUILT:
            key = families.UNBUILT[family]
            assert torch.equal(tensors_of(out / "base")[key], tensors_of(source)[key])
    served = peft.PeftModel.from_pretrained(whole_model(out / "base"), out / "adapter")
    close(logits(served), logits(model), 1e-4)


def test_lora_that_vllm_would_leave_out_goes_into_the_base(tmp_path):
    deepseek = fine_tuned(save_family("deepseek-v3", tmp_path / "deepseek"), "int4")
    out = optlinear.export(deepseek, tmp_path / "first", target=CT)
    assert {name.rpartition(".")[2] for name in adapted_layers(out / "adapter") if "attn" in name} == {
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
    }
    gemma = fine_tuned(save_family("gemma3", tmp_path / "gemma"), "int4", finetune_vision_layers=True)
    out = optlinear.export(gemma, tmp_path / "second", target=CT)
    assert not any("vision" in name for name in adapted_layers(out / "adapter"))
    pixels = torch.randn(1, 3, 28, 28)
    seen = [
        model.model.vision_tower(pixels).last_hidden_state for model in (whole_model(out / "base"), gemma)
    ]
    close(*seen, 1e-4)


def test_an_odd_width_changes_its_own_layer_alone(tmp_path):
    for width, groups in ((192, {128: 1, 64: 2}), (208, {128: 1})):
        source = save_checkpoint(
            transformers.LlamaConfig(**SIZES | {"intermediate_size": width}), tmp_path / "a"
        )
        model = perturb(load(source, LORA, QuantizationConfig(format="int4", group_size=128)))
        out = optlinear.export(model, tmp_path / str(width), target=CT)
        schemes = json.loads((out / "base/config.json").read_text())["quantization_config"]["config_groups"]
        assert {own["weights"]["group_size"]: len(own["targets"]) for own in schemes.values()} == groups
        assert tensors_of(out / "base")["model.layers.0.mlp.up_proj.weight_scale"].shape == (width, 1)
        close(
            logits(peft.PeftModel.from_pretrained(whole_model(out / "base"), out / "adapter")),
            logits(model),
            2e-4,
        )
        close(
            logits(load(out / "base", None)),
            logits(load(source, None, QuantizationConfig(format="int4", group_size=128))),
        )


def test_layers_that_vllm_joins_are_stored_alike(tmp_path):
    source = save_family("llama", tmp_path / "source")
    model = load(source, LORA, QuantizationConfig(format="int4"), init={"skip_modules": ["k_proj"]})
    keys = tensors_of(optlinear.export(model, tmp_path / "out", target=CT) / "base")
    packed = {key.split(".")[-2] for key in keys if key.endswith("_packed")}
    assert packed == {"o_proj", "gate_proj", "up_proj", "down_proj"}


def test_an_unquantized_base_is_exported_as_a_plain_checkpoint(tmp_path):
    source = save_family("deepseek-v3", tmp_path / "source")
    model = fine_tuned(source, None)
    out = optlinear.export(model, tmp_path / "out", target=CT)
    assert shapes_of(out / "base") == shapes_of(source)
    close(logits(peft.PeftModel.from_pretrained(plain(out / "base"), out / "adapter")), logits(model), 1e-4)


def test_transposed_experts_stay_so(tmp_path):
    text = SIZES | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 128}
    vision = families.QWEN_VISION | {"deepstack_visual_indexes": [0]}
    source = save_checkpoint(
        transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision), tmp_path / "a"
    )
    add_tensors(
        source, {key: t.mT.contiguous() for key, t in tensors_of(source).items() if ".experts." in key}
    )
    lora = LoRAConfig(4, 8, target_mods=["experts", "q_proj"])
    model = perturb(load(source, lora, QuantizationConfig(format="int4"), auto=AutoModelForImageTextToText))
    model.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    assert shapes_of(merged) == shapes_of(source)
    close(logits(whole_model(merged)), logits(model), 1e-4)
    out = optlinear.export(model, tmp_path / "out", target=CT)
    experts = [key for key in shapes_of(source) if ".experts." in key]
    assert all(torch.allclose(tensors_of(out / "base")[key], tensors_of(merged)[key]) for key in experts)


def test_llama_4s_language_model_goes_back_into_its_checkpoint(tmp_path):
    text = SIZES | {"intermediate_size_mlp": 64, "num_local_experts": 2, "head_dim": 32, "pad_token_id": 0}
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {
        "vision_output_dim": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
        "image_size": 28,
    }
    source = save_checkpoint(
        transformers.Llama4Config(text_config=text, vision_config=vision), tmp_path / "a"
    )
    model = perturb(load(source, LORA, NF4))
    model.save_pretrained(tmp_path / "adapter")
    assert adapted_layers(tmp_path / "adapter") <= layers_of(source)
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    assert shapes_of(merged) == shapes_of(source)
    close(logits(whole_model(merged)), logits(model), 1e-4)


def test_biases_that_training_did_not_add_are_dropped(tmp_path):
    save_layout("gptq8", source := tmp_path / "source")
    add_tensors(source, {"model.layers.0.mlp.up_proj.bias": torch.zeros(128)})
    load(source).save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    assert not [key for key in tensors_of(merged) if key.endswith("bias")]


def test_blocks_that_were_left_out_do_not_come_back(tmp_path):
    model = load(save_family("deepseek-v3", tmp_path / "source"), LORA, NF4, num_hidden_layers=1)
    out = optlinear.export(model, tmp_path / "out", target=BNB)
    assert {key.split(".")[2] for key in tensors_of(out / "base") if ".layers." in key} == {"0"}


# A language model that was loaded alone, out of a checkpoint with a vision tower


@pytest.fixture
def qwen(tmp_path):
    return save_family("qwen3.5", tmp_path / "source")


def test_its_saved_adapter_names_the_checkpoints_layers_and_comes_back(qwen, tmp_path):
    lora = LoRAConfig(
        4, 8, rank_pattern={"up_proj": 2}, modules_to_save=["norm"], trainable_token_indices=[5]
    )
    model = perturb(load(qwen, lora, None))
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert {name for name in adapted_layers(adapter) if "_proj" in name} <= layers_of(qwen)
    close(logits(load(adapter, None)), logits(model), 0)
    close(logits(load(adapter, lora)), logits(model), 0)
    close(logits(peft.PeftModel.from_pretrained(whole_model(qwen), adapter)), logits(model), 1e-4)
    # On the language model alone, PEFT would pass these keys over.
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(plain(qwen), adapter)


def test_stock_pefts_adapter_for_it_merges_into_the_whole_checkpoint(qwen, tmp_path):
    stock = perturb(
        peft.get_peft_model(plain(qwen), peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    )
    stock.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(
        qwen, tmp_path / "adapter", tmp_path / "merged", weights="original"
    )
    assert shapes_of(merged) == shapes_of(qwen)
    close(logits(plain(merged)), logits(stock), 1e-4)


def test_its_tower_is_kept_with_a_calibrated_base_and_with_new_tokens(qwen, tmp_path):
    model = load(qwen, LORA, NF4, init={"calibration": tokens(8, 32)})
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    optlinear.add_new_tokens(model, tokenizer, [f"<new{number}>" for number in range(50)])
    perturb(model).save_pretrained(adapter := tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, adapter, tmp_path / "merged")
    assert tensors_of(merged).keys() == tensors_of(qwen).keys()
    close(logits(whole_model(merged)), logits(model), 1e-4)
    (words,) = export(load(adapter, None), tmp_path / "out", target=BNB)
    assert words[2] == f"transformers.AutoModelForImageTextToText.from_pretrained({tmp_path}/out/adapter)"
    served = AutoModelForImageTextToText.from_pretrained(tmp_path / "out/adapter", device_map="cpu")
    close(logits(served), logits(model), 2e-4)


def test_an_export_does_not_go_on_without_the_rest_of_the_checkpoint(qwen, tmp_path):
    model = load(qwen, LORA, NF4)
    add_tensors(qwen, {"lm_head.weight": torch.randn(640, 128)})
    with pytest.raises(CheckpointError, match=r"vision tower.*lm_head\.weight .* no longer"):
        optlinear.export(model, tmp_path / "out", target=BNB)
    shutil.rmtree(qwen)
    with pytest.raises(CheckpointError, match="files are needed again"):
        optlinear.export(model, tmp_path / "out", target=BNB)


# Adapters on experts


def test_a_saved_adapter_has_mixtrals_published_name_for_the_experts(tmp_path):
    source = save_family("mixtral", tmp_path / "source")
    model = fine_tuned(source, None, rank_pattern={"gate_up_proj": 2})
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert not [name for name in adapted_layers(adapter) if ".mlp." in name]
    close(logits(load(adapter, None)), logits(model), 0)
    close(logits(peft.PeftModel.from_pretrained(plain(source), adapter)), logits(model), 1e-4)


def test_peft_stops_at_exported_experts_that_it_would_leave_out(tmp_path):
    save_tiny(TASKS["causal-lm"], "nemotron_h", source := tmp_path / "source")
    model = perturb(load(source, LoRAConfig(4, target_mods=["q_proj", "up_proj", "down_proj"]), None))
    out = optlinear.export(model, tmp_path / "out", target=CT)
    assert adapted_layers(out / "adapter") <= layers_of(source)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(plain(out / "base"), out / "adapter")


@pytest.mark.parametrize("family", ["gpt_oss", "llama4"])
def test_an_adapter_with_one_lora_for_each_fused_expert_merges(family, tmp_path):
    sizes = SIZES | {"num_hidden_layers": 1, "head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 2}
    if family == "gpt_oss":
        config, experts = transformers.GptOssConfig(**sizes), "model.layers.0.mlp.experts"
        parts = {"gate_up_projs.1": ("gate_up_proj", slice(None)), "down_projs.1": ("down_proj", slice(None))}
    else:
        config, experts = transformers.Llama4TextConfig(**sizes), "model.layers.0.feed_forward.experts"
        parts = {"1.up_proj": ("gate_up_proj", slice(192, None)), "1.down_proj": ("down_proj", slice(None))}
    expected, tensors = plain(save_checkpoint(config, tmp_path / "base")), {}
    for name, (parameter, outputs) in parts.items():
        weight = expected.get_parameter(f"{experts}.{parameter}").data[1, :, outputs]
        a, b = 0.1 * torch.randn(4, weight.shape[0]), 0.1 * torch.randn(weight.shape[1], 4)
        weight += (b @ a).T
        tensors |= {
            f"base_model.model.{experts}.{name}.lora_{side}.weight": t for side, t in (("A", a), ("B", b))
        }
    peft.LoraConfig(r=4, lora_alpha=4, target_modules=list(parts)).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    merged = optlinear.merge_and_overwrite_lora(
        tmp_path / "base", tmp_path / "adapter", tmp_path / "out", weights="original"
    )
    close(logits(plain(merged)), logits(expected), 1e-4)


@pytest.mark.parametrize("name", ["experts", "text"])
def test_files_of_format_version_4_still_give_their_logits(name):
    folder = ROOT / "tests/fixtures/v4"
    assert json.loads((folder / name / "optlinear.json").read_text())["format_version"] == 4
    close(logits(load(folder / name, None), tokens() % 32), load_file(folder / "logits.safetensors")[name])


# The printed commands


def test_vllms_command_has_a_rank_that_it_takes_and_any_path_stays_one_word(tmp_path, monkeypatch):
    source = save_family("llama", tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    int4 = QuantizationConfig(format="int4")
    (words,) = export(load(source, LoRAConfig(24), int4), "served", target=CT)
    assert words == [
        "vllm",
        "serve",
        "served/base",
        "--enable-lora",
        "--lora-modules",
        "tuned=served/adapter",
        "--max-lora-rank",
        "32",
    ]
    (words,) = export(load(source, LoRAConfig(8), int4), "-a=b, $(c)", target=CT)
    assert (words[2], words[-1]) == ("./-a=b, $(c)/base", "8")
    assert json.loads(words[5])["path"] == "./-a=b, $(c)/adapter"
    with pytest.raises(optlinear.UnsupportedError, match="rank 513"):
        optlinear.export(load(source, LoRAConfig(513), int4), "other", target=CT)
