"""`embedding_format`. The answer is a model with dense tables that hold the same values."""

import copy
import dataclasses
import gc
import pickle
import weakref

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file
from torch import nn

import optlinear
from optlinear import ConfigError, Init, LoRAConfig, StateError
from optlinear.weight import sliced
from tests.routes.watching import PeakBytes
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    gradients,
    llama_config,
    load,
    logits,
    losses,
    perturb,
    plain,
    rows,
    save_random,
    tokens,
    training_arguments,
    word_tokenizer,
)

OFFLOADED = LoRAConfig(4, 8, offload=True, offload_ratio=0.6)
SOME = tokens().unique()[:4].tolist()
WITH_ROWS = dataclasses.replace(OFFLOADED, trainable_token_indices={"embed_tokens": SOME, "lm_head": SOME})
ADAPTERS = {
    "resident": LORA,
    "offloaded": OFFLOADED,
    "rows": WITH_ROWS,
    "resident rows": dataclasses.replace(WITH_ROWS, offload=False, offload_ratio=0),
    "lora on both": dataclasses.replace(OFFLOADED, target_mods=["q_proj", "embed_tokens", "lm_head"]),
    "dora on the head": dataclasses.replace(OFFLOADED, target_mods=["q_proj", "lm_head"], use_dora=True),
    "copies": dataclasses.replace(OFFLOADED, modules_to_save=["embed_tokens", "lm_head"]),
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(sliced, "SLICE_WEIGHTS", 40 * 25)


def packed(path, adapter=LORA, fmt="nf4", init=None, **options):
    torch.manual_seed(0)
    return perturb(load(path, adapter, NF4, init={"embedding_format": fmt} | (init or {}), **options))


def with_dense_tables(path, folder, adapter, fmt="nf4", **options):
    """The tables' values come from the codec itself."""
    stock = (options.get("auto") or transformers.AutoModelForCausalLM).from_pretrained(path)
    for table in {stock.get_input_embeddings().weight, stock.get_output_embeddings().weight}:
        if fmt != "dense":
            layer = optlinear.OptimizedLinear(
                table.shape[1],
                len(table),
                False,
                None,
                optlinear.QuantizationConfig(format=fmt),
                "cpu",
                table.dtype,
            )
            layer.load_state_dict({"weight": table})
            table.data = layer.full_weight()
    stock.save_pretrained(folder / "rounded")
    return packed(folder / "rounded", adapter, None, **options)


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize(
    ("base", "fmt"), [("llama", "nf4"), ("tied", "int8"), ("tied", "dense")], indirect=["base"]
)
def test_it_trains_saves_and_merges_as_dense_tables_do(base, fmt, name, tmp_path):
    model, expected = (
        packed(base, ADAPTERS[name], fmt),
        with_dense_tables(base, tmp_path, ADAPTERS[name], fmt),
    )
    assert not any(key.endswith(("embed_tokens.weight", "lm_head.weight")) for key in model.state_dict())
    close(gradients(model), gradients(expected))
    close(logits(model), right := logits(expected))
    model.save_pretrained(tmp_path / "adapter")
    close(logits(load(tmp_path / "adapter", None, NF4, init={"embedding_format": fmt})), right)
    merged = optlinear.merge_and_dequantize_lora(model)
    assert type(merged.lm_head) is nn.Linear and list(merged.state_dict()) == list(plain(base).state_dict())
    close(logits(merged), right, 1e-4)
    close(
        logits(plain(optlinear.merge_and_overwrite_lora(base, tmp_path / "adapter", tmp_path / "out"))),
        right,
        1e-4,
    )


CONFIGS = {
    "soft-capped, with a scaled embedding": transformers.Gemma2Config(
        **llama_config().to_diff_dict()
        | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 0.5, "tie_word_embeddings": True}
    ),
    "a head with a bias": transformers.PhiConfig(
        **llama_config().to_diff_dict() | {"model_type": "phi", "num_attention_heads": 2, "head_dim": 20}
    ),
}


@pytest.mark.parametrize("adapter", [OFFLOADED, WITH_ROWS])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_over_slices_is_the_stock_one(name, adapter, tmp_path):
    base, found = save_random(CONFIGS[name], tmp_path / "base"), []
    model, expected = packed(base, adapter), with_dense_tables(base, tmp_path, adapter)
    del expected._loss_function
    labels = tokens().masked_fill(tokens(seed=1) < 30, -100)
    for one in (model, expected):
        out = one.train()(input_ids=tokens(), labels=labels)
        assert one is expected or out.logits.is_pending
        out.loss.backward(retain_graph=True)
        once = [p.grad.clone() for p in one.parameters() if p.requires_grad]
        (out.loss + out.logits.square().mean()).backward()
        found.append((out.loss.item(), once, [p.grad for p in one.parameters() if p.requires_grad]))
    close(*found)


def test_no_label_and_a_label_or_token_out_of_range(llama):
    model = packed(llama, OFFLOADED).train()
    assert model(input_ids=tokens(), labels=torch.full_like(tokens(), -100), num_items_in_batch=1).loss == 0
    with pytest.raises(IndexError, match=f"label {VOCAB} is out of range"):
        model(input_ids=tokens(), labels=torch.full_like(tokens(), VOCAB))
    for one in (model, packed(llama)):
        for token in (-1, VOCAB):
            with pytest.raises(IndexError):
                one(input_ids=torch.tensor([[token]]))


@pytest.mark.parametrize("adapter", ["resident", "offloaded", "rows"])
def test_trl_trains_as_on_dense_tables(tied, adapter, tmp_path):
    found, data = [], datasets.Dataset.from_list(rows())
    for model in (packed(tied, ADAPTERS[adapter]), with_dense_tables(tied, tmp_path, ADAPTERS[adapter])):
        arguments = training_arguments(tmp_path, trl.SFTConfig)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())
        trainer.train()
        found.append((losses(trainer), [entry["entropy"] for entry in trainer.state.log_history[:3]]))
    close(*found, 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("adapter", [OFFLOADED, WITH_ROWS])
def test_a_step_never_holds_the_whole_table(tmp_path, monkeypatch, adapter, fused):
    monkeypatch.setattr(sliced, "SLICE_WEIGHTS", 40 * 512)
    model = packed(save_random(llama_config(vocab_size=32768), tmp_path), adapter, "dense").train()
    if fused:
        trl.trainer.utils.add_fused_lm_head(model)
    with PeakBytes() as watch:
        model(input_ids=tokens(), labels=tokens(), **{"fused_lm_head": True} if fused else {}).loss.backward()
    assert watch.peak < 32768 * 40 * 4 / 4


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
@pytest.mark.parametrize("fmt", ["dense", "nf4"])
def test_new_tokens_are_trained_reloaded_and_merged(base, fmt, tmp_path):
    tokenizer = word_tokenizer()
    model = packed(base, OFFLOADED, fmt, {"tokenizer": tokenizer, "new_tokens": ["<a>", "<b>"]})
    model.resize_token_embeddings(VOCAB + 2, pad_to_multiple_of=8)
    ids = tokens().index_fill(1, torch.tensor([3]), VOCAB + 1)
    assert any("token_rows" in name and gradient.any() for name, gradient in gradients(model, ids).items())
    right = logits(model, ids)
    assert right.shape[-1] == VOCAB + 8
    assert (model.lm_head.packed_table.weight is model.model.embed_tokens.packed_table.weight) == (
        "tied" in base.name
    )
    model.save_pretrained(tmp_path / "adapter")
    close(logits(load(tmp_path / "adapter", None, NF4, init={"embedding_format": fmt}), ids), right)
    merged = optlinear.merge_and_overwrite_lora(
        base, tmp_path / "adapter", tmp_path / "out", quant_config=NF4
    )
    close(logits(plain(merged), ids), right, 1e-4)
    if fmt == "dense":
        expected = packed(
            base, OFFLOADED, None, {"tokenizer": word_tokenizer(), "new_tokens": ["<a>", "<b>"]}
        )
        close(right[..., : VOCAB + 2], logits(expected, ids))


def test_a_table_can_shrink(llama):
    model = packed(llama, OFFLOADED)
    before = logits(model, tokens() % 60)
    model.resize_token_embeddings(60)
    close(logits(model, tokens() % 60), before[..., :60])


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
@pytest.mark.parametrize("fmt", ["dense", "nf4"])
def test_a_saved_base_keeps_its_tables(base, fmt, tmp_path):
    model = packed(base, OFFLOADED, fmt)
    optlinear.save_base(model, tmp_path / "base")
    for adapter, asked in ((LORA, None), (OFFLOADED, fmt)):
        again = packed(tmp_path / "base", adapter, asked)
        assert optlinear.report(again).base_bytes == optlinear.report(model).base_bytes
        close(logits(again), logits(model))
    if fmt == "nf4":
        with pytest.raises(ConfigError, match="is stored as nf4, but embedding_format='int8'"):
            packed(tmp_path / "base", LORA, "int8")


def test_an_adapter_comes_back_on_its_tables_and_warns_on_others(llama, tmp_path):
    model = perturb(packed(llama))
    model.save_pretrained(tmp_path)
    close(logits(load(tmp_path, None, NF4)), logits(model), 0)
    with pytest.warns(UserWarning, match="embed_tokens.weight as nf4"):
        optlinear.load_adapter(load(llama, None, NF4), tmp_path)


@pytest.mark.parametrize("stored", ["equal", "different", "head only"])
def test_a_tie_is_what_transformers_makes_of_the_files(tied, stored, tmp_path):
    plain(tied).config.save_pretrained(tmp_path)
    state = load_file(tied / "model.safetensors")
    table = (state.pop if stored == "head only" else state.get)("model.embed_tokens.weight")
    save_file(state | {"lm_head.weight": table + (stored == "different")}, tmp_path / "model.safetensors")
    model = load(tmp_path, None, init={"embedding_format": "dense"})
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored != "different")
    close(logits(model), logits(plain(tmp_path)))


def test_it_behaves_as_a_module(tied):
    model = packed(tied, OFFLOADED)
    expected, table = logits(model), model.lm_head.weight.clone()
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight and model.dtype == torch.float32
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight is not model.lm_head.weight
        close(logits(twin), expected, 0)
    assert torch.equal(model.lm_head.weight[20:60], table[20:60]) and torch.equal(
        model.lm_head.weight[[7, 90]], table[[7, 90]]
    )
    for write in (
        lambda: setattr(model.lm_head, "weight", nn.Parameter(table)),
        model.lm_head.weight[:3].zero_,
    ):
        with pytest.raises(StateError, match="frozen and packed"):
            write()
    reference = optlinear.reference_model(model, keep=["default"])
    assert optlinear.report(reference).base_bytes == optlinear.report(model).base_bytes
    close(logits(reference), expected, 0)
    del reference
    optlinear.delete_adapter(model, "default")
    model.load_state_dict(plain(tied).state_dict())
    assert torch.equal(model.lm_head.weight, table)
    assert model.bfloat16().lm_head.weight.dtype == logits(model).dtype == torch.bfloat16
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.packed_table.weight)
        model = write = None
        assert weight() is None
    finally:
        gc.enable()


def test_report_and_plan_count_the_tables(llama, tied):
    for base in (llama, tied):
        found = optlinear.report(packed(base, OFFLOADED))
        planned = optlinear.plan(base, OFFLOADED, NF4, embedding_format="nf4")
        for name in ("base_bytes", "offloaded_bytes", "dense_bytes", "total_parameters"):
            assert getattr(found, name) == getattr(planned, name)
        assert {"model.embed_tokens", "lm_head"} <= set(found.quantized)


def test_a_random_model_is_the_same_with_packed_tables():
    made = []
    for fmt in (None, "dense"):
        torch.manual_seed(0)
        with Init(OFFLOADED, NF4, embedding_format=fmt):
            made.append(transformers.AutoModelForCausalLM.from_config(llama_config(tie_word_embeddings=True)))
    close(*map(logits, made))
    assert made[1].lm_head.weight is made[1].model.embed_tokens.weight


@pytest.mark.parametrize(
    "fields",
    [
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": SOME},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_stock_peft_on_top(llama, fields, tmp_path):
    made = []
    for model in (packed(llama, None), with_dense_tables(llama, tmp_path, None)):
        torch.manual_seed(0)
        made.append(
            perturb(peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | fields)))
        )
    close(*map(gradients, made))
    close(*(logits(optlinear.merge_and_dequantize_lora(model)) for model in made), 1e-4)


def test_skip_modules_and_wrong_settings(llama):
    found = optlinear.report(packed(llama, init={"skip_modules": ["lm_head"]}))
    assert "model.embed_tokens" in found.quantized and "lm_head" in found.skipped
    with pytest.raises(ConfigError, match=r"embedding_format='nf5'.*'dense' or one of"):
        Init(LORA, embedding_format="nf5")
    with Init(LORA, embedding_format="nf4"), pytest.raises(ConfigError, match="has no token embedding"):
        optlinear.init_lora(nn.Sequential(nn.Linear(4, 4)))
