import dataclasses

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from optlinear import ConfigError, Init, LoRAConfig, PVeRAConfig, QuantizationConfig, report
from optlinear.basics.sizes import parse_size
from tests.support import PROJECTIONS, layers, load


@pytest.mark.parametrize(
    ("cls", "field", "value"),
    [
        *((LoRAConfig, "lora_r", value) for value in (0, -1, 1.5, True, "8", 10**9)),
        *((LoRAConfig, "lora_alpha", value) for value in (0, float("nan"), "16")),
        *((LoRAConfig, "lora_dropout", value) for value in (-0.1, 1)),
        *((LoRAConfig, "base_weight_sharding", value) for value in (0, "all", 1.0)),
        *((LoRAConfig, "target_mods", value) for value in ([], "(", [1])),
        (LoRAConfig, "offload", True),
        (LoRAConfig, "offload_ratio", 0.5),
        (LoRAConfig, "modules_to_save", "lm_head"),
        *((LoRAConfig, "init", value) for value in ("corda", "pissa_niter_N", "pissa_niter_99999", True)),
        *((LoRAConfig, "eva_config", value) for value in ({"rho": 2}, {"rho": 0}, {"tao": 1}, 3)),
        (PVeRAConfig, "r", 0),
        (PVeRAConfig, "kl_weight", -1),
        (PVeRAConfig, "save_projection", "no"),
        (QuantizationConfig, "q_bits", 5),
        (QuantizationConfig, "mantissa_bits", 4),
        (QuantizationConfig, "group_size", 0),
        (QuantizationConfig, "format", "nf2"),
        (QuantizationConfig, "q_dtype", torch.int32),
    ],
)
def test_a_wrong_value_fails_by_name_when_the_config_is_made(cls, field, value):
    with pytest.raises(ConfigError, match=field):
        cls(**{field: value})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "fp8"),
        ({"mantissa_bits": 2}, "fp8_e5m2"),
        ({"q_bits": 6}, "fp6"),
        ({"q_bits": 6, "mantissa_bits": 3}, "fp6"),
        ({"q_bits": 12}, "fp12"),
        ({"q_bits": 4}, "fp4"),
        ({"format": " NF4"}, "nf4"),
        ({"format": "Int8"}, "int8"),
    ],
)
def test_formats_are_reached_by_bits_or_by_name(fields, name):
    config = QuantizationConfig(**fields)
    assert config.format == name
    assert dataclasses.replace(config, group_size=16).format == name


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(ConfigError, match="contradicts"):
        QuantizationConfig(q_bits=8, format="nf4")
    with pytest.raises(ConfigError, match="4 in Init but 2"):
        Init(LoRAConfig(base_weight_sharding=2), base_weight_sharding=4)
    with pytest.raises(ConfigError, match="tokenizer"):
        Init(new_tokens=["<a>"])
    with pytest.raises(ConfigError, match="quant_config"):
        Init(LoRAConfig(init="loftq"))


def test_deepspeeds_own_configs_adapt_a_model_that_is_no_llama(gpt2):
    from deepspeed import linear

    model = load(gpt2, linear.LoRAConfig(lora_r=2), linear.QuantizationConfig(q_bits=6))
    assert len(report(model).adapted) == 8
    assert {layer.base.format.spec.rpartition("/")[0] for layer in layers(model).values()} == {"fp6/512"}
    assert len(report(load(gpt2, LoRAConfig(2, target_mods=PROJECTIONS))).adapted) == 8


def test_peft_and_bitsandbytes_configs_are_honoured(llama):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 3})
    quant = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["mlp"])
    model = load(llama, lora, quant)
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.adapters["default"].r, attention.v_proj.adapters["default"].r) == (2, 3)
    assert len(report(model).quantized) == 8
    assert attention.k_proj.base.format.name == "nf4"


@pytest.mark.parametrize(
    ("lora", "quant", "field"),
    [
        (peft.LoraConfig(lora_bias=True), None, "lora_bias"),
        (peft.LoraConfig(init_lora_weights="mica"), None, "init_lora_weights"),
        (peft.LoraConfig(layer_replication=[(0, 1)]), None, "layer_replication"),
        (peft.IA3Config(), None, "IA3"),
        ({"lora_r": 8}, None, "lora_config"),
        (None, BitsAndBytesConfig(load_in_8bit=True, llm_int8_has_fp16_weight=True), "has_fp16_weight"),
        (None, BitsAndBytesConfig(load_in_4bit=True, llm_int8_threshold=3.0), "llm_int8_threshold"),
    ],
)
def test_a_foreign_field_that_cannot_be_honoured_is_refused_by_name(lora, quant, field):
    with pytest.raises(ConfigError, match=field):
        Init(lora, quant)


def test_a_compute_dtype_other_than_the_models_is_refused(llama):
    quant = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    with pytest.raises(ConfigError, match="bnb_4bit_compute_dtype"):
        load(llama, quant=quant)
    assert load(llama, quantization_config=quant, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("80GB", 80e9),
        (" 80 GiB ", 80 * 2**30),
        ("1.5tb", 1.5e12),
        ("512M", 512e6),
        ("7", 7),
        ("2\xa0kB", 2e3),
    ],
)
def test_sizes_parse_as_people_write_them(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "0", "1,500 GB", "80 GX", "9" * 400])
def test_an_ambiguous_size_is_refused(text):
    with pytest.raises(ConfigError, match="not a size"):
        parse_size(text)
