"""Expert parallelism at DeepSeek-V3's widths, as benchmarks/experts_gpu.py measures it."""

import json
import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.emulated


def measure():
    """In a process of its own, which plays one rank of eight."""
    from benchmarks import experts_gpu, overhead
    from tests.emulated_gpu.launches import shapes_only

    overhead.play_one_rank()
    config, short = (experts_gpu.deepseek(num_hidden_layers=blocks) for blocks in (10, 4))
    with shapes_only():
        found = {"short": [experts_gpu.peak(short, True, busy) for busy in (256, 32)]}
        found["peak"] = experts_gpu.peak(config, True)
        found["block"] = experts_gpu.block_counts()
    json.dump(found | {"planned": experts_gpu.planned(config, True).total_bytes}, sys.stdout)


def test_a_block_waits_once_and_its_memory_is_planned_and_bounded():
    found = json.loads(run_python("-c", f"from {__name__} import measure; measure()").splitlines()[-1])
    # Forward, recomputation and backward each have two exchanges of tokens and one message.
    assert found["block"] == [6, 3, 1]
    assert found["planned"] == pytest.approx(found["peak"], rel=0.1)
    even, all_to_one_rank = found["short"]
    assert all_to_one_rank < even + 2e9
