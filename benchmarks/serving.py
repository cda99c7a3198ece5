"""From a fine-tune to llama.cpp: how much of it each kind of export keeps.

    python -m benchmarks.serving --train gsm8k-train.jsonl --test gsm8k-test.jsonl

Each line of the data has a "question" and an "answer". llama.cpp's programs must be on the PATH.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import optlinear
from benchmarks.common import machine, print_table
from tests.serving import llama_cpp

LONGEST = 256


def conversations(path, count, tokenizer, spelled_out=False):
    """Each one's question, its text, its tokens and where the answer begins.

    Args:
        spelled_out: Read the template's markers as plain text, as `llama-results` does, and drop the last.
    """
    for line in path.read_text(encoding="utf-8-sig").splitlines()[:count]:
        row = json.loads(line)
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


def stops(model, tokenizer, question):
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    return model.generate(**asked, max_new_tokens=LONGEST, do_sample=False)[0, -1] == tokenizer.eos_token_id


@torch.no_grad()
def compare(model, tokenizer, samples, folder, fmt):
    def from_model(model):
        return lambda _, ids: model.eval()(input_ids=ids[None]).logits[0]

    answers, live = (
        torch.cat([ids[start:] for _, _, ids, start in samples]),
        predictions(samples, from_model(model)),
    )
    with optlinear.adapters_disabled(model):
        before = F.nll_loss(predictions(samples, from_model(model)), answers).item()
    after, rows = F.nll_loss(live, answers).item(), []
    print(f"Loss on {len(answers)} held-out tokens: {before:.3f} before the fine-tune, {after:.3f} after")
    print(
        f"The live model stops by itself in {sum(stops(model, tokenizer, q) for q, *_ in samples[:3])} of 3"
    )
    for name, options in (
        ("Base and adapter", {}),
        ("Merged, 8 bits", {"merge": True}),
        ("Merged, 4 bits", {"merge": True, "merge_format": fmt}),
    ):
        out = optlinear.export(model, folder, target="gguf", overwrite=True, **options)
        served = predictions(samples, from_llama_cpp(out))
        kl = F.kl_div(served, live, reduction="batchmean", log_target=True).item()
        kept = (before - F.nll_loss(served, answers).item()) / (before - after)
        stopped = sum(
            "[end of text]" in llama_cpp.reply(out, question, LONGEST) for question, *_ in samples[:3]
        )
        size = sum(file.stat().st_size for file in out.glob("*.gguf")) / 1e6
        rows.append([name, f"{size:.0f}", f"{kl:.4f}", f"{kept:.0%}", f"{stopped} of 3"])
    print_table(["In llama.cpp", "MB", "KL from the live model", "Gain kept", "Stops by itself"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="iq4_nl", choices=("iq4_nl", "int4"))
    parser.add_argument("--steps", type=int, default=150, help="each on one conversation")
    parser.add_argument("--held-out", type=int, default=12, help="conversations to measure on")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    args = parser.parse_args()
    print(machine())
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with optlinear.Init(
        optlinear.LoRAConfig(16, 32), optlinear.QuantizationConfig(format=args.format), device="cpu"
    ):
        model = AutoModelForCausalLM.from_pretrained(args.model)
    train(model, list(conversations(args.train, args.steps, tokenizer)), args.learning_rate)
    if args.save is not None:
        model.save_pretrained(args.save)
    held_out = list(conversations(args.test, args.held_out, tokenizer, spelled_out=True))
    with tempfile.TemporaryDirectory() as folder:
        compare(model, tokenizer, held_out, Path(folder), args.format)


if __name__ == "__main__":
    main()
