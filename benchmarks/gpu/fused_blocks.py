"""Two blocks of each family, fused beside the plain route: their times, and their real launches."""

from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from benchmarks import contenders
from benchmarks.common import Growth, checkpoint, seconds
from benchmarks.gpu import models
from benchmarks.gpu.bench import free_memory
from benchmarks.gpu.families import STEPS, family_config
from benchmarks.gpu.installed import OURS, PLAIN_ROUTE
from benchmarks.plain_route import unfuse
from optlinear import LoRAConfig

_BLOCKS = 2
# So small that the head takes little of a step.
_VOCABULARY = 1024


def run(bench):
    names, tokens = list(STEPS)[: bench.sizes.families], bench.sizes.step_tokens[-1]

    def compare(table, case, unit, sampler, name, rounds):
        entrants = {route: partial(sampler, bench, route, name) for route in (OURS, PLAIN_ROUTE)}
        bench.compare(table, case, unit, entrants, rounds)
        free_memory()

    table = f"Training step of {_BLOCKS} blocks at {tokens} tokens"
    for name in names:
        compare(table, name, "ms", _step_sampler, name, 2 * bench.sizes.rounds - 1)
    # These come last, since a profiler leaves every later launch slower.
    if ProfilerActivity.CUDA in supported_activities():
        table = "Launches that one more block adds"
        for name in names:
            compare(table, f"Step, {name}", "launches", partial(_launch_sampler, _step_launches), name, 1)
        compare(table, "Token, Llama", "launches", partial(_launch_sampler, _token_launches), "Llama", 1)


def _load(bench, route, name):
    family, dropout = STEPS[name]
    config = family_config(family, models.settings(bench) | {"vocab_size": _VOCABULARY}, _BLOCKS)
    path = checkpoint(f"{family}-blocks", config, device="cuda")
    model = contenders.ours(path, "cuda", LoRAConfig(16, lora_dropout=dropout), dtype=bench.dtype)
    model.activation_checkpointing_enable()
    return model if route == OURS else unfuse(model)


def _step_sampler(bench, route, name):
    before = torch.cuda.memory_allocated()
    step = contenders.stepper(_load(bench, route, name), bench.sizes.step_tokens[-1], "cuda", bench.dtype)
    # After these AdamW has its state, and recomputation knows which outputs it needs.
    step()
    step()
    held_mb = (torch.cuda.memory_allocated() - before) / 1e6

    def sample():
        growth = Growth("cuda")
        took = seconds(step)
        return {"time": 1e3 * took, "peak_mb": round(held_mb + growth.peak_mb())}

    return sample


def _launch_sampler(count, bench, route, name):
    model = _load(bench, route, name)
    with_all = count(bench, model)
    del model.model.layers[-1]
    added = with_all - count(bench, model)
    return lambda: {"time": added}


def _step_launches(bench, model):
    ids = torch.ones(1, bench.sizes.step_tokens[-1], dtype=torch.long, device="cuda")

    def step():
        model.train().zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    return _launches(step)


def _token_launches(bench, model):
    ids = torch.ones(1, 4, dtype=torch.long, device="cuda")

    def generate(tokens):
        model.eval().generate(input_ids=ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

    return _launches(partial(generate, 3)) - _launches(partial(generate, 2))


def _launches(work):
    """The kernels and copies that the GPU runs for a second call of `work`."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events())
