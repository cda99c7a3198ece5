"""Counts and memory at real widths, as benchmarks/overhead.py takes them. Nothing here is timed."""

import json
import sys
from functools import partial

import pytest

from tests.support import run_python

pytestmark = pytest.mark.emulated


def measure():
    """In a process of its own, which plays one rank of eight."""
    from benchmarks import overhead
    from optlinear import LoRAConfig
    from tests.emulated_gpu.launches import shapes_only

    overhead.play_one_rank()
    with_rows = LoRAConfig(
        16, base_weight_sharding=8, trainable_token_indices={"lm_head": [128006, 128007, 128009]}
    )
    with shapes_only():
        found = {
            "LoRA": overhead.counts(overhead.llama("8B")),
            "405B": overhead.counts(overhead.llama("405B", 2)),
        }
        found["steps"] = {name: overhead.step_launches(*case) for name, case in overhead.STEPS.items()}
        found["token"] = [overhead.token_launches(batch) for batch in (1, 16)]
        blocks = partial(overhead.llama, "8B")
        found["blocks"] = [
            overhead.block_counts(blocks, adapter) for adapter in (overhead.LORA, overhead.PVERA)
        ]
        found["experts"] = [
            overhead.block_counts(partial(overhead.mixture, count), overhead.ON_EXPERTS)
            for count in (16, 128)
        ]
        for size in overhead.SIZES:
            config = overhead.llama(size, 2)
            found[f"{size} peaks"] = [overhead.trainer_peak(config, sft) for sft in (False, True)]
            found[f"{size} plan"] = overhead.planned_peak(config)
        found["with rows"] = overhead.trainer_peak(config, True, with_rows)
        found["context"] = context()
    return found


def context():
    """For Llama-8B: vectors a token, from two depths, and measured and planned peaks at 16,384 tokens."""
    from benchmarks import context_gpu, overhead

    lean = {"activations": context_gpu.OFFLOAD, "embedding_format": "dense"}
    found = {}
    for name, options in (("tiled", {}), ("lean", lean)):
        configs = [overhead.llama("8B", blocks) for blocks in (4, 5)]
        slopes = [context_gpu.vectors(overhead.build(config, overhead.LORA, **options)) for config in configs]
        arguments = configs[0], overhead.LORA, 16384
        peaks = (
            overhead.trainer_peak(configs[0], False, *arguments[1:], **options),
            overhead.planned_peak(*arguments, **options),
        )
        found[name] = slopes[0] + 28 * (slopes[1] - slopes[0]), *peaks
    return found


@pytest.fixture(scope="module")
def found():
    return json.loads(run_python(__file__).splitlines()[-1])


def test_a_sharded_step_of_llama_8b(found):
    counts = found["LoRA"]
    assert (counts["Blocking exchanges"], counts["All-gathers"], counts["Bytes gathered, in bases"]) == (
        2,
        64,
        2,
    )
    assert 2000 < counts["Our launches"] <= 2900 and counts["Others' launches"] <= 300
    assert counts["Our syncs"] <= 1


def test_a_larger_block_takes_more_buckets_and_is_still_gathered_twice(found):
    counts = found["405B"]
    assert (counts["Blocking exchanges"], counts["All-gathers"], counts["Bytes gathered, in bases"]) == (
        2,
        20,
        2,
    )
    assert counts["Largest all-gather, in MB"] == pytest.approx(16384 * 53248 * 4.5 / 8 / 1e6)


def test_pvera_takes_fewer_than_twice_loras_launches(found):
    lora, pvera = (counts["Our launches"] for counts in found["blocks"])
    assert lora < pvera <= min(2 * lora, 155)


def test_a_generated_token_takes_few_launches_in_a_block(found):
    one, sixteen = found["token"]
    assert 14 < one <= 25 and sixteen <= 32


@pytest.mark.parametrize(
    ("name", "most"), [("Llama", 90), ("Llama, dropout 0.05", 115), ("Phi-3", 90), ("Gemma 3", 125)]
)
def test_a_step_takes_few_launches_in_a_block(found, name, most):
    assert 60 < found["steps"][name] <= most


def test_launches_do_not_grow_with_the_experts(found):
    few, many = found["experts"]
    assert few == many and many["Our launches"] <= 105 and many["Our syncs"] == 0


@pytest.mark.parametrize("size", ["8B", "405B"])
def test_the_planned_peak_is_near_both_trainers(found, size):
    assert [found[f"{size} plan"]] * 2 == pytest.approx(found[f"{size} peaks"], rel=0.15)


def test_token_rows_cost_sft_trainer_no_copy_of_the_head(found):
    assert found["with rows"] - found["405B peaks"][1] < 0.2e9


@pytest.mark.parametrize(("name", "most"), [("tiled", 42), ("lean", 14)])
def test_a_token_takes_few_vectors_and_the_plan_knows(found, name, most):
    vectors, measured, planned = found["context"][name]
    assert 5 < vectors <= most and planned == pytest.approx(measured, rel=0.15)


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
