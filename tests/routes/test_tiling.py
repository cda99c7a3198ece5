"""Tiles change what a step keeps, and not what it computes. The answer is a model with no checkpointing."""

import copy
import gc
import pickle
import weakref
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import optlinear
from optlinear import ActivationConfig, ConfigError, Init, LoRAConfig, PVeRAConfig
from tests.routes.watching import PeakBytes, products, sizes, trainee
from tests.support import (
    LORA,
    NF4,
    PROJECTIONS,
    close,
    enable_checkpointing,
    gradients,
    llama_config,
    load,
    losses,
    perturb,
    plain,
    rows,
    save_random,
    tokens,
    training_arguments,
)

TILES = ActivationConfig(tile_tokens=5)
ON_EXPERTS = LoRAConfig(4, 8, target_mods=r".*(_proj|experts.*)")
ADAPTERS = {
    "lora": LORA,
    "dora": LoRAConfig(4, 8, use_dora=True),
    "pvera": PVeRAConfig(4, kl_weight=0.5),
    "copied norms": LoRAConfig(4, 8, modules_to_save=["norm", "post_attention_layernorm"]),
    "attention only": LoRAConfig(4, 8, target_mods=["v_proj"]),
}


def seeded(model, *arguments, **options):
    torch.manual_seed(3)
    return gradients(model, *arguments, **options)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_gradients_equal_the_untiled_ones(llama, name, reentrant):
    model, expected = (trainee(llama, config, ADAPTERS[name]) for config in (TILES, None))
    enable_checkpointing(model, reentrant)
    with products() as seen:
        found = seeded(model)
    assert sizes(seen, "up_proj") == {4, 5} and sizes(seen, "q_proj") == {18}
    close(found, seeded(expected))


BATCHES = {
    "padded": {"attention_mask": torch.tensor([[1] * 9, [0] * 4 + [1] * 5])},
    "packed": {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]] * 2), "use_cache": False},
}


@pytest.mark.parametrize("batch", BATCHES)
def test_experts_are_tiled_and_their_router_loss_is_kept(mixtral, batch):
    model, expected = (trainee(mixtral, c, ON_EXPERTS, router_aux_loss_coef=1.0) for c in (TILES, None))
    options = BATCHES[batch] | {"output_router_logits": True}
    with products() as seen:
        found = gradients(model, **options)
    assert sizes(seen, "gate_up_proj") == {8, 10}
    close(found, gradients(expected, **options))


def test_checkpointing_alone_tiles_long_inputs_and_stops_with_it(llama):
    model, ids = trainee(llama, None), tokens(2, 600)
    expected = gradients(model, ids)
    enable_checkpointing(model, False)
    with products() as seen:
        close(gradients(model, ids), expected, 1e-4)
    assert sizes(seen, "up_proj") == {400}
    loss = model(input_ids=ids, labels=ids).loss
    (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()
    with products() as seen:
        gradients(model, ids)
    assert sizes(seen, "up_proj") == {1200}
    model.zero_grad()
    loss.backward()
    close({name: p.grad for name, p in model.named_parameters() if p.requires_grad}, expected, 1e-4)


def test_tile_tokens_none_leaves_all_whole(llama):
    with products() as seen:
        gradients(trainee(llama, ActivationConfig(tile_tokens=None)), tokens(2, 600))
    assert sizes(seen, "up_proj") == {1200}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapter", [LoRAConfig(4, 8, lora_dropout=0.4), PVeRAConfig(4, pvera_dropout=0.4)])
def test_dropout_and_noise_replay_exactly(gpt2, adapter, reentrant):
    """The gradient is that of the loss which was returned, as a difference of two such losses shows."""
    model = trainee(gpt2, TILES, adapter, None, resid_pdrop=0.3).train()
    enable_checkpointing(model, reentrant)
    with products() as seen:
        found = seeded(model)
    assert sizes(seen, "c_fc") == {4, 5}
    norm, ends = torch.cat([g.flatten() for g in found.values()]).norm(), []
    for step in (2e-3, -4e-3):
        for name, gradient in found.items():
            model.get_parameter(name).data += step * gradient / norm
        torch.manual_seed(3)
        ends.append(model(input_ids=tokens(), labels=tokens()).loss.item())
    assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(norm.item(), rel=3e-3)


@pytest.mark.parametrize("adapter", [LORA, PVeRAConfig(4, kl_weight=0.1)])
@pytest.mark.parametrize("tile", [None, 9])
def test_the_last_projection_is_not_recomputed(llama, adapter, tile):
    model = trainee(llama, ActivationConfig(tile_tokens=tile), adapter)
    with products() as seen:
        gradients(model)
    done = {name: sum(n * c for (w, n), c in seen.items() if w.endswith(name)) for name in PROJECTIONS}
    assert done == dict.fromkeys(PROJECTIONS, 2 * 2 * 18) | {"down_proj": 2 * 18}


def test_a_last_projection_that_a_norm_follows_is_recomputed(tmp_path):
    config = transformers.Gemma2Config(
        **llama_config().to_diff_dict() | {"model_type": "gemma2", "head_dim": 8}
    )
    base = save_random(config, tmp_path)
    for tile in (None, 5):
        close(gradients(trainee(base, ActivationConfig(tile_tokens=tile))), gradients(trainee(base, None)))


def test_a_token_costs_fewer_bytes(tmp_path):
    base = save_random(
        llama_config(hidden_size=32, intermediate_size=112, num_hidden_layers=8), tmp_path / "base"
    )

    def vectors(config):
        model, peaks = trainee(base, config), []
        for length in (32, 64):
            with PeakBytes() as watch:
                gradients(model, tokens(8, length))
            peaks.append(watch.peak)
        return (peaks[1] - peaks[0]) / (8 * 32) / (4 * 32)

    whole, tiled = (vectors(ActivationConfig(tile_tokens=tile)) for tile in (None, 32))
    assert tiled < whole - 8 and vectors(ActivationConfig(offload_dir=tmp_path, tile_tokens=32)) < tiled - 4


def test_the_graph_is_an_ordinary_one(llama):
    model, expected = trainee(llama, TILES).train(), gradients(trainee(llama, None))
    calls, trained = [], {name: p for name, p in model.named_parameters() if p.requires_grad}
    model.model.layers[0].mlp.up_proj.adapters.default.lora_B.register_hook(calls.append)
    loss = model(input_ids=tokens(), labels=tokens()).loss
    for count in (1, 2):
        found = torch.autograd.grad(loss, list(trained.values()), retain_graph=True)
        close(dict(zip(trained, found, strict=True)), expected)
        assert len(calls) == count


def test_autocast_and_16_bits(llama):
    for dtype in (torch.float32, torch.bfloat16):
        model, expected = (trainee(llama, config, dtype=dtype) for config in (TILES, None))
        with torch.autocast("cpu", torch.bfloat16):
            close(gradients(model), gradients(expected), 2e-2)


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks = nn.ModuleList(Block(between) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.part = Part(between)

    def forward(self, x):
        return x + self.part(x)


class Part(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(6, 10), nn.Linear(10, 6), between
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


def remembering(part, x):
    part.last = x.detach()
    return x


PARTS = {
    "running sum": lambda part, x: x.cumsum(1),
    "batch mean": lambda part, x: x - x.mean(0),
    "behind a closed gate": lambda part, x: x + 0 * part.gate * x.roll(1, 1),
    "by position": lambda part, x: x * torch.arange(x.shape[1])[:, None],
    "by late positions": lambda part, x: torch.cat([x[:, :8], 2 * x[:, 8:]], 1),
    "by a great length": lambda part, x: x * 2 if x.shape[1] > 8 else x,
    "by length": lambda part, x: x / x.shape[1],
    "by rank among tokens": lambda part, x: x * x.argsort(1),
    "only in training": lambda part, x: x.flip(1) if part.training else x,
    "drops whole rows": lambda part, x: x * torch.rand(len(x), 1, 1).round(),
    "counts calls": lambda part, x: x + 0 * part.count.add_(1),
    "remembers": remembering,
}


def by_hand(between, activations):
    torch.manual_seed(0)
    with Init(LORA, device="cpu", activations=activations):
        model = perturb(optlinear.init_lora(Net(between)))
    torch.manual_seed(1)
    with products() as seen:
        model(torch.randn(2, 9, 6)).square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}, sizes(seen, "first")


@pytest.mark.parametrize("name", ["apart", *PARTS])
def test_only_a_part_that_keeps_tokens_apart_is_tiled(name):
    between = PARTS.get(name, lambda part, x: F.gelu(x))
    found, tiles = by_hand(between, TILES)
    assert tiles == ({4, 5} if name == "apart" else {18})
    close(found, by_hand(between, None)[0], 1e-4)


def test_a_hook_inside_a_part_sees_all_tokens(llama):
    model, shapes = trainee(llama, TILES), []
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda m, args, y: shapes.append(y.shape[:2]))
    model.model.layers[1].mlp.register_forward_hook(lambda m, args, y: shapes.append(y.shape[:2]))
    with pytest.warns(UserWarning, match="LlamaMLP is not tiled, since its SiLUActivation has a hook"):
        close(gradients(model), gradients(trainee(llama, None)))
    assert set(shapes) == {(2, 9)}


def test_a_hook_on_all_modules_sees_all_tokens_and_may_go_before_backward(llama):
    model, shapes = trainee(llama, TILES).train(), set()

    def watch(module, args, y):
        if module is model.model.layers[0].mlp.act_fn:
            shapes.add(y.shape[:2])

    with nn.modules.module.register_module_forward_hook(watch), pytest.warns(match="hook on all modules"):
        loss = model(input_ids=tokens(), labels=tokens()).loss
    loss.backward()
    assert shapes == {(2, 9)}
    close(
        {n: p.grad for n, p in model.named_parameters() if p.requires_grad}, gradients(trainee(llama, None))
    )


def test_a_patch_that_comes_after_the_first_step_sees_all_tokens(llama, monkeypatch):
    model = trainee(llama, TILES)
    gradients(model)
    mlp = type(model.model.layers[0].mlp)
    stock = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda module, x: stock(module, x.cumsum(1)))
    with pytest.warns(
        UserWarning, match="LlamaMLP is not tiled, since the code of LlamaMLP has been patched"
    ):
        close(gradients(model), gradients(trainee(llama, None)), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_recomputed_even_after_eval(llama, reentrant):
    model = trainee(llama, TILES, LoRAConfig(4, 8, lora_dropout=0.4))
    enable_checkpointing(model, reentrant)
    expected = seeded(model)
    model.zero_grad()
    torch.manual_seed(3)
    loss = model(input_ids=tokens(), labels=tokens()).loss
    model.eval()
    loss.backward()
    close({n: p.grad for n, p in model.named_parameters() if p.requires_grad}, expected, 0)
    assert not any(module.training for module in model.modules())


def test_other_ways_of_checkpointing(llama):
    expected = gradients(trainee(llama, None), tokens(2, 300), use_cache=False)
    wrapped, selective = trainee(llama, None), trainee(llama, None)
    wrapped.model.layers = nn.ModuleList(map(checkpoint_wrapper, wrapped.model.layers))
    with products() as seen:
        close([*gradients(wrapped, tokens(2, 300), use_cache=False).values()], [*expected.values()], 1e-4)
    assert sizes(seen, "up_proj") == {300}
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.silu.default])
    enable_checkpointing(selective, False, context_fn=contexts)
    close(gradients(selective, tokens(2, 300)), expected, 1e-4)


def test_stock_peft_and_a_plain_model_are_tiled_too(llama):
    config = peft.LoraConfig(target_modules=PROJECTIONS)
    model, expected = (
        perturb(peft.get_peft_model(trainee(llama, c, None), config), std=0) for c in (TILES, None)
    )
    model.load_state_dict(perturb(expected).state_dict())
    with products() as seen:
        close(gradients(model), gradients(expected))
    assert {4, 5} <= sizes(seen, "up_proj")
    whole = load(llama, None, init={"activations": TILES})
    close(gradients(whole), gradients(plain(llama)))
    assert "forward" in vars(whole.model.layers[0].mlp)


def test_trainer_keeps_the_settings_when_it_switches_checkpointing_on(llama, tmp_path):
    found = []
    for config in (None, TILES):
        arguments = training_arguments(tmp_path, gradient_checkpointing=True)
        trainer = transformers.Trainer(trainee(llama, config), arguments, train_dataset=rows())
        with products() as seen:
            trainer.train()
        found.append(losses(trainer))
    assert sizes(seen, "up_proj") == {4, 5}
    close(*found, 1e-4)


def test_a_tiled_model_can_be_copied_merged_and_freed(llama):
    model = trainee(llama, TILES)
    expected = gradients(model)
    with products() as seen:
        close(gradients(copy.deepcopy(model)), expected)
    assert sizes(seen, "up_proj") == {4, 5}
    assert "forward" not in vars(optlinear.merge_and_dequantize_lora(model).model.layers[0].mlp)
    # transformers' own hook for checkpointing is a local function.
    model.disable_input_require_grads()
    close(gradients(pickle.loads(pickle.dumps(model))), expected)
    gc.collect()
    gc.disable()
    try:
        gradients(model)
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.base)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "fields",
    [{"tile_tokens": 0}, {"tile_tokens": "all"}, {"tile_tokens": True}, {"offload": 1}, {"offload_dir": 3}],
)
def test_wrong_settings_are_named(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        ActivationConfig(**fields)


def test_a_model_that_cannot_be_checkpointed_is_refused():
    with pytest.raises(ConfigError, match="must be an ActivationConfig"):
        Init(LORA, activations=True)
    with Init(LORA, NF4, activations=TILES), pytest.raises(ConfigError, match="no repeated blocks"):
        optlinear.init_lora(Part(None))
