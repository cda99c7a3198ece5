"""A fused part stands in only for code that it has matched, and hooks and patches always take effect."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import optlinear
from optlinear import ActivationConfig, LoRAConfig
from optlinear.adapters.lora import LoRA
from optlinear.model.refresh import refresh
from tests.routes.fused_models import assert_alike, gradients, loss_of, refusals, trained, unfused
from tests.support import tokens


@pytest.fixture
def model(family_folder):
    return trained(family_folder("llama"), dtype=torch.float32).train()


def assert_as_unfused(model):
    assert_alike(gradients(model), gradients(unfused(model)), 1e-5)


def unit(norm, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)


def late_tokens_halved(x):
    return torch.cat([x[:, :4096], x[:, 4096:] / 2], 1)


def counted(norm, x):
    vars(norm)["calls"] = vars(norm).get("calls", 0) + 1
    return unit(norm, x) * norm.weight


def one_plus_weight(norm, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon) * (1 + norm.weight)


# What a user's norm computes, and whether it is one of the variants.
NORMS = {
    "one plus the weight": (one_plus_weight, True),
    "centred": (lambda norm, x: unit(norm, x - x.mean(-1, keepdim=True)) * norm.weight, True),
    "epsilon outside": (lambda norm, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6) * norm.weight, False),
    "clamped far out": (lambda norm, x: (unit(norm, x) * norm.weight).clamp(-1e4, 1e4), False),
    "by position": (lambda norm, x: late_tokens_halved(unit(norm, x)) * norm.weight, False),
    "by length": (lambda norm, x: unit(norm, x) * norm.weight * (1 + (x.shape[1] > 99)), False),
    "counts its calls": (counted, False),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_users_norm_is_fused_only_if_it_is_a_variant(model, name):
    formula, is_variant = NORMS[name]
    model.model.norm.__class__ = type("MyNorm", (modeling_llama.LlamaRMSNorm,), {"forward": formula})
    assert_as_unfused(model)
    assert refusals(model).keys() == (set() if is_variant else {("fused norm", "MyNorm")})


def clamped(mlp, x):
    gate, up = mlp.gate_proj(x).clamp(max=mlp.limit), mlp.up_proj(x).clamp(-mlp.limit, mlp.limit)
    return mlp.down_proj(gate * torch.sigmoid(1.702 * gate) * (up + 1))


MLPS = {
    "the factors swapped": (lambda mlp, x: mlp.down_proj(mlp.gate_proj(x) * F.gelu(mlp.up_proj(x))), True),
    "clamped as in gpt-oss": (clamped, True),
    "one factor": (lambda mlp, x: mlp.down_proj(F.relu(mlp.up_proj(x))), True),
    "another activation": (lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).tanh() * mlp.up_proj(x)), False),
    "clamped far out": (lambda mlp, x: mlp.down_proj(F.silu(mlp.up_proj(x)).clamp(max=6e4) * 1.0), True),
    "a scaled output": (lambda mlp, x: mlp.down_proj(F.silu(mlp.up_proj(x))) * 1.001, False),
    "a scaled input": (lambda mlp, x: mlp.down_proj(F.silu(mlp.up_proj(x * 2))), False),
    "dropout": (lambda mlp, x: mlp.down_proj(F.dropout(F.silu(mlp.up_proj(x)), 1e-9)), False),
}


@pytest.mark.parametrize("name", MLPS)
def test_a_users_mlp_is_fused_only_if_it_is_a_variant(model, name):
    formula, is_variant = MLPS[name]
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.limit = type("MyMLP", (modeling_llama.LlamaMLP,), {"forward": formula}), 0.7
    mlp.gate_proj.requires_grad_(False)
    assert_as_unfused(model)
    assert (("fused gate", "MyMLP") not in refusals(model)) == is_variant


def test_an_mlp_is_recognised_in_whatever_order_it_made_its_layers(model):
    mlp = model.model.layers[0].mlp
    mlp._modules = dict(reversed(mlp._modules.items()))
    assert_as_unfused(model)
    assert not refusals(model)


def test_a_setting_that_is_changed_after_a_first_step_takes_effect(model):
    gradients(model)
    block = model.model.layers[0]
    block.input_layernorm.variance_epsilon, block.self_attn.scaling, block.mlp.act_fn = 0.5, 0.01, nn.GELU()
    assert_as_unfused(model)
    assert not refusals(model)


@pytest.mark.parametrize("where", ["input_layernorm", "mlp", "mlp.up_proj", "self_attn.o_proj"])
def test_a_forward_that_is_taken_from_another_module_runs(model, where):
    first, second = (block.get_submodule(where) for block in model.model.layers)
    before, found = loss_of(model).item(), []
    for is_training in (False, True):
        # This may take a module's `forward` away.
        model.train(is_training)
        second.forward = first.forward
        refresh(model)
        found.append(loss_of(model).item())
    assert found[1] == pytest.approx(found[0], rel=1e-5) != before


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_any_module_runs(family_folder, kind):
    model = trained(family_folder("qwen3")).train()
    for module in (m for m in model.model.layers[1].modules() if not isinstance(m, nn.ModuleDict)):
        if kind == "full_backward" and module is model.model.layers[1].self_attn:
            # It gets its input by name, which such a hook does not see.
            continue
        calls = []
        # Some versions of torch warn of a backward hook on a module that gets its input by name.
        with (
            getattr(module, f"register_{kind}_hook")(lambda *_, calls=calls: calls.append(1)),
            warnings.catch_warnings(action="ignore"),
        ):
            gradients(model)
        assert calls == [1], module


@pytest.mark.parametrize("where", ["input_layernorm", "mlp", "mlp.up_proj", "self_attn.k_proj"])
@pytest.mark.parametrize(
    "change", [lambda y: y.mul_(2), lambda y: y.mT.contiguous().mT], ids=["in place", "strided"]
)
def test_what_a_hook_makes_of_an_output_is_used(model, where, change):
    model.model.layers[1].get_submodule(where).register_forward_hook(lambda module, args, y: change(y))
    assert_as_unfused(model)


def test_a_hook_that_changes_an_input_without_a_trace_reaches_the_gradients(model):
    def double(module, args):
        args[0].data.mul_(2)

    model.model.layers[1].mlp.register_forward_pre_hook(double)
    assert_as_unfused(model)


def test_trials_leave_the_random_state_alone(family_folder):
    states = []
    for make in (lambda own: own, unfused):
        gradients(make(trained(family_folder("phi3", resid_pdrop=0.1)).train()))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize("where", ["self_attn.k_proj", "mlp.gate_proj"])
def test_a_hooked_layer_and_its_fused_neighbours_keep_their_masks(family_folder, where):
    model = trained(family_folder("llama"), LoRAConfig(4, lora_dropout=0.3), dtype=torch.float32).train()
    expected = gradients(model)
    model.model.layers[0].get_submodule(where).register_forward_hook(lambda *_: None)
    assert_alike(gradients(model), expected, 1e-5)


def test_a_hook_may_give_the_gate_a_factor_that_only_broadcasts(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, y: y[..., :1])
    assert_as_unfused(model)


def negated(owner, name):
    stock = getattr(owner, name)
    return owner, name, functools.wraps(stock)(lambda *args: -stock(*args))


# Each patch, and the route that it costs. Code of transformers' own is simply tried again.
PATCHES = {
    "a function": ((modeling_llama, "rotate_half", lambda x: x.flip(-1)), "fused rotation"),
    "another family's function": ((modeling_llama, "rotate_half", modeling_cohere.rotate_half), None),
    "another family's kernel": (
        (modeling_llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
        None,
    ),
    "a norm": (negated(modeling_llama.LlamaRMSNorm, "forward"), "fused norm"),
    "a call": ((modeling_llama.LlamaMLP, "__call__", lambda mlp, x: mlp.forward(x) / 2), "fused gate"),
    "a layer": (negated(optlinear.OptimizedLinear, "forward"), "fused layer"),
    "an adapter": (negated(LoRA, "forward"), "fused layer"),
    "torch's activation": ((F, "silu", lambda x: x.relu()), "fused gate"),
    "torch's root": ((torch, "rsqrt", lambda x: x**-0.4), "fused norm"),
}


@pytest.mark.parametrize("name", PATCHES)
def test_code_that_is_patched_after_a_first_step_runs_and_costs_only_its_part(model, name, monkeypatch):
    patch, route = PATCHES[name]
    before = loss_of(model).item()
    monkeypatch.setattr(*patch)
    assert_as_unfused(model)
    assert loss_of(model).item() != pytest.approx(before, rel=1e-4)
    assert route is None or [own for own, _ in refusals(model)] == [route]


def test_a_users_attention_function_gets_the_real_module(model, monkeypatch):
    seen, stock = [], ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping,
        "sdpa",
        lambda m, *a, **k: seen.append(m) or stock(m, *a, **k),
    )
    gradients(model)
    assert seen == [block.self_attn for block in model.model.layers] and not refusals(model)


class Counting(modeling_llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        CALLERS.append(self)
        return super().forward(*args, **kwargs)


CALLERS = []


def test_a_users_attention_runs_on_the_module_itself(model):
    attention = model.model.layers[0].self_attn
    attention.__class__ = Counting
    refresh(model)
    CALLERS.clear()
    gradients(model)
    assert [attention] == CALLERS
    assert_as_unfused(model)


def test_attention_weights_are_returned(family_folder, kernel_calls):
    model = trained(family_folder("llama"), dtype=torch.float32, attn_implementation="eager").train()
    found, expected = (
        own(tokens(2, 5), output_attentions=True).attentions for own in (model, unfused(model))
    )
    torch.testing.assert_close(found, expected)
    assert len(found) == kernel_calls["rotate"] == 2


@pytest.mark.parametrize("length", [12, 40], ids=["whole", "tiled"])
def test_each_pass_is_recomputed_by_the_routes_that_it_took(family_folder, length):
    init = {"activations": ActivationConfig(tile_tokens=30)}
    model = trained(family_folder("llama"), dtype=torch.float32, init=init).train()
    block, twin = model.model.layers[0], unfused(model)
    expected = gradients(twin, 2 * loss_of(twin, length))
    fused = loss_of(model, length)
    with block.mlp.up_proj.register_forward_hook(lambda *_: None):
        watched = loss_of(model, length)
    with block.mlp.act_fn.register_forward_hook(lambda *_: None):
        assert_alike(gradients(model, fused + watched), expected, 1e-5)


def test_a_checkpoint_of_the_users_own_is_recomputed_by_the_routes_that_it_took(model):
    block, x = model.model.layers[0], torch.randn(2, 5, 160, requires_grad=True)
    angles = model.model.rotary_emb(x, torch.arange(5)[None])
    run = functools.partial(checkpoint, block, x, position_embeddings=angles, use_reentrant=False)
    (expected,) = torch.autograd.grad(2 * block(x, position_embeddings=angles).square().sum(), x)
    fused = run()
    with block.mlp.up_proj.register_forward_hook(lambda *_: None):
        watched = run()
    with block.self_attn.k_proj.register_forward_hook(lambda *_: None):
        found = torch.autograd.grad((fused.square() + watched.square()).sum(), x)
    assert_alike(found, [expected], 1e-5)


def test_parts_stay_fused_when_transformers_takes_their_forward_away(model, kernel_calls):
    loss_of(model)
    kernel_calls.clear()
    del model.model.norm.forward
    loss_of(model)
    assert kernel_calls["norm"] == 5
