"""New tokens and growing tables, on plain models."""

import itertools

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GPT2Tokenizer,
    PreTrainedTokenizerFast,
)

from optlinear.errors import ConfigError
from optlinear.tokens import (
    MAX_NEW_TOKENS,
    add_new_tokens,
    fix_untrained_tokens,
    repair_tokens,
    resize_tables,
)
from tests.tokens.tiny import (
    EOS,
    changed_rows,
    fingerprint,
    make_chat_pair,
    make_model,
    make_tokenizer,
    mean_without,
    snapshot,
    tables,
)

SIZE = EOS + 1


@pytest.mark.parametrize(("method", "share"), [("mean", 0.0), ("interpolation", 0.25)])
def test_new_rows_follow_the_formula_and_survive_a_reload(method, share, tied, tmp_path):
    tokenizer, model = make_tokenizer(), make_model(SIZE, tied)
    for table in tables(model):
        table[3] = 0
    before, pieces = snapshot(model), [tokenizer.encode(text) for text in ("<cat>", "dog")]
    assert add_new_tokens(model, tokenizer, ["<cat>", AddedToken("dog")], method, 0.25) == [SIZE, SIZE + 1]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    assert AutoTokenizer.from_pretrained(tmp_path).encode("dog<cat>") == [SIZE + 1, SIZE]
    for result in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert (result.lm_head.weight is result.model.embed_tokens.weight) == tied
        assert result.config.vocab_size == result.vocab_size == result.model.vocab_size == SIZE + 2
        for old, new in zip(before, tables(result), strict=True):
            expected = [(1 - share) * mean_without(old, [3]) + share * old[ids].mean(0) for ids in pieces]
            assert changed_rows(old, new) == []
            torch.testing.assert_close(new[SIZE:], torch.stack(expected))


@pytest.mark.parametrize(("count", "size"), [(2, SIZE + 3), (5, SIZE + 5)])
def test_spare_rows_are_used_first(count, size, tied):
    tokenizer, model = make_tokenizer(), make_model(SIZE + 3, tied)
    for table in tables(model):
        table[SIZE:] = 0
    before = snapshot(model)
    ids = add_new_tokens(model, tokenizer, [f"<{i}>" for i in range(count)])
    assert ids == list(range(SIZE, SIZE + count)) and model.config.vocab_size == size
    for old, new in zip(before, tables(model), strict=True):
        assert len(new) == size and changed_rows(old, new) == ids[:3]
        torch.testing.assert_close(new[ids], old[:SIZE].mean(0).expand(count, -1))


def test_known_and_repeated_tokens_are_skipped_with_a_notice(caplog):
    tokenizer, model = make_tokenizer(), make_model(SIZE)
    assert add_new_tokens(model, tokenizer, ["a", "<x>", "</s>", "<x>"]) == [SIZE]
    assert "'a', '</s>', '<x>'" in caplog.text
    before = fingerprint(model, tokenizer)
    assert add_new_tokens(model, tokenizer, ["<x>"], "interpolation") == []
    assert fingerprint(model, tokenizer) == before


@pytest.mark.parametrize("spare", [0, 4])
@pytest.mark.parametrize("method", ["mean", "interpolation"])
def test_extended_tokenizer_serves_a_second_model(spare, method):
    tokenizer = make_tokenizer(pad_token="~")
    first, second = make_model(SIZE + spare), make_model(SIZE + spare)
    for model in (first, second):
        for table in tables(model):
            table[SIZE:] = 0
        add_new_tokens(model, tokenizer, ["<x>", "<y>"], method)
    assert fingerprint(first, tokenizer) == fingerprint(second, tokenizer)


def test_new_tokens_decode_to_their_own_text_after_a_reload(tmp_path):
    tokenizer, texts = make_tokenizer(), ["café", "đem", "(é|$)", " thé", "日本語", "đi bộ", "<🙂>", "\n\n"]
    model, other = make_model(SIZE), "cafés à Noël"
    ids = add_new_tokens(model, tokenizer, texts[:1]) + add_new_tokens(model, tokenizer, texts[1:])
    tokenizer.save_pretrained(tmp_path)
    for own in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert own.encode("".join(texts)) == ids
        assert own.decode(ids) == "".join(texts)
        assert own.decode(own.encode(other)) == other


def test_a_token_is_refused_if_its_tokenizer_would_garble_it_once_reopened():
    tokenizer, model = GPT2Tokenizer(make_tokenizer().get_vocab(), []), make_model(SIZE + 1)
    before = fingerprint(model, tokenizer)
    with pytest.raises(ConfigError, match="would decode the new 'café' as 'caf\ufffd'"):
        add_new_tokens(model, tokenizer, ["<x>", "café"])
    assert fingerprint(model, tokenizer) == before


def test_a_tokenizer_may_normalise_a_new_token_as_it_does_all_text_but_not_garble_it():
    backend = Tokenizer(models.BPE({"▁": 0, "a": 1}, []))
    backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert add_new_tokens(make_model(SIZE), tokenizer, [AddedToken("Café", normalized=False), "▁word"]) == [
        2,
        3,
    ]
    with pytest.raises(ConfigError, match="would decode"):
        add_new_tokens(make_model(SIZE), tokenizer, ["<tool▁call>"])


def test_similar_interpolated_rows_are_not_taken_for_untrained():
    tokenizer, model = make_tokenizer(), make_model(SIZE)
    tokens = [f"<{'a' * 30}{i}>" for i in range(5)]
    add_new_tokens(model, tokenizer, tokens, "interpolation")
    before = fingerprint(model, tokenizer)
    assert fix_untrained_tokens(model, tokenizer, tokens) == []
    assert fingerprint(model, tokenizer) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["<x>"], "median"), "method='median'"),
        ((["<x>"], "interpolation", 1.5), "from 0 to 1"),
        ((["<x>"], "interpolation", float("nan")), "from 0 to 1"),
        (("<x>",), "must be a list"),
        (({"<x>", "<y>"},), "must be a list"),
        ((["<x>", ""],), r"new_tokens\[1\]"),
        ((["<x>", 7],), r"new_tokens\[1\]"),
        ((map(str, itertools.count()),), "more than 100,000"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model, tokenizer = make_chat_pair()
    before = fingerprint(model, tokenizer)
    with pytest.raises(ConfigError, match=message):
        add_new_tokens(model, tokenizer, *arguments)
    assert fingerprint(model, tokenizer) == before


@pytest.mark.parametrize(("tokens", "data"), [(["<x>", None], ["a"]), (["<x>"], [0.5]), (["<x>"], [[9999]])])
def test_combined_repair_checks_every_argument_first(tokens, data):
    model, tokenizer = make_chat_pair()
    before = fingerprint(model, tokenizer)
    with pytest.raises(ConfigError):
        repair_tokens(model, tokenizer, tokens, data)
    assert fingerprint(model, tokenizer) == before


def test_combined_repair_is_idempotent_and_never_pads_with_a_new_token():
    model, tokenizer = make_chat_pair()
    repair_tokens(model, tokenizer, ["<unused0>"], ["<idle3>"])
    assert tokenizer.pad_token == "<idle2>"
    before = fingerprint(model, tokenizer)
    repair_tokens(model, tokenizer, ["<unused0>"], ["<idle3>"])
    assert fingerprint(model, tokenizer) == before


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "phi": SMALL,
    "gemma3_text": SMALL | {"num_key_value_heads": 1, "head_dim": 16},
    "gemma4_text": SMALL | {"num_key_value_heads": 1, "vocab_size_per_layer_input": 50},
    "mllama_text_model": SMALL | {"num_key_value_heads": 1, "cross_attention_layers": []},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    "t5": {"d_model": 32, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_resized_model_has_the_shapes_of_a_new_one_and_its_old_logits(name):
    from transformers import MllamaForCausalLM, MllamaTextConfig

    settings = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | ARCHITECTURES[
        name
    ]
    if name == "mllama_text_model":
        build, config = MllamaForCausalLM, MllamaTextConfig(**settings)
    else:
        config = AutoConfig.for_model(name, **settings)
        build = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config
    model, ids = build(config).eval(), torch.tensor([[4, 5, 6]])
    logits = model(ids, labels=ids).logits
    resize_tables(model, 53)
    torch.testing.assert_close(model(ids, labels=ids).logits[..., :50], logits)
    build(model.config).load_state_dict(model.state_dict())
    assert model.config.vocab_size == 53
    model(ids + 46, labels=ids + 46).loss.backward()


def test_resize_keeps_modules_and_flags_and_uses_the_means():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phi", vocab_size=50, **SMALL))
    embedding, head = model.get_input_embeddings().requires_grad_(False), model.lm_head
    head.bias.data.normal_()
    before, bias = snapshot(model), head.bias.data.clone()
    resize_tables(model, 52)
    resize_tables(model, 10)
    assert (model.get_input_embeddings(), model.lm_head) == (embedding, head)
    assert (embedding.num_embeddings, head.out_features) == (52, 52)
    assert (embedding.weight.requires_grad, head.weight.requires_grad) == (False, True)
    for old, new in zip([*before, bias], [*tables(model), head.bias.data], strict=True):
        torch.testing.assert_close(
            new, torch.cat([old, old.mean(0, keepdim=True), old.mean(0, keepdim=True)])
        )


def test_resize_works_on_meta_tensors_and_refuses_absurd_sizes(tied):
    with torch.device("meta"):
        model = make_model(50, tied)
    resize_tables(model, 60)
    assert [(table.shape, table.is_meta) for table in tables(model)] == [((60, 32), True)] * 2
    with pytest.raises(ConfigError, match="at most 100,000"):
        resize_tables(model, 61 + MAX_NEW_TOKENS)
