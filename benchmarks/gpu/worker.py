"""The process that runs one part. `schedule.py` starts it, with the job as JSON."""

import gc
import importlib
import json
import math
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from benchmarks.gpu import journal, schedule
from benchmarks.gpu.bench import Bench, summary


def describe_card():
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "name": card.name,
        "target": f"sm_{card.major}{card.minor}",
        "gigabytes": round(card.total_memory / 1e9),
        "cuda": torch.version.cuda,
    }


def run(job):
    part = importlib.import_module(f"benchmarks.gpu.parts.{job['part']}")
    # Garbage is collected between measurements, which is slow if it visits all that was imported.
    gc.freeze()
    # The previous part has the GPU until a line comes. If the input ends first, the scheduler is gone.
    if not sys.stdin.readline():
        return

    bench = Bench(**job)
    if bench.claim("card"):
        bench.write("card", **describe_card(), dtype=str(bench.dtype).removeprefix("torch."))
    bench.record_self_checks()
    part.run(bench)


def main():
    job = json.loads(sys.argv[1])
    # The alarm ends this process even if the scheduler was killed and cannot.
    signal.alarm(max(0, math.ceil(job["deadline"] - time.time())) + 5)
    if not torch.cuda.is_available():
        sys.exit(schedule.NO_GPU)

    try:
        run(job)
    except Exception as error:
        traceback.print_exc()
        journal.write(Path(job["folder"]), {"kind": "crash", "part": job["part"], "error": summary(error)})
        sys.exit(1)
    finally:
        # Triton reports leaks at exit if its objects stay frozen.
        gc.unfreeze()


if __name__ == "__main__":
    main()
