"""The time for each new token: through `generate`, and as a static-cache step that a CUDA graph replays."""

from functools import partial

import torch

from benchmarks.common import seconds
from benchmarks.gpu import graphs, models
from benchmarks.gpu.static_step import StaticStep

_PROMPT_TOKENS = 16


def run(bench):
    everyone = models.load_together(bench, models.EVERYONE, for_training=False)
    # Graphs come last, since a failed capture can cost a restart.
    tables = {"One token of `generate`": generate_sampler, "One token of a captured step": _replay_sampler}
    for table, sampler in tables.items():
        for batch in bench.sizes.batches:
            entrants = {
                contender: partial(sampler, contender, loaded.model, batch, bench.sizes.lengths)
                for contender, loaded in everyone.items()
            }
            bench.compare(table, f"Batch {batch}", "ms", entrants, bench.sizes.rounds)


def generate_sampler(contender, model, batch, lengths, **options):
    """Subtracts the times of two lengths, which leaves out the prompt and what a call costs once."""
    prompt = _prompt(batch)
    short, long = lengths

    def generate(tokens):
        with models.running(contender):
            model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                do_sample=False,
                pad_token_id=0,
                **options,
            )

    # Attention may prepare a kernel for each length that it meets, so the warm-up meets them all.
    generate(long)

    def sample():
        difference = seconds(partial(generate, long)) - seconds(partial(generate, short))
        return {"time": 1e3 * difference / (long - short)}

    return sample


def _replay_sampler(contender, model, batch, lengths):
    steps = lengths[1] - lengths[0]
    with models.running(contender):
        step = StaticStep(model, _prompt(batch), steps)
        expected = step.decode()
        # The cache is full, and the captured call needs room.
        step.restart()
        replay = graphs.capture(step)
        replayed = step.decode(replay)
    if not torch.equal(replayed, expected):
        wrong = int((replayed != expected).sum())
        raise AssertionError(f"{wrong} of {expected.numel()} replayed tokens differ from the eager ones")

    def replay_all():
        for _ in range(steps):
            replay()

    def sample():
        with models.running(contender):
            step.restart()
            return {"time": graphs.milliseconds(replay_all) / steps}

    return sample


def _prompt(batch):
    generator = torch.Generator().manual_seed(batch)
    return torch.randint(100, 1000, (batch, _PROMPT_TOKENS), generator=generator).cuda()
