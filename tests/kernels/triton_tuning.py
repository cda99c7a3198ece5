"""Triton's own autotuner and launcher, down to a driver that only notes what it is asked to launch.

test_triton.py runs this in its own process, with an empty cache.
"""

import sys
from types import SimpleNamespace

import torch
import triton

from benchmarks.machine_code import SHARED_MEMORY, AbsentDriver
from optlinear.formats import get_format
from optlinear.kernels import jobs
from optlinear.kernels.coding import coding_of
from optlinear.kernels.low_rank_jobs import Terms
from optlinear.kernels.packed_jobs import Coded, OneRowJob
from optlinear.kernels.self_checks import SelfChecks

WIDTH = 4096


class NotingDriver(AbsentDriver):
    def __init__(self):
        super().__init__(90)
        self.launches = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[90]},
            load_binary=lambda name, binary, *others: (name, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)


def essentials(launch, job):
    """The grid, the machine code and the kernel's arguments."""
    arguments = launch[-len(job.kernel.arg_names) :]
    return launch[:3], launch[4], [id(value) if torch.is_tensor(value) else value for value in arguments]


def main(fmt):
    triton.runtime.driver.set_active(driver := NotingDriver())
    packed = torch.zeros(1024, fmt.row_bytes(WIDTH), dtype=torch.uint8)
    job = OneRowJob(Coded(packed, fmt, WIDTH, coding_of(fmt, WIDTH)), torch.zeros(1, WIDTH).half(), Terms())
    # Nothing runs here, so every tile passes its check, and the last is made the fastest.
    OneRowJob.is_right, torch.equal = lambda job: True, lambda *results: True
    timed = []

    def time(launch, quantiles):
        timed.append(launch())
        return [1 / len(timed)] * len(quantiles)

    jobs._time = time
    for _ in range(2):
        runner = jobs.JobRunner(SelfChecks(torch.device("cpu")))
        assert runner.run(job) and runner.run(job)
        tiles = job.tiles(runner.gpu)
        # The second runner finds the first one's choice on disk.
        assert len(timed) == len(tiles) > 1
        job.launch(tiles[-1]).run(runner.device)
        direct, usual = (essentials(launch, job) for launch in driver.launches[-2:])
        assert direct == usual


if __name__ == "__main__":
    main(get_format(sys.argv[1]))
