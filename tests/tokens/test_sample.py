"""The kinds of data that calibration takes."""

import datasets
import pytest
import torch

from optlinear import CalibrationConfig, ConfigError, Init, LoRAConfig
from optlinear.tokens.sample import take_sample
from tests.support import LORA, NF4, tokens, word_tokenizer

IDS = tokens(8, 40)
TEXTS = [" ".join(f"w{i}" for i in row) for row in IDS.tolist()]


def sequences(data, tokenizer=None, **options):
    sample = take_sample(CalibrationConfig(data, **options), tokenizer or word_tokenizer())
    return sorted(row for batch in sample.batches for row in batch.tolist())


def padded():
    return word_tokenizer()(TEXTS, padding="max_length", max_length=50, return_tensors="pt")


KINDS = {
    "tensor": lambda: IDS,
    "array": lambda: IDS.int().numpy(),
    "lists": IDS.tolist,
    "one long row": IDS.flatten,
    "one text": lambda: " ".join(TEXTS),
    "texts": lambda: ["", *TEXTS, " \n"],
    "generator": lambda: (text for text in TEXTS),
    "padded batch": padded,
    "encoded text": lambda: word_tokenizer()(" ".join(TEXTS)),
    "labelled rows": lambda: [{"input_ids": row, "labels": [1] * 40} for row in IDS.tolist()],
    "two columns": lambda: [
        {"question": text[: text.index(" ")], "answer": text[text.index(" ") :]} for text in TEXTS
    ],
    "data set": lambda: datasets.Dataset.from_dict({"text": [*TEXTS, None], "url": ["w9"] * 9}),
    "column": lambda: datasets.Dataset.from_dict({"text": TEXTS})["text"],
    "stream": lambda: datasets.Dataset.from_dict({"input_ids": IDS.tolist()}).to_iterable_dataset(),
    "loader": lambda: torch.utils.data.DataLoader(IDS, batch_size=2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_gives_the_same_tokens(kind):
    assert sequences(KINDS[kind](), seq_len=40) == sorted(IDS.tolist())


def test_a_tensor_is_used_whole_and_other_data_up_to_a_limit():
    many = tokens(10, 1000)
    assert sequences(many) == sorted(many.tolist())
    for data, options, count in ((many.tolist(), {}, 8192), (many, {"max_tokens": 1500}, 1500)):
        assert sum(map(len, sequences(data, **options))) == count
    endless = iter(lambda: [5] * 100, None)
    assert [len(row) for row in sequences(endless, max_tokens=730)] == [230, 500]


def test_a_sample_draws_on_all_of_sorted_data_and_on_every_long_row():
    by_topic = [[3] * 64] * 500 + [[4] * 64] * 500
    books = [[3] * 9000, [4] * 9000]
    for data in (by_topic, books):
        assert {token for row in sequences(data, max_tokens=1024) for token in row} == {3, 4}


def test_conversations_use_the_template_and_each_piece_starts_as_its_row():
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "<s> {% for m in messages %}{{ m.content }} </s> {% endfor %}"
    row = {"messages": [{"role": "user", "content": " ".join(TEXTS)}]}
    found = sequences([row], tokenizer, seq_len=108)
    assert [row[0] for row in found] == [1, 1, 1]
    assert sorted(token for row in found for token in row[1:]) == sorted([*IDS.flatten().tolist(), 2])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "gives 0 tokens"),
        (IDS[:0], "gives 0 tokens"),
        (IDS[:1], "gives 40 tokens"),
        ("wikitext2", "not a name or a path"),
        (iter(str, None), "gives 0 tokens"),
        ({"train": TEXTS}, "several splits"),
        (True, "is a bool"),
        (IDS.float(), "no text or tokens"),
        ([{"score": 1}], "no text or tokens"),
        ([[-100] * 200], "not labels"),
    ],
)
def test_unusable_data_is_refused_before_the_block(data, message):
    with pytest.raises(ConfigError, match=message):
        Init(LORA, NF4, calibration=data, tokenizer=word_tokenizer())


def test_settings_that_cannot_be_honoured_are_refused():
    for make, message in (
        (lambda: Init(LORA, NF4, calibration=TEXTS), "needs tokenizer="),
        (lambda: Init(LORA, calibration=IDS), "needs a quant_config"),
        (lambda: Init(LoRAConfig(init="residual"), NF4), "with calibration="),
        (lambda: LoRAConfig(init="residual", use_dora=True), "use_dora"),
        (lambda: CalibrationConfig(IDS, max_tokens=10), "max_tokens=10"),
        (lambda: setattr(CalibrationConfig(IDS), "max_columns", None), "max_columns=None"),
    ):
        with pytest.raises(ConfigError, match=message):
            make()
