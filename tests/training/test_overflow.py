"""A forward pass that overflows fp16 raises. A scaler's skipped step and a batch with no label do not."""

import pickle

import pytest
import torch

import optlinear
from optlinear import StateError
from tests.support import NF4, load, logits, perturb, tokens


def overflowing(model):
    """The first block's MLP now gives values that only fp16 cannot hold."""
    with torch.no_grad():
        model.model.layers[0].post_attention_layernorm.weight.fill_(3000)
    return model


@pytest.mark.parametrize(
    "run",
    [
        lambda model: model.train()(tokens(), labels=tokens()),
        lambda model: model.generate(tokens(), max_new_tokens=1),
        lambda model: pickle.loads(pickle.dumps(model)).model(tokens()),
    ],
)
def test_activations_that_overflow_raise_an_error_that_names_fp16(llama, run):
    with pytest.raises(StateError, match=r"fp16.*dtype=torch\.bfloat16"):
        run(overflowing(load(llama, quant=NF4, dtype=torch.float16)))


def test_the_same_model_works_in_fp32_but_not_under_fp16_autocast(llama):
    model = overflowing(load(llama, quant=NF4))
    with torch.autocast("cpu", torch.float16), pytest.raises(StateError, match="fp16"):
        logits(model)
    assert logits(model).isfinite().all()


def test_logits_that_overflow_raise_too(llama):
    model = load(llama, quant=NF4, dtype=torch.float16).train()
    model.lm_head.weight.mul_(5e4)
    with pytest.raises(StateError, match="The loss"):
        model(tokens(), labels=tokens())


def test_a_scaler_skips_steps_and_a_batch_may_have_no_label(llama):
    model = perturb(load(llama, quant=NF4, dtype=torch.float16)).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for _ in range(2):
        scaler.scale(model(tokens(), labels=tokens()).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**28
    assert model(tokens(), labels=torch.full((2, 9), -100)).loss.isnan()


def test_a_merged_model_is_left_alone(llama):
    merged = optlinear.merge_and_dequantize_lora(overflowing(load(llama, dtype=torch.float16)))
    assert logits(merged).isnan().any()
