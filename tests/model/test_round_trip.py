"""Reloading, the live merge and the file merge each give back the live model, not only its logits."""

import json
import random
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import optlinear
from optlinear import CheckpointError, LoRAConfig, NonFiniteError, PVeRAConfig, QuantizationConfig
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.cli import main
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    gradients,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
    tokens,
    trainable,
    word_tokenizer,
)

ADAPTERS = [
    LORA,
    LoRAConfig(4, 8, use_dora=True, bias="all"),
    PVeRAConfig(r=4),
]
BART_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 40}
ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}


SEQ2SEQ, MASKED = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM
TAGGER = transformers.AutoModelForTokenClassification
SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Each with a tokenizer and the file of roles that transformers 4 wrote, its tasks and its overrides."""
    bart = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in BART_SIZES.items()}
    llama = [AutoModelForCausalLM, AutoModelForCausalLM, AutoModelForSequenceClassification]
    llama = llama, [{"rope_parameters": ROPE}, {"rms_norm_eps": 0.01}], "norm"
    kinds = [
        (llama_config(), *llama),
        (llama_config(tie_word_embeddings=True), *llama),
        (llama_config(vocab_size=VOCAB + 12), *llama),
        (
            transformers.BertConfig(vocab_size=VOCAB, **SMALL),
            [MASKED, TAGGER],
            [{"hidden_act": "relu"}],
            "LayerNorm",
        ),
        (
            transformers.BartConfig(vocab_size=VOCAB, d_model=32, init_std=0.1, pad_token_id=0, **bart),
            [SEQ2SEQ],
            [{"scale_embedding": True}],
            "final_layer_norm",
        ),
    ]
    found = []
    for config, autos, overrides, norm in kinds:
        folder, tokenizer = save_random(config, tmp_path_factory.mktemp("base"), autos[0]), word_tokenizer()
        tokenizer.chat_template = "the base's"
        tokenizer.save_pretrained(folder)
        (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
        found.append((folder, autos, overrides, norm))
    return found


def random_model(choose, base, autos, overrides, norm):
    """A trained model, with how it was loaded and its tokenizer."""
    auto, quant = choose.choice(autos), choose.choice([None, NF4, QuantizationConfig(format="int8")])
    overrides = choose.choice([{}, *overrides])
    if auto in (AutoModelForSequenceClassification, TAGGER):
        overrides = overrides | choose.choice([{}, {"num_labels": 1}, {"id2label": dict(enumerate("abc"))}])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = choose.choice([None, "{{ messages }}"])
    init = {"tokenizer": tokenizer, "new_tokens": choose.choice([[], ["<turn>"]])}
    adapter = choose.choice([*ADAPTERS, LoRAConfig(4, modules_to_save=[norm])])
    model = load(base, adapter, quant, auto=auto, init=init, **overrides)
    if choose.random() < 0.5:
        tokenizer.add_tokens(["<x>", "<y>"])
        model.resize_token_embeddings(len(tokenizer), choose.choice([None, 8]), mean_resizing=False)
    perturb(model.eval())
    if model.can_generate() and choose.random() < 0.7:
        # As Trainer does. It is a token that the model will say, so that stopping at it shows.
        stop = int(model.generate(tokens(1), max_new_tokens=3, do_sample=False)[0, -1])
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop) or "w9"
        model.config.eos_token_id, model.generation_config.eos_token_id = stop, [stop, 2]
    return model, quant, auto, tokenizer


def behaviour(model):
    ids = tokens().index_fill(1, torch.tensor([3]), model.config.vocab_size - 1)
    facts = [
        getattr(model.config, name, None)
        for name in ("eos_token_id", "id2label", "vocab_size", "rope_parameters")
    ]
    if model.can_generate():
        said = model.generate(tokens(1), max_new_tokens=6, do_sample=False).tolist()
        facts += [said, model.generation_config.eos_token_id]
    return logits(model, ids), facts


def words(tokenizer):
    return tokenizer.get_vocab(), tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template


@pytest.mark.parametrize("seed", range(30))
def test_every_way_back_gives_the_live_model(seed, bases, tmp_path):
    base, *kind = bases[seed % len(bases)]
    model, quant, auto, tokenizer = random_model(random.Random(seed), base, *kind)
    model.save_pretrained(tmp_path / "first")
    reloaded = load(tmp_path / "first", None, auto=auto).eval()
    close(trainable(reloaded), trainable(model), 0)
    # Everything below comes from a second save, which must have lost nothing.
    reloaded.save_pretrained(tmp_path / "second")
    optlinear.merge_and_dequantize_lora(reloaded).save_pretrained(tmp_path / "live merge")
    merged = optlinear.merge_and_overwrite_lora(base, tmp_path / "second", tmp_path / "file merge")
    expected = behaviour(model)
    for again in (
        load(tmp_path / "second", None, quant, auto=auto).eval(),
        auto.from_pretrained(tmp_path / "live merge"),
        auto.from_pretrained(merged),
    ):
        found = behaviour(again)
        close(found[0], expected[0], 1e-4)
        assert found[1] == expected[1]
    for folder in (tmp_path / "second", merged):
        assert words(AutoTokenizer.from_pretrained(folder)) == words(tokenizer)


def test_rows_from_a_resize_are_trained(llama):
    model = load(llama)
    model.resize_token_embeddings(VOCAB + 2)
    found = gradients(model, torch.tensor([[5, VOCAB, VOCAB + 1, 6]]))
    assert [found[name].any(1).tolist() for name in found if "token_rows" in name] == [[True, True]] * 2


@pytest.mark.parametrize("size", [VOCAB + 2, VOCAB + 12], ids=["shrinking", "same size"])
def test_tokens_that_take_spare_rows_in_a_resize_are_trained_and_come_back(size, bases, tmp_path):
    model = load(base := bases[2][0])
    model.resize_token_embeddings(size)
    found = gradients(model, torch.tensor([[5, VOCAB, VOCAB + 1, 6]]))
    assert [found[name].any(1)[:2].tolist() for name in found if "token_rows" in name] == [[True, True]] * 2
    perturb(model).save_pretrained(tmp_path)
    (stock := plain(base)).resize_token_embeddings(size)
    for again in (load(tmp_path), peft.PeftModel.from_pretrained(stock, tmp_path)):
        close(logits(again), logits(model))
    with pytest.raises(optlinear.StateError, match=f"trains row {size - 1}"):
        model.resize_token_embeddings(VOCAB)


@pytest.mark.parametrize("kind", [3, 4], ids=["the head's", "a buffer"])
def test_the_bias_of_new_tokens_comes_back_after_any_resizes(kind, bases, tmp_path):
    base, (auto, *_), *_ = bases[kind]
    model = auto.from_pretrained(base)
    getattr(model, "final_logits_bias", model.get_output_embeddings().bias).data.normal_()
    model.save_pretrained(base := shutil.copytree(base, tmp_path / "base"))
    model = load(base, auto=auto)
    for size in (VOCAB - 4, VOCAB + 2, VOCAB + 3):
        model.resize_token_embeddings(size, mean_resizing=False)
    perturb(model).save_pretrained(adapter := tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(base, adapter, tmp_path / "merged")
    for again in (load(adapter, auto=auto), auto.from_pretrained(merged)):
        close(logits(again), logits(model), 1e-4)


def test_peft_opens_new_rows_beside_the_copy_of_a_tied_head_and_they_stay_trainable_here(bases, tmp_path):
    init = {"tokenizer": word_tokenizer(), "new_tokens": ["<turn>"]}
    model = perturb(load(base := bases[1][0], LoRAConfig(4, modules_to_save=["lm_head"]), init=init))
    model.save_pretrained(tmp_path)
    (stock := plain(base)).resize_token_embeddings(VOCAB + 1)
    ids = torch.tensor([[5, VOCAB, 6]])
    close(logits(peft.PeftModel.from_pretrained(stock, tmp_path), ids), logits(model, ids))
    close(trainable(load(tmp_path, None)), trainable(model), 0)


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_from_pretrained_takes_an_adapter_config_that_was_edited_on_windows(auto, llama, tmp_path):
    (model := perturb(load(llama))).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(f"// mine\n{file.read_text()}", encoding="utf-16")
    close(logits(load(tmp_path, auto=auto)), logits(model), 0)


def test_an_override_that_comes_too_late_is_refused_and_one_that_is_overridden_gives_a_warning(
    llama, tmp_path
):
    load(llama, rms_norm_eps=0.01).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"'rms_norm_eps': 0.01"):
        optlinear.load_adapter(load(llama), tmp_path)
    with pytest.warns(UserWarning, match="rms_norm_eps"):
        assert load(tmp_path, rms_norm_eps=0.5).model.norm.variance_epsilon == 0.5


def test_an_adapters_overrides_set_plain_fields_only(llama, tmp_path):
    load(llama).save_pretrained(tmp_path)
    notes = json.loads((file := tmp_path / "optlinear.json").read_text())
    names = ("auto_map", "_attn_implementation", "attn_implementation", "to_dict")
    file.write_text(json.dumps(notes | {"overrides": {"config": {name: [None, "x"] for name in names}}}))
    assert "x" not in vars(load(tmp_path).config).values()
    for damaged in ({"config": {"num_hidden_layers": [2, 10**7]}}, {"config": {"a": 1}}, [1]):
        file.write_text(json.dumps(notes | {"overrides": damaged}))
        with pytest.raises(CheckpointError, match=r"limit|overrides"):
            load(tmp_path)


def test_a_new_head_stays_trainable_beside_a_loaded_adapter(llama, tmp_path):
    perturb(load(llama)).save_pretrained(tmp_path / "causal")
    model = perturb(load(tmp_path / "causal", auto=AutoModelForSequenceClassification, num_labels=3))
    assert any(name.startswith("score") for name in trainable(model))
    model.save_pretrained(tmp_path / "classifier")
    close(logits(load(tmp_path / "classifier", auto=AutoModelForSequenceClassification)), logits(model), 0)


@pytest.mark.parametrize(
    ("config", "auto", "shape"),
    [
        (transformers.ViTConfig(image_size=16, patch_size=8, **SMALL), "ImageClassification", (1, 3, 16, 16)),
        (transformers.Wav2Vec2Config(conv_dim=[8] * 7, **SMALL), "CTC", (1, 2000)),
    ],
    ids=["image", "audio"],
)
@torch.no_grad()
def test_a_model_without_token_tables_comes_back_too(config, auto, shape, tmp_path):
    auto, inputs = getattr(transformers, f"AutoModelFor{auto}"), torch.randn(shape)
    model = perturb(load(base := save_random(config, tmp_path / "base", auto), quant=NF4, auto=auto))
    model.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "merged")
    for again in (load(tmp_path / "adapter", None, NF4, auto=auto), auto.from_pretrained(merged)):
        close(again(inputs).logits, model(inputs).logits, 1e-4)


# Merging what others trained


def test_a_classifier_that_peft_saved_merges_and_says_which_weights_it_got(llama, tmp_path):
    dense = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=3)
    right = perturb(peft.get_peft_model(dense, peft.LoraConfig(r=4, task_type="SEQ_CLS")))
    right.save_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match=r"weights as they are stored.*--format"):
        assert main(["merge", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0
    close(
        logits(AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")), logits(right), 1e-4
    )


def test_stock_peft_on_a_packed_base_records_the_format_which_can_also_be_given(llama, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["o_proj"])
    right = perturb(peft.get_peft_model(load(llama, None, NF4), config))
    right.save_pretrained(adapter := tmp_path / "adapter")
    close(
        logits(plain(optlinear.merge_and_overwrite_lora(None, adapter, tmp_path / "a"))), logits(right), 1e-4
    )
    (adapter / "optlinear.json").unlink()
    assert (
        main(["merge", str(llama), "--format", "NF4", str(adapter), "--overwrite", str(tmp_path / "b")]) == 0
    )
    close(logits(plain(tmp_path / "b")), logits(right), 1e-4)


def test_an_adapter_that_transformers_injects_records_the_format_too(llama, tmp_path):
    model = load(llama, None, NF4)
    model.add_adapter(peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    model.save_pretrained(tmp_path)
    formats = json.loads((tmp_path / "optlinear.json").read_text())["formats"]
    assert [len(keys) for keys in formats.values()] == [14]
    assert {*next(iter(formats.values()))} < plain(llama).state_dict().keys()


def test_tensors_that_transformers_does_not_build_pass_through_a_merge(llama, tmp_path):
    base, extra = shutil.copytree(llama, tmp_path / "base"), {"mtp.fc.weight": torch.randn(4, 8).half()}
    save_file(load_file(base / "model.safetensors") | extra, base / "model.safetensors", {"format": "pt"})
    load(base).save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "merged")
    close(load_file(merged / "model.safetensors"), load_file(base / "model.safetensors"), 0)


# Saving over something


def test_no_template_survives_an_overwrite_and_the_users_files_do(llama, tmp_path):
    own = [tmp_path / folder / "tokenizer_notes.txt" for folder in ("adapter", "merged")]
    for file in own:
        file.parent.mkdir()
        file.touch()
    for template in ({"default": "one", "tool_use": "two"}, None):
        tokenizer = word_tokenizer()
        tokenizer.chat_template = template
        load(llama, init={"tokenizer": tokenizer}).save_pretrained(tmp_path / "adapter")
        optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged", overwrite=True)
        for folder in ("adapter", "merged"):
            assert AutoTokenizer.from_pretrained(tmp_path / folder).chat_template == template
    assert all(file.exists() for file in own)


def test_a_diverged_adapter_never_replaces_another(llama, tmp_path):
    model = perturb(load(llama))
    model.save_pretrained(tmp_path / "good")
    expected = logits(model)
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = torch.inf
    with pytest.raises(NonFiniteError, match="new folder"):
        model.save_pretrained(tmp_path / "good")
    with pytest.warns(UserWarning, match="will not load"):
        model.save_pretrained(tmp_path / "new")
    close(logits(load(tmp_path / "good")), expected, 0)


@pytest.mark.parametrize("way", ["function", "method", "merge"])
def test_a_load_that_overlaps_a_save_gets_the_new_adapter_whole(way, llama, tmp_path, monkeypatch):
    new, sources = perturb(load(llama, LoRAConfig(4, 32))), StoredAdapter.sources
    perturb(load(llama), seed=2).save_pretrained(tmp_path)

    def after_a_save(stored):
        monkeypatch.undo()
        new.save_pretrained(tmp_path)
        return sources(stored)

    model = load(llama)
    monkeypatch.setattr(StoredAdapter, "sources", after_a_save)
    if way == "merge":
        model = plain(optlinear.merge_and_overwrite_lora(llama, tmp_path, tmp_path / "merged"))
    else:
        (model.load_adapter if way == "method" else partial(optlinear.load_adapter, model))(tmp_path)
    close(logits(model), logits(new), 1e-4)


# Bases


def test_a_packed_base_with_a_damaged_scale_is_refused(llama, tmp_path):
    optlinear.save_base(load(llama, quant=NF4), tmp_path)
    packed = load_file(file := next(tmp_path.glob("*part0*")))
    packed[min(packed)][3, -2:] = 255
    save_file(packed, file)
    with pytest.raises(NonFiniteError, match=min(packed).removesuffix(":0")):
        load(tmp_path)


def test_a_loftq_start_with_no_error_to_repair_still_trains(llama, tmp_path):
    int8 = QuantizationConfig(format="int8")
    optlinear.merge_and_dequantize_lora(load(llama, None, int8)).save_pretrained(tmp_path)
    model = load(tmp_path, LoRAConfig(4, 8, init="loftq"), int8)
    close(logits(model), logits(plain(tmp_path)))
    assert all(grad.any(0).all() for name, grad in gradients(model).items() if "lora_B" in name)


def test_a_merge_in_place_leaves_the_model_that_shares_the_base_alone(llama):
    for merges_policy in (True, False):
        models = [model := perturb(load(llama)), optlinear.reference_model(model, keep=["default"])]
        expected = logits(model)
        optlinear.merge_adapters(models[not merges_policy])
        close([logits(one) for one in models], [expected] * 2)


# What trains is fp32


@pytest.mark.parametrize(
    ("auto", "saved"),
    [(AutoModelForSequenceClassification, []), (AutoModelForCausalLM, ["embed_tokens", "lm_head"])],
)
def test_heads_and_copies_train_under_a_gradient_scaler_and_reload_exactly(auto, saved, llama, tmp_path):
    options = {"auto": auto, "dtype": torch.float16}
    model = load(llama, LoRAConfig(4, modules_to_save=saved), NF4, **options).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)
    scaler, before = torch.amp.GradScaler("cpu", init_scale=8.0), trainable(model)
    with torch.autocast("cpu", torch.float16):
        loss = model(input_ids=tokens(), labels=tokens() if saved else torch.tensor([0, 1])).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert all(not torch.equal(p, before[name]) for name, p in trainable(model).items() if "lora" not in name)
    model.save_pretrained(tmp_path / "adapter")
    close(trainable(load(tmp_path / "adapter", None, NF4, **options)), trainable(model), 0)
    merged = optlinear.merge_and_overwrite_lora(llama, tmp_path / "adapter", tmp_path / "merged")
    close(
        auto.from_pretrained(merged).state_dict(), optlinear.merge_and_dequantize_lora(model).state_dict(), 0
    )


def test_small_steps_move_the_copy_of_a_bf16_norm(llama):
    model = load(llama, LoRAConfig(4, modules_to_save=["model.norm"]), dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
    for _ in range(16):
        gradients(model)
        optimizer.step()
    assert model.model.norm.weight.dtype == torch.bfloat16
    assert model.model.norm.weight.ne(1).float().mean() > 0.8


def test_a_new_token_starts_alike_in_a_bf16_table_and_in_its_copy(llama):
    tables = []
    for saved in ([], ["embed_tokens", "lm_head"]):
        model = load(llama, LoRAConfig(4, modules_to_save=saved), dtype=torch.bfloat16)
        optlinear.add_new_tokens(model, word_tokenizer(), ["w5 w6"], method="interpolation")
        tables.append([model.get_input_embeddings().weight.detach(), model.lm_head.weight.detach()])
    close(tables[1], tables[0], 0)
