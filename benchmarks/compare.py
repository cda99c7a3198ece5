"""Load, step and memory on the 1B shape, against bitsandbytes NF4 + PEFT and unquantized PEFT.

python -m benchmarks.compare [--device cuda] [--rounds 3] [--chart docs/performance.png]

benchmarks/everyday.py measures `generate`, against llama.cpp.
"""

import argparse
import statistics
from collections import defaultdict

import torch

from benchmarks import contenders
from benchmarks.common import Growth, in_own_process, llama, machine, print_table, seconds, spread


def load(contender, path, device):
    contenders.warm_up(device)
    growth = Growth(device)
    took = seconds(lambda: contenders.load(contender, path, device))
    return {"Load, s": [took], "Peak growth while loading, MB": [growth.peak_mb()]}


def train(contender, path, device):
    contenders.warm_up(device)
    growth = Growth(device)
    model = contenders.load(contender, path, device, contenders.training_dtype(device))
    short, long = (contenders.stepper(model, tokens, device) for tokens in (128, 512))
    # A GPU's steps are short and uneven, and its first few at each length prepare kernels.
    warm_short, warm_long, timed = (1, 0, 2) if device == "cpu" else (3, 3, 10)
    result = {"Step, 128 tokens, s": [seconds(short) for _ in range(warm_short + timed)][-timed:]}
    del short
    result["Step, 512 tokens, s"] = [seconds(long) for _ in range(warm_long + timed)][-timed:]
    return result | {"Peak growth, loading and training at 512 tokens, MB": [growth.peak_mb()]}


def ceilings(device):
    x, weight = (
        torch.randn(n, 2048, device=device).to(contenders.training_dtype(device)) for n in (512, 8192)
    )
    memory = torch.ones(1 << 27, device=device)
    rate = 2 * 512 * 2048 * 8192 / min(seconds(lambda: x @ weight.T) for _ in range(10))
    bandwidth = memory.nbytes / min(seconds(memory.sum) for _ in range(10))
    # Forward and input gradients: four operations for each of the 1.04e9 weights and each token.
    steps = ", ".join(f"{4 * 1.04e9 * tokens / rate:.3g} s at {tokens} tokens" for tokens in (128, 512))
    print(f"torch's dense matmul: {rate / 1e9:.0f} GFLOP/s, at which a step takes {steps}")
    print(
        f"Bandwidth: {bandwidth / 1e9:.1f} GB/s, or {bandwidth / 0.7e9:.0f} tokens/s over 0.7 GB of weights"
    )


def advantage(by_contender, peer="peer"):
    return statistics.median(by_contender[peer]) / statistics.median(by_contender["ours"])


def draw(results, path, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    peers = [name for name in contenders.NAMES if name != "ours"]
    for peer, shift in zip(peers, (-0.2, 0.2), strict=True):
        # An unquantized load only maps the file, and leaves the reading to the first step.
        shown = {
            place + shift: advantage(by_contender, peer)
            for place, (measure, by_contender) in enumerate(results.items())
            if peer == "peer" or not measure.startswith(("Load", "Peak growth while"))
        }
        bars = axes.barh(list(shown), list(shown.values()), 0.4, label=f"Against {contenders.NAMES[peer]}")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.set_yticks(range(len(results)), [measure.rpartition(",")[0] for measure in results])
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Times faster, or leaner")
    figure.legend(loc="outside lower center", ncols=2)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="a PNG file to draw the ratios in")
    args = parser.parse_args()
    path, results = str(llama()), defaultdict(lambda: defaultdict(list))
    print(machine(args.device))
    print(f"PEFT trains in {contenders.training_dtype(args.device)}; all else is bf16")
    ceilings(args.device)
    for _ in range(args.rounds):
        for job in ("load", "train"):
            for contender in contenders.NAMES:
                found = in_own_process(
                    "benchmarks.compare", job, contender=contender, path=path, device=args.device
                )
                for measure, values in found.items():
                    results[measure][contender] += values
    rows = [(m, *map(spread, by.values()), f"{advantage(by):.2f}x") for m, by in results.items()]
    print_table(["Median (range)", *contenders.NAMES.values(), "Against bitsandbytes"], rows)
    if args.chart:
        draw(results, args.chart, f"1B shape, LoRA r=16: {machine(args.device)}")


if __name__ == "__main__":
    main()
