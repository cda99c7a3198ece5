"""The fine-tuning examples on a tiny random model."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.tokens.tiny import make_chat_pair

pytestmark = pytest.mark.scripts
EXAMPLES = Path(__file__).parents[1] / "examples"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def save_base(folder, template):
    model, tokenizer = make_chat_pair(tied=True, max_position_embeddings=512)
    if template:
        tokenizer.eos_token = tokenizer.pad_token = "<|end|>"
    else:
        tokenizer.chat_template = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def held_out_losses(printed):
    return [float(loss) for loss in re.search(r"loss: (\S+) before, (\S+) after", printed).groups()]


@pytest.mark.parametrize("data", ["default", "chats", "text"])
def test_finetune_lowers_the_loss_and_saves_an_adapter_for_peft(example, data, tmp_path, capsys):
    base, output = save_base(tmp_path / "base", template=data == "chats"), str(tmp_path / "adapter")
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": CHAT}] * 10))
    (tmp_path / "text.txt").write_text("the same line\n" * 10)
    options = {
        "default": ["--embedding-format", "dense", "--offload-dir", str(tmp_path)],
        "chats": ["--data", str(tmp_path / "chats.json"), "--format", "FP8", "--gradient-checkpointing"],
        "text": [
            "--data",
            str(tmp_path / "text.txt"),
            "--format",
            "none",
            "--rank",
            "2",
            "--max-length",
            "8",
        ],
    }
    common = [
        "--model",
        base,
        "--output",
        output,
        "--steps",
        "6",
        "--learning-rate",
        "0.01",
        "--batch-size",
        "4",
    ]
    example("finetune").main(common + options[data])

    printed = capsys.readouterr().out
    before, after = held_out_losses(printed)
    assert after < before - 0.02 and "Reloaded model:" in printed
    shown = {
        "default": r"[^«\n]+\n«[^\n]+</s>»",
        "chats": re.escape("«<|start|>user\nHi<|end|>\n<|start|>assistant\nHello<|end|>\n»"),
        "text": "«the same»",
    }
    assert re.search(f"with the trained part in « »:\n{shown[data]}\n", printed)
    plain, ids = AutoModelForCausalLM.from_pretrained(base), torch.tensor([[1, 2, 3]])
    untrained = plain(ids).logits
    assert not torch.allclose(PeftModel.from_pretrained(plain, output)(ids).logits, untrained, atol=1e-3)


def test_finetune_on_two_zero2_ranks_gives_the_one_process_losses(example, tmp_path, capsys):
    common = ["--model", save_base(tmp_path / "base", False), "--steps", "3", "--learning-rate", "0.01"]
    example("finetune").main([*common, "--batch-size", "8", "--output", str(tmp_path / "one")])
    # DeepSpeed would otherwise spend minutes compiling its shared-memory collectives.
    script = "import deepspeed, finetune; deepspeed.ops.__compatible_ops__.clear(); finetune.main()"
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "--no-python", sys.executable]
    options = ["--batch-size", "4", "--sharding", "auto", "--deepspeed", EXAMPLES / "zero2.json"]
    environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*command, "-c", script, *common, *options, "--output", tmp_path / "two"],
        env={**os.environ, **environment, "PYTHONPATH": f"{EXAMPLES}{os.pathsep}{EXAMPLES.parent}"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert "1/2 of the whole" in result.stdout and result.stdout.count("Reloaded model:") == 1
    assert held_out_losses(result.stdout) == pytest.approx(held_out_losses(capsys.readouterr().out), abs=2e-3)


def test_finetune_refuses_chats_without_a_template(example, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": CHAT}] * 2))
    with pytest.raises(ValueError, match="no chat template"):
        example("finetune").main(
            ["--model", save_base(tmp_path, False), "--data", str(tmp_path / "chats.json")]
        )


def test_chat_template_reports_stop_rates_without_and_with_the_fixes(example, tmp_path, capsys):
    base = save_base(tmp_path, template=True)
    example("chat_template").main(["--model", base, "--template-from", base, "--steps", "2"])
    rates = r"\n  greedy: \d+ of 20 replies stop.*\n  sampled: \d+ of 20 replies stop.*\n"
    assert re.search(f"Without the fixes:{rates}With the fixes:{rates}", capsys.readouterr().out)
