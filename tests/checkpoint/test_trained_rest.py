"""Whatever was trained beside the adapter comes back with it."""

import copy

import peft
import pytest
import torch
import transformers

import optlinear
from optlinear import CheckpointError, ConfigError, LoRAConfig, StateError
from tests.checkpoint.reopening import merged, step
from tests.support import (
    NF4,
    VOCAB,
    close,
    gradients,
    llama_config,
    load,
    logits,
    perturb,
    save_random,
    trainable,
    word_tokenizer,
)


@pytest.mark.parametrize("on_top", [False, True], ids=["ours", "stock PEFT on top"])
@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
def test_weights_that_were_unfrozen_come_back_even_if_they_are_frozen_again(on_top, base, tmp_path):
    config = peft.LoraConfig(r=4)
    model = peft.get_peft_model(load(base, None, NF4), config) if on_top else load(base, config, NF4)
    for key, parameter in model.named_parameters():
        if key.endswith(("norm.weight", "embed_tokens.weight", "lm_head.weight", "bias")):
            parameter.requires_grad_(True)
    step(perturb(model)).requires_grad_(False).save_pretrained(tmp_path / "first")
    load(tmp_path / "first", None).save_pretrained(adapter := tmp_path / "second")
    dense = optlinear.merge_and_dequantize_lora(load(base, None, NF4))
    for again in (load(adapter, None), merged(adapter), peft.PeftModel.from_pretrained(dense, adapter)):
        close(logits(again), logits(model), 1e-4)


def test_trained_weights_of_the_base_never_change_another_adapter(llama, tmp_path):
    first = perturb(load(llama))
    first.save_pretrained(tmp_path / "first")
    second = load(llama)
    second.model.norm.weight.requires_grad_(True)
    step(second).save_pretrained(tmp_path / "second")
    expected = logits(first)
    with pytest.raises(StateError, match=r"model.norm.weight.*\['default'\]"):
        optlinear.load_adapter(first, tmp_path / "second", "second")
    close(logits(first), expected, 0)
    with pytest.raises(CheckpointError, match=r"model.norm.weight of this model has been trained"):
        optlinear.load_adapter(second, tmp_path / "first")


@torch.no_grad()
def test_a_batch_norms_statistics_come_back_and_go_with_their_adapter(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2ConformerConfig(
        vocab_size=8, conv_dim=[8] * 7, mask_time_prob=0, layerdrop=0, **sizes
    )
    auto, sound = transformers.AutoModelForCTC, torch.randn(2, 2000)
    model = perturb(load(save_random(config, tmp_path / "base", auto), auto=auto))
    outputs = {}
    for name in ("before", "after"):
        model.save_pretrained(tmp_path / name)
        outputs[name] = model.eval()(sound).logits
        model.train()(sound)
    assert not torch.allclose(*outputs.values())
    files = optlinear.merge_and_overwrite_lora(None, tmp_path / "after", tmp_path / "merged")
    for again in (load(tmp_path / "after", None, auto=auto), auto.from_pretrained(files)):
        close(again.eval()(sound).logits, outputs["after"], 1e-4)
    optlinear.load_adapter(model, tmp_path / "before")
    close(model.eval()(sound).logits, outputs["before"], 0)


def test_a_wrappers_own_head_comes_back(llama, tmp_path):
    def wrapper():
        return torch.nn.ModuleDict({"model": load(llama), "value_head": torch.nn.Linear(40, 1)})

    optlinear.save_adapter(trained := perturb(wrapper()), tmp_path)
    optlinear.load_adapter(again := wrapper(), tmp_path)
    close(trainable(again), trainable(trained), 0)


@pytest.mark.parametrize("order", [[0, 2], [2, 1, 1, 0], [0, "a copy of 0", 2]])
def test_blocks_that_were_removed_or_repeated_come_back(order, tmp_path):
    base, adapter = save_random(llama_config(num_hidden_layers=3), tmp_path / "base"), tmp_path / "adapter"
    model = load(base, quant=NF4, use_cache=False)
    blocks = model.model.layers
    model.model.layers = torch.nn.ModuleList(
        blocks[i] if i in range(3) else copy.deepcopy(blocks[0]) for i in order
    )
    model.config.num_hidden_layers = len(order)
    perturb(model).save_pretrained(adapter)
    close(logits(load(adapter, None, use_cache=False)), logits(model), 0)
    with pytest.raises(CheckpointError, match=r"trained with blocks \[\d.* of model.layers"):
        optlinear.load_adapter(load(base, quant=NF4), adapter)
    with pytest.raises(optlinear.UnsupportedError, match="merge or export that model"):
        merged(adapter)


def bart(folder):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(
        vocab_size=VOCAB, d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.1, **sizes
    )
    return save_random(config, folder, transformers.AutoModelForSeq2SeqLM)


def test_a_table_that_is_never_called_cannot_be_named_alone(tmp_path):
    with pytest.raises(ConfigError, match=r"model.shared.*would never train"):
        load(bart(tmp_path), LoRAConfig(4, target_mods=["shared"]), auto=transformers.AutoModelForSeq2SeqLM)


@pytest.mark.parametrize("target", ["lm_head", "encoder.embed_tokens", "shared"])
def test_a_merge_keeps_the_ties_that_it_did_not_break(target, tmp_path):
    auto, base = transformers.AutoModelForSeq2SeqLM, bart(tmp_path / "base")
    if target == "shared":
        # Only stock PEFT makes such an adapter, which changes a table and none of its repeats.
        stock = peft.get_peft_model(
            auto.from_pretrained(base), peft.LoraConfig(target_modules=["q_proj", target])
        )
        perturb(stock).save_pretrained(tmp_path / "stock", save_embedding_layers=False)
        model = load(tmp_path / "stock", None, NF4, auto=auto)
    else:
        model = perturb(load(base, LoRAConfig(4, target_mods=["q_proj", target]), NF4, auto=auto))
    model.save_pretrained(tmp_path / "adapter")
    optlinear.merge_and_dequantize_lora(model).save_pretrained(tmp_path / "live")
    optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "files")
    optlinear.export(model, tmp_path / "served", target="bitsandbytes")
    for again in (
        *(auto.from_pretrained(tmp_path / n) for n in ("live", "files")),
        load(tmp_path / "served/adapter", None, auto=auto),
    ):
        close(logits(again), logits(model), 1e-4)
        if target == "lm_head":
            assert again.model.encoder.embed_tokens.weight is again.model.shared.weight


# Tokens


def test_added_tokens_and_an_added_pad_come_back_and_reach_the_bases_tokenizer(llama, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.pad_token = None
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    model = perturb(load(llama, init={"tokenizer": tokenizer, "new_tokens": ["<turn>"]}))
    model.config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(adapter := tmp_path / "adapter")
    ids, own = torch.tensor([[5, VOCAB, VOCAB + 1]]), word_tokenizer()
    for again in (load(adapter, None), merged(adapter), load(adapter, None, init={"tokenizer": own})):
        close(logits(again, ids), logits(model, ids), 1e-4)
    assert own.get_vocab() == tokenizer.get_vocab()
    with pytest.raises(CheckpointError, match=f'"<new pad>" as token {VOCAB}'):
        optlinear.load_adapter(
            load(llama, init={"tokenizer": word_tokenizer(), "new_tokens": ["<other>"]}), adapter
        )


def test_new_tokens_stay_trainable_when_an_earlier_adapter_is_loaded(llama, tmp_path):
    perturb(load(llama)).save_pretrained(tmp_path)
    model = load(llama, init={"tokenizer": word_tokenizer(), "new_tokens": ["<tool>"]})
    optlinear.load_adapter(model, tmp_path)
    found = gradients(model, torch.tensor([[5, VOCAB, 6]]))
    assert [bool(found[name].any()) for name in found if "token_rows" in name] == [True, True]
