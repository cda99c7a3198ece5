"""The choice of pad token, and what it does to labels and gradients."""

import pickle

import pytest
import torch
from transformers import (
    DataCollatorForLanguageModeling,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from optlinear.errors import ConfigError
from optlinear.tokens import patch_tokenizer, resize_tables
from tests.tokens.tiny import (
    EOS,
    IDLE,
    changed_rows,
    fingerprint,
    make_chat_pair,
    make_model,
    make_tokenizer,
    mean_without,
    snapshot,
    tables,
)

PREFERENCE = [
    "<|finetune_right_pad_id|>",
    "<pad>",
    "<|vision_pad|>",
    "<|reserved_special_token_3|>",
    "<|placeholder1|>",
    "[control_9]",
    "|<EXTRA_TOKENS_4>|",
    "<SPECIAL_20>",
    "<unused7>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<unk>",
]


def make_llava(tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": EOS, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **sizes},
        image_token_index=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        pad_token_id=128002,
    )
    return LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("pad", [None, "</s>", "<|end|>"])
def test_eos_labels_survive_collation(pad):
    model, tokenizer = make_chat_pair()
    ends = model.generation_config.eos_token_id = [EOS, tokenizer.convert_tokens_to_ids("<|end|>")]
    tokenizer.pad_token = pad
    assert patch_tokenizer(model, tokenizer) == (model, tokenizer)

    rows = [tokenizer("a<|end|></s>"), tokenizer("longer<|end|></s>")]
    labels = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)["labels"]
    assert labels[0].tolist() == rows[0]["input_ids"] + [-100] * 5
    assert labels[1].tolist() == rows[1]["input_ids"]
    assert tokenizer.pad_token_id not in ends
    assert model.config.pad_token_id == model.generation_config.pad_token_id == tokenizer.pad_token_id


@pytest.mark.parametrize("first", range(len(PREFERENCE)))
def test_reserved_tokens_are_chosen_in_order(first):
    tokenizer = make_tokenizer(sorted(PREFERENCE[first:]), unk_token="<unk>")
    model = make_model(len(tokenizer))
    before = snapshot(model)
    patch_tokenizer(model, tokenizer)
    assert tokenizer.pad_token == PREFERENCE[first]
    torch.testing.assert_close(tables(model), tuple(before), rtol=0, atol=0)


def test_valid_pad_is_kept_and_a_second_run_changes_nothing():
    tokenizer = make_tokenizer(["<pad>", "<mine>"], pad_token="<mine>")
    model = make_model(len(tokenizer), pad_token_id=5)
    patch_tokenizer(model, tokenizer)
    assert (tokenizer.pad_token, model.config.pad_token_id) == ("<mine>", EOS + 2)
    before = fingerprint(model, tokenizer)
    patch_tokenizer(model, tokenizer)
    assert fingerprint(model, tokenizer) == before


def test_untrained_special_token_comes_before_unk():
    model, tokenizer = make_chat_pair()
    tokenizer.unk_token = "?"
    patch_tokenizer(model, tokenizer, [f"seen {IDLE[3]}", IDLE[2]])
    assert tokenizer.pad_token == IDLE[1]


def test_pad_is_never_an_eos_or_in_use_or_outside_the_embedding():
    specials = ["<|finetune_right_pad_id|>", "<pad>", "<|vision_pad|>", "<unused0>", "<unused1>"]
    tokenizer = make_tokenizer(specials, chat_template="{% if tools %}<pad>{% endif %}")
    model = make_model(len(tokenizer) - 1, eos_token_id=[EOS, EOS + 1])
    patch_tokenizer(model, tokenizer, [{"text": "<|vision_pad|>"}])
    assert tokenizer.pad_token == "<unused0>"


def test_last_resort_is_a_new_token_with_a_row(tied):
    tokenizer = make_tokenizer(unk_token="</s>")
    for model in (make_model(len(tokenizer), tied), make_model(len(tokenizer), tied)):
        before = snapshot(model)
        patch_tokenizer(model, tokenizer)
        assert (tokenizer.pad_token, tokenizer.pad_token_id) == ("<|PAD_TOKEN|>", EOS + 1)
        assert tokenizer.decode([tokenizer.pad_token_id], skip_special_tokens=True) == ""
        for old, new in zip(before, tables(model), strict=True):
            assert changed_rows(old, new) == []
            torch.testing.assert_close(new[EOS + 1 :], mean_without(old, [])[None])


def test_model_may_be_none():
    assert patch_tokenizer(None, make_tokenizer(["<pad>"]))[1].pad_token == "<pad>"
    assert patch_tokenizer(None, make_tokenizer(["<|image_pad|>"]))[1].pad_token == "<|PAD_TOKEN|>"
    with pytest.raises(ConfigError, match="AutoTokenizer"):
        patch_tokenizer(None, "a/model-name")


def test_vision_model_keeps_its_image_pads_and_nested_configs_agree():
    tokenizer = make_tokenizer(
        ["<|image_pad|>", "<|video_pad|>", "<unused0>", "<spare>"], unk_token="<spare>"
    )
    processor = LlavaProcessor(CLIPImageProcessorPil(), tokenizer, chat_template="<unused0>")
    model = make_llava(tokenizer)
    assert patch_tokenizer(model, processor)[1] is processor
    assert tokenizer.pad_token == "<spare>"
    configs = model.config, model.config.text_config, model.generation_config
    assert [config.pad_token_id for config in configs] == [tokenizer.pad_token_id] * 3

    resize_tables(model, 300)
    assert model.config.text_config.vocab_size == model.model.language_model.vocab_size == 300


def test_max_length_is_set_only_if_it_never_was():
    model, tokenizer = make_chat_pair()
    assert patch_tokenizer(model, tokenizer)[0].generation_config.max_length == 128
    model.generation_config.max_length = 20
    assert patch_tokenizer(model, tokenizer)[0].generation_config.max_length == 20


def test_eos_that_served_as_pad_gets_gradients_again():
    tokenizer = make_tokenizer(["<pad>"], pad_token="</s>")
    model = make_model(len(tokenizer), pad_token_id=EOS)
    patch_tokenizer(model, tokenizer)
    ids = tokenizer("a</s>b", return_tensors="pt").input_ids
    model(ids, labels=ids).loss.backward()
    assert model.model.embed_tokens.weight.grad[EOS].abs().sum() > 0


def gradients(model, tokenizer, batches, side, scale):
    model.zero_grad()
    for texts in batches:
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        if model.config._attn_implementation == "eager":
            # Its pad states are not zero, so predicting a first token from one would add to the loss.
            labels[batch.attention_mask.cumsum(1) == 1] = -100
        (model(**batch, labels=labels, num_items_in_batch=1).loss * scale).backward()
    return torch.cat([parameter.grad.flatten().float() / scale for parameter in model.parameters()])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_zero_pad_row_gives_the_gradients_of_unpadded_rows(side, attention, dtype, tolerance, tied):
    tokenizer = make_tokenizer(["<pad>"], pad_token="<pad>")
    model = make_model(len(tokenizer), tied, initializer_range=0.3, attn_implementation=attention).to(dtype)
    tables(model)[0][tokenizer.pad_token_id] = 0
    texts, loss_scale, before = ["short", "a longer row"], 128, snapshot(model)
    expected = gradients(model, tokenizer, [[text] for text in texts], side, loss_scale)
    if (side, attention, dtype) == ("left", "sdpa", torch.float16):
        assert gradients(model, tokenizer, [texts], side, loss_scale).isnan().any()

    model = pickle.loads(pickle.dumps(patch_tokenizer(model, tokenizer)[0]))
    error = gradients(model, tokenizer, [texts], side, loss_scale) - expected
    assert error.norm() < tolerance * expected.norm()
    assert changed_rows(before[0], tables(model)[0]) == []
