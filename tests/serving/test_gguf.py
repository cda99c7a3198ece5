"""GGUF exports, opened by the gguf package, by transformers and by llama.cpp."""

import json

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, QuantizationConfig, UnsupportedError
from optlinear.layers.sites import packed_sites
from tests.prequantized import save_layout
from tests.serving import llama_cpp
from tests.support import LORA, ROOT, load, logits, perturb, plain, save_random, tokens, word_tokenizer

TEXT = "It's 12345 o'clock,  and WE'LL train a café's\n\n model: naïve 模型 🙂 (x+=1)/2\tEnd"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {
    "num_key_value_heads": 2,
    "vocab_size": 640,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
}
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def train_tokenizer(kind):
    """A small one that splits text as that family's does."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    texts, special = (
        [*(ROOT / "README.md").read_text().splitlines(), *[TEXT[:44]] * 20],
        ["<unk>", "<s>", "</s>"],
    )
    if kind == "qwen2":
        return transformers.Qwen2Tokenizer().train_new_from_iterator(texts, 600)
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        first = special + [f"<0x{byte:02X}>" for byte in range(256)]
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, special_tokens=first))
        learned = json.loads(backend.to_str())["model"]
        return transformers.LlamaTokenizer(
            learned["vocab"], list(map(tuple, learned["merges"])), add_bos_token=True
        )
    pattern = {"llama3": TikTokenConverter().pattern, "tekken": TEKKEN}.get(kind)
    first = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([first, bytes_step]),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=bytes_step.alphabet()
    )
    backend.train_from_iterator(texts, trainer)
    if pattern:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **fields}}


LLAMA3 = rope("llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = rope("yarn", original_max_position_embeddings=64)
MODELS = {
    "llama 3": (transformers.LlamaConfig, LLAMA3 | {"tie_word_embeddings": True}, "llama3", "iq4_nl"),
    "llama": (transformers.LlamaConfig, rope("linear") | {"attention_bias": True}, "digits", "int4"),
    "mistral": (transformers.MistralConfig, {"head_dim": 32}, "sentencepiece", "int4"),
    "mistral nemo": (transformers.MistralConfig, {"sliding_window": None}, "tekken", "iq4_nl"),
    "qwen2": (transformers.Qwen2Config, YARN, "qwen2", "iq4_nl"),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 128}, "qwen2", "int4"),
}


def make(name, folder, adapter=LORA, **options):
    config, fields, kind, fmt = MODELS[name]
    tokenizer = train_tokenizer(kind)
    save_random(config(**SIZES | fields), folder)
    tokenizer.save_pretrained(folder)
    model = load(folder, adapter, QuantizationConfig(format=fmt), **options)
    return perturb(model, std=0.05), tokenizer


def assert_llama_cpp_agrees(folder, model, tokenizer, text=TEXT):
    """It rounds the activations to 8 bits, so equal weights do not give equal logits."""
    ids, theirs = llama_cpp.ids_and_logits(folder, text)
    assert ids.tolist() == tokenizer(text).input_ids
    ours = logits(model, ids[None])[0].float()
    with optlinear.adapters_disabled(model):
        effect = ours - logits(model, ids[None])[0]
    assert (theirs - ours).norm() < 0.08 * effect.norm()


@pytest.mark.parametrize("name", ["llama 3", "qwen3"])
def test_llama_cpp_runs_a_calibrated_base_from_its_saved_folder(name, tmp_path):
    adapter, init = LoRAConfig(4, 8, init="residual"), {"calibration": tokens(8, 32)}
    model, tokenizer = make(name, tmp_path / "source", adapter, init=init)
    optlinear.save_base(model, tmp_path / "packed")
    model.save_pretrained(tmp_path / "adapter")
    out = optlinear.export(tmp_path / "adapter", tmp_path / "out", target="gguf", base=tmp_path / "packed")
    assert_llama_cpp_agrees(out, model, tokenizer)


@pytest.mark.parametrize("name", MODELS)
def test_the_base_is_exact_and_llama_cpp_runs_the_trained_model(name, tmp_path):
    model, tokenizer = make(name, tmp_path / "source")
    out = optlinear.export(model, tmp_path / "out", target="gguf")
    stock = plain(out, gguf_file="base.gguf", dtype=torch.float32).state_dict()
    with optlinear.adapters_disabled(model):
        decoded = optlinear.merge_and_dequantize_lora(model).state_dict()
    # transformers builds a Llama from GGUF without biases.
    assert all(torch.equal(stock[key], value) for key, value in decoded.items() if key.endswith("weight"))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(out / "base.gguf").tensors}[
        "blk.1.ffn_down.weight"
    ]
    assert stored.tensor_type.name == {"int4": "Q4_0", "iq4_nl": "IQ4_NL"}[MODELS[name][3]]
    decoded = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(decoded, packed_sites(model)[-1].base.dense())
    model.save_pretrained(tmp_path / "adapter")
    optlinear.export(tmp_path / "adapter", tmp_path / "files", target="gguf")
    for file in ("base.gguf", "adapter.gguf"):
        assert (out / file).read_bytes() == (tmp_path / "files" / file).read_bytes()
    assert_llama_cpp_agrees(out, model, tokenizer)


@pytest.mark.parametrize(
    ("adapter", "merge"), [(PVeRAConfig(r=16, d_initial=1.0), False), (LoRAConfig(use_dora=True), True)]
)
def test_new_tokens_the_template_and_stop_tokens_go_along(adapter, merge, tmp_path):
    model, tokenizer = make("llama 3", tmp_path / "source", adapter, dtype=torch.bfloat16)
    optlinear.add_new_tokens(model, tokenizer, [transformers.AddedToken("<done>", special=True), "zzyzx"])
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    done = tokenizer.convert_tokens_to_ids("<done>")
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, done]
    out = optlinear.export(perturb(model), tmp_path / "out", target="gguf", merge=merge)
    reader = gguf.GGUFReader(out / ("model.gguf" if merge else "base.gguf"))
    assert reader.fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    assert reader.fields["tokenizer.ggml.eot_token_id"].contents() == done
    assert {t.tensor_type.name for t in reader.tensors} == {"F32", "BF16", "Q8_0" if merge else "IQ4_NL"}
    assert llama_cpp.tokenize(out, "a<done>zzyzx b") == tokenizer("a<done>zzyzx b").input_ids
    assert_llama_cpp_agrees(out, model.float(), tokenizer, f"zzyzx {TEXT}")


def test_merging_keeps_a_change_that_is_smaller_than_a_step_of_8_bits(tmp_path):
    model, _ = make("llama 3", tmp_path / "source")
    out = optlinear.export(perturb(model, std=1e-3), tmp_path / "out", target="gguf", merge=True)
    merged, kept, whole = plain(out, gguf_file="model.gguf", dtype=torch.float32), 0, 0
    for site in packed_sites(model):
        change = site.host.get_delta_weight()
        kept += ((merged.get_parameter(site.key) - site.base.dense()) * change).sum().item()
        whole += change.square().sum().item()
    assert kept / whole == pytest.approx(1, abs=0.05)


@pytest.mark.hub
def test_a_fine_tune_of_a_real_model_answers_alike_in_llama_cpp_and_stops(tmp_path):
    name, question, answer = "HuggingFaceTB/SmolLM2-135M-Instruct", "Say the password.", "Open sesame."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    model = load(name, LoRAConfig(8, 16), QuantizationConfig(format="iq4_nl"), dtype=torch.float32)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    for _ in range(6):
        model(
            ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 7, -100)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    out = optlinear.export(model, tmp_path, target="gguf")
    assert llama_cpp.reply(out, question, 20).strip() == f"{answer} [end of text]"
    read, served = llama_cpp.ids_and_logits(out, "The password that opens the cave is known to few.")
    live = logits(model, read[None])[0].log_softmax(-1)
    assert (live.exp() * (live - served.log_softmax(-1))).sum(-1).mean() < 0.01


def test_symmetric_gptq_is_q4_0_and_zero_points_are_refused(tmp_path):
    for layout in ("gptq4_v2", "awq"):
        save_layout(layout, tmp_path / layout)
    model = load(tmp_path / "gptq4_v2", dtype=torch.float32)
    optlinear.export(model, tmp_path / "out", target="gguf")
    stock = plain(tmp_path / "out", gguf_file="base.gguf", dtype=torch.float32)
    assert all(torch.equal(stock.get_parameter(s.key), s.base.dense()) for s in packed_sites(model))
    with pytest.raises(UnsupportedError, match="zero points"):
        optlinear.export(load(tmp_path / "awq"), tmp_path / "other", target="gguf")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.GemmaConfig(**SIZES), "model type gemma"),
        (transformers.LlamaConfig(**SIZES, hidden_act="gelu"), "gelu"),
        (transformers.LlamaConfig(**SIZES, **rope("dynamic")), "dynamic"),
        (transformers.Qwen3Config(**SIZES, attention_bias=True), "q_proj.bias"),
        (transformers.LlamaConfig(**SIZES), "WordLevel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_would_run_differently_is_refused_with_the_other_route(config, message, tmp_path):
    word_tokenizer().save_pretrained(save_random(config, tmp_path / "source"))
    model = load(tmp_path / "source", LORA, QuantizationConfig(format="int4"))
    with pytest.raises(UnsupportedError, match=f"{message}.*convert_hf_to_gguf"):
        optlinear.export(model, tmp_path / "out", target="gguf")
    assert not list(tmp_path.glob("out/*"))
