"""Finding and repairing planted untrained rows, and those of SmolLM2."""

import datasets
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from optlinear.errors import ConfigError, StateError
from optlinear.tokens import (
    find_untrained_tokens,
    fix_untrained_tokens,
    mean_of_trained_tokens,
    patch_tokenizer,
)
from optlinear.tokens.usage import STREAM_ROWS
from tests.tokens.tiny import (
    CHAT,
    EOS,
    IDLE,
    changed_rows,
    fingerprint,
    make_chat_pair,
    make_model,
    make_tokenizer,
    mean_without,
    plant_crowd,
    snapshot,
    tables,
)

CHAT_IDS = [EOS + 1, EOS + 2]
PLANTED = list(range(EOS + 1, EOS + 7))
IDLE_ID = EOS + 3


def test_only_used_zero_rows_change_and_only_once(tied):
    tokenizer = make_tokenizer()
    model = make_model(len(tokenizer), tied)
    for table in tables(model):
        table[[10, 11, 12, 13]] = 0
        table[20] = -table[20].abs()
        table[21] *= 1e-4
    before, data = snapshot(model), [{"input_ids": [10, 11, 12, 20, 21]}]
    assert find_untrained_tokens(model, tokenizer) == [10, 11, 12, 13]
    assert fix_untrained_tokens(model, tokenizer, data) == [10, 11, 12]
    for old, new in zip(before, tables(model), strict=True):
        assert changed_rows(old, new) == [10, 11, 12]
        torch.testing.assert_close(new[10:13], mean_without(old, [10, 11, 12, 13]).expand(3, -1))
    repaired = fingerprint(model, tokenizer)
    assert fix_untrained_tokens(model, tokenizer, data) == []
    assert fingerprint(model, tokenizer) == repaired
    assert find_untrained_tokens(model, tokenizer, eps=1e-4) == [13, 21]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_template_tokens_become_the_mean_of_trained_rows(tied, dtype):
    model, tokenizer = make_chat_pair(tied)
    before, means = snapshot(model.to(dtype)), mean_of_trained_tokens(model)
    assert find_untrained_tokens(model, tokenizer) == PLANTED
    assert fix_untrained_tokens(model, tokenizer) == CHAT_IDS
    for old, new, mean in zip(before, tables(model), means, strict=True):
        torch.testing.assert_close(mean, mean_without(old, PLANTED))
        assert changed_rows(old, new) == CHAT_IDS
        assert torch.equal(new[CHAT_IDS], mean.to(dtype).expand(2, -1))
    assert find_untrained_tokens(model, tokenizer) == PLANTED[2:]


@pytest.mark.parametrize("scale", [False, True])
def test_a_crowd_of_repaired_rows_is_not_repaired_again(scale):
    model, tokenizer = make_chat_pair()
    data = ["".join(CHAT + IDLE), IDLE[0] * 3]
    assert fix_untrained_tokens(model, tokenizer, data, scale_by_frequency=scale) == PLANTED
    repaired = fingerprint(model, tokenizer)
    assert fix_untrained_tokens(model, tokenizer, data, scale_by_frequency=scale) == []
    assert fingerprint(model, tokenizer) == repaired


def test_repaired_checkpoint_has_no_untrained_rows(tmp_path):
    model, tokenizer = make_chat_pair()
    fix_untrained_tokens(model, tokenizer, ["".join(IDLE)])
    model.bfloat16().save_pretrained(tmp_path)
    assert find_untrained_tokens(AutoModelForCausalLM.from_pretrained(tmp_path), tokenizer) == []


def test_three_alike_rows_or_ordinary_tokens_are_no_crowd():
    tokenizer = make_tokenizer(IDLE[:3])
    model = make_model(len(tokenizer))
    plant_crowd(tables(model)[0], [1, 2, 3, 4, EOS + 1, EOS + 2, EOS + 3])
    assert find_untrained_tokens(model, tokenizer) == []


def test_tables_of_different_sizes_are_repaired_separately():
    tokenizer = make_tokenizer(["<image>"])
    model = make_model(len(tokenizer))
    model.lm_head = nn.Linear(32, len(tokenizer) - 1, bias=False)
    embedding, head = tables(model)
    embedding[[5, EOS + 1]], head[6] = 0, 0
    before = snapshot(model)
    assert find_untrained_tokens(model, tokenizer) == [5, 6, EOS + 1]
    assert fix_untrained_tokens(model, tokenizer, [[5, 6, EOS + 1]]) == [5, 6, EOS + 1]
    assert [changed_rows(*pair) for pair in zip(before, tables(model), strict=True)] == [[5, EOS + 1], [6]]
    assert len(tables(model)[1]) == len(tokenizer) - 1


def test_large_table_agrees_with_comparing_all_pairs():
    tokenizer = make_tokenizer([f"<{i}>" for i in range(5000)])
    model = make_model(len(tokenizer), True, hidden_size=128, num_hidden_layers=1)
    table = tables(model)[0]
    order = EOS + 1 + torch.randperm(5000)
    for crowd in order[:1600].split([1500, 70, 12, 5, 4, 4, 3, 2]):
        table[crowd] = table[crowd[0]] + 5e-4 * torch.randn(len(crowd), 128)
    directions = F.normalize(table - table.mean(0))
    expected = ((directions @ directions.T > 0.98).sum(1) > 3).nonzero().flatten().tolist()
    assert len(expected) == 1595
    assert find_untrained_tokens(model, tokenizer) == expected
    torch.testing.assert_close(mean_of_trained_tokens(model)[0], mean_without(table, set(expected)))


def test_rows_are_scaled_by_their_share_of_the_highest_count():
    model, tokenizer = make_chat_pair()
    mean = mean_without(tables(model)[0], PLANTED)
    fix_untrained_tokens(model, tokenizer, [IDLE[0] * 4 + "a" * 9, IDLE[1]], scale_by_frequency=True)
    torch.testing.assert_close(tables(model)[0][PLANTED[:4]], torch.stack([mean, mean, mean, mean / 4]))


def test_tokens_with_a_role_are_repaired_only_if_they_must_be_learned():
    roles = {f"{role}_token": f"<{role}>" for role in ("bos", "unk", "sep", "pad", "cls", "mask")}
    tokenizer = make_tokenizer(roles.values(), **roles)
    model = make_model(len(tokenizer))
    tables(model)[0][EOS:] = 0
    assert fix_untrained_tokens(model, tokenizer, ["".join(roles.values())]) == []
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    assert fix_untrained_tokens(model, tokenizer) == [EOS]


def test_tokens_that_the_template_assembles_or_rarely_emits_count():
    tokenizer = make_tokenizer(["<|user|>", "<|assistant|>", "<call>", "<old>"])
    tokenizer.chat_template = {
        "default": "{# <old> #}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}",
        "tool_use": "{% if tools %}<call>{% else %}{{ raise_exception('no tools') }}{% endif %}",
    }
    model = make_model(len(tokenizer))
    tables(model)[0][EOS + 1 :] = 0
    assert fix_untrained_tokens(model, tokenizer) == [EOS + 1, EOS + 2, EOS + 3]


class Indexed(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"input_ids": torch.tensor([index * IDLE_ID])}


def table_of(last, first):
    return datasets.Dataset.from_list([first] * 300 + [last])


def chat(content):
    return [{"role": "user", "content": content}]


DATA = {
    "strings": lambda: ["a", IDLE[0]],
    "id lists": lambda: [[], [1, IDLE_ID]],
    "tensor": lambda: torch.tensor([[1, IDLE_ID]]),
    "indexed": Indexed,
    "text": lambda: table_of({"text": IDLE[0]}, {"text": "a"}),
    "two columns": lambda: table_of({"question": "a", "answer": IDLE[0]}, {"question": "a", "answer": None}),
    "tokenized": lambda: table_of({"input_ids": [IDLE_ID]}, {"input_ids": [1]}).with_format("numpy"),
    "padded": lambda: [{"input_ids": [IDLE_ID, IDLE_ID + 1], "attention_mask": [1, 0], "labels": [1, -100]}],
    "labels": lambda: [{"input_ids": [1], "labels": [IDLE_ID]}],
    "chat": lambda: table_of({"messages": chat(IDLE[0])}, {"messages": chat("a")}),
    "chat in parts": lambda: [chat([{"type": "image"}, {"type": "text", "text": IDLE[0]}])],
    "sharegpt": lambda: [{"conversations": [{"from": "human", "value": IDLE[0]}]}],
    "preference": lambda: [{"prompt": chat("a"), "chosen": chat("b"), "rejected": chat(IDLE[0])}],
    "stream": lambda: table_of({"text": IDLE[0]}, {"text": "a"}).to_iterable_dataset(),
    "long list": lambda: ["a"] * STREAM_ROWS + [IDLE[0]],
}


@pytest.mark.parametrize("form", DATA)
def test_every_form_of_data_is_scanned_to_its_last_row(form):
    assert fix_untrained_tokens(*make_chat_pair(), DATA[form]()) == [*CHAT_IDS, IDLE_ID]


def test_endless_stream_is_read_to_a_bound():
    class Endless:
        def __iter__(self):
            yield from ["a"] * (STREAM_ROWS - 1) + [IDLE[0]]
            while True:
                yield IDLE[1]

    assert fix_untrained_tokens(*make_chat_pair(), Endless()) == [*CHAT_IDS, IDLE_ID]


def test_one_shot_iterator_is_refused_and_not_consumed():
    rows = (text for text in IDLE)
    with pytest.raises(ConfigError, match="can be read only once"):
        fix_untrained_tokens(*make_chat_pair(), rows)
    assert list(rows) == IDLE


def test_used_token_without_a_row_gets_one(tied):
    tokenizer = make_tokenizer(["<unseen>", "<late>", "<later>"])
    model = make_model(EOS + 1, tied)
    assert fix_untrained_tokens(model, tokenizer, ["<late>"]) == [EOS + 2]
    assert model(torch.tensor([[EOS + 2]])).logits.shape[-1] == model.config.vocab_size == EOS + 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataset": "train.jsonl"}, "one example per row"),
        ({"train_dataset": {"train": ["a"]}}, "splits"),
        ({"train_dataset": [{"score": 0.5}]}, r"columns \['score'\]"),
        ({"train_dataset": [{"input_ids": "1 2"}]}, "not token ids"),
        ({"train_dataset": [[70_000]]}, "token id 70000"),
        ({"eps": -1.0}, "eps=-1.0"),
        ({"scale_by_frequency": True}, "Pass `train_dataset`"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model, tokenizer = make_chat_pair()
    before = fingerprint(model, tokenizer)
    with pytest.raises(ConfigError, match=message):
        fix_untrained_tokens(model, tokenizer, **options)
    assert fingerprint(model, tokenizer) == before


def test_ignored_tokenizer_is_left_alone():
    model, tokenizer = make_chat_pair()
    tokenizer.name_or_path = "org/name"
    assert fix_untrained_tokens(model, tokenizer, ignored_tokenizer_names=["org/name"]) == []
    model.name_or_path = "org/model"
    assert fix_untrained_tokens(model, tokenizer, IGNORED_TOKENIZER_NAMES=["org/model"]) == []
    assert fix_untrained_tokens(model, tokenizer, ignored_tokenizer_names="org/name-2") == CHAT_IDS


def test_table_without_trained_values_is_an_error():
    model, tokenizer = make_chat_pair()
    tables(model)[0].zero_()
    with pytest.raises(StateError, match="no trained mean"):
        fix_untrained_tokens(model, tokenizer)
    with pytest.raises(StateError, match="meta device"):
        find_untrained_tokens(model.to("meta"), tokenizer)


@pytest.mark.hub
@pytest.mark.parametrize(("name", "chat_ids"), [("SmolLM2-135M", [1, 2]), ("SmolLM2-135M-Instruct", [])])
def test_smollm2(name, chat_ids):
    model = AutoModelForCausalLM.from_pretrained(f"HuggingFaceTB/{name}")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert find_untrained_tokens(model, tokenizer) == [*chat_ids, 5, *range(7, 17)]
    assert patch_tokenizer(model, tokenizer)[1].pad_token == "<empty_output>"
    assert fix_untrained_tokens(model, tokenizer) == chat_ids
    assert fix_untrained_tokens(model, tokenizer) == []
