"""`python -m benchmarks.gpu`, on tiny shapes. Nothing here asserts on a speed."""

import json
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.gpu import journal, report
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.installed import OURS, PEFT_BNB, PEFT_DENSE, PLAIN_ROUTE
from tests.support import ROOT, child_environment

PARTS = ["checks", "kernels", "load", "step", "generate"]


def run_benchmark(tmp_path, *options):
    """Returns the finished process and its records, once it is known to have left no temporary folder."""
    output = tmp_path / "results.jsonl"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--small", "--output", output, *options],
        cwd=ROOT,
        env=child_environment(TMPDIR=str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert not list(tmp_path.glob("optlinear-*"))
    lines = output.read_text().splitlines() if output.exists() else []
    return done, [json.loads(line) for line in lines]


def outcomes(records):
    return {record["part"]: record["status"] for record in records if record["kind"] == "part"}


def test_the_small_run_gives_every_parts_results_and_tables(tmp_path):
    done, records = run_benchmark(tmp_path, "--budget", "900")

    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert outcomes(records) == dict.fromkeys(PARTS, "done")
    results = [record for record in records if record["kind"] == "result" and "error" not in record]
    assert {result["part"] for result in results if result["contender"] == OURS} == set(PARTS)
    with_peer = {result["part"] for result in results if result["contender"] == PEFT_DENSE}
    assert with_peer == {"load", "step", "generate"}
    assert any(result["contender"] == PLAIN_ROUTE for result in results)
    assert "| fused parts | 1 | 0 |" in done.stdout
    for title in ("Checks", "NF4 kernels", "Load", "Training step", "One token of a captured step"):
        assert f"### {title}\n" in done.stdout
    assert torch.cuda.get_device_name() in done.stdout
    assert all(json.dumps(record) in done.stdout for record in records)


def test_a_short_budget_is_kept_and_the_unfinished_parts_are_named(tmp_path):
    start = time.monotonic()
    done, records = run_benchmark(tmp_path, "--budget", "5")

    # The whole small run takes several times as long.
    assert time.monotonic() - start < 15
    assert done.returncode == 0, done.stderr[-3000:]
    assert outcomes(records) == dict.fromkeys(PARTS, "cut")
    assert all(f"| {part} | cut" in done.stdout for part in PARTS)


@pytest.mark.parametrize("budget", ["0", "nan", "1e9"])
def test_an_absurd_budget_is_refused(tmp_path, budget):
    done, _ = run_benchmark(tmp_path, "--budget", budget)
    assert done.returncode == 2
    assert "must be from 5 to 86400 seconds" in done.stderr


@pytest.mark.parametrize("loser", [OURS, PEFT_BNB])
def test_a_failing_contender_loses_only_its_own_result(tmp_path, loser):
    def fail():
        raise RuntimeError("out of luck")

    entrants = dict.fromkeys((OURS, PEFT_BNB, PEFT_DENSE), lambda: lambda: {"time": 2.0})
    entrants[loser] = lambda: fail
    bench = Bench("step", tmp_path, time.time() + 900, small=True, blocks=None)
    bench.compare("Table", "Case", "ms", entrants, rounds=2)

    records = journal.read(tmp_path)
    found = {record["contender"]: record.get("error", record.get("samples")) for record in records}
    assert found == {contender: [2.0, 2.0] for contender in entrants} | {loser: "RuntimeError: out of luck"}
    assert report.has_failed(records) == (loser == OURS)
