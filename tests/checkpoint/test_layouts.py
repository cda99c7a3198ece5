"""Checkpoints as other libraries ship them, against what those libraries decode."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, QuantizationConfig, report
from optlinear.layers.sites import frozen_weights, packed_sites
from optlinear.weight import frozen
from tests.prequantized import LAYOUTS, SHAPE, digests, save_block_fp8, save_layout, sha256
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    gradients,
    layers,
    load,
    logits,
    perturb,
    plain,
    save_random,
)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    made, root = {}, tmp_path_factory.mktemp("layouts")

    def get(name):
        if name not in made:
            made[name] = save_layout(name, root / name)
        return root / name, made[name]

    return get


def edited(source, folder, change=None, **quantization):
    shutil.copytree(source, folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}
    if change is not None:
        change(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_are_those_that_the_makers_decode_and_the_plan_is_exact(shipped, name, monkeypatch):
    folder, expected = shipped(name)
    # Runs of rows then begin inside the words and blocks that several rows share.
    monkeypatch.setattr(frozen, "CHUNK_ELEMENTS", 211)
    model = load(folder)
    assert digests(model) == expected
    held = report(model)
    assert optlinear.plan(folder, LORA).base_bytes == held.base_bytes
    # At these widths the few bytes that each row adds still count.
    assert held.base_bytes + held.dense_bytes < 1.15 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "name", ["mxfp4", "gptq4_ordered_experts", "modelopt_nvfp4_experts", "ct_int4_zeros"]
)
def test_a_shipped_base_trains_saves_and_merges_as_a_dense_one_does(shipped, name, tmp_path):
    folder, config = shipped(name)[0], LoRAConfig(4, 8, target_mods=["o_proj", "down_proj"])
    models = [load(folder, config, dtype=torch.float32)]
    optlinear.merge_and_dequantize_lora(models[0]).save_pretrained(tmp_path / "dense")
    perturb(models[0]).save_pretrained(tmp_path / "adapter")
    optlinear.save_base(models[0], tmp_path / "packed")
    for base in ("dense", "packed"):
        models.append(load(tmp_path / base, config, init={"allow_other_base": base == "dense"}))
        models[-1].load_state_dict(models[0].state_dict())
        close(gradients(models[-1]), gradients(models[0]), 1e-4)
    assert torch.equal(logits(copy.deepcopy(models[2])), logits(models[0]))
    optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    close(logits(plain(tmp_path / "merged")), logits(models[0]), 1e-4)
    merged, dense = (load_file(tmp_path / kind / "model.safetensors") for kind in ("merged", "dense"))
    assert merged.keys() == dense.keys()


def test_column_orders_are_traced_with_their_layer(shipped):
    layer = layers(load(shipped("gptq4_ordered")[0], dtype=torch.float32))["model.layers.0.mlp.down_proj"]
    x = torch.randn(3, layer.in_features)
    close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), x @ layer.full_weight().T)


def test_an_adapter_is_not_merged_into_a_base_that_lacks_its_codes(shipped, tmp_path):
    model = load(shipped("gptq4_ordered")[0])
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_dequantize_lora(model).save_pretrained(tmp_path / "dense")
    with pytest.raises(CheckpointError, match="Use that checkpoint"):
        optlinear.merge_and_overwrite_lora(tmp_path / "dense", tmp_path / "adapter", tmp_path / "merged")
    with pytest.raises(ConfigError, match="cannot be quantized"):
        frozen_weights(model)[0].encode(torch.ones(1, 64))


DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.block_sparse_moe.experts.1.w2"
SCALES = [
    ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales"),
    ("bnb_int8", f"{DOWN}.SCB"),
    ("channel_fp8", f"{DOWN}.weight_scale"),
    ("fp8_byte_scales", f"{DOWN}.weight_scale_inv"),
    ("ct_int4_experts", f"{EXPERT}.weight_scale"),
    ("ct_int8", f"{DOWN}.weight_scale"),
    ("ct_nvfp4", f"{EXPERT}.weight_global_scale"),
    ("modelopt_nvfp4", f"{DOWN}.weight_scale"),
    ("modelopt_nvfp4", f"{DOWN}.weight_scale_2"),
    ("gptq4_ordered", f"{DOWN}.scales"),
    ("awq", f"{DOWN}.scales"),
]
OTHER_PARTS = [
    ("ct_int4_zeros", f"{DOWN}.weight_zero_point"),
    ("ct_int4_zeros", f"{DOWN}.weight_shape"),
    ("gptq4_ordered", f"{DOWN}.g_idx"),
    ("gptq4_ordered", f"{DOWN}.qzeros"),
    ("awq", f"{DOWN}.qzeros"),
]


@pytest.mark.parametrize(("name", "key"), SCALES + OTHER_PARTS)
def test_a_missing_misshapen_or_non_finite_part_is_named(shipped, name, key, tmp_path):
    def double(tensors):
        tensors[key] = torch.cat([torch.atleast_1d(tensors[key])] * 2)

    def spoil(tensors):
        # All bits set is NaN in every float, and in E8M0.
        tensors[key].view(-1)[-1:].view(torch.uint8).fill_(255)

    changes = [lambda tensors: tensors.pop(key), double, *[spoil] * ((name, key) in SCALES or "g_idx" in key)]
    for index, change in enumerate(changes):
        with pytest.raises(CheckpointError, match=key):
            load(edited(shipped(name)[0], tmp_path / str(index), change))


@pytest.mark.parametrize(
    ("name", "key"),
    [("awq", "model.layers.0.mlp.act.scales"), ("modelopt_nvfp4", f"{DOWN}.pre_quant_scale")],
)
def test_a_scale_that_the_model_would_have_to_apply_is_refused(shipped, name, key, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        load(
            edited(
                shipped(name)[0], tmp_path / "base", lambda tensors: tensors.update({key: torch.ones(128)})
            )
        )


@pytest.mark.parametrize("name", ["ct_int8", "gptq4_v2", "bnb_int8", "mxfp4"])
def test_codes_are_never_taken_for_weights_when_the_config_is_silent(shipped, name, tmp_path):
    shutil.copytree(shipped(name)[0], tmp_path / "base")
    config = json.loads((tmp_path / "base/config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError):
        load(tmp_path / "base")


def test_modelopt_needs_no_entry_in_the_config(shipped, tmp_path):
    folder, expected = shipped("modelopt_nvfp4")
    shutil.copytree(folder, tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    model = load(tmp_path / "base")
    assert digests(model) == expected
    assert optlinear.plan(tmp_path / "base", LORA).base_bytes == report(model).base_bytes


def test_compressed_tensors_of_earlier_versions_have_column_orders(shipped, tmp_path):
    folder = shipped("ct_int4_zeros")[0]
    before = layers(load(folder))[DOWN].full_weight()
    moved = torch.randperm(128, generator=torch.Generator().manual_seed(0))

    def move_columns(tensors):
        from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

        codes = unpack_from_int32(tensors[f"{DOWN}.weight_packed"], 4, before.shape)
        tensors[f"{DOWN}.weight_packed"] = pack_to_int32(codes[:, moved], 4)
        tensors[f"{DOWN}.weight_g_idx"] = (moved // 32).int()

    model = load(edited(folder, tmp_path / "base", move_columns))
    assert torch.equal(layers(model)[DOWN].full_weight(), before[:, moved])


def test_llama_4s_fp8_experts_are_scaled_by_their_outputs(tmp_path):
    sizes = {"vocab_size": VOCAB, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Llama4TextConfig(
        **SHAPE, **sizes, intermediate_size_mlp=32, num_local_experts=2, pad_token_id=0
    )
    config.quantization_config, expected = None, {}
    source = save_random(config, tmp_path / "dense")
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": {}}
    (source / "config.json").write_text(json.dumps(fields))

    def quantize(tensors):
        for key in [key for key, weight in tensors.items() if weight.dim() == 3]:
            scale = tensors[key].abs().amax(dim=1, keepdim=True) / 448
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = scale if "gate_up" in key else scale.mT.contiguous()
            expected[key] = tensors[key].float() * scale

    model = load(edited(source, tmp_path / "fp8", quantize, quant_method="fbgemm_fp8"))
    dense = optlinear.merge_and_dequantize_lora(model).state_dict()
    assert len(expected) == 2
    close({key: dense[key] for key in expected}, expected, 0)


def with_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({name: v for name, v in config.items() if v is not None}))
    return folder


def assert_planned(folder, model):
    assert optlinear.plan(folder, LORA).base_bytes == report(model).base_bytes


def test_modelopts_fp8_is_known_by_its_side_file(shipped, tmp_path):
    folder, expected = shipped("modelopt_fp8")
    base = with_config(shutil.copytree(folder, tmp_path / "base"), quantization_config=None)
    model = load(base)
    assert digests(model) == expected
    assert_planned(base, model)
    model.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    close(logits(plain(merged)), logits(model), 5e-3)


@pytest.mark.parametrize("block", [(32, 32), (16, 64)])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama4_text"])
def test_block_fp8_experts_that_are_stored_transposed_stay_packed(family, block, tmp_path):
    text = SHAPE | {
        "vocab_size": VOCAB,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
    }
    if family == "llama4_text":
        config, auto = transformers.Llama4TextConfig(**text, num_local_experts=2), AutoModelForCausalLM
    else:
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 128}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 64,
        }
        config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
        auto = transformers.AutoModelForImageTextToText
    source = save_random(config, tmp_path / "dense", auto)
    if family == "qwen3_vl_moe":
        stored = load_file(source / "model.safetensors")
        turned = {key: (t.mT if ".experts." in key else t).contiguous().clone() for key, t in stored.items()}
        save_file(turned, source / "model.safetensors")
    dense = save_block_fp8(source, tmp_path / "fp8", block)
    save_file({key: tensor.clone() for key, tensor in dense.items()}, source / "model.safetensors")
    model = load(tmp_path / "fp8", auto=auto)
    assert {site.base.format.name for site in packed_sites(model) if site.is_experts} == {"fp8"}
    close(logits(model), logits(auto.from_pretrained(source)))


def test_nvfp4_experts_beside_block_fp8_load_and_are_planned(shipped, tmp_path):
    folder, expected = shipped("modelopt_nvfp4_experts")
    base, generator = shutil.copytree(folder, tmp_path / "base"), torch.Generator().manual_seed(0)
    tensors = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    expected = {key: digest for key, digest in expected.items() if "experts" in key}
    for key in [key for key in tensors if "self_attn" in key and key.endswith(".weight")]:
        rows = len(tensors[key])
        tensors = {name: t for name, t in tensors.items() if not name.startswith(key.removesuffix("weight"))}
        tensors[key] = torch.randn(rows, 64, generator=generator).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full((rows // 32, 2), 0.25)
        expected[key] = sha256(tensors[key].float() / 4)
    save_file(tensors, base / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "quant_algo": "MIXED_PRECISION"}
    settings |= {"quantized_layers": {"layers.0.block_sparse_moe.experts": {"quant_algo": "NVFP4"}}}
    model = load(with_config(base, quantization_config=settings | {"ignore": ["*.self_attn.*"]}))
    assert digests(model) == expected
    assert_planned(base, model)
    assert optlinear.plan(base, LORA).format == "fp8+nvfp4"


@pytest.mark.parametrize(("name", "is_nested"), [("ct_int4_zeros", True), ("gptq8", False)])
def test_the_tower_of_a_quantized_language_model_is_planned_as_it_loads(shipped, name, is_nested, tmp_path):
    folder = shipped(name)[0]
    text = json.loads((folder / "config.json").read_text())
    settings = text.pop("quantization_config")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=dict(text), vision_config=vision, dtype=text["dtype"])
    base = save_random(config, tmp_path / "base", transformers.AutoModelForImageTextToText)
    tensors = {
        k: t.clone() for k, t in load_file(base / "model.safetensors").items() if "language_model" not in k
    }
    tensors |= {f"language_model.{key}": t for key, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors")
    text["quantization_config"] = settings if is_nested else None
    with_config(base, text_config=text, quantization_config=None if is_nested else settings)
    assert_planned(base, load(base, auto=transformers.AutoModelForImageTextToText))


def test_the_plan_refuses_what_the_load_does(shipped):
    for lora, quant in ((LORA, NF4), (LoRAConfig(init="loftq"), QuantizationConfig(format="int4"))):
        for run in (load, optlinear.plan):
            with pytest.raises(ConfigError, match=r"quantize it twice|original weights"):
                run(shipped("awq")[0], lora, quant)


def test_auto_round_in_awqs_layout_is_read_as_awq_and_its_floats_are_refused(shipped, tmp_path):
    folder, expected = shipped("awq")
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "group_size": 32}
    base = with_config(shutil.copytree(folder, tmp_path / "base"), quantization_config=settings)
    assert digests(load(base)) == expected
    with_config(base, quantization_config=settings | {"data_type": "mx_fp"})
    for run in (load, optlinear.plan):
        with pytest.raises(optlinear.UnsupportedError, match="mx_fp"):
            run(base, LORA)
