"""Derivatives that optlinear's autograd nodes lack, and traces. Each is right, or raises."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

from optlinear import ActivationConfig, LoRAConfig, OptimizedLinear, PVeRAConfig, UnsupportedError, pvera_kl
from tests.routes.fused_models import trained
from tests.support import LORA, NF4, close, load, logits, perturb, tokens

ADAPTERS = {"none": None, "lora": LORA, "dora": LoRAConfig(4, use_dora=True), "pvera": PVeRAConfig(r=4)}
MODELS = {
    "layers": lambda folder, _: trained(folder("llama")).float(),
    "fused blocks": lambda folder, _: trained(folder("llama")),
    "packed tables": lambda folder, _: trained(folder("llama"), init={"embedding_format": "nf4"}),
    "tiles": lambda folder, _: trained(
        folder("llama"), init={"activations": ActivationConfig(tile_tokens=4)}
    ),
    "experts": lambda _, mixtral: trained(mixtral, LoRAConfig(4, target_modules="all-linear")),
}


@pytest.fixture(params=ADAPTERS)
def layer(request):
    return perturb(OptimizedLinear(32, 8, True, ADAPTERS[request.param], NF4, "cpu", torch.float32))


@pytest.fixture(params=MODELS)
def model(request, family_folder, mixtral):
    model = MODELS[request.param](family_folder, mixtral)
    # The CPU's other attention has no second derivative either, and would raise first.
    model.set_attn_implementation("eager")
    return model.train()


def trained_values(module):
    return [p for p in module.parameters() if p.requires_grad]


def test_a_gradient_with_a_graph_has_its_usual_value_and_cannot_be_differentiated(model):
    values = trained_values(model)
    expected = torch.autograd.grad(model(tokens(), labels=tokens()).loss, values)
    loss = model(tokens(), labels=tokens()).loss
    grads = torch.autograd.grad(loss, values, create_graph=True)
    close(grads, expected, 2e-2)
    with pytest.raises(UnsupportedError, match="second derivatives"):
        torch.autograd.grad(loss + grads[0].square().sum(), values[-1])


@pytest.mark.parametrize("name", ["lora", "pvera"])
def test_a_second_derivative_raises_for_each_input_even_under_a_linear_loss(name):
    layer = perturb(OptimizedLinear(32, 8, True, ADAPTERS[name], NF4, "cpu", torch.float32))
    x = torch.randn(3, 32, requires_grad=True) * 2
    inputs = [x, *trained_values(layer)]
    for target in inputs:
        y = layer(x).sum()
        grads = torch.autograd.grad(y, inputs, create_graph=True)
        with pytest.raises(UnsupportedError, match="second derivatives"):
            torch.autograd.grad(y + sum(grad.square().sum() for grad in grads), target)


def test_the_loss_and_the_kl_refuse_a_second_derivative(llama):
    model = perturb(load(llama, PVeRAConfig(r=4))).train()
    out = model(tokens(), labels=tokens())
    for value, target in ((out.loss, out.logits), (pvera_kl(model), trained_values(model)[0])):
        (grad,) = torch.autograd.grad(value, target, create_graph=True)
        with pytest.raises(UnsupportedError, match="second derivatives"):
            torch.autograd.grad(value + grad.square().sum(), target)


def test_the_refusal_keeps_no_input_in_memory():
    layer = OptimizedLinear(32, 8, True, PVeRAConfig(r=4), NF4, "cpu", torch.float32)
    x = torch.randn(3, 32, requires_grad=True) * 2
    memory, y = weakref.ref(x.untyped_storage()), layer(x)
    del x
    assert memory() is None and y.requires_grad


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


TRANSFORMS = {
    "forward-mode": with_a_tangent,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "vmap": lambda function, x: torch.func.vmap(function)(x[None]),
}


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_layer_refuses_each_transform(layer, has_gradients):
    for name, transform in TRANSFORMS.items():
        with torch.set_grad_enabled(has_gradients), pytest.raises(UnsupportedError, match=name):
            transform(layer, torch.randn(3, 32))


def test_compiled_code_and_the_custom_op_refuse_a_tangent():
    layer, x = perturb(OptimizedLinear(32, 8, True, LORA, NF4, "cpu", torch.float32)), torch.randn(3, 32)
    weight = layer.base.resident, layer.base.format.key, 32, torch.float32
    with torch.no_grad(), pytest.raises(UnsupportedError, match="jvp"):
        torch.compile(TRANSFORMS["jvp"], backend="aot_eager")(layer, x)
    with pytest.raises(UnsupportedError, match=r"forward[- ]mode"):
        with_a_tangent(lambda x: torch.ops.optlinear.matmul(x, *weight), x)


def test_a_layer_refuses_batched_gradients(layer):
    with pytest.raises(UnsupportedError, match="batched gradients"):
        torch.autograd.functional.jacobian(layer, torch.randn(3, 32), vectorize=True)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_no_route_through_a_model_drops_a_tangent(model, has_gradients):
    embeds = model.get_input_embeddings()(tokens()).detach()
    # In torch 2.10 a checkpoint refuses a tangent itself.
    refusal = pytest.raises((UnsupportedError, NotImplementedError), match=r"forward[- ]mode")
    with torch.set_grad_enabled(has_gradients), refusal:
        with_a_tangent(lambda x: model(inputs_embeds=x, labels=tokens()), embeds)


def test_a_tangent_that_meets_only_a_dense_head_is_torchs_own(family_folder):
    head = trained(family_folder("llama")).train().lm_head
    x = torch.randn(3, head.in_features, dtype=torch.bfloat16)
    found = with_a_tangent(lambda x: forward_ad.unpack_dual(head(x)).tangent, x)
    close(found, torch.ones_like(x) @ head.weight.T, 1e-2)


def trace(model, ids):
    model.eval().requires_grad_(False)
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no tracing")
    with torch.no_grad():
        return torch.jit.trace(lambda ids: model(ids, use_cache=False).logits, ids, check_trace=False)


def test_a_traced_bf16_model_gives_the_models_logits(family_folder):
    model, ids = trained(family_folder("llama")), tokens(2, 110, seed=1)
    close(trace(model, tokens(2, 110))(ids), logits(model, ids), 0.1)


@pytest.mark.parametrize(
    ("base", "adapter", "cause"),
    [
        ("mixtral", LORA, "experts"),
        ("llama", LoRAConfig(4, offload=True, offload_ratio=0.5), "offloaded"),
        ("llama", PVeRAConfig(r=4, sample_at_inference=True), "noise"),
    ],
    indirect=["base"],
)
def test_what_a_trace_would_hold_constant_is_refused(base, adapter, cause):
    with pytest.raises(UnsupportedError, match=cause):
        trace(load(base, adapter, NF4), tokens())
