"""Generating on a GPU: the values of a step, what it launches, and that a CUDA graph can hold it."""

import pytest
import torch
from transformers import StaticCache

import optlinear
from benchmarks.gpu import graphs
from benchmarks.gpu.static_step import StaticStep
from optlinear import LoRAConfig
from tests import emulated_gpu
from tests.gpu.twins import on_gpu
from tests.support import LORA, NF4, llama_config, mixtral_config, perturb, save_random, tokens

pytestmark = pytest.mark.filterwarnings("error:.*self-check")
real_gpu = pytest.mark.skipif(emulated_gpu.is_active(), reason="needs a real GPU")
WIDTHS = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random(llama_config(attention_bias=True, **WIDTHS), tmp_path_factory.mktemp("wide"))


def with_two_adapters(model):
    optlinear.add_adapter(model, LoRAConfig(8), "second")
    optlinear.set_adapter(model, ["default", "second"])
    return perturb(model)


def next_logits(model, ids):
    """Of one token, after the others have gone into a cache."""
    cache = StaticCache(config=model.config, max_cache_len=ids.shape[1])
    ids = ids.to(model.device)
    with torch.no_grad():
        model(ids[:, :-1], cache=cache)
        return model(ids[:, -1:], cache=cache).logits[:, 0].float().cpu()


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("adapter", "quant", "change"),
    [
        (LORA, NF4, None),
        (LORA, None, None),
        (LORA, NF4, with_two_adapters),
        (LoRAConfig(4, use_dora=True), NF4, None),
    ],
    ids=["nf4", "dense", "two adapters", "dora"],
)
def test_a_step_gives_the_logits_of_the_cpu_in_fp32(folder, adapter, quant, change, batch):
    models = [
        on_gpu(folder, adapter, quant, device=device, dtype=torch.float16) for device in ("cuda", "cpu")
    ]
    for model in models if change else ():
        torch.manual_seed(1)
        change(model)
    model, exact, ids = models[0].eval(), models[1].float().eval(), tokens(batch, 4)
    expected = exact(ids).logits[:, -1]
    assert (next_logits(model, ids) - expected).norm() < 0.01 * expected.norm()


def test_a_step_sees_an_adapter_that_changed_since_the_last(folder):
    model, ids = on_gpu(folder, dtype=torch.float16).eval(), tokens(1, 4)
    before = next_logits(model, ids)
    expected = perturb(model, seed=2)(ids.cuda()).logits[:, -1].float().cpu()
    assert (next_logits(model, ids) - expected).norm() < 0.02 * (before - expected).norm()


@pytest.mark.emulated
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("quant", [NF4, None], ids=["nf4", "dense"])
def test_a_step_with_a_static_cache_neither_waits_nor_casts(folder, watch, quant, batch):
    step = StaticStep(on_gpu(folder, quant=quant, dtype=torch.float16).eval(), tokens(batch, 4).cuda(), 2)
    step()
    with watch() as events:
        step()
    assert events.of("sync") == events.of("pageable") == []
    ours = [event.what for event in events.of("launch").ours]
    assert ours.count("triton down_kernel") == 14
    assert {name for name in ours if not name.startswith("triton")} <= {"mm", "addmm"}


@pytest.mark.emulated
def test_a_step_does_not_copy_the_experts_adapters(tmp_path, watch):
    path = save_random(mixtral_config(num_hidden_layers=1), tmp_path)
    model = on_gpu(path, LoRAConfig(4, target_mods=["experts"])).eval()
    with torch.no_grad():
        model(tokens(1, 1).cuda())
        with watch() as events:
            found = model(tokens(1, 1).cuda()).logits
    assert not [event for event in events.of("launch") if "lora" in event.place]
    torch.testing.assert_close(found, model(tokens(1, 1).cuda()).logits)


@real_gpu
@pytest.mark.parametrize("batch", [1, 3])
def test_a_cuda_graph_replays_a_step(folder, batch):
    step = StaticStep(on_gpu(folder, dtype=torch.float16).eval(), tokens(batch, 4).cuda(), 8)
    expected = step.decode()
    step.restart()
    assert torch.equal(step.decode(graphs.capture(step)), expected) and len(expected.unique()) > 2


@real_gpu
def test_generate_with_a_static_cache_compiles_and_gives_the_same_tokens(folder):
    model, ids = on_gpu(folder, dtype=torch.float16).eval(), tokens(1, 4).cuda()
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, found = (model.generate(ids, **options, cache_implementation=kind) for kind in (None, "static"))
    assert hasattr(model, "_compiled_call") and torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=0.02, rtol=0.02)
