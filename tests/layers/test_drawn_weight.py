"""Code that reads an adapted dense weight gets the dropout and the noise that calling its module gives."""

import copy

import pytest
import torch
import torch.nn.functional as F

from optlinear import LoRAConfig, PVeRAConfig, UnsupportedError, pvera_kl
from tests.support import NF4, close, enable_checkpointing, gradients, load, perturb

HEAD = {"target_mods": ["lm_head"]}
RANDOM = {
    "lora": LoRAConfig(4, lora_dropout=0.5, **HEAD),
    "dora": LoRAConfig(4, lora_dropout=0.5, use_dora=True, **HEAD),
    "pvera": PVeRAConfig(r=4, pvera_dropout=0.25, **HEAD),
}


def with_gradients(module, compute):
    """The result of `compute` from a fixed seed, and the gradients of the module's adapter."""
    torch.manual_seed(3)
    result = compute()
    trained = [p for p in module.parameters() if p.requires_grad]
    return result, torch.autograd.grad(result.square().mean(), trained)


@pytest.mark.parametrize("name", RANDOM)
def test_a_product_with_the_weight_equals_a_call_of_its_module(llama, name):
    head, x = perturb(load(llama, RANDOM[name], NF4)).train().lm_head, torch.randn(2, 5, 40)
    expected = with_gradients(head, lambda: head(x))
    close(with_gradients(head, lambda: F.linear(x, head.weight.float())), expected, 1e-4)
    close(with_gradients(head, lambda: x @ head.weight.T), expected, 1e-4)


def test_pveras_kl_counts_a_weight_that_is_read(llama):
    model, x = perturb(load(llama, PVeRAConfig(r=4, **HEAD), NF4)).train(), torch.randn(5, 40)
    F.linear(x, model.lm_head.weight)
    found = pvera_kl(model)
    model.lm_head(x)
    close(found, pvera_kl(model))


def test_any_other_read_gives_the_mean(llama):
    head = perturb(load(llama, RANDOM["lora"], NF4)).lm_head
    mean, weight = head.eval().weight, head.train().weight
    assert type(mean) is type(weight.detach()) is type(copy.deepcopy(weight.detach())) is torch.Tensor
    close((weight + 0, weight @ weight.T), (mean, mean @ mean.T))


class FusedLoss(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x @ weight.t())


@pytest.mark.parametrize(
    "product",
    [FusedLoss.apply, lambda x, w: F.linear(x, w[:8]), lambda x, w: torch.einsum("ti,oi->to", x, w)],
)
def test_a_product_that_cannot_have_dropout_is_refused(llama, product):
    head = load(llama, RANDOM["lora"], NF4).train().lm_head
    with pytest.raises(UnsupportedError, match="dropout or noise"):
        product(torch.randn(5, 40), head.weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_router_has_dropout_that_checkpointing_replays(mixtral, reentrant):
    model = perturb(load(mixtral, LoRAConfig(4, target_mods=["gate"]), NF4))
    for block in model.model.layers:
        block.mlp.gate.adapted_weight.adapters["default"].dropout = 0.5

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model)

    expected, other = seeded(0), seeded(1)
    assert not any(map(torch.equal, expected.values(), other.values()))
    enable_checkpointing(model, reentrant)
    close(seeded(0), expected)
