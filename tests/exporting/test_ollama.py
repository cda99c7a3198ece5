"""The Modelfile of a GGUF export, in Ollama."""

import os
import subprocess

import pytest
import torch
import transformers

from tests import gguf_files
from tests.exporting import tiny_tokenizers
from tests.exporting.chats import CHATS, TEMPLATES
from tests.exporting.families import FAMILIES, fine_tuned, log_probabilities, save_family
from tests.exporting.servers import HOST, Server, export, share_missed
from tests.support import perturb

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The server, and a function that runs a printed command against it."""
    server, home = Server(), tmp_path_factory.mktemp("ollama")
    environment = {"OLLAMA_HOST": f"{HOST}:{server.port}", "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}

    def run(words):
        done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with server.running(["ollama", "serve"], home / "log", "/api/version", **environment):
        yield server, run


@pytest.mark.parametrize("template", TEMPLATES)
def test_its_template_makes_the_prompts_that_the_tokenizers_does(ollama, template, tmp_path):
    server, run = ollama
    tokenizer = tiny_tokenizers.smollm()
    tokenizer.chat_template = TEMPLATES[template]
    model = fine_tuned(save_family("llama", tmp_path / "source"), "iq4_nl")
    run(export(model, tmp_path / "out", target="gguf", tokenizer=tokenizer)[1])
    assert "</s>" in server.ask("/api/show", model="tuned")["parameters"]
    for chat in CHATS:
        reply = server.ask("/api/chat", model="tuned", messages=chat, stream=False, _debug_render_only=True)
        expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert reply["_debug_info"]["rendered_template"] == expected


# For the other families Ollama has no LoRA, and says so.
@pytest.mark.parametrize(
    ("family", "merge"),
    [
        ("llama", False),
        ("mixtral", False),
        *((family, True) for family in FAMILIES if family != "deepseek-v3"),
    ],
)
def test_it_serves_the_trained_model(ollama, family, merge, tmp_path):
    server, run = ollama
    source = save_family(family, tmp_path / "source")
    model, tokenizer = fine_tuned(source, "iq4_nl"), transformers.AutoTokenizer.from_pretrained(source)
    first = tokenizer.bos_token if tokenizer("").input_ids else ""
    tokenizer.chat_template = first + TEMPLATES["zephyr"]
    run(export(model, tmp_path / "out", target="gguf", tokenizer=tokenizer, merge=merge)[1])
    if family == "gemma3":
        # Ollama's sliding window is one token longer than that of transformers and llama.cpp.
        model.config.text_config.sliding_window += 1
    assert_it_answers_as(model, tokenizer, server)


@pytest.mark.parametrize(("family", "mix"), [("llama", None), ("qwen2", None), ("qwen3", "q4_k_m")])
def test_it_serves_a_model_that_was_trained_on_a_gguf_file(ollama, family, mix, tmp_path):
    server, run = ollama
    source = gguf_files.save_unquantized(family, tmp_path / "my models")
    model = perturb(gguf_files.opened(gguf_files.quantized(source, "Q4_K_M")), std=0.1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.parent)
    first = tokenizer.bos_token if tokenizer("").input_ids else ""
    tokenizer.chat_template = first + TEMPLATES["zephyr"]
    options = {"merge": bool(mix), "merge_format": mix}
    run(export(model, tmp_path / "out", target="gguf", tokenizer=tokenizer, **options)[1])
    assert_it_answers_as(model, tokenizer, server, 0.3 if mix else 0.15)


def assert_it_answers_as(model, tokenizer, server, most_missed=0.15):
    # Ollama names a token by its text, may drop a first space, and shows a byte as its letter.
    # So only some can be told apart.
    known = tokenizer.get_vocab()
    words = {
        word: known[word] for word in known if word.isascii() and len(word) > 1 and f"▁{word}" not in known
    }
    # It reports nothing for an answer that is only part of a character, and JSON begins with a whole one.
    fields = {"stream": False, "logprobs": True, "top_logprobs": 20, "format": "json"}
    options = {"num_predict": 1, "temperature": 0, "num_ctx": 256, "num_thread": 1}
    compared = []
    for chat in CHATS:
        reply = server.ask("/api/chat", model="tuned", messages=chat, options=options, **fields)
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert reply["prompt_eval_count"] == len(ids)
        tuned, base = (rows[-1] for rows in log_probabilities(model, torch.tensor(ids)))
        for entry in reply["logprobs"][0]["top_logprobs"]:
            if (number := words.get(entry["token"])) is not None:
                compared.append([entry["logprob"], tuned[number], base[number]])
    assert len(compared) > 8 and share_missed(*torch.tensor(compared).T) < most_missed
