import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import optlinear
from optlinear import CheckpointError, ConfigError, QuantizationConfig, UnsupportedError, report
from tests.prequantized import save_bitsandbytes, save_block_fp8
from tests.support import LORA, NF4, close, layers, llama_config, load, logits, perturb, plain, save_random


@pytest.mark.parametrize("base", ["llama", "gpt2"], indirect=True)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
def test_bitsandbytes_weights_are_exactly_those_that_it_decodes(base, kind, double, tmp_path):
    expected = save_bitsandbytes(base, tmp_path, kind, double)
    for quant in (None, QuantizationConfig(format=kind)):
        close({name: m.full_weight() for name, m in layers(load(tmp_path, LORA, quant)).items()}, expected, 0)


def test_bitsandbytes_in_bf16_storage_keeps_its_size_and_merges(tmp_path):
    base = save_random(llama_config(hidden_size=128, intermediate_size=256), tmp_path / "base")
    expected = save_bitsandbytes(base, tmp_path / "bnb", "nf4", True, torch.bfloat16, torch.bfloat16)
    model = perturb(load(tmp_path / "bnb"), std=0.01)
    close({name: layer.full_weight() for name, layer in layers(model).items()}, expected, 0)
    assert report(model).base_bytes == sum(weight.numel() for weight in expected.values()) * 4.5 / 8
    assert optlinear.plan(tmp_path / "bnb", LORA).base_bytes == report(model).base_bytes
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_overwrite_lora(tmp_path / "bnb", tmp_path / "adapter", tmp_path / "merged")
    close(plain(tmp_path / "merged").state_dict(), optlinear.merge_and_dequantize_lora(model).state_dict(), 0)


@pytest.mark.parametrize("base", ["llama", "mixtral", "fused"])
def test_block_fp8_weights_are_their_codes_times_their_scales(base, request, tmp_path):
    source = request.getfixturevalue("mixtral" if base == "fused" else base)
    if base == "fused":
        source = save_random(plain(source).config, tmp_path / "fused", save_original_format=False)
    shutil.copytree(source, tmp_path / "dense")
    save_file(
        save_block_fp8(source, tmp_path / "fp8"), tmp_path / "dense/model.safetensors", {"format": "pt"}
    )
    model = load(tmp_path / "fp8")
    assert {layer.format for layer in report(model).layers} == {"fp8", None}
    close(optlinear.merge_and_dequantize_lora(model).state_dict(), plain(tmp_path / "dense").state_dict(), 0)
    close(logits(model), logits(plain(tmp_path / "dense")), 1e-4)


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("method", "removed", "added"),
    [
        ("bnb", f"{UP}.absmax", None),
        ("bnb", f"{UP}.nested_absmax", None),
        ("bnb", f"{UP}.quant_state.bitsandbytes__nf4", None),
        ("fp8", f"{UP}_scale_inv", None),
        ("fp8", None, "lm_head.weight_scale_inv"),
    ],
)
def test_a_missing_or_unused_scale_is_an_error(llama, tmp_path, method, removed, added):
    save_bitsandbytes(llama, tmp_path, "nf4", True) if method == "bnb" else save_block_fp8(llama, tmp_path)
    tensors = {
        key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items() if key != removed
    }
    save_file(tensors | ({added: torch.ones(1, 1)} if added else {}), tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=added or UP):
        load(tmp_path)


def test_nothing_is_quantized_twice(llama, tmp_path):
    save_block_fp8(llama, tmp_path)
    with pytest.raises(ConfigError, match="twice"):
        load(tmp_path, LORA, NF4)


def _group(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (_group(num_bits=3), "int3"),
        (_group("dense"), "dense"),
        (_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            _group() | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "rotate",
        ),
    ],
)
def test_other_methods_are_refused_by_name_before_any_weight_is_read(llama, tmp_path, config, name):
    fields = json.loads((llama / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UnsupportedError, match=name):
        load(tmp_path)
