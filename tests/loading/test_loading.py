import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, QuantizationConfig, report
from tests.support import (
    LORA,
    NF4,
    close,
    decoded_twin,
    gradients,
    layers,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
)

UP = "model.layers.1.mlp.up_proj.weight"


def edited(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unquantized_a_fresh_model_equals_the_plain_one(base, dtype, either_route):
    model = load(base, dtype=dtype)
    assert type(model) is transformers.LlamaForCausalLM
    assert type(model.lm_head) is nn.Linear
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert torch.equal(logits(model), logits(plain(base, dtype=dtype)))
    assert all(("lora_" in name) == p.requires_grad for name, p in model.named_parameters())


@pytest.mark.parametrize("base", ["llama", "gpt2", "mixtral"], indirect=True)
@pytest.mark.parametrize(("name", "error"), [("nf4", 0.1), ("fp8", 0.04), ("int8", 0.01)])
def test_quantized_it_equals_a_dense_model_with_the_decoded_weights(base, name, error):
    model = load(base, None, QuantizationConfig(format=name))
    twin, original = decoded_twin(model, base), plain(base).state_dict()
    close(logits(model), logits(twin), 1e-4)
    errors = [(t - original[k]).norm() / t.norm() for k, t in twin.state_dict().items() if t.dim() > 1]
    assert 0 < max(errors) < error


def test_the_usual_arguments_work(llama, tmp_path):
    expected = logits(plain(llama))
    plain(llama).save_pretrained(tmp_path / "a é" / "sub", max_shard_size="20KB")
    model, info = load(tmp_path / "a é", subfolder="sub", output_loading_info=True, device_map="cpu")
    assert not info["missing_keys"]
    assert torch.equal(logits(model), expected)
    assert load(llama, rms_norm_eps=0.5).model.norm.variance_epsilon == 0.5
    given = load(
        None,
        auto=transformers.LlamaForCausalLM,
        config=plain(llama).config,
        state_dict=plain(llama).state_dict(),
    )
    assert torch.equal(logits(given), expected)


@pytest.mark.parametrize("style", ["zip", "legacy", "strided"])
def test_bin_files_load(tied, tmp_path, style):
    shutil.copy(tied / "config.json", tmp_path)
    state = plain(tied).state_dict()
    if style == "strided":
        state[UP] = state[UP].T.contiguous().T
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=style != "legacy")
    if style == "legacy" and torch.__version__ >= "2.16":
        with pytest.raises(CheckpointError, match="not in the zipfile format"):
            load(tmp_path)
        return
    model = load(tmp_path)
    assert torch.equal(logits(model), logits(plain(tied)))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "options",
    [
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"device_map": "meta"},
        {"max_memory": {"cpu": "1GB"}},
        {"weights_only": False},
        {"tp_plan": "auto"},
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(llama, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        load(llama, **options)


@pytest.mark.parametrize("key", [UP, "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("fault", ["missing", "misshapen", "nan", "inf"])
@pytest.mark.parametrize("quant", [None, NF4])
def test_a_bad_tensor_is_named_and_the_next_load_works(llama, tmp_path, key, fault, quant):
    def change(tensors):
        if fault == "missing":
            del tensors[key]
        elif fault == "misshapen":
            tensors[key] = tensors[key][:-1].clone()
        else:
            tensors[key].view(-1)[-1] = float(fault)

    with pytest.raises(CheckpointError, match=key):
        load(edited(llama, tmp_path, change), quant=quant, ignore_mismatched_sizes=True)
    assert len(layers(load(llama))) == 14


@pytest.mark.parametrize("fault", ["truncated", "missing", "empty"])
def test_a_bad_file_is_named(llama, tmp_path, fault):
    plain(llama).save_pretrained(tmp_path, max_shard_size="20KB")
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    if fault == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: -9 if fault == "truncated" else 0])
    with pytest.raises(CheckpointError, match=file.name):
        load(tmp_path)


def test_experts_load_from_per_expert_or_fused_keys_and_a_missing_one_is_named(mixtral, tmp_path):
    key = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    fused = save_random(plain(mixtral).config, tmp_path / "fused", save_original_format=False)
    assert key in load_file(mixtral / "model.safetensors")
    assert key not in load_file(fused / "model.safetensors")
    for folder in (mixtral, fused):
        close(logits(load(folder)), logits(plain(folder)))
    with pytest.raises(CheckpointError, match=key):
        load(edited(mixtral, tmp_path / "gap", lambda tensors: tensors.pop(key)))
    with pytest.raises(CheckpointError, match=key):
        load(edited(mixtral, tmp_path / "thin", lambda tensors: tensors.update({key: torch.ones(3, 3)})))


def test_sharding_that_does_not_divide_the_launch_is_refused_before_reading(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="torchrun --nproc-per-node 8"):
        load(tmp_path, LoRAConfig(base_weight_sharding=8))


def test_an_adapter_folder_loads_with_its_base(llama, tmp_path):
    model = perturb(load(llama, LORA, NF4))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, None, NF4)), logits(model))


@pytest.mark.parametrize("base", ["tied", "gpt2", "mixtral"], indirect=True)
@pytest.mark.parametrize("quant", [None, NF4])
def test_a_saved_base_reopens_bit_for_bit_and_only_inside_init(base, quant, tmp_path):
    model = perturb(load(base, LORA, quant, dtype=torch.bfloat16))
    optlinear.save_base(model, tmp_path)
    reopened = load(tmp_path)
    assert report(reopened).base_bytes == report(model).base_bytes
    with optlinear.adapters_disabled(model):
        assert torch.equal(logits(reopened), logits(model))
    with pytest.raises(OSError, match=r"optlinear\.Init"):
        plain(tmp_path)
    if quant is not None:
        with pytest.raises(ConfigError, match="quantize it twice"):
            load(tmp_path, quant=QuantizationConfig())
    with pytest.raises(CheckpointError, match="own folder"):
        optlinear.save_base(model, base)


def test_a_saved_base_from_a_later_release_is_refused(llama, tmp_path):
    optlinear.save_base(load(llama, None, NF4), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="format_version 99"):
        load(tmp_path)


def test_a_model_with_no_adapter_does_not_save_an_incomplete_checkpoint(llama, tmp_path):
    with pytest.raises(optlinear.StateError, match="save_base"):
        load(llama, None, NF4).save_pretrained(tmp_path)
    with pytest.raises(optlinear.StateError, match="packed weights"):
        load(llama).model.save_pretrained(tmp_path)


def test_a_new_task_head_is_trained_saved_and_merged(llama, tmp_path):
    import peft

    auto = transformers.AutoModelForSequenceClassification
    model = perturb(load(llama, auto=auto, num_labels=3))
    model.train()(input_ids=torch.tensor([[4, 5, 6]]), labels=torch.tensor([2])).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert any(name.startswith("score") for name, p in model.named_parameters() if p.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(auto.from_pretrained(llama, num_labels=3), tmp_path / "adapter")
    close(logits(stock), logits(model))
    reloaded = load(llama, auto=auto, num_labels=3)
    optlinear.load_adapter(reloaded, tmp_path / "adapter")
    assert torch.equal(logits(reloaded), logits(model))
    optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged")
    close(logits(auto.from_pretrained(tmp_path / "merged")), logits(model))


def test_a_base_model_and_an_encoder_decoder_load(llama, tmp_path):
    ids = torch.tensor([[4, 5, 6]])
    bare = load(llama, auto=transformers.AutoModel)
    assert torch.equal(bare(ids)[0], transformers.AutoModel.from_pretrained(llama)(ids)[0])
    auto = transformers.AutoModelForSeq2SeqLM
    config = transformers.T5Config(
        vocab_size=96, d_model=16, d_kv=4, d_ff=24, num_layers=2, decoder_start_token_id=0
    )
    save_random(config, tmp_path, auto)
    model = load(tmp_path, auto=auto)
    close(model(ids, labels=ids).loss, auto.from_pretrained(tmp_path)(ids, labels=ids).loss)
    assert all(gradient.any() for gradient in gradients(perturb(model)).values())


def test_an_encoder_gets_its_missing_pooler_as_part_of_the_new_head(tmp_path):
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24
    )
    save_random(config, tmp_path, transformers.AutoModelForMaskedLM)
    model = load(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    whole = {
        name.partition(".adapters")[0]
        for name, p in model.named_parameters()
        if p.requires_grad and "lora" not in name
    }
    assert whole == {"bert.pooler.dense", "classifier"}


def test_loftq_starts_nearer_the_original_and_exports_correctly(tmp_path):
    import peft

    base = save_random(llama_config(), tmp_path / "base")
    original, config = plain(base), LoRAConfig(8, 16, init="loftq")
    model = load(base, config, NF4)
    for name, layer in layers(model).items():
        error = original.get_submodule(name).weight - layer.full_weight()
        left, right = layer.adapters["default"].factors()
        best = torch.linalg.svdvals(error)[8:].norm()
        assert best * 0.999 <= (error - left @ right).norm() <= best * 1.02
    model.save_pretrained(tmp_path / "start")
    close(logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "start")), logits(original))
    perturb(model).save_pretrained(tmp_path / "trained")
    reloaded = load(base, None, NF4)
    optlinear.load_adapter(reloaded, tmp_path / "trained")
    close(logits(reloaded), logits(model))
    stock = peft.PeftModel.from_pretrained(plain(base), tmp_path / "trained")
    for weights, expected in (("dequantized", model), ("original", stock)):
        optlinear.merge_and_overwrite_lora(base, tmp_path / "trained", tmp_path / weights, weights=weights)
        close(logits(plain(tmp_path / weights)), logits(expected), 1e-4)
