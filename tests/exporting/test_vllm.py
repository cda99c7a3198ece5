"""Each family in vLLM's CPU build, against the live model."""

from pathlib import Path

import pytest
import torch
import transformers

import optlinear
from tests.exporting.families import FAMILIES, WITH_EXPERTS, fine_tuned, log_probabilities, save_family
from tests.exporting.servers import HOST, Server, export, share_missed
from tests.exporting.tiny_tokenizers import TEXT

pytestmark = pytest.mark.servers

ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent / "vllm_stand_ins"),
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = [
    "--enforce-eager",
    "--max-model-len",
    "128",
    "--max-num-batched-tokens",
    "128",
    "--max-logprobs",
    "640",
]
STAND_INS = ["--worker-extension-cls", "missing_kernels.Worker"]
STEPS = 8


def assert_serves(words, name, model, source, log):
    """It generates a few tokens, since some layers are then computed in another way than for a prompt."""
    server, tokenizer = Server(), transformers.AutoTokenizer.from_pretrained(source)
    words = [*words, "--host", HOST, "--port", server.port, *OPTIONS]
    if (source / "config.json").read_text().count("vision_config"):
        words.append("--language-model-only")
    options = {"max_tokens": STEPS, "temperature": 0, "logprobs": 640, "ignore_eos": True}
    with server.running(words, log, **ENVIRONMENT):
        reply = server.ask(
            "/v1/completions",
            model=name,
            prompt=TEXT,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            **options,
        )["choices"][0]
    assert reply["prompt_token_ids"] == tokenizer(TEXT).input_ids
    found = [[step[f"token_id:{n}"] for n in range(640)] for step in reply["logprobs"]["top_logprobs"]]
    ids = torch.tensor(reply["prompt_token_ids"] + reply["token_ids"][:-1])
    tuned, base = (rows[-STEPS:] for rows in log_probabilities(model, ids))
    # Both compute in bf16.
    assert share_missed(torch.tensor(found), tuned, base) < 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_printed_command_serves_the_trained_model(family, tmp_path):
    source = save_family(family, tmp_path / "source", torch.bfloat16)
    model = fine_tuned(source, "int4")
    (words,) = export(model, tmp_path / "served", target="compressed-tensors")
    words += STAND_INS + ["--moe-backend", "emulation"] * (family in WITH_EXPERTS)
    assert_serves(words, "tuned", model, source, tmp_path / "log")


@pytest.mark.parametrize("family", ["qwen3.5", *WITH_EXPERTS])
def test_a_merged_checkpoint_is_served_with_vllms_own_kernels(family, tmp_path):
    source = save_family(family, tmp_path / "source", torch.bfloat16)
    model = fine_tuned(source, "nf4")
    model.save_pretrained(tmp_path / "adapter")
    merged = optlinear.merge_and_overwrite_lora(None, tmp_path / "adapter", tmp_path / "merged")
    assert_serves(["vllm", "serve", str(merged)], str(merged), model, source, tmp_path / "log")


def test_the_saved_adapter_of_a_language_model_is_served_on_the_published_checkpoint(tmp_path):
    source = save_family("qwen3.5", tmp_path / "source", torch.bfloat16)
    model = fine_tuned(source, None, rank_pattern={"up_proj": 2})
    model.save_pretrained(tmp_path / "adapter")
    words = ["vllm", "serve", str(source), "--enable-lora", "--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    assert_serves(words, "tuned", model, source, tmp_path / "log")
