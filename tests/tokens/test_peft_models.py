"""Token repairs on models wrapped by stock PEFT."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, PveraConfig, get_peft_model

from optlinear.errors import StateError, UnsupportedError
from optlinear.tokens import add_new_tokens, fix_untrained_tokens, repair_tokens
from tests.tokens.tiny import EOS, changed_rows, fingerprint, make_chat_pair, snapshot, tables, train

CHAT_IDS = [EOS + 1, EOS + 2]
NEW = EOS + 7
IDS = torch.tensor([[EOS + 1, 5, NEW, 6, EOS + 2, 7]])


def wrap(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options))


def reloaded(model, original, folder):
    model.save_pretrained(folder, save_embedding_layers=False)
    original.resize_token_embeddings(model.config.vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(original, folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_repaired_and_new_rows_train_and_peft_reloads_them(tied, dtype, tmp_path):
    base, tokenizer = make_chat_pair(tied)
    original, before = copy.deepcopy(base.to(dtype)), snapshot(base)
    model = wrap(base)
    assert fix_untrained_tokens(model, tokenizer) == CHAT_IDS
    assert add_new_tokens(model, tokenizer, ["<x>"]) == [NEW]
    start = snapshot(model)
    rows = [p for name, p in model.named_parameters() if p.requires_grad and "lora" not in name]
    assert [(p.shape, p.dtype) for p in rows] == [((3, 32), torch.float32)] * (1 if tied else 2)

    train(model, IDS)
    for old, repaired, new in zip(before, start, tables(model), strict=True):
        assert changed_rows(old, new) == CHAT_IDS and changed_rows(repaired, new) == [*CHAT_IDS, NEW]
    trained, logits = fingerprint(model, tokenizer), model(IDS).logits
    assert fix_untrained_tokens(model, tokenizer) == []
    assert fingerprint(model, tokenizer) == trained
    torch.testing.assert_close(reloaded(model, original, tmp_path)(IDS).logits, logits)
    merged = model.merge_and_unload()
    assert torch.equal(tables(merged)[0], tables(merged)[1]) == tied
    torch.testing.assert_close(
        merged(IDS).logits, logits, atol=1e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0
    )


def test_rows_that_the_user_made_trainable_are_repaired_or_keep_their_training(tied, tmp_path):
    base, tokenizer = make_chat_pair(tied)
    original, plain = copy.deepcopy(base), copy.deepcopy(base)
    model = wrap(base, trainable_token_indices=[9, EOS + 2])
    base.model.embed_tokens.token_adapter.trainable_tokens_delta["default"].data[0] += 1
    learned = tables(model)[0][9].clone()
    repair_tokens(plain, copy.deepcopy(tokenizer), ["<x>"], None)
    repair_tokens(model, tokenizer, ["<x>"], None)
    assert changed_rows(tables(plain)[0], tables(model)[0]) == [9]
    assert torch.equal(tables(model)[0][9], learned)
    train(model, IDS)
    torch.testing.assert_close(reloaded(model, original, tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_copies_from_modules_to_save_are_repaired_and_resized(saved, tied, tmp_path):
    base, tokenizer = make_chat_pair(tied)
    original, plain = copy.deepcopy(base), copy.deepcopy(base)
    model = wrap(base, modules_to_save=saved)
    if tied and len(saved) == 1:
        with pytest.raises(UnsupportedError, match="both"):
            repair_tokens(model, tokenizer, ["<x>"], None)
        return
    repair_tokens(plain, copy.deepcopy(tokenizer), ["<x>"], None)
    repair_tokens(model, tokenizer, ["<x>"], None)
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
    train(model, IDS)
    for start, new in zip(tables(plain), tables(model), strict=True):
        assert {*CHAT_IDS, NEW} <= set(changed_rows(start, new))
    torch.testing.assert_close(reloaded(model, original, tmp_path)(IDS).logits, model(IDS).logits)


def test_rows_set_before_the_adapter_existed_become_trainable(caplog):
    base, tokenizer = make_chat_pair()
    repair_tokens(base.requires_grad_(False), tokenizer, ["<x>"], None)
    assert "neither trained nor saved" in caplog.text
    model = wrap(base)
    assert fix_untrained_tokens(model, tokenizer) == [*CHAT_IDS, NEW]
    assert model.peft_config["default"].trainable_token_indices["lm_head"] == [*CHAT_IDS, NEW]


def test_rows_from_transformers_own_resize_become_trainable():
    base, tokenizer = make_chat_pair(True)
    tokenizer.add_tokens(["<x>"])
    base.resize_token_embeddings(len(tokenizer))
    model = wrap(base)
    fix_untrained_tokens(model, tokenizer, ["<x>"])
    assert model.peft_config["default"].trainable_token_indices == [*CHAT_IDS, NEW]


def test_each_adapter_gets_rows_and_only_the_active_one_trains(tied):
    base, tokenizer = make_chat_pair(tied)
    model = wrap(base)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"]))
    repair_tokens(model, tokenizer, ["<x>"], None)
    start = model(IDS).logits
    assert not any(p.requires_grad for name, p in model.named_parameters() if "other" in name)
    train(model, IDS)
    model.set_adapter("other")
    torch.testing.assert_close(model(IDS).logits, start)


def test_adapters_that_cannot_hold_rows_are_refused_before_any_change():
    def merged(base):
        model = wrap(base)
        model.merge_adapter()
        return model

    cases = [
        (lambda base: get_peft_model(base, PveraConfig(r=2, target_modules=["q_proj"])), "PveraConfig"),
        (lambda base: get_peft_model(base, LoraConfig(r=2, target_modules=["embed_tokens"])), "embedding"),
        (merged, "unmerge_adapter"),
    ]
    for make, message in cases:
        base, tokenizer = make_chat_pair()
        model = make(base)
        before = fingerprint(model, tokenizer)
        with pytest.raises((UnsupportedError, StateError), match=message):
            repair_tokens(model, tokenizer, ["<x>"], None)
        assert fingerprint(model, tokenizer) == before
