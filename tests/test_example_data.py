"""The example trains on what its data means, with the text unchanged, or says why it cannot."""

import importlib
import json
from pathlib import Path

import datasets
import pytest
import trl
from PIL import Image

from tests.support import ROOT, training_arguments
from tests.tokens.tiny import CHAT as CONTROL_TOKENS
from tests.tokens.tiny import make_model, make_tokenizer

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
# As Qwen2.5's and gpt-oss's do, it quotes arguments that are text.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %};"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
TOOL = {"name": "dim", "description": "Dims.", "parameters": {"properties": {"to": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": TOOL}]
LISTED = json.dumps(TOOLS)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def calling(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "dim", "arguments": one}} for one in arguments]
    return turn("assistant", None, tool_calls=calls, **more)


ASK, OAK, COD = turn("user", "Tree?"), turn("assistant", "Oak"), turn("assistant", "Cod")
CHAT = [ASK, OAK]


@pytest.fixture
def load(monkeypatch, tmp_path):
    """The tokenizer and the rows that finetune.py would give its trainer."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def load(data, *options, template=TEMPLATE):
        if template and "{" not in template:
            template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
        make_tokenizer(CONTROL_TOKENS, chat_template=template).save_pretrained(tmp_path / "base")
        if isinstance(data, list):
            rows, data = data, tmp_path / "data.json"
            data.write_text(json.dumps(rows))
        argv = ["--data", str(data), "--model", str(tmp_path / "base"), *options]
        args = importlib.import_module("finetune").parse_arguments(argv)
        return importlib.import_module("model_rows").load_rows(args)

    return load


@pytest.fixture
def read(load, tmp_path):
    """A file's rows for a model with no template, without the line end that follows a prompt."""

    def read(name, content, *options):
        path = tmp_path / f"mes données {name}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        _, train, test = load(path, *options, template=None)
        rows = [row | {"prompt": row["prompt"][:-1]} if "prompt" in row else row for row in [*train, *test]]
        return sorted(rows, key=str, reverse=True)

    return read


@pytest.fixture
def learned(load, tmp_path):
    """The different rows that TRL's collator gives, each with its trained part in «»."""

    def learned(*args, **options):
        tokenizer, train, test = load(*args, **options)
        settings = training_arguments(tmp_path, trl.SFTConfig, max_length=None)
        trainer = trl.SFTTrainer(make_model(len(tokenizer)), settings, None, train, test, tokenizer)
        found = set()
        for row in [*trainer.train_dataset, *trainer.eval_dataset]:
            batch = trainer.data_collator([row])
            ids, is_trained = batch["input_ids"], batch["labels"] >= 0
            assert is_trained.tolist() == is_trained.sort().values.tolist()
            found.add(f"{tokenizer.decode(ids[~is_trained])}«{tokenizer.decode(ids[is_trained])}»")
        return found

    return learned


SAVED_AS = {
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.JSONL": JSONL.replace("\n{", "\n\ufeff{"),
    "edited.json": "[ // checked\n" + JSONL.replace("}\n", ",},\n") + "]",
    "wrapped.json": '{"version": 1, "data": [' + JSONL.replace("}\n{", "},{") + "]}",
    "commented.jsonl": JSONL.replace("\n{", "\n// checked\n{"),
    "plain.csv": CSV,
    "excel.csv": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";\r\n",
    "titled.csv": "My data, March\n\n" + CSV.replace("question,answer", " Question, ANSWER ,"),
    "excel.tsv": SEMICOLONS.replace(";", "\t"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_give_the_same_examples(read, name):
    assert read(name, SAVED_AS[name]) == PAIRS


def test_text_named_columns_and_other_encodings_are_read(read):
    assert read("a.txt", "one, two\r\n\r\n# three\r\n") == [{"text": "one, two"}, {"text": "# three"}]
    assert read("b.csv", "text,label\nb,0\na,1") == [{"text": "b"}, {"text": "a"}]
    named = read("c.csv", "a;b;label\n1;2;3\n1;2;3", "--columns", "B", "label")
    assert named == [{"prompt": "2", "completion": "3"}] * 2
    for encoding in ("cp1252", "utf-16"):
        assert read("d.csv", CSV.encode(encoding), "--encoding", encoding) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "utf-8.*--encoding cp1252"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), "zero bytes.*--encoding utf-16"),
        ("a.csv", "question,answer\nWell, why?,Because", "line 2 has more cells"),
        ("a.csv", 'question,answer\nWhy?,"Because\nHow?,So', "line 2 has a stray quote"),
        ("a.csv", "question,answer,answer\na,b,c", "'answer' names two"),
        ("a.jsonl", JSONL + '{"answer": "a", "answer": "b"}', "'answer' names two"),
        ("a.csv", "problem;solution\na;b", r"\['problem', 'solution'\].*--columns"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 3"),
        ("a.jsonl", f"```json\n{JSONL}```", "line 1 is not JSON"),
        ("a.jsonl", JSONL + '{"question": "Why?", "answer": NaN}', "example 3 needs text"),
        ("a.jsonl", JSONL + '{"question": "Why?"}', "example 3 needs text under 'answer'"),
        ("a.jsonl", json.dumps({"messages": CHAT}), "no chat template"),
        ("a.txt", "one", "holds one example"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'question,answer\n"Hamlet" is by?,Him', "line 2 has a stray quote"),
        ("a.tsv", 'question\tanswer\nq1\t"Open\nq2\ta 5"', "line 2 is either a row or"),
        ("a.txt", "\n", "holds no examples"),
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
    rows = read(f"a.{suffix}", "\n".join(lines[suffix]))
    assert sorted(list(row.values()) for row in rows) == sorted(pairs)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CALL = json.dumps({"name": "dim", "arguments": {"to": 0.3}})
CALLED = f'«{LISTED}user:Tree?;assistant:dim{{"to": 0.3}};tool:ok;assistant:Oak;»'
LAST = "user:Tree?;assistant:«Oak;»"
SECOND = f"user:Tree?;assistant:Cod;{LAST}"
WHOLE = "«user:Tree?;assistant:Oak;»"
# A file's rows, and then what is learned from it.
MEANINGS = {
    "a bare chat": ([[turn("User ", "Tree?"), OAK]], WHOLE),
    "parts": ([{"messages": [turn("user", parts("Tr", "ee?")), turn("assistant", parts("Oak"))]}], WHOLE),
    "no images": ([{"messages": CHAT, "images": [], "image": None}], WHOLE),
    "system": ([{"system": " Be brief.", "prompt": "Tree?", "response": "Oak"}], f"system: Be brief.;{LAST}"),
    "developer": ([{"prompt": [turn("developer", "A"), ASK], "completion": [OAK]}], f"system:A;{LAST}"),
    "Jinja": ([{"prompt": "{{ 1 }}", "completion": "{% x %}"}], "user:{{ 1 }};assistant:«{% x %};»"),
    "a chat to write": (
        [{"prompt": "Tree?", "completion": json.dumps(CHAT)}],
        f"user:Tree?;assistant:«{json.dumps(CHAT)};»",
    ),
    "Alpaca": (
        [{"instruction": "Add.", "input": "1 2", "output": 3, "text": "...", "history": [["Tree?", "Cod"]]}],
        "user:Tree?;assistant:Cod;user:Add.\n\n1 2;assistant:«3;»",
    ),
    "preferred text": ([{"question": "Tree?", "chosen": "Oak", "rejected": "Cod"}], LAST),
    "preferred turn": ([{"prompt": [ASK, COD, ASK], "chosen": [OAK], "rejected": [COD]}], SECOND),
    "preferred chat": ([{"chosen": [ASK, COD, *CHAT], "rejected": [ASK, COD, ASK, COD]}], SECOND),
    "preferred chat and its prompt": ([{"prompt": "Tree?", "chosen": CHAT, "rejected": [ASK, COD]}], LAST),
    "preferred in ShareGPT": (
        [{"conversations": [said("human", "Tree?")], "chosen": said("gpt", "Oak"), "rejected": {}}],
        LAST,
    ),
    "preferred in OpenAI's form": (
        [
            {
                "input": {"messages": [ASK], "tools": TOOLS},
                "preferred_output": [OAK],
                "non_preferred_output": [COD],
            }
        ],
        LISTED + LAST,
    ),
    "preferred in a table's cells": (
        [{"prompt": json.dumps([ASK]), "chosen": json.dumps([OAK]), "rejected": json.dumps([COD])}],
        LAST,
    ),
    "labelled chats": (
        [{"messages": [ASK, COD, *CHAT], "label": True}, {"messages": [ASK, COD], "label": False}],
        SECOND,
    ),
    "labelled pairs": (
        [{"instruction": "Tree?", "output": a, "kto_tag": tag} for a, tag in (("Oak", "TRUE"), ("Cod", 0.0))],
        LAST,
    ),
    "weights": (
        [
            {"messages": [ASK, COD | {"weight": 0}, *CHAT]},
            {"messages": CHAT},
            {"messages": [ASK, COD | {"train": False}]},
        ],
        SECOND,
        LAST,
    ),
    "weights in ShareGPT": (
        [{"conversations": [said("human", "Tree?", weight=0.0), said("gpt", "Oak", weight=1.0)] * 2}],
        LAST,
        f"user:Tree?;assistant:Oak;{LAST}",
    ),
    "OpenAI's tools": (
        [{"messages": [ASK, calling('{"to": 0.3}'), turn("tool", "ok"), OAK], "tools": TOOLS}],
        CALLED,
    ),
    "OpenAI's functions": (
        [
            {
                "messages": [
                    ASK,
                    turn("assistant", None, function_call=json.loads(CALL)),
                    turn("function", "ok"),
                    OAK,
                ],
                "functions": [TOOL],
            }
        ],
        CALLED,
    ),
    "ShareGPT's tools": (
        [
            {
                "conversations": [ASK, said("function_call", CALL), said("observation", "ok"), OAK],
                "tools": json.dumps([TOOL]),
            }
        ],
        CALLED,
    ),
    "unlike arguments": (
        [{"messages": [ASK, calling({"n": 3, "N": 1e-12}, {"z": None, "n": "3", "at": "a/é"}, "")]}],
        '«user:Tree?;assistant:dim{"n": 3, "N": 1e-12}dim{"z": null, "n": "3", "at": "a/é"}dim{};»',
    ),
}


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("name", MEANINGS)
def test_the_trainer_learns_what_the_file_means(learned, name):
    rows, *expected = MEANINGS[name]
    assert learned(rows * 2) == set(expected)


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "dim", "arguments": {"to": 0.3}}\n</tool_call><|im_end|>\n'),
        ("llama3_1", '{"name": "dim", "parameters": {"to": 0.3}}<|eot_id|>'),
        ("gptoss", ' to=functions.dim<|channel|>commentary json<|message|>{"to": 0.3}<|call|>'),
        ("deepseekv3", 'dim\n```json\n{"to": 0.3}\n```'),
    ],
    ids=lambda value: value[:10],
)
def test_real_templates_teach_a_call_and_not_its_result(learned, template, call):
    chat = [ASK, calling('{"to": 0.3}', weight=1), turn("tool", "Dimmed"), OAK | {"tool_calls": []}]
    rows = learned([{"messages": chat, "tools": [TOOL]}] * 2, "--max-length", "9999", template=template)
    first, second = (row.partition("«")[2] for row in sorted(rows, key=len))
    assert call in first and "Oak" in second and "Dimmed" not in second
    assert all("Dims." in row for row in rows) or template == "deepseekv3"


def test_a_rows_options_reach_the_template(learned):
    row = {"prompt": "Tree?", "completion": "Oak", "chat_template_kwargs": {"enable_thinking": False}}
    (text,) = learned([row] * 2, template="qwen3")
    assert text.endswith("</think>\n\n«Oak<|im_end|>\n»")


IMAGE = {"type": "image_url", "image_url": {"url": "oak.png"}}


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [ASK]}, TEMPLATE, "has no reply to learn"),
        ({"messages": [ASK, COD, ASK], "response": "Oak"}, TEMPLATE, "has no reply.*--columns"),
        ({"messages": [ASK, turn("assistant", " ")]}, TEMPLATE, "has an empty reply"),
        ({"messages": [{"role": "user", "text": "Tree?"}, OAK]}, TEMPLATE, "needs text under 'content'"),
        ({"messages": [turn("narrator", "Once"), OAK]}, TEMPLATE, "has the role 'narrator'"),
        ({"messages": [turn("system", "A"), *CHAT], "system": "B"}, TEMPLATE, "has one system prompt"),
        ({"messages": CHAT, "images": ["oak.png"]}, TEMPLATE, "has 'images'.*vision.py.*--ignore images"),
        ({"messages": [ASK | {"images": ["oak.png"]}, OAK]}, TEMPLATE, "has 'images'"),
        ({"messages": [turn("user", [*parts("Tree?"), IMAGE]), OAK]}, TEMPLATE, "has the content.*image_url"),
        ({"messages": [ASK, OAK | {"weight": 0.5}]}, TEMPLATE, "has the weight '0.5'"),
        ({"messages": [COD | {"weight": 1}, *CHAT]}, TEMPLATE, "opens with a reply"),
        ({"messages": [ASK, calling("{to: 3}")]}, TEMPLATE, "has .* under 'arguments', which is not JSON"),
        ({"messages": [ASK, calling([3])]}, TEMPLATE, "calls 'dim' with .* must be an object"),
        ({"messages": CHAT, "tools": [{"type": "search"}]}, TEMPLATE, "has a tool or a call with no 'name'"),
        ({"messages": [turn("user", "Tree?" * 300), OAK]}, TEMPLATE, "has 1520 tokens, so --max-length 1024"),
        ({"messages": [ASK, turn("assistant", "Oak" * 400)]}, TEMPLATE, "has 1222 tokens"),
        ({"messages": [turn("user", "Is <|end|> a tree?"), OAK]}, TEMPLATE, r"has '<\|end\|>' in its text"),
        ({"messages": [ASK, calling({})]}, "smollm2", "would lose a tool call in turn 2"),
        ({"messages": CHAT, "tools": TOOLS}, "gemma3", "would lose its 'tools'"),
        ({"messages": [ASK, calling({}, {})]}, "gptoss", "would lose a tool call in turn 2"),
        ({"messages": [ASK, calling({}, {})]}, "llama3_1", "is refused .*single tool-calls"),
        ({"messages": [turn("system", "A"), *CHAT]}, "gemma", "is refused .*System role"),
        ({"messages": [turn("system", "A"), *CHAT]}, "mistral_nemo", "would lose the system's text"),
        ({"messages": [ASK, OAK | {"thinking": "Hm"}]}, "smollm2", "would lose its 'thinking'"),
        (
            {"messages": [ASK, turn("assistant", "Hm</think>Oak")]},
            "deepseek_r1_distill",
            "would lose the ass",
        ),
        ({"messages": [ASK, COD | {"weight": 0}, OAK]}, "qwen3", "has a prompt that .* rewrites"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_row_that_cannot_be_learned_as_meant_is_named_with_the_cause(load, row, template, message):
    with pytest.raises(ValueError, match=f"example 2 {message}"):
        load([{"messages": CHAT}, row], template=template)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a", "completion": "b", "label": "wrong"}], [], "example 1 has the label 'wrong'"),
        ([{"prompt": "a", "completion": "b", "label": False}], [], "no example is left.*marks it as bad"),
        ([{"prompt": "a", "completion": "b" * 9}], ["--max-length", "11"], "example 1 has 12 tokens"),
        ([{"query": "Tree?", "chosen": "Oak", "rejected": "Cod"}], [], "example 1 has 'Oak' under 'chosen'"),
        ([{"a": CHAT}, {"a": "Oak"}], ["--columns", "a"], "example 1 and example 2 mix chats"),
        ([{"messages": CHAT, "tools": TOOLS}], ["--plain-chats"], "example 1 would lose its 'tools'"),
    ],
)
def test_so_it_is_for_a_model_with_no_template(load, rows, options, message):
    with pytest.raises(ValueError, match=message):
        load(rows, *options, template=None)


def test_the_options_that_the_errors_advise_get_past_them(learned):
    row = {"messages": [ASK, OAK | {"thinking": "Hm"}], "Label": "botany", "image": "oak.png"}
    rows = [row, {"messages": [ASK, turn("assistant", "Oaks")]}, row]
    options = ["--ignore", "label", "image", "thinking", "--max-length", "25", "--skip-unfit"]
    with pytest.warns(UserWarning, match="Left out 1 of 3 examples.*example 2 has 26 tokens"):
        assert learned(rows, *options) == {WHOLE}


def test_the_replies_of_one_chat_are_held_out_together(load):
    _, train, test = load([[turn("user", str(n)), OAK | {"weight": 1}, *CHAT] for n in range(20)])
    first, second = ({row["prompt"][0]["content"] for row in rows} for rows in (train, test))
    assert (len(train), len(test), len(first), len(second)) == (36, 4, 18, 2)


def test_what_datasets_loads_is_read_without_its_blank_rows_or_arrows_padding(learned, load, tmp_path):
    """A folder goes through the same call as a hub id."""
    chats = [[ASK, calling({"to": 0.3})], [ASK, calling({"by": "half"})], []]
    table = datasets.Dataset.from_list([{"messages": chat} for chat in chats])
    table.to_parquet(file := tmp_path / "repository/test.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "typed").mkdir()
    (tmp_path / "typed/train.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    expected = {f"«user:Tree?;assistant:dim{arguments};»" for arguments in ('{"to": 0.3}', '{"by": "half"}')}
    for source in ([file], [file.parent, "--split", "test"], [tmp_path / "saved"], [tmp_path / "typed"]):
        with pytest.warns(UserWarning, match="Left out 1 of 3 examples"):
            assert learned(*source) == expected
    with pytest.raises(ValueError, match=r"train.*test"):
        load(file.parent)


def test_a_data_sets_images_are_not_dropped_unasked(load, tmp_path):
    rows = [{"messages": CHAT, "image": image} for image in (None, Image.new("RGB", (2, 2)))]
    datasets.Dataset.from_list(rows).to_parquet(file := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="example 2 has 'image'"):
        load(file)
    assert load(file, "--ignore", "image")[1][0]["messages"] == CHAT
