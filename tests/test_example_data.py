"""The examples' reader returns the data's text unchanged, or says why it cannot."""

import importlib
import json

import datasets
import pytest
from trl import SFTConfig, SFTTrainer

from tests.support import ROOT, training_arguments
from tests.tokens.tiny import make_chat_pair

PAIRS = [
    {"prompt": "Où est le café?", "completion": 'He said "here", then\nleft. // #1'},
    {"prompt": "6 x 7", "completion": "42"},
]
JSONL = (
    '{"question": "Où est le café?", "answer": "He said \\"here\\", then\\nleft. // #1"}\n'
    '{"question": "6 x 7", "answer": 42}\n'
)
CSV = 'question,answer\nOù est le café?,"He said ""here"", then\nleft. // #1"\n6 x 7,42\n'
SEMICOLONS = CSV.replace(",a", ";a").replace(',"', ';"').replace(",4", ";4")
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": " Be brief."}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"n": {"type": "number"}}}}]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.fixture
def read_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("data_files").read_examples


@pytest.fixture
def read(read_examples, tmp_path):
    def read(name, content, **options):
        path = tmp_path / f"mes données {name}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_examples(path, **options))

    return read


SAVED_AS = {
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "powershell.JSONL": JSONL.encode("utf-16"),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "edited.json": "[ // checked\n" + JSONL.replace("}\n", ",},\n") + "]",
    "wrapped.json": '{"version": 1, "data": [' + JSONL.replace("}\n{", "},{") + "]}",
    "commented.jsonl": JSONL.replace("\n{", "\n// checked\n{"),
    "plain.csv": CSV,
    "excel.csv": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";\r\n",
    "titled.csv": "My data, March\n\n" + CSV.replace("question,answer", " Question, ANSWER ,"),
    "unicode.tsv": SEMICOLONS.replace(";", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_give_the_same_examples(read, name):
    assert read(name, SAVED_AS[name]) == PAIRS


def test_chats_text_and_named_columns_are_read(read):
    typed = json.dumps({"messages": CHAT}).replace('"user"', '"User "')
    assert read("a.jsonl", typed) == read("b.json", json.dumps([CHAT])) == [{"messages": CHAT}]
    assert read("c.txt", "one, two\r\n\r\n# three\r\n") == [{"text": "one, two"}, {"text": "# three"}]
    assert read("d.csv", "a;b;c\n1;2;3", columns=["C", "a"]) == [{"prompt": "3", "completion": "1"}]
    assert read("e.csv", CSV.encode("cp1252"), encoding="cp1252") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 2 is not utf-8.*--encoding"),
        ("a.csv", "question,answer\nWell, why?,Because", "line 2 has 3 cells"),
        ("a.csv", 'question,answer\nWhy?,"Because\nHow?,So', "never closed"),
        ("a.csv", "question,answer,answer\na,b,c", "occurs 2 times"),
        ("a.csv", "problem;solution\na;b", r"\['problem', 'solution'\].*--columns"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 3"),
        ("a.jsonl", f"```json\n{JSONL}```", "line 1 is not JSON"),
        ("a.jsonl", JSONL + '{"question": "Why?", "answer": NaN}', "example 3 needs text"),
        ("a.jsonl", JSONL + '{"question": "Why?"}', "example 3 needs text under 'answer'"),
        ("a.jsonl", json.dumps([{"role": "human", "content": "Hi"}]), "role 'human'"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'question,answer\n"Hamlet" is by?,Him', "line 2.*after its closing quote"),
        ("a.tsv", 'question\tanswer\nq1\t"Open\nq2\ta 5"', "line 2 is either a row of its own"),
        ("a.jsonl", json.dumps({"system": "Other", "messages": [SYSTEM, *CHAT]}), "another under 'system'"),
        ("a.txt", "\n", "empty"),
        ("a.xlsx", "", "must end in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_files_are_refused_with_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@pytest.mark.parametrize("suffix", ["jsonl", "tsv", "csv"])
def test_quotes_spaces_and_numbers_stay_as_they_are(read, suffix):
    pairs = [
        ['"Hamlet" is by?', '"Him"'],
        ["def f():", "    return 1 "],
        ["NA", "1.50"],
        ['"Open', 'a 5" nail'],
    ]
    lines = {
        "jsonl": [json.dumps({"prompt": p, "completion": c}).replace('"1.50"', "1.50") for p, c in pairs],
        "tsv": ["prompt\tcompletion", *map("\t".join, pairs)],
        "csv": ["prompt,completion"]
        + [",".join('"' + c.replace('"', '""') + '"' if '"' in c else c for c in pair) for pair in pairs],
    }
    assert [list(row.values()) for row in read(f"a.{suffix}", "\n".join(lines[suffix]))] == pairs


def test_alpaca_and_sharegpt_become_prompts_and_chats(read):
    alpaca = [{"instruction": "Add.", "input": more, "output": "3", "text": "..."} for more in ("1 2", "")]
    assert [row["prompt"] for row in read("a.json", json.dumps(alpaca))] == ["Add.\n\n1 2", "Add."]
    later = {
        "instruction": "Hi",
        "output": "Hello",
        "history": [["Hi", "Hello"]],
        "system": SYSTEM["content"],
    }
    assert read("b.jsonl", json.dumps(later)) == [
        {"prompt": [SYSTEM, *CHAT, CHAT[0]], "completion": CHAT[1:]}
    ]
    call = json.dumps({"name": "f", "arguments": {"n": 3}})
    turns = {"human": "Hi", "function_call": call, "observation": "7", "gpt": "Hello"}
    row = {"conversations": [{"from": k, "value": v} for k, v in turns.items()], "tools": json.dumps(TOOLS)}
    messages = [CHAT[0], calling(n=3), {"role": "tool", "content": "7"}, CHAT[1]]
    assert read("c.json", json.dumps([row])) == [{"messages": messages, "tools": TOOLS}]


def test_the_trainer_gets_system_prompts_tools_and_their_arguments_as_they_are(read_examples, tmp_path):
    rows = [
        {"system": SYSTEM["content"], "messages": [CHAT[0], calling(n=3, x=0.3, y=1e-12)], "tools": TOOLS},
        {"messages": [CHAT[0], calling(z=None, n="3", path="a/é")]},
    ]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model, tokenizer = make_chat_pair(tied=True)
    tokenizer.chat_template = "{{ tools | tojson }}{{ messages | tojson }}"
    data = read_examples(file).train_test_split(1, shuffle=False)
    trainer = SFTTrainer(model, training_arguments(tmp_path, SFTConfig), None, *data.values(), tokenizer)
    assert [part[0]["input_ids"] for part in (trainer.train_dataset, trainer.eval_dataset)] == [
        tokenizer.apply_chat_template(chat, tools)["input_ids"]
        for chat, tools in (([SYSTEM, *rows[0]["messages"]], TOOLS), (rows[1]["messages"], None))
    ]


def test_what_datasets_loads_is_read_without_its_blank_rows(read_examples, tmp_path, monkeypatch):
    """A folder goes through the same call as a hub id."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    table = datasets.Dataset.from_list([*PAIRS, {"prompt": "Why?", "completion": ""}])
    table.to_parquet(file := tmp_path / "repository/test.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source, split in ((file, None), (file.parent, "test"), (tmp_path / "saved", None)):
        with pytest.warns(UserWarning, match="1 of 3 examples are blank"):
            assert list(read_examples(source, split=split)) == PAIRS
    with pytest.raises(ValueError, match=r"train.*test"):
        read_examples(file.parent)
