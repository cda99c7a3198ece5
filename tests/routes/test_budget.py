"""Blocks that keep their activations. The answers come from full checkpointing, and from counting tensors."""

import copy
import gc
import math
import pickle
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import optlinear
from optlinear import ActivationConfig, ConfigError, Init, PVeRAConfig
from optlinear.routes import spare
from tests.routes.watching import PeakBytes, products, trainee
from tests.support import close, enable_checkpointing, llama_config, logits, save_random, tokens

WIDTH, ROWS = 8, 10
# What a `Block` saves for each unit of its inner width: one fp32 value a row.
UNIT = 4 * ROWS


class Block(nn.Module):
    """Its weights are frozen, so backward needs only the output of `tanh`, and the input for `scale`."""

    def __init__(self, inner, runs):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.requires_grad_(False)
        self.scale, self.runs = nn.Parameter(torch.ones(WIDTH)), runs

    def forward(self, x):
        self.runs[id(self)] += 1
        return self.down(self.up(x * self.scale).tanh())


class Tower(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Net(nn.Module):
    def __init__(self, *towers, block=Block):
        super().__init__()
        self.runs = Counter()
        for number, widths in enumerate(towers):
            self.add_module(f"tower{number}", Tower(block(inner, self.runs) for inner in widths))

    def forward(self, x):
        for tower in self.children():
            x = tower(x)
        return x.sum()


def net(budget, *towers, block=Block, **fields):
    torch.manual_seed(0)
    with Init(device="cpu", activations=ActivationConfig(budget=budget, **fields)):
        return optlinear.init_lora(Net(*towers, block=block))


def inputs(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))


def runs(model, *rows):
    """How often each block runs in one step, with a forward pass for each number of rows."""
    model.runs.clear()
    sum(model(inputs(count)) for count in rows or [ROWS]).backward()
    return [model.runs[id(block)] for block in model.modules() if isinstance(block, Block)]


def grads(model):
    return [p.grad for p in model.parameters() if p.requires_grad]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random(llama_config(attention_dropout=0.1), tmp_path_factory.mktemp("dropout"))


def loss_of(model, ids):
    return model.train()(input_ids=ids, labels=ids).loss


def held_after_forward(model, *batches):
    with PeakBytes() as watch:
        losses = [loss_of(model, ids) for ids in batches]
    held = watch.held
    sum(losses).backward()
    return held


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (0, [2, 2, 2]),
        (32 * UNIT - 1, [2, 2, 1]),
        (32 * UNIT, [2, 1, 1]),
        ("1kB", [2, 2, 1]),
        (1e9, [1, 1, 1]),
    ],
)
def test_the_last_blocks_that_fit_run_once_from_the_first_step_on(budget, expected):
    model, checkpointed = net(budget, [16] * 3), net(None, [16] * 3)
    assert runs(model) == expected and runs(checkpointed) == [2, 2, 2]
    close(grads(model), grads(checkpointed), 0)
    assert f"kept by {expected.count(1)} of 3 blocks" in repr(optlinear.report(model))
    assert "kept by" not in repr(optlinear.report(checkpointed))


def test_stacks_share_the_budget_and_a_block_that_is_too_large_leaves_it_to_the_others():
    model = net(24 * UNIT, [8, 8], [16, 100])
    assert [runs(model) for _ in range(2)] == [[2, 1, 1, 2]] * 2
    assert runs(model, ROWS // 2) == [1, 1, 1, 2]


def test_a_block_that_outgrows_the_budget_in_small_steps_spoils_only_the_first_pass():
    class Deep(Block):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(9 * (self.up.out_features > 8)):
                x = x.tanh()
            return x

    model = net(24 * UNIT, [8, 8, 9], block=Deep)
    assert [runs(model) for _ in range(2)] == [[2, 2, 2], [1, 1, 2]]


def test_passes_share_the_budget_until_their_graph_is_gone():
    model = net(48 * UNIT, [16, 16])
    assert runs(model, ROWS, ROWS) == [3, 2]
    earlier = model(inputs())
    model(inputs(ROWS // 2))
    assert runs(model, ROWS // 2) == [1, 1]
    model.runs.clear()
    earlier.backward()
    assert not model.runs


def test_an_offloaded_input_counts_once_a_block_keeps_it(tmp_path):
    assert runs(net(48 * UNIT, [16] * 3)) == [1, 1, 1]
    assert runs(net(48 * UNIT, [16] * 3, offload_dir=tmp_path)) == [2, 1, 1]


def test_a_block_whose_output_is_written_to_is_recomputed():
    class EndsInTanh(Block):
        def forward(self, x):
            return super().forward(x).tanh()

    models = [net(budget, [16], block=EndsInTanh) for budget in ("1GB", None)]
    for model in models:
        model.tower0(inputs()).mul_(3).sum().backward()
    close(*map(grads, models), 0)


@pytest.mark.parametrize(
    ("adapter", "reentrant", "tile", "offloads"),
    [
        (optlinear.LoRAConfig(4, lora_dropout=0.2), False, 10, True),
        (PVeRAConfig(4, kl_weight=0.5), False, 10, False),
        (PVeRAConfig(4, kl_weight=0.5), True, None, False),
    ],
)
def test_training_gives_the_same_bits(base, tmp_path, adapter, reentrant, tile, offloads):
    found, kept = [], []
    for budget in ("50kB", None):
        model = trainee(base, ActivationConfig(False, tmp_path if offloads else None, tile, budget), adapter)
        enable_checkpointing(model, reentrant)
        torch.manual_seed(0)
        # Reentrant checkpointing allows the KL of only one pass in a backward.
        for lengths in ([9], [4] if reentrant else [4, 7]):
            loss = sum(loss_of(model, tokens(2, length)) for length in lengths)
            kept.append(optlinear.report(model).kept_blocks)
            logits(model)
            loss.backward()
        found.append([loss, torch.rand(()), *grads(model)])
    assert kept[0] == 1
    close(*found, 1e-6 if reentrant else 0)


def test_no_tile_is_recomputed_even_in_a_second_backward(llama):
    model = trainee(llama, ActivationConfig(tile_tokens=5, budget="1GB"))
    loss = loss_of(model, tokens())
    with products() as seen:
        loss.backward(retain_graph=True)
        loss.backward()
    assert not seen.total()


def test_the_budget_holds_with_quadratic_attention_tiles_and_two_passes(base):
    budget = 700_000
    model, checkpointed = (
        trainee(base, ActivationConfig(tile_tokens=50, budget=size), attn_implementation="eager")
        for size in (budget, None)
    )
    for batches in ([tokens(1, 80)], [tokens(1, 50), tokens(1, 60)]):
        more = held_after_forward(model, *batches) - held_after_forward(checkpointed, *batches)
        assert budget / 2 < more <= budget


def test_a_copy_has_a_budget_of_its_own_and_no_cycle_holds_the_model():
    model = net(32 * UNIT, [16], [16, 16])
    loss = model(inputs())
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert [runs(twin) for twin in twins] == [[2, 1, 1]] * 2
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model, loss
        assert alive() is None
    finally:
        gc.enable()


def test_auto_leaves_room_and_minds_other_ranks_and_a_container(monkeypatch, tmp_path):
    model, block = net("auto", [1000] * 4), 1000 * UNIT
    host = SimpleNamespace(total=10**9, available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(spare, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(spare, "_ALL_GROUPS", tmp_path)
    assert runs(model) == [1] * 4
    # A tenth of the memory stays free. The step takes two blocks, and four for the widest layer's outputs.
    host.available = 10**8 + 6 * block
    assert runs(model) == [2] * 4
    host.available += 2 * block
    assert runs(model) == [1] * 4
    with monkeypatch.context() as launch:
        launch.setenv("LOCAL_WORLD_SIZE", "2")
        assert runs(model) == [2] * 4
    (tmp_path / "own").write_text("0::/job/step\n")
    (job := tmp_path / "job").mkdir()
    (job / "memory.max").write_text(f"{10**8}\n")
    (job / "memory.current").write_text(f"{10**8}\n")
    for cache, count in ((0, 2), (10**8 // 2, 1)):
        (job / "memory.stat").write_text(f"anon 1\ninactive_file {cache}\n")
        assert runs(model) == [count] * 4


def test_a_budget_that_cannot_be_used_says_so(llama):
    model = net("1GB", [16, 16])
    model.tower0.blocks[0]._gradient_checkpointing_func = torch.no_grad(lambda function, x: function(x))
    with pytest.warns(UserWarning, match="budget is not used for Block"):
        model(inputs())


@pytest.mark.parametrize("budget", [-1, True, False, math.nan, math.inf, "lots", "-1GB", [8]])
def test_a_wrong_budget_is_named(budget):
    config = ActivationConfig(budget="2 GiB")
    for attempt in (partial(ActivationConfig, budget=budget), partial(setattr, config, "budget", budget)):
        with pytest.raises(ConfigError, match=r"budget=.*bytes"):
            attempt()
    assert config.budget == 2 << 30


def test_a_config_that_was_pickled_without_a_budget_has_none():
    config = ActivationConfig(tile_tokens=5)
    del vars(config)["budget"]
    assert pickle.loads(pickle.dumps(config)) == ActivationConfig(tile_tokens=5)
