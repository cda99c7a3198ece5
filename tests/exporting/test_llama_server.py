"""Each family in llama.cpp's server, against the live model."""

import pytest
import torch
import transformers

from tests.exporting.families import FAMILIES, fine_tuned, log_probabilities, save_family
from tests.exporting.servers import HOST, Server, export, share_missed
from tests.exporting.tiny_tokenizers import TEXT

STEPS = 8


def served(words, log, tokenizer, text):
    """The server's tokens for the text, and its log-probabilities after each of the last few."""
    server = Server()
    with server.running([*words, "--host", HOST, "--port", server.port, "--threads", "1"], log):
        ids = server.ask("/tokenize", content=text, add_special=True)["tokens"]
        # It reports nothing after a token that is only part of a character.
        options = {
            "n_predict": 1,
            "n_probs": 640,
            "logit_bias": [[tokenizer.convert_tokens_to_ids("a"), 100]],
        }
        found = torch.zeros(STEPS, 640)
        for step in range(STEPS):
            reply = server.ask("/completion", prompt=ids[: len(ids) - STEPS + step + 1], **options)
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                found[step, entry["id"]] = entry["logprob"]
    return ids, found


@pytest.mark.parametrize("family", FAMILIES)
def test_the_printed_command_serves_the_trained_model(family, tmp_path):
    source = save_family(family, tmp_path / "source")
    model, tokenizer = fine_tuned(source, "iq4_nl"), transformers.AutoTokenizer.from_pretrained(source)
    text = f"{tokenizer.eos_token}{TEXT}"
    expected = tokenizer(text).input_ids
    tuned, base = (rows[-STEPS:] for rows in log_probabilities(model, torch.tensor(expected)))
    # It rounds the activations to 8 bits, and a merge rounds the weights too.
    for name, options, limit in (("my, own 'folder'", {}, 0.08), ("merged", {"merge": True}, 0.12)):
        words = export(model, tmp_path / name, target="gguf", **options)[0]
        ids, found = served(words, tmp_path / "log", tokenizer, text)
        assert ids == expected
        assert share_missed(found, tuned, base) < limit
