"""GGUF exports, opened by the gguf package, by transformers and by llama.cpp."""

import gguf
import pytest
import torch
import transformers

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, QuantizationConfig, UnsupportedError
from optlinear.layers.sites import packed_sites
from tests.exporting import families, llama_cpp, tiny_tokenizers
from tests.exporting.tiny_tokenizers import TEXT
from tests.prequantized import save_layout
from tests.support import LORA, load, logits, perturb, plain, save_random, tokens, word_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {
    "num_key_value_heads": 2,
    "vocab_size": 640,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **fields}}


LLAMA3 = rope("llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = rope("yarn", original_max_position_embeddings=64)
MODELS = {
    "llama 3": (transformers.LlamaConfig, LLAMA3 | {"tie_word_embeddings": True}, "llama3", "iq4_nl"),
    "llama": (transformers.LlamaConfig, rope("linear") | {"attention_bias": True}, "smollm", "int4"),
    "mistral": (transformers.MistralConfig, {"head_dim": 32}, "sentencepiece", "int4"),
    "mistral nemo": (transformers.MistralConfig, {"sliding_window": None}, "tekken", "iq4_nl"),
    "qwen2": (transformers.Qwen2Config, YARN, "qwen2", "iq4_nl"),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 128}, "qwen2", "int4"),
}


def make(name, folder, adapter=LORA, **options):
    config, fields, kind, fmt = MODELS[name]
    tokenizer = getattr(tiny_tokenizers, kind)()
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


def test_a_token_goes_to_the_experts_that_transformers_chooses(tmp_path):
    """Rounding changes the choice for a few tokens, so the middle one of the errors counts."""
    sizes = families.SIZES | families.EXPERTS | {"num_experts_per_tok": 2}
    configs = [
        transformers.DeepseekV3Config(**sizes | families.DEEPSEEK | {"n_routed_experts": 8, "n_group": 2}),
        transformers.Qwen3_5MoeTextConfig(
            **sizes | families.LINEAR_ATTENTION, num_experts=4, shared_expert_intermediate_size=96
        ),
    ]
    for config in configs:
        source = families.save_checkpoint(config, tmp_path / config.model_type)
        tiny_tokenizers.qwen2().save_pretrained(source)
        model = families.fine_tuned(source, "int4", target_mods=r".*\.layers\..*(proj\w*|gate)")
        ids, served = llama_cpp.ids_and_logits(optlinear.export(model, source / "out", target="gguf"), TEXT)
        tuned, base = families.log_probabilities(model, ids)
        missed = (served.log_softmax(-1) - tuned).norm(dim=1) / (base - tuned).norm(dim=1)
        assert missed.quantile(0.75) < 0.08


def test_one_odd_width_is_written_unquantized_and_the_rest_stays_packed(tmp_path):
    source = save_random(transformers.LlamaConfig(**SIZES | {"intermediate_size": 80}), tmp_path / "source")
    (tokenizer := tiny_tokenizers.smollm()).save_pretrained(source)
    model = perturb(load(source, LORA, QuantizationConfig(format="int4")), std=0.05)
    with pytest.warns(UserWarning, match="2 weight.*down_proj"):
        out = optlinear.export(model, tmp_path / "out", target="gguf")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out / "base.gguf").tensors}
    assert (kinds["blk.0.ffn_down.weight"], kinds["blk.0.ffn_up.weight"]) == ("F32", "Q4_0")
    assert_llama_cpp_agrees(out, model, tokenizer)


def test_a_trained_vision_tower_is_refused_and_an_untouched_adapter_on_it_is_not(tmp_path):
    source = families.save_family("gemma3", tmp_path / "source")
    model = load(source, LORA, QuantizationConfig(format="int4"))
    for folder in ("untouched", "trained"):
        model.save_pretrained(tmp_path / folder)
        perturb(model)
    assert (
        optlinear.export(tmp_path / "untouched", tmp_path / "out", target="gguf") / "adapter.gguf"
    ).exists()
    for trained in (model, tmp_path / "trained"):
        with pytest.raises(UnsupportedError, match=r"vision_tower.* was trained"):
            optlinear.export(trained, tmp_path / "other", target="gguf", merge=True)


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
    # Mistral's tokenizer gives a text a first space, and llama.cpp leaves that to the user.
    assert_llama_cpp_agrees(out, model, tokenizer, f" {TEXT}")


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
        (transformers.Qwen3MoeConfig(**SIZES, num_experts=2, num_experts_per_tok=1), "norm_topk_prob"),
        (
            transformers.Gemma3TextConfig(**SIZES, layer_types=["full_attention", "sliding_attention"]),
            "layer_t",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_would_run_differently_is_refused_with_the_other_route(config, message, tmp_path):
    word_tokenizer().save_pretrained(save_random(config, tmp_path / "source"))
    model = load(tmp_path / "source", LORA, QuantizationConfig(format="int4"))
    with pytest.raises(UnsupportedError, match=f"{message}.*convert_hf_to_gguf"):
        optlinear.export(model, tmp_path / "out", target="gguf")
    assert not list(tmp_path.glob("out/*"))
