import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import optlinear
from optlinear import ConfigError, LoRAConfig, PVeRAConfig, StateError
from optlinear.cli import main
from tests.support import LORA, NF4, close, layers, load, logits, perturb, plain, word_tokenizer

CASES = [
    ("llama", LORA),
    ("llama", PVeRAConfig(r=8)),
    ("gpt2", LORA),
    ("llama", LoRAConfig(4, 8, use_dora=True)),
    ("gpt2", LoRAConfig(4, 8, use_dora=True)),
    ("tied", LoRAConfig(4, modules_to_save=["lm_head", "norm"])),
    ("mixtral", LoRAConfig(2, target_mods=["experts", "q_proj"])),
]
cases = pytest.mark.parametrize(("base", "config"), CASES, indirect=["base"])


@cases
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.3)])
def test_merging_in_place_keeps_the_logits_and_unmerging_is_exact(base, config, dtype, tolerance):
    model = perturb(load(base, config, dtype=dtype), std=0.03)
    expected, layer = logits(model), next(iter(layers(model).values()))
    weight = layer.full_weight()
    for _ in range(2):
        optlinear.merge_adapters(model, safe_merge=True)
    assert not torch.equal(layer.full_weight(), weight)
    if dtype == torch.float32 or "mixtral" not in base.name:
        close(logits(model), expected, tolerance)
    with optlinear.adapters_disabled(model):
        assert torch.equal(layer.full_weight(), weight)
    with pytest.raises(StateError, match="unmerge_adapters"):
        optlinear.delete_adapter(model, "default")
    optlinear.unmerge_adapters(model)
    assert torch.equal(layer.full_weight(), weight)
    assert torch.equal(logits(model), expected)


def test_a_refused_merge_changes_nothing(llama):
    with pytest.raises(StateError, match="merge_and_dequantize_lora"):
        optlinear.merge_adapters(load(llama, LORA, NF4))
    model = perturb(load(llama))
    model.model.layers[1].mlp.down_proj.adapters["default"].lora_B.data[0, 0] = torch.inf
    with pytest.raises(optlinear.NonFiniteError, match="down_proj"):
        optlinear.merge_adapters(model, safe_merge=True)
    for name, layer in layers(model).items():
        assert torch.equal(layer.full_weight(), plain(llama).get_submodule(name).weight)


@cases
def test_the_dequantized_model_is_plain_and_has_the_live_logits(base, config, tmp_path):
    model = perturb(load(base, config, NF4))
    expected, merged = logits(model), optlinear.merge_and_dequantize_lora(model)
    assert not any(type(module).__module__.startswith("optlinear") for module in merged.modules())
    merged.save_pretrained(tmp_path)
    close(logits(merged), expected, 1e-4)
    close(logits(plain(tmp_path)), expected, 1e-4)
    assert torch.equal(logits(model), expected)


def test_a_hand_built_model_dequantizes_too():
    with optlinear.Init(LORA, NF4, device="cpu"):
        model = perturb(optlinear.init_lora(nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3))))
    merged, x = optlinear.merge_and_dequantize_lora(model), torch.randn(4, 9)
    assert [type(module) for module in merged] == [nn.Linear, nn.Tanh, nn.Linear]
    close(merged(x), model(x))


@cases
def test_file_to_file_merges_into_the_dequantized_or_the_original_base(base, config, tmp_path):
    model, adapter = perturb(load(base, config, NF4)), tmp_path / "adapter"
    model.save_pretrained(adapter)
    optlinear.merge_and_overwrite_lora(base, adapter, tmp_path / "seen", max_shard_size="30KB")
    assert len(list((tmp_path / "seen").glob("*.safetensors"))) > 1
    close(logits(plain(tmp_path / "seen")), logits(model), 1e-4)
    assert main(["merge", str(base), str(adapter), str(tmp_path / "original"), "--weights", "original"]) == 0
    stock = peft.PeftModel.from_pretrained(plain(base), adapter)
    close(logits(plain(tmp_path / "original")), logits(stock), 1e-4)
    assert (
        load_file(tmp_path / "original/model.safetensors").keys()
        >= load_file(base / "model.safetensors").keys()
    )


def test_a_packed_base_merges_too(llama, tmp_path):
    model = perturb(load(llama, LORA, NF4))
    model.save_pretrained(tmp_path / "adapter")
    optlinear.save_base(model, tmp_path / "base")
    optlinear.merge_and_overwrite_lora(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    close(logits(plain(tmp_path / "out")), logits(model), 1e-4)


def test_the_output_is_replaced_only_on_request_and_has_the_tokenizer(llama, tmp_path):
    base, adapter, output = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    plain(llama).save_pretrained(base)
    word_tokenizer().save_pretrained(base)
    model = perturb(load(base))
    model.save_pretrained(adapter)
    plain(llama).save_pretrained(output, max_shard_size="20KB")
    with pytest.raises(ConfigError, match="overwrite"):
        optlinear.merge_and_overwrite_lora(base, adapter, output)
    with pytest.raises(ConfigError, match="base's own folder"):
        optlinear.merge_and_overwrite_lora(base, adapter, base, overwrite=True)
    optlinear.merge_and_overwrite_lora(base, adapter, output, overwrite=True)
    assert [file.name for file in output.glob("model*")] == ["model.safetensors"]
    assert (output / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    close(logits(plain(output)), logits(model), 1e-4)
