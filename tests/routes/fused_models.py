"""Small models of the families whose blocks are fused, and fixtures for their tests."""

import copy
import functools
from collections import Counter

import pytest
import torch
import transformers

import optlinear
from benchmarks.plain_route import unfuse
from optlinear.kernels.parts.cpu import CpuParts
from optlinear.routes.parts import owners
from optlinear.routes.table import PARTS
from tests.support import LORA, NF4, VOCAB, load, perturb, save_random, tokens

SIZES = {"hidden_size": 160, "intermediate_size": 200, "num_hidden_layers": 2, "vocab_size": VOCAB}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEAD = {"head_dim": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
GEMMA = HEAD | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 4}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
ROUTED |= {"first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 12, "num_key_value_heads": 4}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
FIELDS = {
    "llama": HEAD | {"attention_bias": True, "mlp_bias": True},
    "mistral": HEAD | {"num_key_value_heads": 4, "sliding_window": 4},
    "qwen2": HEAD | WINDOW,
    "qwen3": HEAD | WINDOW,
    "qwen3_5_text": DELTA_NET | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    "gemma2": GEMMA | {"attn_logit_softcapping": None},
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA
    | {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
    "phi3": {"partial_rotary_factor": 0.6},
    "granite": {"residual_multiplier": 0.4, "attention_multiplier": 0.2},
    "olmo2": {},
    "glm4": HEAD,
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": EXPERTS | {"num_local_experts": 4, "intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": GEMMA | EXPERTS | {"num_local_experts": 4, "intermediate_size": 32},
    "deepseek_v3": EXPERTS | ROUTED | LATENT,
    # A LayerNorm of its own, and neighbouring angles.
    "cohere": {"use_qk_norm": False},
    # Squared ReLU, with no second factor.
    "arcee": {},
}
FAMILIES = list(FIELDS)


def config_of(name, **changes):
    return transformers.AutoConfig.for_model(name, **SIZES | FIELDS.get(name, {}) | changes)


def vary_norms(model):
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "norm" in key:
                parameter += torch.rand_like(parameter) - 0.5
    return model


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    @functools.cache
    def made(name, **changes):
        path = save_random(config_of(name, **changes), tmp_path_factory.mktemp(name))
        vary_norms(transformers.AutoModelForCausalLM.from_pretrained(path)).save_pretrained(path)
        return path

    return made


@pytest.fixture
def kernel_calls(monkeypatch):
    """How often each of the parts' kernels has run. A stack counts once for each of its layers."""
    seen = Counter()

    def counted(names, function):
        def call(*args):
            seen.update(names(args))
            return function(*args)

        return call

    def stepping(names, prepare):
        def call(*args):
            before, step = seen.copy(), prepare(*args)
            seen.subtract(seen - before)
            return step and counted(lambda _: names(args), step)

        return call

    kinds = {name: lambda args, name=name: [name] for name in ("norm", "rotate", "gate")}
    kinds["stack"] = lambda args: ["stack"] * len(args[1])
    steps = {"norm_step": kinds["norm"], "rotation_step": kinds["rotate"]}
    steps["stack_step"] = lambda args: ["stack"] * len(args[2])
    steps["mlp_step"] = lambda args: ["gate", "stack", *steps["stack_step"](args)]
    for wrap, methods in ((counted, kinds), (stepping, steps)):
        for method, names in methods.items():
            monkeypatch.setattr(CpuParts, method, wrap(names, getattr(CpuParts, method)))
    # A class's rotary stand-in keeps its steps, which would be another test's.
    monkeypatch.setattr(owners, "_codes", {})
    return seen


def trained(path, adapter=LORA, quant=NF4, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    return perturb(load(path, adapter, quant, dtype=dtype, **options), std=0.03).eval()


def unfused(model):
    """A copy whose modules all run their own code."""
    return unfuse(copy.deepcopy(model))


def refusals(model):
    """The kinds of module that a fused part has said no to, each with the reason."""
    names = {route.name for route in PARTS}
    uses = optlinear.report(model).routes
    return {(use.route, use.kind): use.reason for use in uses if use.route in names and not use.is_taken}


def loss_of(model, length=12, seed=0):
    """With the first row padded on the right. `seed` is dropout's."""
    ids = tokens(2, length)
    ids[0, -2:] = 0
    torch.manual_seed(seed)
    labels = ids.masked_fill(ids == 0, -100)
    return model(ids, attention_mask=ids.ne(0).long(), labels=labels, use_cache=False).loss


def gradients(model, loss=None):
    model.zero_grad()
    (loss_of(model) if loss is None else loss).backward()
    return [p.grad for p in model.parameters() if p.requires_grad]


def assert_alike(actual, expected, tolerance=0.04):
    assert actual
    for own, its in zip(actual, expected, strict=True):
        assert (own.float() - its).norm() <= tolerance * its.norm()
