"""A load to a GPU: its waits, its reused buffers, and its late checks."""

import os
import shutil
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from optlinear import CheckpointError, Init, LoRAConfig, NonFiniteError, init_lora
from optlinear.checkpoint import sources
from optlinear.checkpoint.files import WeightFiles
from optlinear.layers.sites import frozen_weights, packed_sites
from optlinear.weight import file_reads, frozen, uploads
from tests import emulated_gpu
from tests.gguf_files import rewritten, save_unquantized
from tests.gpu.twins import assert_alike, on_cpu, on_gpu, twins
from tests.prequantized import save_layout
from tests.support import LORA, NF4, close, plain

HALF_OFFLOADED = partial(LoRAConfig, 4, offload=True, offload_ratio=0.5)


@pytest.fixture
def small_buffers(monkeypatch):
    """A weight then takes several chunks, a chunk several threads, and a block many slots."""
    monkeypatch.setattr(frozen, "UPLOAD_ELEMENTS", 500)
    monkeypatch.setattr(sources, "UPLOAD_ELEMENTS", 500)
    monkeypatch.setattr(frozen, "PACKED_UPLOAD_BYTES", 1500)
    monkeypatch.setattr(uploads, "SLOT_BYTES", 4096)
    monkeypatch.setattr(file_reads, "LEAST_PIECE_BYTES", 300)
    monkeypatch.setattr(file_reads, "thread_count", lambda: 3)


def assert_same_bytes(model, expected):
    for weight, twin in zip(frozen_weights(model), frozen_weights(expected), strict=True):
        assert weight.device.type == "cuda"
        assert torch.equal(weight.own_packed().cpu(), twin.own_packed()), weight.name
    for (name, parameter), twin in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert parameter.is_cuda and parameter.dtype == twin.dtype
        assert torch.equal(parameter.cpu(), twin), name


def assert_loads_as_on_the_cpu(*arguments, **options):
    assert_same_bytes(on_gpu(*arguments, **options), on_cpu(*arguments, **options))


def test_a_gguf_file_loads_and_trains_as_on_the_cpu(tmp_path, small_buffers):
    unquantized = save_unquantized("mixtral", tmp_path, num_hidden_layers=1)
    file = rewritten(unquantized, tmp_path / "mixed.gguf", kinds=("Q6_K", "Q4_K", "Q4_0", "IQ2_S"))
    adapter = HALF_OFFLOADED(target_mods=["q_proj", "o_proj", "experts"])
    model, twin = twins(file, adapter, None, dtype=torch.float32)
    assert_same_bytes(model, twin)
    assert_alike(model, twin, steps=1)


def with_value(base, folder, key, value):
    """A copy of a checkpoint, in which the last value of one tensor is changed."""
    shutil.copytree(base, folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors[key].view(-1)[-1] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.emulated
def test_a_block_of_llama_8b_adds_few_waits_and_little_memory(tmp_path, monkeypatch):
    from benchmarks import common, load_waits
    from tests.emulated_gpu.launches import shapes_only

    monkeypatch.setattr(common, "CACHE", tmp_path)
    with shapes_only():
        counts = load_waits.block_load_counts()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        events = load_waits.load_events(1)
    assert 0 < counts["Waits"] <= 8
    assert counts["Pageable copies"] == 0 and events.of("pageable") == []
    assert sum(int(event.what) for event in events.of("pin")) <= 300 << 20
    # The block as NF4, the two small tables, and the buffers.
    assert torch.cuda.max_memory_allocated() - before <= (117 + 16 + 128 + 8) << 20


@pytest.mark.usefixtures("small_buffers")
class TestReusedBuffers:
    @pytest.mark.parametrize("base", ["llama", "gpt2", "mixtral"], indirect=True)
    @pytest.mark.parametrize("quant", [NF4, None], ids=["nf4", "unquantized"])
    def test_plain_transposed_and_fused_weights(self, base, quant):
        assert_loads_as_on_the_cpu(base, quant=quant)

    def test_a_cast_and_packed_tables(self, llama):
        assert_loads_as_on_the_cpu(llama, init={"embedding_format": "nf4"}, dtype=torch.bfloat16)

    @pytest.mark.parametrize("in_file", [False, True])
    @pytest.mark.parametrize("is_quantized", [False, True])
    def test_offloaded_rows(self, llama, tmp_path, in_file, is_quantized):
        adapter = HALF_OFFLOADED(offload_dir=tmp_path / "spill" if in_file else None)
        if is_quantized:
            save_layout("ct_int4_zeros", tmp_path / "base")
            assert_loads_as_on_the_cpu(tmp_path / "base", adapter, None)
        else:
            assert_loads_as_on_the_cpu(llama, adapter)

    def test_a_start_from_the_error_sees_the_rows_that_go_to_a_file(self, llama, tmp_path):
        adapter = HALF_OFFLOADED(offload_dir=tmp_path, init="loftq")
        sites = [packed_sites(make(llama, adapter)) for make in (on_gpu, on_cpu)]
        for site, twin in zip(*sites, strict=True):
            (a, b), (twin_a, twin_b) = site.adapters["default"].start, twin.adapters["default"].start
            close((b @ a).cpu(), twin_b @ twin_a, 1e-2)

    def test_weights_that_are_in_memory(self, llama):
        models = [plain(llama), plain(llama)]
        for model, device in zip(models, ("cuda", "cpu"), strict=True):
            torch.manual_seed(0)
            with Init(LORA, NF4, device=device):
                init_lora(model)
        assert_same_bytes(*models)

    @pytest.mark.two_gpus
    def test_two_gpus(self, llama):
        model = on_gpu(llama, device_map="balanced")
        assert len({weight.device for weight in frozen_weights(model)}) > 1
        assert_same_bytes(model, on_cpu(llama))

    def test_pinned_bytes_stay_until_the_host_has_waited_for_their_copy(self, llama, monkeypatch):
        """A GPU may make a copy at any time before that."""
        stock, under_way, addresses = uploads._Landing.receive, [], []

        class Arrival:
            def __init__(self, pinned, event):
                self.pinned, self.sent, self.event = pinned, pinned.clone(), event

            def synchronize(self):
                self.event.synchronize()
                while self in under_way:
                    copy = under_way.pop(0)
                    assert torch.equal(copy.pinned, copy.sent)

        def receive(landing, pinned):
            if not emulated_gpu.is_active():
                # About a millisecond, so that the host runs ahead.
                torch.cuda._sleep(2_000_000)
            landed, event = stock(landing, pinned)
            under_way.append(Arrival(pinned, event))
            addresses.append(pinned.data_ptr())
            return landed, under_way[-1]

        monkeypatch.setattr(uploads._Landing, "receive", receive)
        assert_loads_as_on_the_cpu(llama)
        assert under_way == [] and len(addresses) > 3 * len(set(addresses))

    def test_several_threads_read_and_none_outlives_the_load(self, llama, monkeypatch):
        stock, readers = os.preadv, set()

        def read(*arguments):
            readers.add(threading.current_thread())
            return stock(*arguments)

        monkeypatch.setattr(os, "preadv", read)
        on_gpu(llama)
        others = readers - {threading.current_thread()}
        assert others and not any(thread.is_alive() for thread in others)

    def test_a_file_that_ends_in_another_threads_piece_is_named(self, tmp_path):
        path = tmp_path / "model.safetensors"
        save_file({"weight": torch.ones(30, 40)}, path)
        with WeightFiles([path]) as files, file_reads.reading_on_threads():
            os.truncate(path, path.stat().st_size - 10)
            with pytest.raises(CheckpointError, match=r"model\.safetensors ends 10 bytes early"):
                files.sources["weight"].read()


@pytest.mark.parametrize(("ranks", "threads"), [(1, 16), (8, 4), (64, 1)])
def test_ranks_share_the_cores(monkeypatch, ranks, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert file_reads.thread_count() == threads


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("model.layers.0.self_attn.k_proj.weight", torch.nan, {}),
        ("model.layers.1.mlp.down_proj.weight", -torch.inf, {}),
        ("model.layers.1.mlp.up_proj.weight", torch.nan, {"quant": None}),
        ("model.layers.1.mlp.up_proj.weight", 1e6, {"dtype": torch.float16}),
        ("model.layers.1.mlp.up_proj.weight", torch.nan, {"adapter": HALF_OFFLOADED()}),
        ("model.layers.0.mlp.up_proj.weight", torch.nan, {"adapter": LoRAConfig(4, init="loftq")}),
        ("model.layers.1.input_layernorm.weight", torch.inf, {}),
        ("lm_head.weight", torch.nan, {}),
        ("lm_head.weight", torch.nan, {"init": {"embedding_format": "nf4"}}),
    ],
)
def test_a_weight_that_is_not_finite_is_named(llama, tmp_path, key, value, options):
    with pytest.raises(NonFiniteError, match=f"^{key} holds NaN"):
        on_gpu(with_value(llama, tmp_path / "base", key, value), **options)


def test_a_fault_in_the_last_layer_leaves_the_model_as_it_was(llama):
    model = plain(llama)
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(NonFiniteError, match=r"layers\.1\.mlp\.down_proj"), Init(LORA, NF4, device="cuda"):
        init_lora(model)
    assert frozen_weights(model) == []


def test_a_fill_outside_a_load_raises_by_itself(llama):
    weight = frozen_weights(on_gpu(llama))[0]
    with pytest.raises(NonFiniteError, match=weight.name):
        weight.fill(lambda start, stop: torch.full((stop - start, weight.width), torch.nan))
