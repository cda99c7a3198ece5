"""The examples, on tiny models."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests import emulated_gpu
from tests.distributed.harness import free_port
from tests.gpu.test_devices import without_bf16  # noqa: F401
from tests.support import child_environment
from tests.test_examples import CHAT, EXAMPLES, example, held_out_losses, save_base  # noqa: F401

QUICK = ["--steps", "3", "--learning-rate", "0.01"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_finetune_picks_the_gpus_16_bits(example, dtype, tmp_path, capsys, request):  # noqa: F811
    if dtype == torch.float16:
        request.getfixturevalue("without_bf16")
    elif not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    finetune, loaded = example("finetune"), []
    stock, patch = (
        finetune.AutoModelForCausalLM.from_pretrained,
        request.getfixturevalue("monkeypatch").setattr,
    )
    patch(
        finetune.AutoModelForCausalLM,
        "from_pretrained",
        lambda *a, **k: loaded.append(stock(*a, **k)) or loaded[-1],
    )
    base = save_base(tmp_path / "base", False)
    finetune.main(["--model", base, "--output", str(tmp_path / "adapter"), "--batch-size", "2", *QUICK])
    before, after = held_out_losses(printed := capsys.readouterr().out)
    assert after < before and "Reloaded model:" in printed
    assert [(model.device.type, model.dtype) for model in loaded] == [("cuda", dtype)] * 2


def test_chat_template_and_uncertainty_run(example, tmp_path, capsys):  # noqa: F811
    base = save_base(tmp_path, template=True)
    example("chat_template").main(["--model", base, "--template-from", base, "--steps", "1"])
    example("uncertainty").main(["--model", base, "--steps", "1", "--samples", "2"])
    printed = capsys.readouterr().out
    assert printed.count("replies stop") == 4 and printed.count("95% of samples") == 2


def test_the_405b_script_runs_as_written_on_a_base_without_a_template(tmp_path):
    prefix = [sys.executable, "-m", "tests.emulated_gpu", "--devices", "8"] * emulated_gpu.is_active()
    if not prefix and torch.cuda.device_count() < 8:
        pytest.skip("needs 8 CUDA devices")
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 10)
    options = ["--model", save_base(tmp_path / "base", False), "--data", "chats.jsonl", "--steps", "2"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [*prefix, "bash", EXAMPLES / "llama_405b.sh", *options],
        env=child_environment(PATH=path, GLOO_SOCKET_IFNAME="lo", PET_MASTER_PORT=free_port()),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    before, after = held_out_losses(done.stdout)
    assert after < before and "1/8 of the whole" in done.stdout and done.stdout.count("Reloaded model:") == 1
    written = AutoTokenizer.from_pretrained(tmp_path / "output").apply_chat_template(CHAT, tokenize=False)
    assert "User:\nHi\nAssistant:\nHello" in written
