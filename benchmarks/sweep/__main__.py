"""Load every model type in the installed transformers through Init, as a tiny random model.

python -m benchmarks.sweep [TYPE ...] [--tasks TASK ...] [--table docs/sweep.csv]
"""

import argparse
import csv
import multiprocessing
import resource
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from benchmarks.sweep.checks import examine
from benchmarks.sweep.tasks import TASKS

OUTCOMES = ("pass", "refused", "not in PEFT", "WRONG", "not run")


def _examine_within_limits(case):
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    torch.set_num_threads(1)
    return examine(*case)


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def summary(results):
    def counted(name, outcomes):
        counts = Counter(outcomes)
        ran = len(outcomes) - counts["not run"]
        share = f"{counts['pass']} ({counts['pass'] / max(1, ran):.1%})"
        return _row(name, len(outcomes), ran, share, *(counts[outcome] for outcome in OUTCOMES[1:4]))

    by_task = defaultdict(list)
    for (task, _), (outcome, *_) in results.items():
        by_task[task].append(outcome)
    return [
        _row("Task", "Types", "Run plainly", "Pass", "Refused", "Not in PEFT", "Wrong"),
        _row(*["---"] * 7),
        *(counted(task, outcomes) for task, outcomes in by_task.items()),
        counted("**All**", [outcome for outcome, *_ in results.values()]),
    ]


def write_table(path, results):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["task", "type", "outcome", "note", "fused", "transformers"])
        for case, (outcome, *notes) in results.items():
            writer.writerow([*case, outcome.replace("WRONG", "wrong"), *notes, transformers.__version__])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--table", type=Path, help="a CSV file to write the results to")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    cases = [
        (task, name) for task in args.tasks for name in TASKS[task].types() if name in (args.types or [name])
    ]
    if unknown := set(args.types) - {name for _, name in cases}:
        parser.error(f"these tasks have no model of the types {sorted(unknown)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = {}
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=40) as pool:
        for case, result in zip(cases, pool.imap(_examine_within_limits, cases), strict=True):
            results[case] = result
            print(*case, *result, sep="\t", flush=True)
    print(*summary(results), sep="\n")
    if args.table:
        write_table(args.table, results)
    return any(outcome == "WRONG" for outcome, *_ in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
