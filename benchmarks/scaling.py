"""Load and step at ten times the depth and ten times the tokens, beside unquantized PEFT.

python -m benchmarks.scaling [--device cuda]
"""

import argparse
import statistics

from benchmarks import contenders
from benchmarks.common import in_own_process, llama, machine, print_table, seconds

SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 1000}
CASES = ((3, 128), (30, 128), (3, 1280))


def measure(contender, device):
    contenders.warm_up(device)
    results = []
    for depth, tokens in (CASES[0], *CASES):
        path, held = llama(f"scaling-{depth}", num_hidden_layers=depth, **SHAPE), []
        dtype = contenders.training_dtype(device)
        load = seconds(lambda: held.append(contenders.load(contender, path, device, dtype)))  # noqa: B023
        step = contenders.stepper(held[0], tokens, device)
        results.append([load, statistics.median([seconds(step) for _ in range(4)][1:])])
    # The first case ran twice, to warm up.
    return results[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    ours, dense = (
        in_own_process("benchmarks.scaling", "measure", contender=c, device=device) for c in ("ours", "dense")
    )
    print(machine(device))
    header = ["Layers", "Tokens", "Load, s", "Step, s", "Dense load, s", "Dense step, s"]
    print_table(header, [[*case, *a, *b] for case, a, b in zip(CASES, ours, dense, strict=True)])


if __name__ == "__main__":
    main()
