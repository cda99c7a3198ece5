"""Kernels that transformers takes from the hub. Local ones stand in for them, and nothing is fetched."""

import os
from types import MethodType

import kernels
import pytest
import torch
import transformers
from torch import nn

from optlinear import LoRAConfig
from tests.support import (
    NF4,
    VOCAB,
    close,
    decoded_twin,
    gradients,
    load,
    logits,
    perturb,
    plain,
    save_random,
)

pytestmark = pytest.mark.skipif(
    os.environ.get("USE_HUB_KERNELS") == "0", reason="hub kernels are switched off"
)


class DeltaNet(nn.Module):
    """Like the real one, it takes the place of a whole block and does not call its linear layers."""

    def forward(self, hidden_states, cache_params=None, attention_mask=None, **kwargs):
        return hidden_states * 0


class Norm(nn.Module):
    def forward(self, hidden_states):
        self.ran_kernel = True
        return type(self).forward(self, hidden_states)


class Local:
    def __init__(self, layer):
        self.load = lambda: layer


@pytest.fixture
def base(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "vocab_size": VOCAB,
        "head_dim": 16,
    }
    sizes |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.Qwen3_5TextConfig(
        **sizes, layer_types=["linear_attention", "full_attention"], initializer_range=0.1
    )
    return save_random(config, tmp_path)


def stand_ins():
    mapping = {"Qwen3_5GatedDeltaNet": DeltaNet, "RMSNormZeroCentered": Norm}
    return kernels.use_kernel_mapping({name: {"cpu": Local(layer)} for name, layer in mapping.items()})


def test_no_kernel_bypasses_a_packed_layer_and_the_others_stay(base):
    torch.manual_seed(0)
    expected = perturb(load(base, LoRAConfig(4), NF4, use_kernels=False))
    without = logits(plain(base, use_kernels=False))
    with stand_ins():
        assert not torch.allclose(logits(plain(base)), without, atol=1e-3)
        torch.manual_seed(0)
        model = perturb(load(base, LoRAConfig(4), NF4))
        with pytest.warns(UserWarning, match="Qwen3_5GatedDeltaNet runs without its kernel"):
            for _ in range(2):
                close(logits(model), logits(expected), 0)
                # In training the norms that have no kernel from the hub are fused, and round differently.
                close(gradients(model), gradients(expected))
        assert model.model.norm.ran_kernel
        skipped = load(base, None, NF4, init={"skip_modules": ["linear_attn"]})
        close(logits(skipped), logits(decoded_twin(skipped, base)))


def test_a_forward_that_the_user_set_stays(base):
    model = load(base, LoRAConfig(4), NF4, use_kernels=False)
    before, block = logits(model), model.model.layers[0].linear_attn
    block.forward = MethodType(DeltaNet.forward, block)
    assert not torch.allclose(logits(model), before, atol=1e-3)
