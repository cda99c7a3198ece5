"""The time and the peak GPU memory to load a checkpoint from the page cache and add LoRA."""

from functools import partial

from benchmarks.common import Growth, seconds
from benchmarks.gpu import installed, models
from benchmarks.gpu.bench import free_memory
from benchmarks.gpu.installed import OURS, PEFT_BNB, PEFT_DENSE


def run(bench):
    path = models.checkpoint(bench)
    present = filter(installed.has, (OURS, PEFT_BNB, PEFT_DENSE))
    entrants = {contender: partial(_sampler, contender, path, bench.dtype) for contender in present}
    bench.compare("Load", "First in its process, with self-checks and compilation", "s", entrants, 1)
    bench.compare("Load", "Later", "s", entrants, bench.sizes.rounds)


def _sampler(contender, path, dtype):
    models.import_modules(contender)

    def sample():
        # Each load must get its memory from the driver, as a user's does.
        free_memory()
        growth = Growth("cuda")
        # The model is kept, so that freeing it is not timed.
        loaded = []
        took = seconds(lambda: loaded.append(models.load(contender, path, dtype)))
        return {"time": took, "peak_mb": round(growth.peak_mb())}

    return sample
