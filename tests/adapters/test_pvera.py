import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import optlinear
from optlinear import OptimizedLinear, PVeRAConfig, StateError, pvera_kl, sampling
from tests.support import (
    NF4,
    close,
    enable_checkpointing,
    gradients,
    layers,
    load,
    logits,
    perturb,
    plain,
    tokens,
    with_dropout,
)

PVERA = PVeRAConfig(r=8)


def posterior(adapter, x):
    a = adapter.projection.a[:, : x.shape[-1]]
    return (adapter.pvera_lambda_d * (x @ a.T)).chunk(2, -1)


def formula_kl(mu, logvar):
    return ((mu**2 + logvar.exp() - 1 - logvar) / 2).mean()


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_output_kl_and_gradients_equal_the_formula(rows, dropout):
    layer = perturb(
        OptimizedLinear(13, 11, True, PVeRAConfig(r=5, pvera_dropout=dropout), NF4, "cpu", torch.float32)
    )
    adapter, x = layer.adapters["default"], torch.randn(rows, 13, requires_grad=True)
    torch.manual_seed(0)
    actual = layer(x).square().sum() + 7 * pvera_kl(layer)
    torch.manual_seed(0)
    dropped = with_dropout(x, dropout) if dropout else x
    mu, logvar = posterior(adapter, dropped)
    z = mu + adapter._noise(x) * (logvar / 2).exp()
    y = x @ layer.full_weight().T + layer.bias + adapter.pvera_lambda_b * (z @ adapter.projection.b.T)
    expected = y.square().sum() + 7 * formula_kl(mu, logvar)
    inputs = (x, adapter.pvera_lambda_d, adapter.pvera_lambda_b)
    close(actual, expected)
    close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs), 1e-4)


def test_the_pair_is_pefts_and_is_held_once(llama, either_route):
    config = peft.PveraConfig(r=8, target_modules=["q_proj", "up_proj"], projection_prng_key=7)
    model = load(llama, config, NF4, dtype=torch.bfloat16)
    stock = peft.get_peft_model(plain(llama, dtype=torch.bfloat16), config).base_model
    (projection,) = {
        layer.adapters["default"].projection for layer in layers(model).values() if layer.adapters
    }
    assert torch.equal(projection.a, stock.pvera_A["default"].float())
    assert torch.equal(projection.b, stock.pvera_B["default"].float())
    assert all(
        gradient.isfinite().all() and gradient.any() for gradient in gradients(perturb(model)).values()
    )


def test_the_kl_is_averaged_in_a_block_and_summed_over_blocks(llama):
    model, seen = perturb(load(llama, PVERA)), []
    for layer in layers(model).values():
        layer.register_forward_pre_hook(
            lambda m, args: seen.append(formula_kl(*posterior(m.adapters["default"], args[0])))
        )
    with pytest.raises(StateError, match="Run the model"):
        pvera_kl(model)
    logits(model)
    close(pvera_kl(model), torch.stack(seen).view(2, 7).mean(1).sum())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("loss", ["weighted", "added", "alone"])
def test_noise_and_kl_replay_under_checkpointing(llama, reentrant, loss):
    config = PVeRAConfig(r=8, pvera_dropout=0.1, generator_seed=1, kl_weight=2.0 * (loss == "weighted"))
    model = perturb(load(llama, config, NF4)).train()

    def run():
        model.zero_grad()
        torch.manual_seed(5)
        own = model(input_ids=tokens(), labels=tokens()).loss
        {
            "weighted": lambda: own,
            "added": lambda: own + 2 * pvera_kl(model),
            "alone": lambda: pvera_kl(model),
        }[loss]().backward()
        return [
            torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad
        ]

    expected = run()
    enable_checkpointing(model, reentrant)
    close(run(), expected)
    assert expected[0].any()


def kl_gradients(model, loss_of):
    model.train().zero_grad()
    torch.manual_seed(5)
    loss_of(model).backward()
    return [p.grad for p in model.parameters() if p.requires_grad]


def through_the_backbone(model):
    return model.base_model(input_ids=tokens()).last_hidden_state.square().mean() + pvera_kl(model)


def test_the_kl_has_its_gradient_when_only_the_backbone_is_called(llama):
    model = perturb(load(llama, PVERA))
    expected = kl_gradients(model, through_the_backbone)
    enable_checkpointing(model, True)
    close(kl_gradients(model, through_the_backbone), expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_layer_that_is_called_twice_has_the_kl_of_all_its_tokens(llama, reentrant):
    model, seen = perturb(load(llama, PVeRAConfig(r=8, kl_weight=3.0, target_mods=["v_proj"]))), []
    model.model.layers[1] = model.model.layers[0]
    layer = model.model.layers[0].self_attn.v_proj
    hook = layer.register_forward_pre_hook(lambda module, args: seen.append(args[0]))

    def by_formula(model):
        own = model(input_ids=tokens(), use_cache=False).logits[:, :-1].flatten(0, 1)
        kl = formula_kl(*posterior(layer.adapters["default"], torch.cat(seen)))
        return (
            torch.nn.functional.cross_entropy(own, tokens()[:, 1:].flatten()) + 3 * kl + 0 * pvera_kl(model)
        )

    expected = kl_gradients(model, by_formula)
    hook.remove()
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    close(
        kl_gradients(model, lambda m: m(input_ids=tokens(), labels=tokens(), use_cache=False).loss), expected
    )


@pytest.mark.parametrize("compiled", ["model", "blocks"])
def test_the_kl_has_its_gradient_when_compiled_and_checkpointed(llama, compiled):
    # The start's zero lambda_b keeps the noise, which compiled code draws differently, out of lambda_d.
    config = PVeRAConfig(r=4, kl_weight=1.0, target_mods=["v_proj"])
    model = load(llama, config, NF4, num_hidden_layers=1)
    inputs = {"input_ids": tokens(), "labels": tokens(), "use_cache": False}
    expected = kl_gradients(model, lambda m: m(**inputs).loss + pvera_kl(m))[0]
    enable_checkpointing(model, True)
    torch.compiler.reset()
    (model if compiled == "model" else model.model.layers[0]).compile(backend="aot_eager")
    for _ in range(2):
        close(kl_gradients(model, lambda m: m(**inputs).loss + pvera_kl(m))[0], expected)
    assert expected.any()


def test_a_kl_that_cannot_get_its_gradient_is_an_error(llama):
    model = load(llama, PVERA).train()
    states = torch.randn(1, 3, 40, requires_grad=True)
    output = checkpoint(lambda x: model(inputs_embeds=x).logits, states, use_reentrant=True)
    with pytest.raises(StateError, match="use_reentrant=False"):
        (output.sum() + pvera_kl(model)).backward()
    with torch.no_grad():
        model(input_ids=tokens())
    assert not pvera_kl(model).requires_grad


def test_a_kl_weight_that_reaches_no_loss_is_an_error(llama):
    model = perturb(load(llama, PVeRAConfig(r=8, kl_weight=0.1))).train()
    with pytest.raises(StateError, match="pvera_kl"):
        model(input_ids=tokens()).logits.sum().backward()


def test_a_large_logvar_does_not_overflow_in_fp16():
    layer = perturb(
        OptimizedLinear(16, 8, False, PVeRAConfig(r=4, d_initial=50.0), None, "cpu", torch.float16)
    )
    y = layer(torch.randn(32, 16).half() * 4)
    (y.float().mean() + 1e-9 * pvera_kl(layer)).backward()
    assert y.isfinite().all()
    assert all(p.grad.isfinite().all() for p in layer.adapters.parameters())


def test_sampling_one_layer_makes_only_that_layer_random(llama):
    model = perturb(load(llama, PVERA))
    attention, x = model.eval().model.layers[0].self_attn, torch.randn(4, 40)

    def seeded(layer):
        torch.manual_seed(0)
        return layer(x)

    with sampling(model, ["0.self_attn.q_proj"]):
        assert not torch.equal(attention.q_proj(x), attention.q_proj(x))
        assert torch.equal(attention.k_proj(x), attention.k_proj(x))
        assert torch.equal(seeded(attention.q_proj), seeded(attention.q_proj))
    assert torch.equal(attention.q_proj(x), attention.q_proj(x))


def test_generator_seed_fixes_sampling_at_inference(llama):
    config = PVeRAConfig(r=8, sample_at_inference=True, generator_seed=3)
    first, second = perturb(load(llama, config)), perturb(load(llama, config))
    drawn = logits(first)
    assert torch.equal(logits(second), drawn)
    assert not torch.equal(logits(first), drawn)


def test_the_prediction_is_the_samples_mean_and_quantiles(llama):
    model = perturb(load(llama, PVERA, NF4))
    torch.manual_seed(0)
    with sampling(model):
        samples = torch.stack([logits(model) for _ in range(8)])
    torch.manual_seed(0)
    result = optlinear.predict_with_uncertainty(model.train(), {"input_ids": tokens()}, 8, confidence=0.8)
    close(
        torch.stack(result[:3]),
        torch.stack([samples.mean(0), samples.quantile(0.1, 0), samples.quantile(0.9, 0)]),
    )
    assert model.training


def test_a_second_adapter_of_higher_rank_works(llama, tmp_path):
    model = perturb(load(llama, PVERA))
    optlinear.add_adapter(model, PVeRAConfig(r=32), "wide")
    optlinear.set_adapter(model, "wide")
    optlinear.save_adapter(perturb(model), tmp_path)
    close(logits(peft.PeftModel.from_pretrained(plain(llama), tmp_path)), logits(model), 1e-4)
