"""Runs each part in processes of its own, and kills them when the part's time is up."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The parts in order of value, with their shares of the budget. The last lives on what the others leave.
SHARES = {"checks": 23, "kernels": 15, "load": 16, "step": 24, "generate": 21, "compiled": 1}

# A worker's exit statuses, beside 0 and those of a crash.
NO_GPU = 80
NEEDS_RESTART = 81

_POLL_SECONDS = 0.1
_MOST_WORKERS = 14
_WORKER_BYTES = 4 << 30


class NoGpuError(Exception):
    pass


def run_parts(args, start, folder, relay):
    # Ending a process that holds a GPU, and deleting the checkpoint, must fit in the budget too.
    reserve = min(2 + 0.02 * args.budget, 15)
    jobs = _jobs(args, start, start + args.budget - reserve, folder)
    workers = {job["part"]: [] for job in jobs}
    try:
        for index, job in enumerate(jobs):
            begun = time.time()
            # Imports take many seconds, so the next part does them now, and then waits for its turn.
            for upcoming in jobs[index : index + 2]:
                if not workers[upcoming["part"]]:
                    workers[upcoming["part"]] += [_start(upcoming) for _ in range(_worker_count(upcoming))]
            outcome = _run_part(job, workers[job["part"]], relay)
            _stop(workers.pop(job["part"]), patience=reserve / 3)
            took = round(time.time() - begun, 1)
            relay.add({"kind": "part", "part": job["part"], **outcome, "seconds": took})
    finally:
        for remaining in workers.values():
            _stop(remaining, patience=reserve / 3)


def _jobs(args, start, end, folder):
    """Each deadline is a time of day, so a part gets all the time that the earlier ones left."""
    parts = [part for part in SHARES if part in args.parts]
    seconds_for_a_share = (end - start) / sum(SHARES[part] for part in parts)
    jobs = []
    deadline = start
    for part in parts:
        deadline += SHARES[part] * seconds_for_a_share
        options = {"folder": str(folder), "small": args.small, "blocks": args.blocks}
        jobs.append({"part": part, "deadline": deadline, **options})
    return jobs


def _run_part(job, workers, relay):
    """Returns the part's outcome. Those that are still running stay in `workers`."""
    for worker in workers:
        _release(worker)
    crashes = []
    while workers and time.time() < job["deadline"]:
        time.sleep(_POLL_SECONDS)
        relay.pass_on()
        ended = [worker for worker in workers if worker.poll() is not None]
        for worker in ended:
            workers.remove(worker)
            _kill_group(worker)
            if worker.returncode == NO_GPU:
                raise NoGpuError
            if worker.returncode == NEEDS_RESTART:
                workers.append(_start(job))
                _release(workers[-1])
            elif worker.returncode != 0:
                crashes.append(worker.returncode)
    if crashes:
        return {"status": "failed", "exit_status": crashes[0]}
    return {"status": "cut" if workers else "done"}


def _worker_count(job):
    """The checks spend their time compiling, on one core each. A timing needs the GPU to itself."""
    if job["part"] != "checks" or job["small"]:
        return 1
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cores - 1, memory // _WORKER_BYTES, _MOST_WORKERS))


def _start(job):
    environment = os.environ | {
        # A killed process cannot tidy up, so all its temporary files go where they will be removed.
        "TMPDIR": job["folder"],
        "OPTLINEAR_BENCHMARK_CACHE": job["folder"],
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # Kernels from the hub would make the results depend on what has been downloaded.
        "USE_HUB_KERNELS": "0",
    }
    if _worker_count(job) > 1:
        environment["OMP_NUM_THREADS"] = "1"
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(job)],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        # Standard output is kept for the results.
        stdout=sys.stderr,
        start_new_session=True,
    )


def _release(worker):
    """Tells the worker that the GPU is its own now. It may have crashed already."""
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        worker.stdin.write(b"go\n")


def _kill_group(worker):
    """Ends the worker's children too, such as compilers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)


def _stop(workers, patience):
    for worker in workers:
        _kill_group(worker)
    # A process can be stuck in the driver, so the wait for its end has a limit.
    limit = time.time() + patience
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(max(0, limit - time.time()))
