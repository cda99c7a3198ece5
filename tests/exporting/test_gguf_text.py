"""llama.cpp turns text and chats into the tokens that the tokenizer does, or the export is refused."""

import pytest
from transformers import AddedToken

import optlinear
from optlinear import ConfigError, QuantizationConfig, UnsupportedError
from tests.exporting import tiny_tokenizers
from tests.exporting.chats import CHATS, TEMPLATES
from tests.exporting.servers import HOST, Server, export
from tests.exporting.tiny_tokenizers import TEXT
from tests.support import LORA, llama_config, load, save_random

TOKENIZERS = {
    "first space only": tiny_tokenizers.sentencepiece,
    "space after special": lambda: tiny_tokenizers.sentencepiece(legacy=True),
    "no space": lambda: tiny_tokenizers.sentencepiece(add_prefix_space=False),
    "gemma": tiny_tokenizers.gemma,
    "llama 3": tiny_tokenizers.llama3,
    "qwen 3.5": tiny_tokenizers.qwen3_5,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = llama_config(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=640)
    # llama.cpp treats the special tokens of a model with this name in a way of its own.
    return load(
        save_random(config, tmp_path_factory.mktemp("phi-3")), LORA, QuantizationConfig(format="int4")
    )


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_chats_and_added_tokens_get_the_tokenizers_own_ids(model, kind, template, tmp_path):
    tokenizer, server = TOKENIZERS[kind](), Server()
    tokenizer.add_tokens([AddedToken("zzyzx", normalized=False), AddedToken("<done>", special=True)])
    tokenizer.chat_template = TEMPLATES[template]
    words = export(model, tmp_path, target="gguf", tokenizer=tokenizer)[0]
    with server.running([*words, "--host", HOST, "--port", server.port], tmp_path / "log"):
        for chat in CHATS:
            prompt = server.ask("/apply-template", messages=chat)["prompt"]
            ids = server.ask("/tokenize", content=prompt, add_special=True)["tokens"]
            expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            # A server adds the first token of a text, also where the template has none.
            first = tokenizer("").input_ids
            assert ids == (expected if expected[: len(first)] == first else first + expected)
        text = f"<done>a<done>zzyzx{TEXT}zzyzx"
        ids = server.ask("/tokenize", content=text, add_special=True)["tokens"]
        assert ids == tokenizer(text).input_ids
        spaces = tokenizer("a    b", add_special_tokens=False).input_ids
        assert server.ask("/detokenize", tokens=spaces)["content"].strip() == "a    b"


def test_the_user_is_told_of_a_first_space_that_llama_cpp_cannot_add(model, tmp_path, capsys):
    optlinear.export(model, tmp_path, target="gguf", tokenizer=tiny_tokenizers.sentencepiece())
    assert "with a space" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_a_token_that_looks_at_its_neighbours_is_refused(model, flag, tmp_path):
    tokenizer = tiny_tokenizers.smollm()
    tokenizer.add_tokens([AddedToken("<sep>", **{flag: True})])
    with pytest.raises(UnsupportedError, match=f"<sep>.*{flag}"):
        optlinear.export(model, tmp_path / "out", target="gguf", tokenizer=tokenizer)


def test_a_template_that_go_cannot_follow_gets_no_modelfile(model, tmp_path, capsys):
    tokenizer = tiny_tokenizers.smollm()
    optlinear.export(model, tmp_path, target="gguf", tokenizer=tokenizer)
    assert 'TEMPLATE """{{ .Prompt }}"""\nPARAMETER stop "</s>"' in (tmp_path / "Modelfile").read_text()
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    optlinear.export(model, tmp_path, target="gguf", tokenizer=tokenizer, overwrite=True)
    assert not (tmp_path / "Modelfile").exists() and "no Modelfile" in capsys.readouterr().out


def test_the_users_own_modelfile_is_not_lost(model, tmp_path):
    (tmp_path / "Modelfile").write_text("FROM mine")
    with pytest.raises(ConfigError, match="Modelfile is not an export's"):
        optlinear.export(model, tmp_path, target="gguf", tokenizer=tiny_tokenizers.smollm(), overwrite=True)
    assert [file.name for file in tmp_path.iterdir()] == ["Modelfile"]
