"""How many of Llama-8B's blocks keep their activations under a budget, and the peak, against the plan.

    python -m tests.emulated_gpu python -m benchmarks.budget

It is measured on the emulated device, where large tensors have shapes and no values.
"""

import gc

import torch

import optlinear
from benchmarks.common import print_table
from benchmarks.overhead import build, llama, step
from optlinear import ActivationConfig, LoRAConfig
from tests.emulated_gpu.launches import shapes_only
from tests.support import NF4

CASES = (2048, None), (2048, "4GB"), (2048, "auto"), (8192, None), (8192, "8GB"), (8192, "auto")


def row(tokens, budget):
    config, adapter, activations = llama("8B"), LoRAConfig(16), ActivationConfig(budget=budget)
    model = build(config, adapter, activations=activations)
    gc.collect()
    loaded = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(model, tokens)
    peak = torch.cuda.max_memory_allocated() - loaded
    options = {"dtype": torch.bfloat16, "seq_len": tokens, "memory": torch.cuda.mem_get_info()[1]}
    plan = optlinear.plan(config, adapter, NF4, activations=activations, **options)
    planned = plan.activation_bytes + plan.gradient_bytes
    return (
        tokens,
        str(budget),
        optlinear.report(model).kept_blocks,
        plan.kept_blocks,
        peak / 1e9,
        planned / 1e9,
    )


if __name__ == "__main__":
    with shapes_only():
        rows = [row(*case) for case in CASES]
    print_table(["Tokens", "Budget", "Blocks kept", "Planned", "Peak, GB", "Planned, GB"], rows)
