"""Tiles, offloaded checkpoints and packed tables on several ranks. The answer uses none of them."""

import dataclasses
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import trl
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import optlinear
from optlinear import ActivationConfig, LoRAConfig
from optlinear.layers.sites import frozen_weights
from optlinear.weight import ranks, sliced
from tests.distributed import engine_cases, expert_cases, sharding_cases
from tests.distributed.engine_cases import (
    Plain,
    adapter_state,
    build,
    engine_case,
    forget_trainer,
    make_trainer,
)
from tests.distributed.harness import run_cases
from tests.distributed.sharding_cases import cost
from tests.routes.watching import products, sizes, trainee
from tests.support import (
    LORA,
    NF4,
    VOCAB,
    close,
    enable_checkpointing,
    gradients,
    load,
    logits,
    losses,
    tokens,
    word_tokenizer,
)

TILES = ActivationConfig(tile_tokens=5)
SHARDED = LoRAConfig(4, 8, "auto")
ROWS = {"trainable_token_indices": {"embed_tokens": [5, 7], "lm_head": tokens().unique()[:5].tolist()}}
small_slices = patch.object(sliced, "SLICE_WEIGHTS", 1000)


def uneven_tokens():
    """One rank has less than a tile."""
    return tokens(1, 3 + 7 * dist.get_rank(), dist.get_rank())


def ranks_with_more_tiles_gather_no_more(folder, output):
    on_experts = {"target_mods": r".*(_proj|experts.*)"}
    for base, fields, reentrant in (
        ("llama", {}, False),
        ("llama", {}, True),
        ("mixtral", on_experts, False),
    ):
        model = trainee(folder / base, TILES, dataclasses.replace(SHARDED, **fields))
        enable_checkpointing(model, reentrant)
        expected, run = (
            trainee(folder / base, None, dataclasses.replace(LORA, **fields)),
            partial(gradients, ids=uneven_tokens()),
        )
        with products() as seen:
            found = run(model)
        assert max(sizes(seen, "down_proj")) <= (5 if base == "llama" else 10)
        close(found, run(expected))
        assert cost(model, run) == [2, 4, 2 * sum(weight.gather_bytes for weight in frozen_weights(model))]


def ranks_that_share_a_base_keep_the_same_blocks(folder, output):
    """Alone, the rank with the shortest batch would keep both blocks."""
    model = trainee(folder / "llama", ActivationConfig(tile_tokens=5, budget="40kB"), SHARDED)
    expected, kept = trainee(folder / "llama", None), []
    for ids in (uneven_tokens(), tokens(1, 3), tokens(1, 3 + 30 * dist.get_rank())):
        close(gradients(model, ids), gradients(expected, ids))
        kept.append(optlinear.report(model).kept_blocks)
    assert kept == [1, 2, 0]


def with_tables(path, sharding, fields=ROWS, **init):
    return trainee(path, None, LoRAConfig(4, 8, sharding, **fields), init={"embedding_format": "nf4"} | init)


def fused_gradients(model, ids, labels):
    model.train().zero_grad()
    model(input_ids=ids, labels=labels, fused_lm_head=True).loss.backward()
    return [p.grad.clone() for p in model.parameters() if p.requires_grad]


@small_slices
def sharded_tables_serve_ranks_of_any_length(folder, output):
    ids = uneven_tokens()
    # One rank has no label at all.
    labels = ids if dist.get_rank() != 1 else torch.full_like(ids, -100)
    for base, fields in (("llama", ROWS), ("tied", {"offload": True, "offload_ratio": 0.5})):
        model, expected = with_tables(folder / base, "auto", fields), with_tables(folder / base, 1, fields)
        assert optlinear.report(model).base_bytes < 0.6 * optlinear.report(expected).base_bytes
        for _ in range(2):
            close(gradients(model, ids), gradients(expected, ids))
        layers, tables = (
            sum(w.gather_bytes for w in frozen_weights(model) if ("proj" in w.name) == is_layer)
            for is_layer in (True, False)
        )
        assert cost(model, partial(gradients, ids=ids))[::2] == [
            2,
            2 * layers + tables * (1 + (base == "tied")),
        ]
        options = {"max_new_tokens": 2 + dist.get_rank(), "eos_token_id": None}
        assert torch.equal(model.eval().generate(ids, **options), expected.eval().generate(ids, **options))
        for one in (model, expected):
            trl.trainer.utils.add_fused_lm_head(one)
        with patch("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", 4):
            close(fused_gradients(model, ids, labels), fused_gradients(expected, ids, labels))


@small_slices
def sharded_tables_grow_and_are_saved(folder, output):
    model, expected = (
        with_tables(folder / "tied", sharding, {}, tokenizer=word_tokenizer(), new_tokens=["<a>", "<b>"])
        for sharding in ("auto", 1)
    )
    ids = tokens().index_fill(1, torch.tensor([2]), VOCAB + 1)
    close(logits(model, ids), right := logits(expected, ids))
    close(logits(optlinear.merge_and_dequantize_lora(model), ids), right, 1e-4)
    optlinear.save_base(model, output / "base")
    optlinear.save_adapter(model, output / "adapter")
    dist.barrier()
    for sharding in (1, "auto"):
        optlinear.load_adapter(
            again := load(output / "base", None, init={"base_weight_sharding": sharding}), output / "adapter"
        )
        close(logits(again, ids), right)


@small_slices
def lean_engine_case(engine, base, folder, output):
    activations = ActivationConfig(offload_dir=output / "spill", tile_tokens=5)
    case = partial(engine_case, engine, dataclasses.replace(LORA, **ROWS), NF4, False, base, folder, output)
    is_told = engine == "zero3" and dist.get_rank() == 0
    with products() as seen, pytest.warns(match="not tiled, since ZeRO-3") if is_told else nullcontext():
        case(init={"activations": activations, "embedding_format": "dense"})
    assert (5 in sizes(seen, "up_proj")) == (engine != "zero3")


def budget_engine_case(engine, folder, output):
    """The base is whole, so only the engine ties the ranks together."""
    ranks.start(torch.device("cpu"))
    budgets = "60kB", None
    models = (
        build(folder, LORA, NF4, None, 1, init={"activations": ActivationConfig(budget=b)}) for b in budgets
    )
    running, expected = map(engine_cases.ENGINES[engine], models)
    kept = []
    for longer in (14, 0, 60):
        ids = tokens(1, 3 + longer * dist.get_rank())
        assert running.step(ids) == expected.step(ids)
        kept.append(optlinear.report(running.model).kept_blocks)
    assert kept == [1, 2, 0]
    close(adapter_state(running.model), adapter_state(expected.model), 0)


def ulysses_case(folder, output):
    """Each rank has half of every sequence. The two take turns to supply the batch."""
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    parallel = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    # Only one rank has room, and the other cannot recompute attention without it.
    activations = dataclasses.replace(TILES, budget=10**9 * dist.get_rank())
    init, batches = {"activations": activations, "embedding_format": "dense"}, tokens(4, 16)
    make, one = partial(build, folder, LORA, NF4, False), Plain(build(folder, LORA, NF4, None, 1))
    stock = dict(ALL_ATTENTION_FUNCTIONS)
    config = engine_cases.zero_config(2) | {"train_micro_batch_size_per_gpu": 1}
    options = {"parallelism_config": parallel, "per_device_train_batch_size": 1, "deepspeed": config}
    trainer = make_trainer(partial(make, 2, init=init), output, 2, save_strategy="no", **options)
    trainer.train_dataset = [
        {"input_ids": ids, "labels": ids, "position_ids": list(range(16))} for ids in batches.tolist()
    ]
    with products() as seen:
        trainer.train()
    ALL_ATTENTION_FUNCTIONS.update(stock)
    forget_trainer()
    assert sizes(seen, "q_proj") == {8} and sizes(seen, "up_proj") == {4}
    close(torch.tensor(losses(trainer)), torch.stack([one.step(ids[None]) for ids in batches[:3]]), 1e-4)
    close(adapter_state(trainer.model), adapter_state(one.model), 1e-4)


# Those of the first table join the sharding cases, and those of the second the engines'.
SHARDING_CASES = sharding_cases.CASES | expert_cases.CASES
SHARDING_CASES |= {
    case.__name__: case
    for case in (
        ranks_with_more_tiles_gather_no_more,
        ranks_that_share_a_base_keep_the_same_blocks,
        sharded_tables_serve_ranks_of_any_length,
        sharded_tables_grow_and_are_saved,
    )
}
ENGINE_CASES = {
    f"{engine} lean": partial(lean_engine_case, engine, base)
    for engine, base in (("ddp", "llama"), ("fsdp2", "tied"), ("zero2", "tied"), ("zero3", "llama"))
}
ENGINE_CASES["zero3 budget"] = partial(budget_engine_case, "zero3")
# DeepSpeed keeps its sequence-parallel groups, so this comes last.
ENGINE_CASES["ulysses"] = ulysses_case

if __name__ == "__main__":
    run_cases(SHARDING_CASES)
