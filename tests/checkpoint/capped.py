"""Work that must succeed, or be refused, under a cap on memory and on processor time."""

import json
import resource
import shutil
import struct
import sys
from pathlib import Path

import pytest
import torch

import optlinear
from benchmarks import common
from optlinear import CheckpointError, LoRAConfig
from tests.support import NF4, gradients, llama_config, load, perturb

MB = 1 << 20


def cap(megabytes, seconds):
    """Allow this much more private memory than the process has now."""
    status = Path("/proc/self/status").read_text()
    limit = int(status.partition("VmData:")[2].split()[0]) * 1024 + megabytes * MB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    used = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (used + seconds, resource.RLIM_INFINITY))


def hostile_files(base, root):
    model = load(base)
    model.save_pretrained(root / "good")
    optlinear.load_adapter(model, root / "good")
    config = json.loads((root / "good/adapter_config.json").read_text())
    cases = [
        ("adapter_model.safetensors", struct.pack("<Q", 1 << 40) + b"{}", "limit"),
        ("adapter_config.json", b"[" * 200_000, "nested"),
        ("adapter_config.json", b'{"a":' * 100 + b"1" + b"}" * 100, "nested"),
        ("adapter_config.json", b'"\\' * 500_000, "JSON"),
        ("adapter_config.json", b" " * 17 * MB, "limit"),
        ("adapter_config.json", json.dumps(config | {"r": 1 << 30}).encode(), "16384"),
        ("adapter_config.json", json.dumps(config | {"r": 16384}).encode(), "has shape"),
        ("optlinear.json", b'{"format_version": 1, "vocab_size": 10000000000}', "limit"),
        ("optlinear.json", b'{"format_version": 99}', "Upgrade"),
    ]
    (root / "deep.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000000}')
    optlinear.plan(base)
    cap(150, 30)
    for name, content, message in cases:
        shutil.copytree(root / "good", root / "bad", dirs_exist_ok=True)
        (root / "bad" / name).write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            optlinear.load_adapter(model, root / "bad")
    with pytest.raises(CheckpointError, match="limit"):
        optlinear.plan(root / "deep.json")


def larger_than_memory(base, root):
    """A 480 MB base, with 160 MB of memory to spare."""
    common.CACHE = root
    config = llama_config(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=16, num_attention_heads=8
    )
    path = common.checkpoint("large", config, sparse=True)
    offloaded = LoRAConfig(2, offload=True, offload_ratio=1.0, offload_dir=root / "spill")
    gradients(load(base, offloaded, NF4))
    cap(160, 200)
    model = perturb(load(path, offloaded))
    assert optlinear.report(model).offloaded_bytes > 450e6
    assert all(
        gradient.isfinite().all() for gradient in gradients(model, torch.ones(1, 2, dtype=int)).values()
    )
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        load(path, LoRAConfig(2))


def loading_is_bounded(base, root):
    """Beyond what stays resident, 64 MB serves any depth and a matrix of 134 MB."""
    common.CACHE = root
    load(base, quant=NF4)
    for depth, width in ((4, 2048), (16, 2048), (1, 65536)):
        config = llama_config(hidden_size=1024, intermediate_size=width, num_hidden_layers=depth)
        path = common.checkpoint(f"{depth}", config, sparse=True)
        resident = optlinear.plan(path, LoRAConfig(2), NF4).resident_bytes
        growth = common.Growth()
        load(path, LoRAConfig(2), NF4)
        assert growth.peak_mb() < resident / 1e6 + 64


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
    print("done")
