"""LoRA's dropout on fused experts and on routers, which stock PEFT refuses."""

import json
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F

import optlinear
from optlinear import ActivationConfig, LoRAConfig
from optlinear.kernels.groups import Groups
from tests.support import (
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    gradients,
    load,
    logits,
    perturb,
    tokens,
    with_dropout,
)

PASTED = peft.LoraConfig(r=2, lora_dropout=0.4, target_modules="all-linear")


def test_each_expert_drops_the_inputs_of_its_own_adapter(mixtral):
    model = perturb(load(mixtral, LoRAConfig(2, 4, target_mods=["experts"], lora_dropout=0.25), NF4))
    projection = model.model.layers[0].mlp.experts.projections["down_proj"].train()
    lora, counts = projection.adapters["default"], [3, 0, 2, 4]
    x = torch.randn(9, 40, requires_grad=True)
    torch.manual_seed(0)
    found = projection(x, Groups.of_counts(counts, x.device))

    torch.manual_seed(0)
    dropped = with_dropout(x, 0.25)
    owner = torch.arange(4).repeat_interleave(torch.tensor(counts))
    a, b = lora.lora_A.view(4, 2, 40)[owner], lora.lora_B.view(32, 2, 4)[..., owner]
    expected = torch.einsum("ti,toi->to", x, projection.stored_weight()[owner])
    expected = expected + 2 * torch.einsum("ti,tri,ort->to", dropped, a, b)
    close(found, expected)
    leaves = [x, lora.lora_A, lora.lora_B]
    close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (found, expected)), 1e-4)


def test_a_router_drops_inputs_only_while_it_runs_in_training(mixtral):
    model = perturb(load(mixtral, PASTED, NF4)).train()
    router, x = model.model.layers[0].mlp.gate, torch.eye(32)
    with optlinear.adapters_disabled(model):
        base = F.linear(x, router.weight)
    whole_term = router.eval()(x)[0] - base
    # Row `i` of the term comes from input `i` alone.
    term = pickle.loads(pickle.dumps(router)).train()(x)[0] - base
    kept = term.abs().amax(1, keepdim=True) > 1e-6
    assert 0 < kept.sum() < 32
    close(term, kept * whole_term / 0.6)
    with pytest.raises(RuntimeError):
        router.train()(torch.ones(3))
    close(router.weight.T - base, whole_term)


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("skipped", [[], ["experts"]], ids=["packed", "dense"])
def test_tiles_and_checkpoints_replay_the_masks(mixtral, skipped, reentrant):
    """The gradient is that of the loss which was returned, as a difference of two such losses shows."""
    config = LoRAConfig(2, target_parameters=["down_proj", "gate_up_proj", "gate.weight"], lora_dropout=0.4)
    init = {"activations": ActivationConfig(tile_tokens=5), "skip_modules": skipped}
    torch.manual_seed(0)
    # With all four experts in use, no small step changes the routing.
    model = perturb(load(mixtral, config, init=init, num_experts_per_tok=4), std=0.03)
    enable_checkpointing(model, reentrant)

    def loss(seed):
        torch.manual_seed(seed)
        return model(input_ids=tokens(), labels=tokens()).loss.item()

    torch.manual_seed(3)
    found = gradients(model)
    assert len(found) == 12 and all(gradient.any() for gradient in found.values())
    norm, ends = torch.cat([g.flatten() for g in found.values()]).norm(), []
    for step in (2e-3, -4e-3):
        for name, gradient in found.items():
            model.get_parameter(name).data += step * gradient / norm
        ends.append(loss(3))
    assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(norm.item(), rel=3e-3)
    for layer in model.model.layers:
        layer.mlp.gate.eval()
    assert loss(3) != loss(4)


def test_it_opens_in_peft_and_comes_back_with_its_dropout(mixtral, tmp_path):
    model = perturb(load(mixtral, PASTED, NF4)).train()
    merged = optlinear.merge_and_dequantize_lora(model)
    model.save_pretrained(tmp_path)
    in_peft = peft.PeftModel.from_pretrained(decoded_twin(model, mixtral), tmp_path)
    for other in (merged, in_peft):
        close(logits(other), logits(model), 1e-4)
    results = []
    for one in (model, load(tmp_path, None, NF4)):
        torch.manual_seed(0)
        results.append(gradients(one))
    close(*results)

    notes = json.loads((file := tmp_path / "optlinear.json").read_text())
    file.write_text(json.dumps(notes | {"lora_dropout": "much"}))
    with pytest.raises(optlinear.CheckpointError, match="lora_dropout"):
        load(tmp_path, None, NF4)
