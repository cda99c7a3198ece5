"""Whether calibration still shows after a fine-tune: held-out GSM8K loss with SmolLM2-135M on each base.

    python -m benchmarks.calibrated_finetune --train gsm8k-train.jsonl --test gsm8k-test.jsonl

The calibration sample is drawn from the training problems. Every run has the same seed and order.
"""

import argparse

import torch

from benchmarks import contenders
from benchmarks.calibration import load
from benchmarks.common import machine, print_table
from benchmarks.finetune import METHODS, MODEL, fit, problems

# The format, the adapter's start, and whether it is calibrated.
BASES = {
    "nf4": ("nf4", "zero", False),
    "nf4, calibrated": ("nf4", "zero", True),
    "nf4, calibrated, residual start": ("nf4", "residual", True),
    "nf3": ("nf3", "zero", False),
    "nf3, calibrated, residual start": ("nf3", "residual", True),
}
ROWS = ["unquantized", "PEFT with bitsandbytes NF4", *BASES]


def build(row, training, device):
    ours, theirs, _ = METHODS["LoRA"]
    if row == ROWS[0]:
        return contenders.ours(MODEL, device, ours, quantized=False)
    if row == ROWS[1]:
        return contenders.with_peft(MODEL, device, theirs, True, contenders.training_dtype(device))
    name, start, is_calibrated = BASES[row]
    sample = [ids[0].tolist() for ids in training] if is_calibrated else None
    return load(MODEL, name, start, sample, device, dtype=torch.bfloat16)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--steps", type=int, default=200, help="each on one problem")
    parser.add_argument("--held-out", type=int, default=100, help="problems to measure on")
    parser.add_argument("--rows", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(machine(args.device))
    training, held_out = (
        problems(args.train, args.steps, args.device),
        problems(args.test, args.held_out, args.device),
    )
    table = []
    for row in args.rows:
        torch.manual_seed(args.seed)
        loss, _ = fit(build(row, training, args.device), METHODS["LoRA"][2], training, held_out, last_share=0)
        table.append([row, loss])
        print(f"{row}: {loss:.4f}", flush=True)
    print_table(["Base", "Held-out loss"], table)


if __name__ == "__main__":
    main()
