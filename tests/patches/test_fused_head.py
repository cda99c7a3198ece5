"""Trainable token rows, dropout and noise in TRL's fused heads, against the model's own logits."""

import pytest
import torch
from trl.trainer import distillation_trainer, utils

from optlinear import LoRAConfig, UnsupportedError
from optlinear.patches.trl import fused_head
from tests.layers.test_drawn_weight import RANDOM, with_gradients
from tests.support import NF4, VOCAB, close, load, perturb, tokens


def with_rows(base, ids):
    tables = ids if "tied" in str(base) else {"lm_head": ids}
    model = perturb(load(base, LoRAConfig(4, trainable_token_indices=tables), NF4)).train()
    utils.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    return model


@pytest.mark.parametrize("base", ["llama", "tied"], indirect=True)
@pytest.mark.parametrize("ids", [[95, 3, 40], list(range(5, 90))], ids=["few", "more than the width"])
def test_values_and_gradients_are_those_of_the_whole_logits(base, ids, monkeypatch):
    monkeypatch.setattr(fused_head, "_TILE_WEIGHTS", 40 * 32)
    model, given = with_rows(base, ids), tokens(4)
    given[:, 2] = ids[0]
    trained = [p for p in model.parameters() if p.requires_grad]
    odds = torch.distributions.Categorical(logits=model(given).logits[:, :-1] / 0.7)
    expected = odds.log_prob(given[:, 1:]), odds.entropy()
    with torch.autograd.graph.save_on_cpu():
        out = model(given, labels=given, fused_lm_head=True)
    close((out.log_probs, out.entropy), expected)
    close(
        *(torch.autograd.grad((a + b).mean(), trained) for a, b in ((out.log_probs, out.entropy), expected))
    )


def test_a_head_that_would_leave_the_rows_out_is_refused(llama, monkeypatch):
    from trl.kernels import ChunkedLogProbFunction

    model = with_rows(llama, [3])
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", ChunkedLogProbFunction)
    with pytest.raises(UnsupportedError, match="token rows"):
        model(tokens(), labels=tokens(), fused_lm_head=True)


@pytest.mark.parametrize("name", RANDOM)
def test_an_adapter_on_the_head_keeps_its_dropout_and_noise(llama, name):
    model, given = perturb(load(llama, RANDOM[name], NF4)).train(), tokens(4)
    utils.add_fused_lm_head(model)

    def through_the_module():
        hidden = model.model(given).last_hidden_state[:, :-1]
        return torch.distributions.Categorical(logits=model.lm_head(hidden)).log_prob(given[:, 1:])

    found = with_gradients(model, lambda: model(given, labels=given, fused_lm_head=True).log_probs)
    close(found, with_gradients(model, through_the_module), 1e-4)


def test_a_students_head_keeps_its_dropout(llama):
    head = perturb(load(llama, RANDOM["lora"], NF4)).train().lm_head
    hidden, teacher = torch.randn(2, 5, 40), torch.randn(VOCAB, 40) / 10

    def fused():
        loss = distillation_trainer._chunked_divergence_loss
        return loss(hidden, hidden, head.weight, teacher, torch.ones(2, 5), beta=0.0)[0]

    def through_the_module():
        odds = (torch.distributions.Categorical(logits=x) for x in (hidden @ teacher.T, head(hidden)))
        return torch.distributions.kl_divergence(*odds).mean()

    close(with_gradients(head, fused), with_gradients(head, through_the_module), 1e-4)
