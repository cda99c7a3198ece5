"""Reentrant checkpointing of blocks whose tensors go round their arguments, against no checkpointing."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

from optlinear import UnsupportedError
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    enable_checkpointing,
    gradients,
    load,
    perturb,
    save_random,
    tokens,
)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """Its last two blocks read the keys and values of the first two."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 16}
    config = transformers.Gemma4TextConfig(
        **sizes,
        **heads,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=VOCAB,
    )
    return save_random(config, tmp_path_factory.mktemp("sharing"))


def by_torchs_wrapper(model):
    wrap = partial(wrappers.checkpoint_wrapper, checkpoint_impl=wrappers.CheckpointImpl.REENTRANT)
    wrappers.apply_activation_checkpointing(model, wrap, lambda module: module in model.model.layers)


def compiled(model):
    enable_checkpointing(model, True)
    model.compile(backend="eager")


@pytest.mark.parametrize(
    "switch_on",
    [
        pytest.param(partial(enable_checkpointing, reentrant=True), id="asked for"),
        pytest.param(partial(enable_checkpointing, reentrant=None), id="torch's default"),
        by_torchs_wrapper,
        pytest.param(compiled, marks=pytest.mark.builds),
    ],
)
def test_shared_keys_and_values_get_their_gradients(sharing, switch_on):
    model = perturb(load(sharing, LORA, NF4))
    expected = gradients(model, use_cache=False)
    switch_on(model)
    # What is compiled rounds otherwise than the fused parts, and one rounding moves these gradients by 1e-4.
    tolerance = 5e-4 if switch_on is compiled else 1e-5
    close(list(gradients(model, use_cache=False).values()), list(expected.values()), tolerance)


def test_the_routers_loss_gets_its_gradient(mixtral):
    model = perturb(load(mixtral, router_aux_loss_coef=1.0))
    expected = gradients(model, output_router_logits=True)
    enable_checkpointing(model, True)
    close(gradients(model, output_router_logits=True), expected)


class Keeper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        self.kept = self.inner(x)
        return self.kept


@pytest.mark.parametrize("way", ["module", "hook"])
def test_a_tensor_that_the_users_code_keeps_gets_its_gradient(llama, way):
    def step():
        model.train().zero_grad()
        (model(tokens(), labels=tokens()).loss + keeper.kept.square().mean()).backward()
        return [p.grad.clone() for p in model.parameters() if p.requires_grad]

    model = perturb(load(llama))
    block = model.model.layers[0]
    keeper = Keeper(block.mlp)
    if way == "module":
        block.mlp = keeper
    else:
        block.mlp.register_forward_hook(lambda _, __, output: setattr(keeper, "kept", output))
    expected = step()
    enable_checkpointing(model, True)
    close(step(), expected)


def test_blocks_that_share_nothing_stay_reentrant(llama):
    model = perturb(load(llama))
    enable_checkpointing(model, True)
    embedded = model.get_input_embeddings()(tokens()).detach().requires_grad_()
    loss = model.train()(inputs_embeds=embedded, labels=tokens()).loss
    with pytest.raises(RuntimeError, match="use_reentrant=True"):
        torch.autograd.grad(loss, embedded)


def test_another_reentrant_function_is_refused_only_where_it_would_lose_gradients(llama, sharing):
    def with_own_function(model):
        enable_checkpointing(model, True)
        model._set_gradient_checkpointing(True, lambda *args: checkpoint(*args, use_reentrant=True))
        return model

    model = perturb(load(llama))
    expected = gradients(model)
    close(gradients(with_own_function(model)), expected)
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        gradients(with_own_function(load(sharing)))
