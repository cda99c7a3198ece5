import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optlinear import LoRAConfig, OptimizedLinear, PVeRAConfig, QuantizationConfig, StateError
from tests.support import LORA, NF4, close, gradients, layers, load, logits, perturb, tokens, with_dropout

FORMATS = [None, "nf4", "int8", "fp8", "fp8_e5m2", "fp6", "fp12", "fp4"]


def make(name="nf4", adapter=LORA, dtype=torch.float32):
    quant = name and QuantizationConfig(format=name, group_size=16)
    return perturb(OptimizedLinear(37, 23, True, adapter, quant, "cpu", dtype))


def saved_sizes(run):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        run()
    return sizes


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)]
)
def test_outputs_and_gradients_equal_the_dense_formula(name, dtype, tolerance, either_route):
    layer = make(name, dtype=dtype)
    layer.bias.requires_grad_()
    lora, x = layer.adapters["default"], torch.randn(2, 5, 37).to(dtype).requires_grad_()
    inputs, grad = (x, lora.lora_A, lora.lora_B, layer.bias), torch.randn(2, 5, 23).to(dtype)
    weight = layer.full_weight().float() + 2 * lora.lora_B @ lora.lora_A
    expected, actual = F.linear(x.float(), weight, layer.bias.float()).to(dtype), layer(x)
    assert lora.lora_A.dtype == torch.float32
    close(actual, expected, tolerance)
    close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad), tolerance)


@pytest.mark.parametrize("adapter", [None, LoRAConfig(4, lora_dropout=0.1), PVeRAConfig(r=4)])
@pytest.mark.parametrize("rows", [1, 300])
def test_stacked_bf16_layers_do_not_disturb_each_others_memory(adapter, rows, either_route):
    torch.manual_seed(0)
    model = perturb(nn.Sequential(*(OptimizedLinear(128, 128, True, adapter, NF4, "cpu") for _ in range(3))))
    x, results = torch.randn(rows, 128).bfloat16(), []
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(1)
        inputs = [x.to(dtype).requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
        y = model(inputs[0])
        results.append([y, *torch.autograd.grad(y.float().square().sum(), inputs)])
    for narrow, wide in zip(*results, strict=True):
        assert (narrow - wide).norm() < 0.03 * wide.norm()


def test_dropout_and_rslora_follow_the_formula():
    layer = make(adapter=LoRAConfig(lora_r=4, lora_alpha=8, lora_dropout=0.25, use_rslora=True))
    lora, x = layer.adapters["default"], torch.randn(50, 37, requires_grad=True)
    torch.manual_seed(3)
    actual = layer(x)
    torch.manual_seed(3)
    dropped = with_dropout(x, 0.25)
    expected = F.linear(x, layer.full_weight(), layer.bias) + 4 * dropped @ lora.lora_A.T @ lora.lora_B.T
    inputs = (x, lora.lora_A, lora.lora_B)
    close(actual, expected)
    close(
        torch.autograd.grad(actual.square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
        1e-3,
    )
    assert torch.equal(layer.eval()(x), layer(x))


def test_autocast_gives_its_dtype_and_fp32_gradients(either_route):
    layer, x = make(), torch.randn(4, 37)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert layer.adapters["default"].lora_A.grad.dtype == torch.float32
    close(y.float(), layer(x), 5e-2)


@pytest.mark.parametrize("adapter", [None, LORA, PVeRAConfig(r=4)])
def test_backward_saves_no_dense_weight(adapter):
    layer, x = make(adapter=adapter), torch.randn(3, 37, requires_grad=True)
    for run in (lambda: layer(x), lambda: F.linear(x, layer.weight), lambda: x @ layer.weight.T):
        assert max(saved_sizes(run), default=0) < 37 * 23


def test_weight_reads_as_the_merged_one():
    layer, x = make(), torch.randn(3, 37)
    weight, dense = layer.weight, layer.full_weight() + layer.get_delta_weight()
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((23, 37), torch.float32, False)
    for read in (
        lambda w: F.linear(x, w),
        lambda w: x @ w.t(),
        lambda w: w[2:5, ::2] * 2,
        lambda w: w.data.to(torch.float64),
        lambda w: w.view(-1).norm(),
        lambda w: torch.cat(w.chunk(2, 1)[::-1], 1),
        lambda w: torch.tensor(w.tolist()),
        lambda w: w.T.contiguous().clone(),
    ):
        close(read(weight), read(dense))
        with torch.inference_mode():
            close(read(layer.weight), read(dense))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.add(torch.ones(23, 37), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(23, 37)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(23, 37))),
        lambda layer: layer.weight.requires_grad_(),
    ],
)
def test_a_write_to_a_packed_weight_raises(write):
    layer = make()
    before = layer.full_weight()
    with pytest.raises(StateError, match="frozen and packed"):
        write(layer)
    assert torch.equal(layer.full_weight(), before)


def test_a_bad_dense_weight_changes_nothing():
    layer = make()
    before = layer.full_weight()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict({"weight": torch.ones(3, 3)}, strict=False)
    with pytest.raises(ValueError, match="NaN"):
        layer.load_state_dict({"weight": torch.ones(23, 37).tril() / 0}, strict=False)
    assert torch.equal(layer.full_weight(), before)


def test_empty_and_misshapen_inputs():
    assert make()(torch.empty(0, 4, 37)).shape == (0, 4, 23)
    with pytest.raises(RuntimeError, match="width 37"):
        make()(torch.empty(2, 36))


@pytest.mark.parametrize("base", ["llama", "gpt2", "mixtral"], indirect=True)
@pytest.mark.parametrize("adapter", [LORA, PVeRAConfig(r=4), LoRAConfig(4, modules_to_save=["lm_head"])])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_equal_and_independent(base, adapter, clone, tmp_path):
    model = perturb(load(base, adapter, NF4))
    gradients(model)
    expected, twin = logits(model), clone(model)
    assert torch.equal(logits(twin), expected)
    name, layer = next(iter(layers(perturb(twin)).items()))
    twin.load_state_dict({f"{name}.weight": torch.zeros(layer.stored_shape)}, strict=False)
    twin.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected)
    first = twin.generate(
        tokens(1), max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    ).logits[0]
    close(first, logits(twin, tokens(1))[:, -1], 1e-4)
    assert not torch.equal(logits(twin), expected)


def test_casting_changes_the_dtype_but_not_the_bytes(llama):
    model = perturb(load(llama, LORA, NF4))
    expected, layer = logits(model), model.model.layers[0].mlp.up_proj
    packed = layer.base.resident.clone()
    assert model.to(torch.bfloat16) is model
    assert layer.weight.dtype == layer.full_weight().dtype == torch.bfloat16
    assert torch.equal(layer.base.resident, packed)
    close(logits(model).float(), expected, 0.15)
    assert model.to("meta").model.layers[0].mlp.up_proj.weight.is_meta


def test_evaluating_does_not_change_later_training(llama):
    model = perturb(load(llama, LORA, NF4))
    before = gradients(model)
    with torch.inference_mode():
        model.eval().generate(tokens(), max_new_tokens=3)
    close(gradients(model), before, 0)


@pytest.mark.parametrize("ratio", [0.3, 1.0])
@pytest.mark.parametrize("to_files", [False, True])
def test_offload_keeps_its_share_and_the_results(llama, tmp_path, ratio, to_files):
    from optlinear import report

    config = LoRAConfig(4, 8, offload=True, offload_ratio=ratio, offload_dir=tmp_path if to_files else None)
    torch.manual_seed(0)
    model = perturb(load(llama, config, NF4))
    torch.manual_seed(0)
    expected = perturb(load(llama, LORA, NF4))
    assert report(model).offloaded_bytes == pytest.approx(ratio * report(model).base_bytes, rel=0.03)
    with torch.inference_mode():
        assert torch.equal(logits(model), logits(expected))
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(gradients(twin), gradients(expected), 0)


@pytest.mark.parametrize("quant", [NF4, None], ids=["nf4", "dense"])
def test_a_gpus_route_for_a_few_rows_compiles_whole(monkeypatch, quant):
    """transformers compiles a step of `generate` if the cache is static."""
    layer = perturb(OptimizedLinear(64, 8, True, LORA, quant, "cpu", torch.float32)).eval()
    x = torch.randn(1, 64)
    expected = layer(x)
    torch._dynamo.reset()
    monkeypatch.setattr("optlinear.kernels.has_few_rows", lambda x: True)
    with torch.no_grad():
        close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)


@pytest.mark.builds
@pytest.mark.parametrize("adapter", [LORA, PVeRAConfig(r=4)])
def test_compiled_whole_it_equals_eager_and_adapters_still_switch(llama, tmp_path, adapter):
    import optlinear

    torch._dynamo.reset()
    model = perturb(load(llama, adapter, NF4, num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if adapter is LORA else "aot_eager")
    ids = tokens()
    results = []
    for runner in (model, compiled):
        model.eval().zero_grad()
        output = runner(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        results.append([output.logits.clone(), *(p.grad for p in model.parameters() if p.requires_grad)])
    close(results[1], results[0], 1e-4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optlinear.save_adapter(compiled, tmp_path)
    optlinear.add_adapter(compiled, LoRAConfig(2), "other")
    optlinear.set_adapter(compiled, "other")
    assert not torch.allclose(logits(model), results[0][0], atol=1e-3)
    close(logits(compiled), logits(model), 1e-4)
    optlinear.load_adapter(compiled, tmp_path, "other")
    close(logits(compiled), results[0][0], 1e-4)
