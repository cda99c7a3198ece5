"""Training on a GGUF file, from opening it to serving the adapter on it."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import struct
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, NonFiniteError, UnsupportedError
from optlinear.checkpoint.gguf.rows import FORMATS
from tests import gguf_files
from tests.exporting import llama_cpp, tiny_tokenizers
from tests.exporting.servers import export, share_missed
from tests.exporting.tiny_tokenizers import TEXT
from tests.gguf_files import FAMILIES, decoded, opened, quantized, rewritten
from tests.support import LORA, NF4, ROOT, close, gradients, load, logits, perturb, plain, tokens

EVERYWHERE = LoRAConfig(4, 8, target_mods=r".*\.layers\..*proj")
MIXED = ("Q4_K", "Q6_K", "Q4_0", "IQ2_XS", "Q8_0", "Q3_K", "MXFP4")


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    return cache(lambda name: gguf_files.save_unquantized(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def mixed(unquantized, tmp_path):
    """A Llama with a packed, tied table, alone in its folder."""
    (tmp_path / "base").mkdir()
    return rewritten(unquantized("llama"), tmp_path / "base/mixed.gguf", kinds=MIXED)


def served(words, folder):
    """The ids of `TEXT` and llama.cpp's log-probabilities, for the command that an export has printed."""
    assert words[:2] == ["llama-server", "-m"]
    ids, found = llama_cpp.ids_and_logits(folder, TEXT, words[2:5])
    return ids, found.log_softmax(-1)


def missed(words, folder, model):
    ids, theirs = served(words, folder)
    tuned = logits(model, ids[None])[0].log_softmax(-1)
    with optlinear.adapters_disabled(model):
        return share_missed(theirs, tuned, logits(model, ids[None])[0].log_softmax(-1))


def kinds_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


# Opening


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unquantized_file_is_the_model_that_it_was_made_of(name, unquantized):
    file = unquantized(name)
    model = load(file.parent, gguf_file=file.name)
    assert model.dtype == torch.float32 and model.name_or_path == str(file.parent)
    close(
        logits(model, tokens(2, 40)),
        logits(plain(file.parent, attn_implementation=model.config._attn_implementation), tokens(2, 40)),
        1e-4,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_applies_the_adapter_to_its_own_untouched_file(name, unquantized, tmp_path):
    file = quantized(unquantized(name), "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    before = hashlib.sha256(file.read_bytes()).digest()
    model = perturb(opened(file, EVERYWHERE), std=0.04)
    words = export(model, tmp_path / "out", target="gguf")[0]
    assert words[2] == str(file) and hashlib.sha256(file.read_bytes()).digest() == before
    assert {own.name for own in (tmp_path / "out").iterdir()} == {"adapter.gguf", "Modelfile"}
    assert f"FROM {file}\n" in (tmp_path / "out/Modelfile").read_text()
    assert missed(words, tmp_path, model) < 0.08
    original = transformers.AutoTokenizer.from_pretrained(file.parent)
    assert served(words, tmp_path)[0].tolist() == original(TEXT).input_ids


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "llama", "qwen3-moe"])
def test_every_type_stays_packed_and_has_the_values_of_the_gguf_package(name, unquantized, tmp_path):
    kinds = [*FORMATS][:: -1 if name == "llama" else 1]
    file = rewritten(unquantized(name), tmp_path / "mixed.gguf", kinds=kinds)
    model, twin = opened(file, EVERYWHERE), opened(decoded(file, tmp_path / "decoded.gguf"), EVERYWHERE)
    stored = [t for t in gguf.GGUFReader(file).tensors if t.tensor_type.name in FORMATS]
    assert optlinear.report(model).base_bytes == sum(tensor.n_bytes for tensor in stored)
    assert optlinear.plan(file, EVERYWHERE).base_bytes == optlinear.report(model).base_bytes
    ours, theirs = (optlinear.merge_and_dequantize_lora(one).state_dict() for one in (model, twin))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


def test_training_gives_the_gradients_of_the_decoded_model(unquantized, tmp_path):
    file = quantized(unquantized("qwen3-moe"), "Q3_K_M")
    found = []
    for own, adapter in (
        (decoded(file, tmp_path / "decoded.gguf"), EVERYWHERE),
        (file, EVERYWHERE),
        (file, dataclasses.replace(EVERYWHERE, offload=True, offload_ratio=0.6)),
    ):
        torch.manual_seed(0)
        found.append(gradients(perturb(opened(own, adapter), std=0.04)))
    close(found[1], found[0], 1e-4)
    close(found[2], found[0], 1e-4)


def test_generate_gives_the_decoded_models_tokens_and_stops_where_llama_cpp_does(unquantized, tmp_path):
    file = quantized(unquantized("phi3"), "Q4_K_M")
    model, twin = opened(file), opened(decoded(file, tmp_path / "decoded.gguf"))
    replies = [one.generate(tokens(1, 5), max_new_tokens=8, do_sample=False) for one in (model, twin)]
    assert torch.equal(*replies)
    stops = tiny_tokenizers.phi3().convert_tokens_to_ids(["</s>", "<|end|>", "<|endoftext|>"])
    assert model.generation_config.eos_token_id == stops


def test_a_file_in_parts_opens_by_any_of_them(unquantized, tmp_path):
    file = quantized(unquantized("qwen3"), "Q4_K_M")
    gguf_files.llama_cpp_program("llama-gguf-split", "--split-max-tensors", 10, file, tmp_path / "a[1]")
    first, second, last = sorted(tmp_path.glob("*.gguf"))
    model = opened(second)
    assert torch.equal(logits(model), logits(opened(file)))
    words = export(perturb(model, std=0.04), tmp_path / "out", target="gguf")[0]
    assert words[2] == str(first) and missed(words, tmp_path, model) < 0.08
    last.unlink()
    with pytest.raises(CheckpointError, match=r"no file a\[1\]-00003-of-00003"):
        opened(first)
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        opened(first.rename(tmp_path / "renamed.gguf"))


def test_the_ways_to_name_a_file_agree_and_keywords_change_its_config(mixed):
    expected = logits(load(mixed.parent, gguf_file=mixed.name))
    assert expected.dtype == torch.bfloat16
    for model in (
        load(mixed),
        load(mixed.parents[1], gguf_file="base/mixed.gguf"),
        load(mixed.parents[1], gguf_file="mixed.gguf", subfolder="base"),
        load("", gguf_file=str(mixed)),
        load(mixed.parent, gguf_file=mixed.name, auto=transformers.LlamaForCausalLM),
    ):
        assert torch.equal(logits(model), expected)
    with pytest.raises(CheckpointError, match=r"no file other\.gguf\. It has mixed\.gguf"):
        load(mixed.with_name("other.gguf"))
    assert opened(mixed, attention_dropout=0.25).config.attention_dropout == 0.25
    classifier = opened(mixed, auto=transformers.AutoModelForSequenceClassification, num_labels=3)
    assert logits(classifier, tokens(1)).shape == (1, 3)


def test_an_unquantized_file_takes_a_format_and_a_quantized_one_does_not(unquantized, mixed):
    file = unquantized("qwen3")
    assert torch.equal(logits(opened(file, LORA, NF4)), logits(load(file.parent, LORA, NF4)))
    with pytest.raises(ConfigError, match="quantize it twice"):
        opened(mixed, LORA, NF4)
    with pytest.raises(ConfigError, match="gguf_file="):
        optlinear.QuantizationConfig(format="Q4_K_M")
    with pytest.raises(ConfigError, match="config= cannot go"):
        opened(mixed, config=transformers.LlamaConfig())


def test_a_skipped_table_is_dense_with_the_same_values(mixed):
    model = opened(mixed, init={"skip_modules": ["lm_head"]})
    assert (
        optlinear.report(model).base_bytes == optlinear.plan(mixed, LORA, skip_modules=["lm_head"]).base_bytes
    )
    assert optlinear.report(model).base_bytes == optlinear.report(opened(mixed)).base_bytes - 640 * 144
    close(logits(model), logits(opened(mixed)), 1e-3)


def test_settings_without_effect_that_published_files_have_are_accepted(unquantized, tmp_path):
    fields = {
        "expert_shared_feed_forward_length": 0,
        "rope.scaling.type": "none",
        "attention.sliding_window": 4,
    }
    file = unquantized("qwen3-moe")
    more = rewritten(
        file, tmp_path / "more.gguf", {f"qwen3moe.{key}": value for key, value in fields.items()}
    )
    assert torch.equal(logits(opened(more)), logits(opened(file)))


# Saving


def test_an_adapter_on_a_file_of_the_hub_reopens_at_its_commit(unquantized, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache/models--team--model-GGUF"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, kinds):
        (repository / "snapshots" / commit / "small").mkdir(parents=True)
        rewritten(unquantized("llama"), repository / "snapshots" / commit / "small/a.gguf", kinds=kinds)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40, MIXED)
    model = perturb(load("team/model-GGUF", gguf_file="small/a.gguf"))
    model.save_pretrained(tmp_path / "adapter")
    publish("b" * 40, MIXED[::-1])
    again = load(tmp_path / "adapter", None)
    assert again.name_or_path == "team/model-GGUF" and torch.equal(logits(again), logits(model))
    for number, trained in enumerate((again, tmp_path / "adapter")):
        assert export(trained, tmp_path / str(number), target="gguf")[0][2].endswith(
            "a" * 40 + "/small/a.gguf"
        )


def test_the_adapter_records_the_file_and_reopens_after_both_have_moved(mixed, tmp_path):
    model = perturb(opened(mixed))
    model.save_pretrained(tmp_path / "adapter")
    (moved := tmp_path / "moved").mkdir()
    for folder in ("base", "adapter"):
        shutil.move(tmp_path / folder, moved)
    assert torch.equal(logits(load(moved / "adapter", None)), logits(model))
    merged = optlinear.merge_and_overwrite_lora(None, moved / "adapter", tmp_path / "merged")
    close(logits(plain(merged)), logits(model), 1e-3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    assert tokenizer(TEXT).input_ids == tiny_tokenizers.llama3()(TEXT).input_ids
    assert export(moved / "adapter", tmp_path / "out", target="gguf")[0][2] == str(moved / "base/mixed.gguf")


def test_another_file_is_refused_for_an_adapter(unquantized, mixed, tmp_path):
    perturb(opened(mixed)).save_pretrained(tmp_path / "adapter")
    rewritten(unquantized("llama"), mixed, kinds=MIXED[::-1])
    with pytest.raises(CheckpointError, match="allow_other_base"):
        load(tmp_path / "adapter", None)


def test_a_packed_base_keeps_the_blocks_and_exports_them(unquantized, tmp_path):
    file = quantized(unquantized("mixtral"), "Q3_K_M")
    optlinear.save_base(opened(file), tmp_path / "packed")
    tiny_tokenizers.mistral().save_pretrained(tmp_path / "packed")
    model = load(tmp_path / "packed", EVERYWHERE)
    assert torch.equal(logits(model), logits(opened(file)))
    export(model, tmp_path / "out", target="gguf")
    ours = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out/base.gguf").tensors}
    layers = [tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name.startswith("blk.")]
    assert all(np.array_equal(ours[tensor.name], tensor.data) for tensor in layers)


def test_files_of_format_version_5_still_give_their_logits():
    folder = ROOT / "tests/fixtures/v5"
    assert json.loads((folder / "adapter/optlinear.json").read_text())["format_version"] == 5
    close(
        logits(load(folder / "adapter", None), tokens() % 32),
        load_file(folder / "logits.safetensors")["adapter"],
        1e-4,
    )


# Serving what is more than LoRA


def test_new_tokens_train_on_a_packed_table_and_the_rest_of_the_base_is_copied(unquantized, tmp_path):
    file = quantized(unquantized("llama"), "Q4_K_M")
    tokenizer = tiny_tokenizers.llama3()
    # With the padding token that Init adds, there are four. llama-results needs a multiple of that.
    tokenizer.add_tokens([f"<spare{number}>" for number in range(len(tokenizer), 640)] + ["<new>", *"①②"])
    before = logits(opened(file))
    model = opened(file, init={"tokenizer": tokenizer, "train_dataset": ["a <new> b ①②"]})
    close(logits(model)[..., :640], before)
    perturb(model, std=0.04).save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[5, 640, 7]])
    close(logits(load(tmp_path / "adapter", None), ids), logits(model, ids))
    for number, trained in enumerate((model, tmp_path / "adapter")):
        out = tmp_path / str(number)
        assert missed(export(trained, out, target="gguf")[0], tmp_path, model) < 0.08
        assert kinds_in(out / "base.gguf") == kinds_in(file) | {"token_embd.weight": "F32"}
        assert llama_cpp.tokenize(out, "<new>")[-1] == 640


def test_a_trained_norm_or_a_changed_setting_gets_a_base_of_its_own(unquantized, tmp_path):
    file = quantized(unquantized("gemma2"), "Q4_K_M")
    with_norm = opened(file, dataclasses.replace(LORA, modules_to_save=["norm"]))
    for number, model in enumerate((with_norm, opened(file, final_logit_softcapping=1.0))):
        out = tmp_path / str(number)
        assert missed(export(perturb(model, std=0.04), out, target="gguf")[0], tmp_path, model) < 0.08
        assert kinds_in(out / "base.gguf") == kinds_in(file)


def test_a_new_chat_template_goes_beside_the_adapter(mixed, tmp_path):
    tokenizer = tiny_tokenizers.llama3()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"
    )
    words = export(opened(mixed), tmp_path / "out", target="gguf", tokenizer=tokenizer)[0]
    assert words[2] == str(mixed) and words[-2] == "--chat-template-file"
    assert Path(words[-1]).read_text().endswith(tokenizer.chat_template)
    with pytest.raises(ConfigError, match="base's own folder"):
        export(load(tmp_path, gguf_file="base/mixed.gguf"), mixed.parent, target="gguf", overwrite=True)


@pytest.mark.parametrize("start", ["Q4_K_M", "Q4_0", "nf4", "dense"])
def test_a_merge_into_a_mix_keeps_a_change_far_below_one_step(start, unquantized, tmp_path):
    source, mix = unquantized("qwen3"), "q4_0" if start == "Q4_0" else "q4_k_m"
    is_gguf = start[0] == "Q"
    model = (
        opened(quantized(source, start))
        if is_gguf
        else load(source.parent, LORA, NF4 if start == "nf4" else None)
    )
    perturb(model, std=0.002)
    with pytest.warns(UserWarning, match="has others") if start == "nf4" else contextlib.nullcontext():
        export(model, tmp_path / "out", target="gguf", merge=True, merge_format=mix.upper())
    assert {own.name for own in (tmp_path / "out").iterdir()} == {"model.gguf", "Modelfile"}
    usual = quantized(source, mix.upper())
    assert kinds_in(tmp_path / "out/model.gguf") == kinds_in(usual)

    def weights(one):
        state = optlinear.merge_and_dequantize_lora(one).state_dict()
        return torch.cat([value.flatten() for key, value in state.items() if "proj" in key])

    with optlinear.adapters_disabled(model):
        change = -weights(model)
    change += weights(model)
    moved = weights(opened(tmp_path / "out/model.gguf")) - weights(opened(usual))
    assert 0.85 < moved @ change / change.square().sum() < 1.15


def test_a_missing_quantizer_is_named_with_how_to_install_it(mixed, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnsupportedError, match=r"llama-quantize.*conda install"):
        export(opened(mixed), tmp_path / "out", target="gguf", merge=True, merge_format="q4_k_m")
    assert not (tmp_path / "out").exists()


# Bad files

VECTOR = np.ones(256, np.float32), None
NOT_FINITE = np.full((256, 144), 255, np.uint8), gguf.GGMLQuantizationType.Q4_K
ONE_BIT = np.zeros((256, 50), np.uint8), gguf.GGMLQuantizationType.IQ1_S
BAD = {
    "family 'mamba'": ({"general.architecture": "mamba"}, {}),
    "family 'deepseek2'": ({"general.architecture": "deepseek2"}, {}),
    "holds no model": ({"general.type": "adapter"}, {}),
    "setting llama.logit_scale": ({"llama.logit_scale": 2.0}, {}),
    "causal=False": ({"llama.attention.causal": False}, {}),
    "lacks llama.block_count": ({"llama.block_count": None}, {}),
    "claims 2000000000": ({"llama.block_count": 2_000_000_000}, {}),
    "beyond the limit": ({"llama.feed_forward_length": 2_000_000_000}, {}),
    "claims sizes": ({"llama.feed_forward_length": 1_000_000}, {}),
    "settings need": ({"llama.feed_forward_length": 512}, {}),
    "cannot be a size": ({"llama.attention.head_count": 0}, {}),
    "one int is needed": ({"llama.attention.head_count": "{{ 4 }}"}, {}),
    "one float is needed": ({"llama.rope.freq_base": float("nan")}, {}),
    "not a positive": ({"llama.rope.freq_base": -1.0}, {}),
    "Llama 3's way": ({}, {"rope_freqs.weight": (np.linspace(4, 1, 32, dtype=np.float32), None)}),
    "lacks blk.1.attn_norm": ({}, {"blk.1.attn_norm.weight": None}),
    "tensor blk.0.attn_q_norm": ({}, {"blk.0.attn_q_norm.weight": VECTOR}),
    "type IQ1_S": ({}, {"blk.0.ffn_up.weight": ONE_BIT}),
    "NaN": ({}, {"blk.0.ffn_up.weight": NOT_FINITE}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_file_that_cannot_be_followed_is_refused_with_the_cause(cause, mixed, tmp_path):
    with pytest.raises((CheckpointError, UnsupportedError, NonFiniteError), match=cause):
        opened(rewritten(mixed, tmp_path / "bad.gguf", *BAD[cause]))


def test_a_cut_or_corrupt_file_is_refused(mixed, tmp_path):
    data = mixed.read_bytes()
    shape = data.index(b"token_embd.weight") + len("token_embd.weight") + 4
    huge = struct.pack("<Q", 1 << 60)
    places = (8, 16, 24, shape, shape + 8, shape + 16, shape + 20, data.index(b"ggml.tokens") + 19)
    damaged = [data[:size] for size in (0, 3, 20, 3000, len(data) // 2, len(data) - 40)]
    damaged += [b"version https://git-lfs", *(data[:place] + huge + data[place + 8 :] for place in places)]
    damaged[-3] = data[: shape + 16] + struct.pack("<I", 999) + data[shape + 20 :]
    for number, contents in enumerate(damaged):
        (file := tmp_path / f"{number}.gguf").write_bytes(contents)
        with pytest.raises(CheckpointError, match="damaged"):
            opened(file)


def test_a_files_chat_template_runs_no_code(mixed, tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    model = opened(rewritten(mixed, mixed.with_name("own.gguf"), {"tokenizer.chat_template": escape}))
    export(model, tmp_path / "out", target="gguf")
    assert not (tmp_path / "ran").exists()
    assert [own.name for own in (tmp_path / "out").iterdir()] == ["adapter.gguf"]
