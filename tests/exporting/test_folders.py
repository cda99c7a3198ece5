"""Exports for bitsandbytes and compressed-tensors, opened by stock transformers and PEFT."""

import json
import warnings

import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import optlinear
from optlinear import (
    ConfigError,
    LoRAConfig,
    PVeRAConfig,
    QuantizationConfig,
    StateError,
    UnsupportedError,
    cli,
)
from optlinear.layers.sites import packed_sites
from tests.prequantized import SHAPE, save_layout
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    gpt2_config,
    layers,
    llama_config,
    load,
    logits,
    mixtral_config,
    perturb,
    plain,
    save_random,
    tokens,
    word_tokenizer,
)

CT, BNB = "compressed-tensors", "bitsandbytes"
INT4 = QuantizationConfig(format="int4")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    configs = {
        "llama": llama_config(
            **SHAPE | {"intermediate_size": 192}, attention_bias=True, tie_word_embeddings=True
        ),
        "mixtral": mixtral_config(**SHAPE),
        "gpt2": gpt2_config(),
    }
    configs["gpt2"].n_embd = 64
    folders = {name: save_random(config, tmp_path_factory.mktemp(name)) for name, config in configs.items()}
    for folder in folders.values():
        word_tokenizer().save_pretrained(folder)
    return folders


def stock_base(folder):
    """As a user of the stock libraries opens it."""
    config = json.loads((folder / "config.json").read_text())
    if config["quantization_config"].get("format") == "float-quantized" and config["dtype"] != "float32":
        return plain(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    model = plain(folder, device_map="cpu")
    # In its first forward, compressed-tensors gives each layer the weight that PEFT looks for.
    if config["quantization_config"]["quant_method"] == CT:
        logits(model)
    return model


def served(folder):
    return peft.PeftModel.from_pretrained(stock_base(folder / "base"), folder / "adapter")


def their_weight(model, site):
    weight = model.get_parameter(site.key)
    if isinstance(weight, bitsandbytes.nn.Params4bit):
        return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.mT.flatten(0, -2) if site.transposed else weight.flatten(0, -2)


def assert_same_base(model, folder):
    stock = stock_base(folder)
    for site in packed_sites(model):
        assert torch.equal(their_weight(stock, site), site.base.dense()), site.key


def tensors_in(folder):
    return {
        f"{file.relative_to(folder)}:{key}": t
        for file in folder.rglob("*.safetensors")
        for key, t in load_file(file).items()
    }


def assert_same_files(first, second):
    one, other = tensors_in(first), tensors_in(second)
    assert one.keys() == other.keys()
    for key, tensor in one.items():
        assert torch.equal(tensor.reshape(-1).view(torch.uint8), other[key].reshape(-1).view(torch.uint8)), (
            key
        )
    assert {f.name for f in first.rglob("*")} == {f.name for f in second.rglob("*")}


@pytest.mark.parametrize(
    ("target", "name", "group", "base", "dtype"),
    [
        (BNB, "nf4", None, "llama", torch.float32),
        (BNB, "nf4", 128, "llama", torch.bfloat16),
        (BNB, "bnb_fp4", None, "llama", torch.float16),
        (BNB, "nf4", None, "gpt2", torch.float32),
        (BNB, "nf4", None, "mixtral", torch.float32),
        (CT, "int4", None, "llama", torch.float32),
        (CT, "int4", 128, "llama", torch.float16),
        (CT, "int4", None, "mixtral", torch.bfloat16),
        (CT, "int8", None, "llama", torch.bfloat16),
        (CT, "int8", 4096, "mixtral", torch.float32),
        (CT, "fp8", 4096, "llama", torch.bfloat16),
        (CT, "fp8", 128, "llama", torch.float32),
        (CT, "fp8", None, "mixtral", torch.bfloat16),
        (CT, "mxfp4", None, "llama", torch.bfloat16),
        (CT, "mxfp4", None, "mixtral", torch.bfloat16),
        (CT, "nvfp4", None, "llama", torch.bfloat16),
    ],
    ids=lambda value: str(value).removeprefix("torch."),
)
def test_stock_libraries_get_the_very_base_and_the_trained_model(
    bases, target, name, group, base, dtype, tmp_path
):
    config = LoRAConfig(4, 8, target_mods=["o_proj", "down_proj"]) if base == "mixtral" else LORA
    model = perturb(
        load(bases[base], config, QuantizationConfig(format=name, group_size=group), dtype=dtype), std=0.05
    )
    optlinear.export(model, tmp_path / "live", target=target)
    assert_same_base(model, tmp_path / "live/base")
    with optlinear.adapters_disabled(model):
        effect = logits(model)
    effect = (logits(model) - effect).float().norm()
    error = (logits(served(tmp_path / "live")) - logits(model)).float().norm()
    assert error < (1e-4 if dtype == torch.float32 else 0.1) * effect
    model.save_pretrained(tmp_path / "adapter")
    assert cli.main(["export", str(tmp_path / "adapter"), str(tmp_path / "files"), "--target", target]) == 0
    assert_same_files(tmp_path / "live", tmp_path / "files")
    again = load(tmp_path / "live/base", None)
    for site, twin in zip(packed_sites(model), packed_sites(again), strict=True):
        assert torch.equal(site.base.dense(), twin.base.dense())


@pytest.mark.parametrize(
    ("target", "name"), [(BNB, "nf4"), *((CT, name) for name in ("int4", "int8", "fp8", "mxfp4", "nvfp4"))]
)
def test_a_calibrated_base_is_exported_live_and_from_its_saved_folder(bases, target, name, tmp_path):
    config, quant = LoRAConfig(4, 8, init="residual"), QuantizationConfig(format=name)
    model = load(bases["llama"], config, quant, init={"calibration": tokens(8, 32)}, dtype=torch.bfloat16)
    optlinear.export(perturb(model), tmp_path / "live", target=target)
    assert_same_base(model, tmp_path / "live/base")
    optlinear.save_base(model, tmp_path / "packed")
    model.save_pretrained(tmp_path / "adapter")
    optlinear.export(tmp_path / "adapter", tmp_path / "files", target=target, base=tmp_path / "packed")
    assert_same_files(tmp_path / "live", tmp_path / "files")


@pytest.mark.parametrize("layout", ["awq", "gptq8", "ct_int4_zeros", "ct_fp8_block", "ct_mxfp4", "bnb_int8"])
def test_a_shipped_base_is_exported_as_it_came(layout, tmp_path):
    save_layout(layout, tmp_path / "shipped")
    model = load(tmp_path / "shipped")
    optlinear.export(model, tmp_path / "out", target=BNB if "bnb" in layout else CT)
    for site, twin in zip(packed_sites(model), packed_sites(load(tmp_path / "out/base")), strict=True):
        assert torch.equal(site.base.dense(), twin.base.dense())
    if "bnb" not in layout:
        assert_same_base(model, tmp_path / "out/base")


def test_nvfp4_experts_are_packed_only_where_transformers_will_not_misread_them(tmp_path):
    save_layout("ct_nvfp4", tmp_path / "shipped")
    model = load(tmp_path / "shipped", None)
    with pytest.warns(UserWarning, match="target='vllm'"):
        optlinear.export(model, tmp_path / "for-all", target=CT)
    assert_same_base(model, tmp_path / "for-all/base")
    optlinear.export(model, tmp_path / "out", target="vllm")
    with pytest.raises(OSError, match="transformers-misreads-these-experts"):
        plain(tmp_path / "out/base")
    close(logits(load(tmp_path / "out/base", None)), logits(model), 0)
    shipped, ours = (load_file(tmp_path / name / "model.safetensors") for name in ("shipped", "out/base"))
    assert ours.keys() == {key for key in shipped if "input_global_scale" not in key}
    assert all(torch.equal(tensor.float(), shipped[key].float()) for key, tensor in ours.items())


def test_a_row_of_huge_weights_leaves_fused_layers_one_global_scale(bases, tmp_path):
    source = plain(bases["llama"], dtype=torch.bfloat16)
    source.model.layers[0].self_attn.k_proj.weight.data[3, 5] = 70
    source.save_pretrained(tmp_path / "huge")
    model = load(tmp_path / "huge", LORA, QuantizationConfig(format="nvfp4"))
    assert abs(layers(model)["model.layers.0.self_attn.k_proj"].full_weight()[3, 5] - 70) < 7
    optlinear.export(model, tmp_path / "out", target=CT)
    assert_same_base(model, tmp_path / "out/base")
    scales = [t for key, t in tensors_in(tmp_path / "out").items() if "attn" in key and "global" in key]
    assert torch.cat(scales).tolist() == [32] * 4


ADAPTERS = {
    "pvera": PVeRAConfig(r=8),
    "ranks": LoRAConfig(4, 8, use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"up_proj": 1}),
    "loftq": LoRAConfig(4, 8, init="loftq"),
    "pissa": LoRAConfig(4, 8, init="pissa"),
    "modules": peft.LoraConfig(
        r=4, bias="all", modules_to_save=["lm_head", "norm"], target_modules=["q_proj"]
    ),
    "tables": LoRAConfig(4, 8, target_mods=["embed_tokens", "q_proj"]),
    "tokens": LORA,
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_all_that_was_trained_is_in_the_base_or_in_plain_lora(bases, kind, tmp_path):
    options = {"embedding_format": "int8"} if kind == "tokens" else {"skip_modules": ["gate_proj"]}
    model, tokenizer, ids = (
        load(bases["llama"], ADAPTERS[kind], NF4, init=options),
        word_tokenizer(),
        tokens(),
    )
    if kind == "tokens":
        optlinear.add_new_tokens(model, tokenizer, ["<end>"])
        ids[:, 3], tokenizer.chat_template = VOCAB, "{{ messages[0].content }}<end>"
        model.generation_config.eos_token_id = [2, VOCAB]
    model.config.use_cache = False
    perturb(model).save_pretrained(tmp_path / "adapter")
    for source in (model, tmp_path / "adapter"):
        out = optlinear.export(source, tmp_path / "out", target=BNB, overwrite=True)
        stock = served(out)
        close(logits(stock, ids), logits(model, ids), 2e-4)
        assert stock.config.use_cache
        assert all(
            ".lora_" in key and "_proj." in key
            for key in load_file(out / "adapter/adapter_model.safetensors")
        )
        fields = json.loads((out / "adapter/adapter_config.json").read_text())
        assert fields["r"] == fields["lora_alpha"] and not (fields["rank_pattern"] or fields["alpha_pattern"])
        saved = transformers.AutoTokenizer.from_pretrained(out / "base")
        assert (len(saved), saved.chat_template) == (len(tokenizer), tokenizer.chat_template)
        assert stock.generation_config.eos_token_id == model.generation_config.eos_token_id
    # The adapter names the base beside it.
    close(logits(plain(out / "adapter", device_map="cpu"), ids), logits(model, ids), 2e-4)


def test_active_adapters_are_exported_as_one(bases, tmp_path):
    model = load(bases["llama"], LORA, INT4)
    optlinear.add_adapter(model, PVeRAConfig(r=8, target_mods=["q_proj"]), "second")
    optlinear.set_adapter(model, ["default", "second"])
    optlinear.export(perturb(model), tmp_path, target=CT)
    close(logits(served(tmp_path)), logits(model), 2e-4)


@pytest.mark.parametrize(
    ("target", "name", "error"),
    [(BNB, None, 0.012), (CT, None, 0.012), (BNB, "nf4", 0.09), (CT, "fp8", 0.03)],
)
def test_a_merged_export_is_one_model_of_8_bits_by_default(bases, target, name, error, tmp_path):
    model = perturb(load(bases["llama"], LoRAConfig(4, 8, use_dora=True), QuantizationConfig(format="fp6")))
    model.save_pretrained(tmp_path / "adapter")
    for source, out in ((model, "live"), (tmp_path / "adapter", "files")):
        optlinear.export(
            source, tmp_path / out, target=target, merge=True, merge_format=name, max_shard_size=30_000
        )
    assert_same_files(tmp_path / "live", tmp_path / "files")
    assert (tmp_path / "live/model.safetensors.index.json").exists()
    merged, again = optlinear.merge_and_dequantize_lora(model), load(tmp_path / "live", None)
    for site in packed_sites(again):
        exact = merged.get_parameter(site.key)
        assert site.base.format.name == (name or "int8")
        assert (site.base.dense() - exact).norm() < error * exact.norm()
    # bitsandbytes' 8 bits quantize the activations too.
    stock = logits(plain(tmp_path / "live", device_map="cpu"))
    assert (stock - logits(again)).norm() < (0.05 if (target, name) == (BNB, None) else 1e-4) * stock.norm()


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        (BNB, "int4", "formats nf4"),
        (CT, "nf4", "int4, int8, fp8, mxfp4, nvfp4"),
        ("gguf", "nf4", "iq4_nl, int4"),
        (BNB, None, "formats nf4"),
    ],
)
def test_a_format_that_would_be_quantized_again_is_refused(bases, target, name, message, tmp_path):
    model = load(bases["llama"], LORA, name and QuantizationConfig(format=name))
    with pytest.raises(UnsupportedError, match=message):
        optlinear.export(model, tmp_path / "out", target=target)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("layout", "dtype", "message"),
    [
        ("gptq4_ordered", "auto", "act-order"),
        ("modelopt_nvfp4", "auto", "divides"),
        ("awq", "bfloat16", "rounded"),
    ],
)
def test_a_refusal_on_the_way_leaves_the_earlier_export(bases, layout, dtype, message, tmp_path):
    save_layout(layout, tmp_path / "shipped")
    out = optlinear.export(load(bases["llama"], LORA, INT4), tmp_path / "out", target=CT)
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    with pytest.raises(UnsupportedError, match=message):
        optlinear.export(load(tmp_path / "shipped", dtype=dtype), out, target=CT, overwrite=True)
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before


def test_what_cannot_be_honoured_is_refused_and_nothing_is_lost(bases, llama, tmp_path):
    model, out = load(bases["llama"], LORA, NF4), tmp_path / "out"
    for options, message in (
        ({"target": "onnx"}, "one of bitsandbytes"),
        ({"merge_format": "nf4"}, "needs merge"),
        ({"merge": True, "merge_format": "int4"}, "int8, nf4"),
        ({"base": "other"}, "saved adapter"),
        ({"target": "gguf", "max_shard_size": "1GB"}, "llama-gguf-split"),
    ):
        with pytest.raises(ConfigError, match=message):
            optlinear.export(model, out, **{"target": BNB} | options)
    with pytest.raises(UnsupportedError, match="multiple of 32"):
        optlinear.export(load(llama, LORA, NF4), out, target=BNB)
    with pytest.raises(UnsupportedError, match="merge=True"):
        optlinear.export(load(bases["llama"], LoRAConfig(use_dora=True), NF4), out, target=BNB)
    with pytest.raises(StateError, match="frozen base"):
        optlinear.export(plain(llama), out, target=BNB)
    with pytest.raises(ConfigError, match="own folder"):
        optlinear.export(model, bases["llama"], target=BNB, overwrite=True)
    model.save_pretrained(out / "adapter")
    for options, message in (({}, "not empty"), ({"overwrite": True}, "would be lost")):
        with pytest.raises(ConfigError, match=message):
            optlinear.export(model, out, target=BNB, **options)
    next(p for p in model.parameters() if p.requires_grad).data[0] = torch.nan
    for merge in (False, True):
        with pytest.raises(optlinear.NonFiniteError):
            optlinear.export(model, tmp_path / "diverged", target=BNB, merge=merge)


def test_an_export_replaces_all_of_an_earlier_one(bases, tmp_path):
    optlinear.export(load(bases["llama"], LORA, INT4), tmp_path, target=CT, max_shard_size=30_000)
    (tmp_path / "notes.txt").write_text("mine")
    with warnings.catch_warnings(action="error"):
        optlinear.export(load(bases["llama"], None, NF4), tmp_path, target=BNB, overwrite=True)
    weights = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if ".safetensors" in file.name}
    assert weights == {"base/model.safetensors"}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_stock_pefts_adapter_is_exported_from_its_folder(bases, tmp_path):
    model = perturb(peft.get_peft_model(load(bases["llama"], None, NF4), peft.LoraConfig(r=4)))
    with pytest.raises(StateError, match="export that folder"):
        optlinear.export(model, tmp_path / "out", target=BNB)
    model.save_pretrained(tmp_path / "adapter")
    optlinear.export(tmp_path / "adapter", tmp_path / "out", target=BNB)
    close(logits(served(tmp_path / "out")), logits(model), 2e-4)
