"""What the benchmarks share: generated checkpoints, memory probes, and running a job in its own process."""

import itertools
import json
import math
import os
import platform
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

SHAPE_1B = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True},
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CACHE = Path(
    os.environ.get("OPTLINEAR_BENCHMARK_CACHE", Path(tempfile.gettempdir()) / "optlinear-benchmarks")
)
_FILE_BYTES = 5 * 10**9


def checkpoint(name, config, sparse=False, device="cpu"):
    """A bf16 checkpoint for `config`, written once.

    Its random weights are drawn on `device`. Sparse files hold zeros instead, and take no disk.
    """
    from transformers import AutoModelForCausalLM

    folder = CACHE / name
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    files = [{}]
    for key, parameter in model.named_parameters():
        if files[-1] and sum(2 * math.prod(shape) for shape in files[-1].values()) > _FILE_BYTES:
            files.append({})
        files[-1][key] = list(parameter.shape)
    names = [f"model-{i + 1:05d}-of-{len(files):05d}.safetensors" for i in range(len(files))]
    torch.manual_seed(0)
    for file, shapes in zip(names, files, strict=True):
        _write_safetensors(folder / file, shapes, sparse, device)
    weight_map = {key: file for file, shapes in zip(names, files, strict=True) for key in shapes}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    model.config.save_pretrained(folder)
    return folder


def _write_safetensors(path, shapes, sparse, device):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key, shape in shapes.items():
        header[key] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in () if sparse else shapes.values():
            for start in range(0, math.prod(shape), 1 << 24):
                count = min(1 << 24, math.prod(shape) - start)
                values = torch.ones(count) if len(shape) == 1 else torch.randn(count, device=device) * 0.02
                file.write(values.bfloat16().cpu().view(torch.uint8).numpy())
        file.truncate(8 + len(text) + end)


def llama(name="1b", sparse=False, **changes):
    from transformers import LlamaConfig

    return checkpoint(name, LlamaConfig(**SHAPE_1B | changes), sparse)


def _proc_number(file, field):
    return next(
        int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(field)
    )


def bytes_read():
    return _proc_number("/proc/self/io", "rchar")


class Growth:
    """Peak memory above the present level: RSS with mapped pages on a CPU (Linux), allocations on a GPU."""

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self.start = (
            torch.cuda.memory_allocated()
            if self.on_gpu
            else 1024 * _proc_number("/proc/self/status", "VmRSS")
        )

    def peak_mb(self):
        peak = (
            torch.cuda.max_memory_allocated()
            if self.on_gpu
            else 1024 * _proc_number("/proc/self/status", "VmHWM")
        )
        return (peak - self.start) / 1e6


def seconds(work):
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_own_process(module, job, launcher=(), **arguments):
    """Run `module.job(**arguments)` in a fresh interpreter, and return its JSON result."""
    code = f"import json, {module} as m; print('\\nRESULT', json.dumps(m.{job}(**{arguments!r})), flush=True)"
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    done = subprocess.run(
        [*launcher, sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise RuntimeError(f"{job}({arguments}) ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("RESULT"))[7:])


def spread(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def read_rows(path, count):
    """The first `count` objects of a JSONL file."""
    with open(path, encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in itertools.islice(lines, count)]


def machine(device="cpu"):
    from optlinear import kernels

    device = torch.device(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
        name += f", {torch.get_num_threads()} threads"
    compute = kernels.compute_dtype(device, torch.bfloat16)
    return f"{name}, {kernels.describe(device)}, bf16 multiplies in {compute}"


def print_table(header, rows):
    print("", "| " + " | ".join(header) + " |", "|" + "---|" * len(header), sep="\n")
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
