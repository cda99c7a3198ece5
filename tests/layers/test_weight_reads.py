"""Code that computes with a packed layer's `.weight` gets the adapted one, and trains the adapter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import optlinear
from optlinear import Init, LoRAConfig, OptimizedLinear, PVeRAConfig, StateError, init_lora
from tests.support import LORA, NF4, close, decoded_twin, load, logits, perturb

USES = {
    "linear": lambda x, weight: F.linear(x, weight, x[0, :6]),
    "transposed": lambda x, weight: x @ weight.T,
    "cast": lambda x, weight: x @ weight.double().float().T,
    "slice": lambda x, weight: torch.einsum("ti,oi->to", x[:, :3], weight[:, 1:4]),
    "in a list": lambda x, weight: x @ torch.cat(weight.chunk(2)[::-1]).T,
    "with itself": lambda x, weight: x[:, :6] @ (weight @ weight.T),
    "partly detached": lambda x, weight: F.linear(x, weight.detach() * weight + weight.data),
}


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Reader(nn.Module):
    """Calls its layer, and also uses the weight in a way that its source does not show."""

    def __init__(self, use, kind=nn.Linear):
        super().__init__()
        self.fc, self.use = kind(8, 6), use

    def forward(self, x):
        layer = self.fc
        return layer(x) + self.use(x, layer.weight)


def reader(use, config=LORA, kind=nn.Linear):
    torch.manual_seed(0)
    with Init(config, NF4, device="cpu"):
        return perturb(init_lora(Reader(use, kind)))


@pytest.mark.parametrize("kind", [nn.Linear, OwnForward])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_outputs_and_gradients_are_those_of_the_dense_formula(use, kind):
    model, x = reader(use, kind=kind), torch.randn(5, 8, requires_grad=True)
    lora = model.fc.adapters["default"]
    weight = model.fc.full_weight() + lora.scale * lora.lora_B @ lora.lora_A
    expected = F.linear(x, weight, model.fc.bias) + use(x, weight)
    leaves = [x, lora.lora_A, lora.lora_B]
    right = torch.autograd.grad(expected.square().sum(), leaves)
    for output in (model(x), checkpoint(model, x, use_reentrant=False)):
        close(output, expected)
        close(torch.autograd.grad(output.square().sum(), leaves), right, 1e-4)


@pytest.mark.parametrize("use", ["linear", "slice"])
@pytest.mark.parametrize(
    "config", [LoRAConfig(4, lora_dropout=0.5), LoRAConfig(4, use_dora=True), PVeRAConfig(r=4)]
)
def test_every_method_agrees_with_its_merge_and_can_be_disabled(config, use):
    model, x = reader(USES[use], config).eval(), torch.randn(5, 8)
    with torch.inference_mode():
        found = model(x)
    close(found, optlinear.merge_and_dequantize_lora(model)(x), 1e-4)
    with optlinear.adapters_disabled(model):
        close(model.fc.weight.clone(), model.fc.full_weight(), 0)


def test_a_compiled_model_reads_the_same_weight():
    model = reader(lambda x, weight: x.to(weight.dtype) @ weight.float().T.contiguous())
    x, factor = torch.randn(5, 8), model.fc.adapters["default"].lora_A
    torch._dynamo.reset()
    outputs = [run(x) for run in (torch.compile(model, backend="eager"), model)]
    close(*((y, torch.autograd.grad(y.sum(), factor)) for y in outputs))


def test_a_product_with_the_weight_has_the_layers_dropout():
    config, x = LoRAConfig(4, lora_dropout=0.5), torch.randn(5, 8)
    layer = perturb(OptimizedLinear(8, 6, False, config, NF4, "cpu", torch.float32))
    torch.manual_seed(0)
    called = layer(x)
    torch.manual_seed(0)
    close(F.linear(x, layer.weight), called)
    assert not torch.allclose(called, layer.eval()(x))


def test_fused_experts_read_as_they_merge(mixtral):
    model = perturb(load(mixtral, LoRAConfig(2, target_mods=["experts"]), NF4))
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(lambda module, args, output: output + module.down_proj[1, :, 0])
    close(logits(model), logits(optlinear.merge_and_dequantize_lora(model)), 1e-4)
    experts.down_proj.sum().backward()
    assert experts.projections["down_proj"].adapters["default"].lora_B.grad.any()
    with pytest.raises(StateError, match="frozen and packed"):
        experts.down_proj[0].zero_()
    with optlinear.adapters_disabled(model):
        base = decoded_twin(model, mixtral).model.layers[0].mlp.experts.down_proj
        close(experts.down_proj.clone(), base.detach(), 0)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, multiply):
        ctx.save_for_backward(x)
        return multiply(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, grad.T @ ctx.saved_tensors[0], None


@pytest.mark.parametrize("multiply", [F.linear, lambda x, w: torch.einsum("ti,oi->to", x, w[:])])
def test_an_autograd_function_cannot_leave_the_adapter_untrained(llama, multiply):
    layer, x = perturb(load(llama, quant=NF4)).model.layers[0].mlp.up_proj, torch.randn(3, 40)
    with pytest.raises(optlinear.UnsupportedError, match="would get no gradient"):
        Product.apply(x, layer.weight, multiply)
    close(Product.apply(x, layer.weight.detach(), multiply), layer(x), 1e-4)
    outputs = Product.apply(x, layer.weight.clone(), multiply), layer(x)
    close(*(torch.autograd.grad(y.sum(), list(layer.parameters())) for y in outputs), 1e-4)
