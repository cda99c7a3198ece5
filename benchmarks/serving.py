"""From a fine-tune to a server: how much of it each kind of export keeps.

    python -m benchmarks.serving --train gsm8k-train.jsonl --test gsm8k-test.jsonl

Each line of the data has a "question" and an "answer". llama.cpp runs the GGUF exports, so its programs must
be on the PATH. transformers runs the others.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import optlinear
from benchmarks.common import machine, print_table, read_rows
from optlinear import kernels
from optlinear.layers.sites import packed_sites
from tests.exporting import llama_cpp

TARGETS = {"iq4_nl": "gguf", "int4": "compressed-tensors", "nf4": "bitsandbytes"}
CALIBRATION_SAMPLES = 64


def conversations(path, count, tokenizer, spelled_out=False):
    """Each one's question, its text, its tokens and where the answer begins.

    Args:
        spelled_out: Read the template's markers as plain text, as `llama-results` does, and drop the last.
    """
    for row in read_rows(path, count):
        question, answer = (
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        )
        prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
        text = tokenizer.apply_chat_template([question, answer], tokenize=False).rstrip()
        text = text.removesuffix(tokenizer.eos_token) if spelled_out else text
        ids, asked = tokenizer([text, prompt], split_special_tokens=spelled_out).input_ids
        yield row["question"], text, torch.tensor(ids), len(asked)


def train(model, samples, rate):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(samples))
    for _, _, ids, start in samples:
        labels = ids.masked_fill(torch.arange(len(ids)) < start, -100)
        model.train()(input_ids=ids[None], labels=labels[None]).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def predictions(samples, logits_of):
    """The log probabilities for the tokens of all the answers."""
    return torch.cat(
        [logits_of(text, ids)[start - 1 : -1].float().log_softmax(-1) for _, text, ids, start in samples]
    )


def from_llama_cpp(folder):
    def logits_of(text, ids):
        theirs, logits = llama_cpp.ids_and_logits(folder, text)
        assert torch.equal(theirs, ids), "llama.cpp split the text differently."
        return logits

    return logits_of


def from_model(model):
    return lambda _, ids: model.eval()(input_ids=ids[None]).logits[0]


def exported(model, folder, fmt, merge_format):
    """The size of an export in MB, and a function that gives its logits."""
    with contextlib.redirect_stdout(io.StringIO()):
        options = {"merge": merge_format is not None, "merge_format": merge_format}
        optlinear.export(model, folder, target=TARGETS[fmt], overwrite=True, **options)
    files = [file for kind in ("*.gguf", "*.safetensors") for file in folder.glob(kind)]
    size = f"{sum(file.stat().st_size for file in files) / 1e6:.0f}"
    if TARGETS[fmt] == "gguf":
        return size, from_llama_cpp(folder)
    # Most CPUs multiply bf16 very slowly, so the target's own library decodes the weights to fp32.
    served = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float32)
    return size, from_model(served.dequantize().float() if TARGETS[fmt] == "bitsandbytes" else served)


def rounded_to_nearest(model, name, from_originals):
    """As `exported`, for a 4-bit merge in a way that `export` does not take."""
    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for site in packed_sites(model):
        weight, adapter, fmt = dense.get_parameter(site.key), site.adapters["default"], site.base.format
        merged = adapter.row_update(()).apply(weight if from_originals else site.base.dense().float(), 0)
        if from_originals and adapter.repair() is not None:
            merged = adapter.repair().revert(merged, 0)
        weight.copy_(kernels.decode(kernels.encode(merged, fmt), fmt, merged.shape[1], torch.float32))
    return "", from_model(dense)


@torch.no_grad()
def compare(model, samples, folder, args):
    answers = torch.cat([ids[start:] for _, _, ids, start in samples])
    live = predictions(samples, from_model(model))
    with optlinear.adapters_disabled(model):
        before = F.nll_loss(predictions(samples, from_model(model)), answers).item()
    after = F.nll_loss(live, answers).item()
    print(f"Loss on {len(answers)} held-out tokens: {before:.3f} before the fine-tune, {after:.3f} after")
    fmt = args.format
    ways = {
        "apart": ("Base and adapter", lambda: exported(model, folder, fmt, None)),
        "8": ("Merged, 8 bits", lambda: exported(model, folder, fmt, "int8")),
        "4": ("Merged, 4 bits", lambda: exported(model, folder, fmt, fmt)),
        "gguf": ("Merged into iq4_nl", lambda: exported(model, folder, "iq4_nl", "iq4_nl")),
        "originals": ("Not taken: original weights", lambda: rounded_to_nearest(model, args.model, True)),
        "nearest": ("Not taken: nearest code", lambda: rounded_to_nearest(model, args.model, False)),
    }
    rows = []
    for title, make in (ways[name] for name in args.ways):
        size, logits_of = make()
        served = predictions(samples, logits_of)
        kl = F.kl_div(served, live, reduction="batchmean", log_target=True).item()
        kept = (before - F.nll_loss(served, answers).item()) / (before - after)
        rows.append([title, size, f"{kl:.4f}", f"{kept:.1%}"])
    print_table([f"{fmt} to {TARGETS[fmt]}", "MB", "KL from the live model", "Gain kept"], rows)


def fine_tuned(args, tokenizer):
    if args.adapter is not None and args.adapter.exists():
        with optlinear.Init(device="cpu"):
            return AutoModelForCausalLM.from_pretrained(args.adapter)
    torch.manual_seed(0)
    samples = list(conversations(args.train, args.steps, tokenizer))
    calibration = [ids for _, _, ids, _ in samples[:CALIBRATION_SAMPLES]] if args.calibrate else None
    lora, quant = (
        optlinear.LoRAConfig(16, 32, init=args.init),
        optlinear.QuantizationConfig(format=args.format),
    )
    with optlinear.Init(lora, quant, device="cpu", calibration=calibration):
        model = AutoModelForCausalLM.from_pretrained(args.model)
    train(model, samples, args.learning_rate)
    if args.adapter is not None:
        model.save_pretrained(args.adapter)
    return model


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="iq4_nl", choices=TARGETS, help="it also chooses the target")
    parser.add_argument("--calibrate", action="store_true", help="calibrate the base on the training data")
    parser.add_argument("--init", default="zero", choices=("zero", "loftq", "residual"))
    parser.add_argument("--steps", type=int, default=150, help="each on one conversation")
    parser.add_argument("--held-out", type=int, default=24, help="conversations to measure on")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--adapter", type=Path, help="a folder for the adapter; one that exists is measured")
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=("apart", "8", "4", "gguf", "originals", "nearest"),
        default=("8", "4", "originals", "nearest"),
        help="apart needs iq4_nl; gguf merges any format into iq4_nl",
    )
    args = parser.parse_args()
    if "apart" in args.ways and TARGETS[args.format] != "gguf":
        parser.error("--ways apart is measured in llama.cpp, so it needs --format iq4_nl.")
    print(machine())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = fine_tuned(args, tokenizer)
    held_out = list(conversations(args.test, args.held_out, tokenizer, spelled_out=True))
    with tempfile.TemporaryDirectory() as folder:
        compare(model, held_out, Path(folder), args)


if __name__ == "__main__":
    main()
