"""Held-out loss and step time on GSM8K with SmolLM2-135M: LoRA and PVeRA, bf16 and NF4, beside PEFT's.

python -m benchmarks.finetune --train gsm8k-train.jsonl --test gsm8k-test.jsonl [--text wikitext2.txt]
"""

import argparse
import statistics
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import contenders
from benchmarks.common import PROJECTIONS, in_own_process, machine, print_table, read_rows, seconds
from optlinear import LoRAConfig, PVeRAConfig

MODEL = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT = 12
# Our config, PEFT's, and the learning rate.
METHODS = {
    "LoRA": (LoRAConfig(16, 32), peft.LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS), 5e-4),
    "PVeRA": (PVeRAConfig(r=64), peft.PveraConfig(r=64, target_modules=PROJECTIONS), 5e-3),
    "LoRA, LoftQ start": (LoRAConfig(16, 32, init="loftq"), None, 5e-4),
}


def problems(path, count, device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = read_rows(path, count)
    return [
        torch.tensor([tokenizer(f"{r['question']}\n{r['answer']}").input_ids], device=device) for r in rows
    ]


def train(method, quantized, ours, train_file, test_file, steps, device):
    torch.manual_seed(0)
    own, theirs, rate = METHODS[method]
    if ours:
        model = contenders.ours(MODEL, device, own, quantized)
    else:
        model = contenders.with_peft(MODEL, device, theirs, quantized, contenders.training_dtype(device))
    return fit(model, rate, problems(train_file, steps, device), problems(test_file, HELD_OUT, device))


def fit(model, rate, training, held_out, last_share=1.0):
    """The held-out loss and the median step time. The rate falls in a line to `last_share` of itself."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, last_share, len(training))

    def step(ids):
        model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    times = [seconds(lambda ids=ids: step(ids)) for ids in training]
    with torch.no_grad():
        losses = [model.eval()(input_ids=ids, labels=ids).loss.item() for ids in held_out]
    return statistics.mean(losses), statistics.median(times)


@torch.no_grad()
def starting_kl(text_file, device):
    """From the fp32 model, over 4,096 tokens in windows of 512, with the zero start and with LoftQ's."""
    ids = AutoTokenizer.from_pretrained(MODEL)(
        Path(text_file).read_text("utf-8-sig")[:30000], return_tensors="pt"
    ).input_ids
    exact = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    models = [contenders.ours(MODEL, device, METHODS[m][0]).float() for m in ("LoRA", "LoRA, LoftQ start")]
    totals = torch.zeros(2)
    for window in ids[:, :4096].to(device).split(512, dim=1):
        target = exact(window).logits.log_softmax(-1)
        for index, model in enumerate(models):
            totals[index] += (
                target.exp() * (target - model(window).logits.log_softmax(-1))
            ).sum().item() / 4096
    return totals.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--text", help="plain text on which to measure the LoftQ start's KL")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    shared = {"train_file": args.train, "test_file": args.test, "steps": args.steps, "device": args.device}
    rows = []
    for method, (_, theirs, _) in METHODS.items():
        for quantized in (False, True) if theirs else (True,):
            row = [method, "NF4" if quantized else "bf16"]
            for ours in (True, False) if theirs else (True,):
                try:
                    row += in_own_process(
                        "benchmarks.finetune",
                        "train",
                        method=method,
                        quantized=quantized,
                        ours=ours,
                        **shared,
                    )
                except RuntimeError as error:
                    row += [f"fails: {str(error).splitlines()[-1]}", ""]
            rows.append(row + [""] * (6 - len(row)))
    print(machine(args.device), f"PEFT trains in {contenders.training_dtype(args.device)}", sep="\n")
    print_table(["Method", "Base", "Held-out loss", "Step, s", "PEFT's loss", "PEFT's step, s"], rows)
    if args.text:
        print(
            "\nKL at the start: {:.3f} with B zero, {:.3f} with LoftQ".format(
                *starting_kl(args.text, args.device)
            )
        )


if __name__ == "__main__":
    main()
