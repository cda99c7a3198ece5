"""Checkpoints in a file, and experts that are read only when they have tokens."""

import errno
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from optlinear import ActivationConfig, ConfigError, LoRAConfig, OffloadError, PVeRAConfig
from optlinear.weight.spill import SpilledRows
from tests.routes.watching import PeakBytes, trainee
from tests.support import (
    LORA,
    close,
    enable_checkpointing,
    gradients,
    llama_config,
    logits,
    mixtral_config,
    save_random,
    tokens,
)


def open_files(folder):
    return [fd for fd in Path("/proc/self/fd").iterdir() if str(folder) in os.path.realpath(fd)]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapter", [LORA, PVeRAConfig(4, kl_weight=0.5)])
def test_gradients_are_the_same_bits(llama, tmp_path, adapter, reentrant):
    found = []
    for folder in (tmp_path, None):
        model = trainee(llama, ActivationConfig(offload_dir=folder, tile_tokens=5), adapter)
        enable_checkpointing(model, reentrant)
        torch.manual_seed(0)
        found.append(gradients(model))
    close(*found, 0)


def test_memory_does_not_grow_with_depth_and_the_file_goes(tmp_path):
    peaks = []
    for depth in (3, 9):
        base = save_random(llama_config(num_hidden_layers=depth), tmp_path / str(depth))
        model, ids = trainee(base, ActivationConfig(offload_dir=tmp_path / "spill")).train(), tokens(4, 100)
        with PeakBytes() as watch:
            loss = model(input_ids=ids, labels=ids).loss
        peaks.append(watch.held)
        (file,) = open_files(tmp_path / "spill")
        assert file.stat().st_size == depth * ids.numel() * 40 * 4
        loss.backward()
        assert not open_files(tmp_path / "spill") and not any((tmp_path / "spill").iterdir())
    assert peaks[1] - peaks[0] < ids.numel() * 40 * 4


def test_several_passes_may_share_a_backward_or_have_two(llama, tmp_path):
    found = []
    for config in (ActivationConfig(offload_dir=tmp_path), None):
        model = trainee(llama, config).train()
        loss = sum(model(input_ids=ids, labels=ids).loss for ids in (tokens(), tokens(3, 5, seed=1)))
        loss.backward(retain_graph=True)
        loss.backward()
        found.append([p.grad for p in model.parameters() if p.requires_grad])
    close(*found)


def test_a_full_disk_is_named_and_training_can_go_on(llama, tmp_path):
    model = trainee(llama, ActivationConfig(offload_dir=tmp_path))
    expected, write = gradients(model), os.pwrite
    with open("/dev/full", "wb") as full, patch("os.pwrite", lambda _, *rest: write(full.fileno(), *rest)):
        with pytest.raises(OffloadError, match=f"offload_dir='{tmp_path}' is full.*No space left") as caught:
            gradients(model)
        with pytest.raises(OffloadError, match="is full"):
            trainee(llama, None, LoRAConfig(offload=True, offload_ratio=1.0, offload_dir=tmp_path))
    assert caught.value.errno == errno.ENOSPC
    close(gradients(model), expected, 0)


def test_settings_that_cannot_work_say_so(llama, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot be written to"):
        trainee(llama, ActivationConfig(offload_dir=tmp_path / "file"))
    with pytest.warns(UserWarning, match="saves nothing on cpu"):
        trainee(llama, ActivationConfig(offload=True))
    config = ActivationConfig(offload_dir=tmp_path)
    assert config.offload
    with pytest.raises(ConfigError, match="offload_dir=None first"):
        config.offload = False


def test_an_input_that_was_overwritten_is_an_error(llama, tmp_path):
    model = trainee(llama, ActivationConfig(offload_dir=tmp_path))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: inputs[0].detach().mul_(2).sum() * 0 + _[2])
    inputs = []
    model.model.layers[1].register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(model)


@pytest.mark.parametrize("ratio", [1.0, 0.6])
def test_only_experts_with_tokens_are_read(tmp_path, ratio):
    base = save_random(mixtral_config(num_local_experts=16, num_hidden_layers=1), tmp_path / "base")
    fields = {"lora_r": 2, "target_mods": r".*experts.*"}
    model = trainee(base, None, LoRAConfig(**fields, offload=True, offload_ratio=ratio, offload_dir=tmp_path))
    expected, ids, chosen, read = trainee(base, None, LoRAConfig(**fields)), tokens(1, 3), set(), set()
    mlp, stock = model.model.layers[0].mlp, SpilledRows.read
    mlp.gate.register_forward_hook(lambda module, args, out: chosen.update(out[2].flatten().tolist()))
    weight = mlp.experts.projections["down_proj"].base

    def reading(self, start, out):
        first = start + len(weight.resident)
        read.update(row // 32 for row in range(first, first + len(out)) if self is weight.offloaded)
        stock(self, start, out)

    with patch.object(SpilledRows, "read", reading):
        close(gradients(model, ids), gradients(expected, ids), 0)
    assert read == {expert for expert in chosen if (expert + 1) * 32 > len(weight.resident)} != set()
    close(logits(model), logits(expected), 0)
