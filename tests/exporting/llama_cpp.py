"""Running llama.cpp's own programs, which must be on the PATH."""

import json
import subprocess

import gguf
import torch

from tests.kernels.toolchain import tool


def run(program, model, *arguments):
    command = [tool(program, "llama.cpp of conda-forge"), "-m", model, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:].decode(errors="replace")
    return done.stdout.decode(errors="replace")


def _model_and_adapter(folder):
    if (folder / "model.gguf").exists():
        return [folder / "model.gguf"]
    return [folder / "base.gguf", *["--lora", folder / "adapter.gguf"] * (folder / "adapter.gguf").exists()]


def _prompt(folder, text):
    """From a file, which keeps backslashes and newlines as they are."""
    (folder / ".prompt").write_bytes(text.encode())
    return "--binary-file", folder / ".prompt", "--no-escape", "--threads", torch.get_num_threads()


def tokenize(folder, text):
    (folder / ".prompt").write_bytes(text.encode())
    options = ("--file", folder / ".prompt", "--no-escape", "--ids", "--log-disable")
    return json.loads(run("llama-tokenize", _model_and_adapter(folder)[0], *options))


def ids_and_logits(folder, text, files=None):
    """The tokens that it makes of `text`, and the logits after each. It spells special tokens out."""
    output = folder / ".results.gguf"
    run(
        "llama-results",
        *(files or _model_and_adapter(folder)),
        *_prompt(folder, text),
        "--output",
        output,
        "--ctx-size",
        1024,
    )
    found = {t.name: torch.tensor(t.data) for t in gguf.GGUFReader(output).tensors}
    output.unlink()
    return found["tokens"].long(), found["logits"].view(len(found["tokens"]), -1)


def reply(folder, message, most=100):
    """Its greedy answer through the model's own chat template. "[end of text]" shows that it stopped."""
    options = (
        "--jinja",
        "--conversation",
        "--single-turn",
        "--temp",
        0,
        "--predict",
        most,
        "--ctx-size",
        1024,
    )
    return run(
        "llama-completion",
        *_model_and_adapter(folder),
        *_prompt(folder, message),
        *options,
        "--no-display-prompt",
    )
