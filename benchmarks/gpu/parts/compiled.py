"""`generate(cache_implementation="static")`, for which transformers compiles the step if it can."""

from functools import partial

from benchmarks.gpu import models
from benchmarks.gpu.installed import OURS, PEFT_BNB
from benchmarks.gpu.parts.generate import generate_sampler


def run(bench):
    everyone = models.load_together(bench, (PEFT_BNB, OURS), for_training=False)
    table = 'One token of `generate(cache_implementation="static")`'
    batch = bench.sizes.batches[0]
    # They take no turns, so that the peer's result is kept if compiling ours takes the rest of the time.
    for contender, loaded in everyone.items():
        prepare = partial(_sampler, contender, loaded.model, batch, bench.sizes.lengths)
        bench.compare(table, f"Batch {batch}", "ms", {contender: prepare}, bench.sizes.rounds)


def _sampler(contender, model, batch, lengths):
    # The warm-up is the longer call, and transformers keeps its cache's size, so nothing compiles twice.
    sample = generate_sampler(contender, model, batch, lengths, cache_implementation="static")
    # torch.compile records its CUDA graphs in the calls that follow the first.
    sample()
    # transformers does not compile for some quantizers. If it did, it has kept the result here.
    note = "compiled" if hasattr(model, "_compiled_call") else "not compiled"
    return lambda: sample() | {"note": note}
