"""Trainable token rows in TRL's fused head, against the model's own logits."""

import pytest
import torch
from trl.trainer import utils

from optlinear import LoRAConfig, UnsupportedError
from optlinear.integrations.trl import fused_head
from tests.support import NF4, close, load, perturb, tokens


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
