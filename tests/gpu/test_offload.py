"""A base that is partly in host memory or in a file."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import optlinear
from optlinear import LoRAConfig
from tests.gpu.twins import assert_alike, host_gradients, on_cpu, on_gpu
from tests.support import (
    NF4,
    close,
    enable_checkpointing,
    gradients,
    llama_config,
    logits,
    save_random,
    tokens,
)


@pytest.fixture(params=["host", "file"])
def offloaded(request, tmp_path):
    folder = tmp_path / "spill" if request.param == "file" else None
    return lambda ratio: LoRAConfig(4, 8, offload=True, offload_ratio=ratio, offload_dir=folder)


@pytest.mark.parametrize(
    ("base", "ratio"), [("llama", 0.5), ("llama", 1.0), ("mixtral", 0.5)], indirect=["base"]
)
def test_it_trains_as_on_the_cpu(base, offloaded, ratio):
    model, expected = on_gpu(base, offloaded(ratio)), on_cpu(base)
    assert_alike(model, expected)
    enable_checkpointing(model, False)
    assert_alike(model, expected)


def test_it_can_be_moved_copied_and_merged(llama, offloaded):
    model, expected = on_cpu(llama, offloaded(0.5), None).cuda(), on_cpu(llama, quant=None)
    assert_alike(model, expected)
    assert_alike(copy.deepcopy(model), expected)
    reference = optlinear.reference_model(model)
    before = logits(reference)
    optlinear.merge_adapters(model)
    close(logits(model), logits(expected), 1e-3)
    close(logits(reference), before, 0)
    optlinear.unmerge_adapters(model)
    assert_alike(model.cpu(), expected)


def test_threads_may_run_it_on_streams_of_their_own(llama, offloaded):
    model, expected = on_gpu(llama, offloaded(0.5)), on_cpu(llama)
    torch.cuda.synchronize()

    def run(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            return logits(model, tokens(seed=seed))

    with ThreadPoolExecutor(2) as pool:
        close(list(pool.map(run, range(6))), [logits(expected, tokens(seed=seed)) for seed in range(6)], 1e-3)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_after_a_failed_pass_it_can_go_on_or_be_dropped(llama, offloaded, hook):
    model = on_gpu(llama, offloaded(1.0))
    expected = host_gradients(model)
    failing = model.model.layers[0 if "forward" in hook else 1].mlp
    for goes_on in (True, False):
        with getattr(failing, hook)(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            gradients(model)
        if goes_on:
            close(host_gradients(model), expected)
    del model, failing
    gc.collect()


@pytest.mark.emulated
def test_the_host_never_waits_for_a_weight(llama, offloaded, watch):
    model = on_gpu(llama, offloaded(1.0))
    gradients(model)
    with watch() as events:
        gradients(model)
    assert [event for event in events.of("sync") if "/weight/" in event.place] == []
    assert events.of("pageable").ours == []


@pytest.mark.emulated
@pytest.mark.parametrize("width", [232, 130, 257])
def test_pinned_memory_is_near_the_plan_though_torch_rounds_it_up(tmp_path, watch, width):
    base = save_random(llama_config(hidden_size=64, intermediate_size=width), tmp_path)
    adapter = LoRAConfig(4, offload=True, offload_ratio=1.0)
    with watch() as events:
        on_gpu(base, adapter)
    # The load's own buffers are given back when it ends.
    kept = [event for event in events.of("pin") if "/host_rows.py" in event.place]
    pinned = sum(1 << (int(event.what) - 1).bit_length() for event in kept)
    assert 1 <= pinned / optlinear.plan(base, adapter, NF4).offloaded_bytes <= 1.1
