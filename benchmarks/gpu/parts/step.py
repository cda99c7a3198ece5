"""A checkpointed AdamW step on a batch of one, under autocast as `Trainer` runs it."""

from functools import partial

import torch

from benchmarks import contenders
from benchmarks.common import Growth, seconds
from benchmarks.gpu import fused_blocks, models
from benchmarks.gpu.bench import free_memory


def run(bench):
    _compare_with_peers(bench)
    free_memory()
    fused_blocks.run(bench)


def _compare_with_peers(bench):
    everyone = models.load_together(bench, models.EVERYONE, for_training=True)
    for tokens in bench.sizes.step_tokens:
        entrants = {
            contender: partial(_sampler, contender, loaded, tokens, bench.dtype)
            for contender, loaded in everyone.items()
        }
        bench.compare("Training step", f"{tokens} tokens", "ms", entrants, 2 * bench.sizes.rounds - 1)
        free_memory()


def _sampler(contender, loaded, tokens, dtype):
    before = torch.cuda.memory_allocated()
    step = contenders.stepper(loaded.model, tokens, "cuda", autocast=dtype)
    # The first step makes AdamW's state, and the second is the first to run with it.
    with models.running(contender):
        step()
        step()
    # The GPU holds the other contenders too, so this one's peak is added up from its own parts.
    held_mb = loaded.megabytes + (torch.cuda.memory_allocated() - before) / 1e6

    def sample():
        growth = Growth("cuda")
        with models.running(contender):
            took = seconds(step)
        return {"time": 1e3 * took, "peak_mb": round(held_mb + growth.peak_mb())}

    return sample
