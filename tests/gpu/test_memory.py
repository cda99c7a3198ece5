"""Tiles, offloaded checkpoints, packed tables and offloaded experts on a GPU."""

import gc
import os
from unittest.mock import patch

import pytest
import torch

from optlinear import ActivationConfig, LoRAConfig, OffloadError, PVeRAConfig
from optlinear.weight import sliced
from optlinear.weight.host_rows import HostRows
from tests.gpu.twins import assert_alike, host_gradients, on_cpu, on_gpu
from tests.support import (
    close,
    enable_checkpointing,
    gradients,
    llama_config,
    mixtral_config,
    save_random,
    tokens,
)


@pytest.fixture(params=["host", "file"])
def folder(request, tmp_path):
    return tmp_path / "spill" if request.param == "file" else None


def lean(folder, **more):
    return {"activations": ActivationConfig(True, folder, tile_tokens=5), **more}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_random(llama_config(num_hidden_layers=4), tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloaded_checkpoints_train_as_on_the_cpu(deep, folder, reentrant):
    model = on_gpu(deep, init=lean(folder))
    enable_checkpointing(model, reentrant)
    assert_alike(model, on_cpu(deep))


@pytest.mark.parametrize("adapter", [PVeRAConfig(4, kl_weight=0.5), LoRAConfig(4, 8, lora_dropout=0.3)])
def test_noise_and_dropout_replay(llama, adapter):
    """Reentrant checkpointing takes the gradient of a second run, and the other kind that of the first."""
    found = []
    for reentrant in (False, True):
        enable_checkpointing(model := on_gpu(llama, adapter, init=lean(None)), reentrant)
        torch.manual_seed(1)
        found.append(host_gradients(model))
    close(*found, 1e-4)


@pytest.mark.two_gpus
def test_a_model_on_two_gpus_offloads_from_both(deep):
    assert_alike(on_gpu(deep, init=lean(None, embedding_format="dense"), device_map="balanced"), on_cpu(deep))


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_a_pass_may_fail_or_be_dropped_while_inputs_are_on_their_way(deep, folder, hook):
    model = on_gpu(deep, init=lean(folder))
    expected = host_gradients(model)
    with getattr(model.model.layers[2].self_attn, hook)(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        gradients(model)
    model(input_ids=tokens().cuda())
    gc.collect()
    close(host_gradients(model), expected)


def test_a_full_disk_is_named(deep, tmp_path):
    model, write = on_gpu(deep, init=lean(tmp_path)), os.pwrite
    with (
        open("/dev/full", "wb") as full,
        patch("os.pwrite", lambda _, *rest: write(full.fileno(), *rest)),
        pytest.raises(OffloadError, match="is full"),
    ):
        gradients(model)


@pytest.mark.emulated
def test_the_host_waits_for_no_checkpoint_and_no_tile(deep, watch):
    model = on_gpu(deep, init=lean(None))
    with watch() as events:
        gradients(model)
    assert [e for e in events.of("sync").ours if "/training/" in e.place and "loss.py" not in e.place] == []
    assert events.of("pageable").ours == []


@pytest.mark.parametrize("tile", [None, 9])
def test_the_last_projection_is_not_recomputed(llama, tile):
    model, widths = on_gpu(llama, init={"activations": ActivationConfig(tile_tokens=tile)}), []
    product = pytest.importorskip("optlinear.kernels.parts.panels").Panels.product

    def counting(panels, x, *rest):
        widths.extend([x.shape[1]] * len(x))
        product(panels, x, *rest)

    with patch("optlinear.kernels.parts.panels.Panels.product", counting):
        gradients(model), gradients(model)
    assert widths.count(70) == 2 * 2 * 18


@pytest.mark.parametrize(
    ("base", "fmt", "ratio"),
    [("llama", "nf4", 0), ("tied", "dense", 0.5), ("llama", "int8", 1)],
    indirect=["base"],
)
def test_packed_tables_train_as_on_the_cpu(base, fmt, ratio, monkeypatch):
    monkeypatch.setattr(sliced, "SLICE_WEIGHTS", 1000)
    adapter = LoRAConfig(
        4, 8, offload=ratio > 0, offload_ratio=ratio, trainable_token_indices=tokens()[0, :3].tolist()
    )
    assert_alike(*(make(base, adapter, init={"embedding_format": fmt}) for make in (on_gpu, on_cpu)))


def test_an_expert_is_copied_once_for_all_tiles_and_only_if_it_has_tokens(tmp_path):
    base = save_random(mixtral_config(num_local_experts=16, num_hidden_layers=1), tmp_path)
    adapter = LoRAConfig(2, target_mods=r".*experts.*", offload=True, offload_ratio=1.0)
    model, chosen, read = (
        on_gpu(base, adapter, init={"activations": ActivationConfig(tile_tokens=2)}),
        set(),
        [],
    )
    mlp, stock = model.model.layers[0].mlp, HostRows.read
    mlp.gate.register_forward_hook(lambda module, args, out: chosen.update(out[2].flatten().tolist()))

    def reading(self, start, out, non_blocking=False):
        if self is mlp.experts.projections["down_proj"].base.offloaded:
            read.extend(range(start // 32, (start + len(out)) // 32))
        stock(self, start, out, non_blocking)

    with patch.object(HostRows, "read", reading):
        close(host_gradients(model, tokens(1, 6)), host_gradients(on_cpu(base, adapter), tokens(1, 6)), 1e-3)
    # Once for forward, and once for backward.
    assert sorted(read) == sorted([*chosen] * 2) and len(chosen) < 16
