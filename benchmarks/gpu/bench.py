"""What every part works with: its sizes, its deadline, and a way to compare contenders that may fail."""

import gc
import hashlib
import os
import statistics
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch

from benchmarks.gpu import journal, schedule, sizes


class Bench:
    def __init__(self, part, folder, deadline, small, blocks):
        self.part = part
        self.folder = Path(folder)
        self.deadline = deadline
        self.sizes = sizes.SMALL if small else sizes.REAL
        self.blocks = blocks
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if has_bf16 else torch.float16

    def seconds_left(self):
        return self.deadline - time.time()

    def write(self, kind, **fields):
        journal.write(self.folder, {"kind": kind, "part": self.part, **fields})

    def write_result(self, table, case, contender, **fields):
        self.write("result", table=table, case=case, contender=contender, **fields)

    def has_result(self, table, case, contender):
        """Whether it was measured or has failed. A restarted worker does not repeat it."""
        wanted = {"part": self.part, "table": table, "case": case, "contender": contender}
        return any(wanted.items() <= record.items() for record in journal.read(self.folder))

    def claim(self, task):
        """True for the first worker that asks for `task`, and for no other."""
        name = hashlib.sha256(task.encode()).hexdigest()
        try:
            (self.folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def record_self_checks(self):
        """Records each failed self-check, after which a time would be the slow reference's."""
        show = warnings.showwarning

        def record(message, *details):
            if "self-check" in str(message):
                self.write("self-check", error=str(message))
            show(message, *details)

        warnings.filterwarnings("always", message=".*self-check")
        warnings.showwarning = record

    def attempt(self, table, case, contender, work):
        """Returns `work()`. If that raises, the error becomes the contender's result, and it returns None."""
        try:
            result = work()
            # A kernel's fault is raised by a later call, which must not be another contender's.
            torch.cuda.synchronize()
            return result
        except Exception as error:
            traceback.print_exc()
            self.write_result(table, case, contender, error=summary(error))
        _restart_if_broken()
        return None

    def compare(self, table, case, unit, entrants, rounds):
        """Lets the contenders take turns, so that a disturbance reaches them all, and writes their medians.

        Args:
            entrants: For each contender, a function that warms it up and returns its sampler. A sampler
                measures once, and returns a dict with the time in `unit` under "time". The last sample's
                other entries are kept as they are.
        """
        samplers = {}
        for contender, prepare in entrants.items():
            if not self.has_result(table, case, contender):
                samplers[contender] = self.attempt(table, case, contender, prepare)
        samples = {contender: [] for contender, sampler in samplers.items() if sampler is not None}

        for _ in range(rounds):
            begun = time.time()
            for contender in list(samples):
                sample = self.attempt(table, case, contender, samplers[contender])
                if sample is None:
                    del samples[contender]
                else:
                    samples[contender].append(sample)
            # Fewer samples are better than none, which is what being cut would leave.
            if self.seconds_left() < 2 * (time.time() - begun):
                break

        for contender, taken in samples.items():
            times = [round(sample["time"], 3) for sample in taken]
            fields = taken[-1] | {"time": statistics.median(times), "unit": unit, "samples": times}
            self.write_result(table, case, contender, **fields)


def summary(error):
    """The error in one line, with the one that led to it. A failed capture ends in a general message."""
    first_line = str(error).strip().partition("\n")[0]
    text = f"{type(error).__name__}: {first_line[:1000]}"
    if error.__context__ is not None:
        text += f" (after {summary(error.__context__)})"
    return text


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _restart_if_broken():
    """A bad address ruins the process's CUDA context, and a failed capture its generator or allocator."""
    try:
        free_memory()
        torch.rand(1, device="cuda").item()
    except Exception:
        sys.stdout.flush()
        # Destructors would call into the broken context, and could abort with another status.
        os._exit(schedule.NEEDS_RESTART)
