"""Small models of the families whose blocks are fused on the CPU, and fixtures for their tests."""

import functools

import pytest
import torch
import transformers
from torch import nn

from optlinear.kernels.decoder_block import FusedBlock
from tests.support import LORA, NF4, VOCAB, load, perturb, plain, save_random

SIZES = {
    "hidden_size": 160,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "vocab_size": VOCAB,
    "head_dim": 24,
}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08, "pad_token_id": 0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True),
    "mistral": transformers.MistralConfig(**SIZES | {"num_key_value_heads": 4}, sliding_window=4),
    "qwen2": transformers.Qwen2Config(**SIZES, **WINDOW),
    "qwen3": transformers.Qwen3Config(**SIZES, **WINDOW),
    "gelu": transformers.LlamaConfig(**SIZES, hidden_act="gelu"),
}


@pytest.fixture(scope="module")
def family_folder(tmp_path_factory):
    @functools.cache
    def made(name):
        path = save_random(CONFIGS[name], tmp_path_factory.mktemp(name))
        model = plain(path)
        for key, parameter in model.named_parameters():
            if "norm" in key:
                nn.init.uniform_(parameter, 0.5, 1.5)
        model.save_pretrained(path)
        return path

    return made


@pytest.fixture
def fused_steps(monkeypatch):
    """The shapes of the inputs of the blocks that took the fused route, without the check at first use."""
    seen, after = [], FusedBlock.prepare_output

    def counted(self, x, *args):
        seen.extend([x.shape] * (len(x) > 1))
        return after(self, x, *args)

    monkeypatch.setattr(FusedBlock, "prepare_output", counted)
    return seen


def trained(path, adapter=LORA, quant=NF4, **options):
    return perturb(load(path, adapter, quant, dtype=torch.bfloat16, **options), std=0.03).eval()
