"""Load every model type in the installed transformers through Init, as a tiny random model.

python -m benchmarks.sweep [TYPE ...] [--tasks TASK ...] [--table docs/sweep.md]
"""

import argparse
import multiprocessing
import resource
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from benchmarks.sweep.checks import examine
from benchmarks.sweep.tasks import TASKS

MARKER = "<!-- The rest is written by `python -m benchmarks.sweep --table docs/sweep.md`. -->"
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
    for (task, _), (outcome, _) in results.items():
        by_task[task].append(outcome)
    return [
        _row("Task", "Types", "Run plainly", "Pass", "Refused", "Not in PEFT", "Wrong"),
        _row(*["---"] * 7),
        *(counted(task, outcomes) for task, outcomes in by_task.items()),
        counted("**All**", [outcome for outcome, _ in results.values()]),
    ]


def write_table(path, results):
    lines = [f"With transformers {transformers.__version__}:", "", *summary(results)]
    for task in dict.fromkeys(task for task, _ in results):
        types = defaultdict(list)
        for (own, model_type), result in results.items():
            if own == task:
                types[result].append(model_type)
        lines += ["", f"## {task}", "", _row("Outcome", "Note", "Types"), _row(*["---"] * 3)]
        for result in sorted(types, key=lambda result: (OUTCOMES.index(result[0]), result[1])):
            lines.append(_row(*result, ", ".join(types[result])))
    path.write_text(path.read_text().partition(MARKER)[0] + MARKER + "\n\n" + "\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--table", type=Path, help="a page whose generated part to rewrite")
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
    return any(outcome == "WRONG" for outcome, _ in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
