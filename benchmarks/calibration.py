"""What calibration gains and costs: KL from the fp32 model beside bitsandbytes NF4, time and memory.

    python -m benchmarks.calibration --text wikitext2.txt --other gsm8k-test.jsonl

It calibrates on the end of the text, and measures on its start and on the other file's problems.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import optlinear
from benchmarks.common import Growth, in_own_process, llama, machine, print_table, read_rows, seconds
from benchmarks.quality import log_probabilities, mean_kl, quantize, through_bitsandbytes

WINDOW = 512


def text_ids(model, text):
    return torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)


def load(model, name, init="zero", calibration=None, device="cpu", **options):
    adapter, quant = optlinear.LoRAConfig(16, 32, init=init), optlinear.QuantizationConfig(format=name)
    with optlinear.Init(adapter, quant, calibration=calibration, device=device):
        return AutoModelForCausalLM.from_pretrained(model, **options)


@torch.no_grad()
def quality(args):
    ids = text_ids(args.model, args.text.read_text(encoding="utf-8-sig"))
    if len(ids) < args.tokens + args.held_out:
        raise SystemExit(f"{args.text} gives {len(ids)} tokens. Lower --tokens or --held-out.")
    rows = read_rows(args.other, args.held_out // 32)
    other = text_ids(args.model, "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows))
    texts = [own[: args.held_out].to(args.device).split(WINDOW) for own in (ids, other)]
    sample = optlinear.CalibrationConfig(
        ids[-args.tokens :], max_tokens=args.tokens, seq_len=WINDOW, max_columns=args.max_columns
    )
    exact = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    targets = [[log_probabilities(exact, window) for window in windows] for windows in texts]

    def kl(model):
        return [mean_kl(model, *pair) for pair in zip(texts, targets, strict=True)]

    head = exact.get_output_embeddings()
    layers = [m for m in exact.modules() if isinstance(m, nn.Linear) and m is not head]
    quantize({m: m.weight.clone() for m in layers}, through_bitsandbytes)
    peer = kl(exact)
    print(f"bitsandbytes NF4: KL {peer[0]:.3f} on the text, {peer[1]:.3f} on the other")
    table, made = [], []

    def add(name, took):
        table.append(
            [name, *(f"{own / its:.3f}" for own, its in zip(kl(made[-1].float()), peer, strict=True)), took]
        )

    for name in args.formats:
        if not args.only_calibrated:
            add(name, seconds(lambda name=name: made.append(load(args.model, name, device=args.device))))
        took = seconds(lambda name=name: made.append(load(args.model, name, "residual", sample, args.device)))
        # The base does not depend on the adapter's start.
        with optlinear.adapters_disabled(made[-1]):
            add(f"{name}, calibrated", took)
        add(f"{name}, calibrated, residual start", took)
        made.clear()
    print_table(["Base", "KL / bitsandbytes', same kind", "Other kind", "Load, s"], table)


def cost(depth, tokens, device):
    folder = llama(f"calibration-{depth}", num_hidden_layers=depth, hidden_size=1024, intermediate_size=4096)
    ids = torch.randint(32000, (tokens // WINDOW, WINDOW), generator=torch.Generator().manual_seed(0))
    load(
        llama("calibration-tiny", num_hidden_layers=1, hidden_size=64, intermediate_size=64),
        "nf4",
        "zero",
        ids[:1],
        device,
    )
    plan = optlinear.plan(
        folder, optlinear.LoRAConfig(16), optlinear.QuantizationConfig(format="nf4"), calibration=ids
    )
    growth = Growth(device)
    took = seconds(lambda: load(folder, "nf4", "zero", ids, device))
    resident = plan.resident_bytes / 1e6
    return [depth, tokens, took, growth.peak_mb() - resident, plan.calibration_bytes / 1e6 - resident]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--other", type=Path, help='lines with a "question" and an "answer"')
    parser.add_argument(
        "--cost", action="store_true", help="measure time and memory by depth and tokens instead"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--formats", nargs="+", default=["nf4", "nf3"])
    parser.add_argument("--only-calibrated", action="store_true")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on")
    parser.add_argument("--held-out", type=int, default=4096, help="tokens of each kind to measure on")
    parser.add_argument("--max-columns", type=int, default=8192)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(machine(args.device))
    if args.cost:
        runs = [{"depth": depth, "tokens": tokens} for depth, tokens in ((2, 8192), (8, 8192), (2, 32768))]
        rows = [in_own_process("benchmarks.calibration", "cost", device=args.device, **run) for run in runs]
        print_table(["Blocks", "Tokens", "Load, s", "Peak beyond the model, MB", "Planned"], rows)
    elif args.text is None or args.other is None:
        parser.error("give --text and --other, or --cost")
    else:
        quality(args)


if __name__ == "__main__":
    main()
