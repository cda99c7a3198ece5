"""What a fine-tune reaches on GGUF's mixes beside NF4: held-out GSM8K loss with SmolLM2-135M.

    python -m benchmarks.gguf_finetune --train gsm8k-train.jsonl --test gsm8k-test.jsonl --text wikitext2.txt

The mixes need widths that are multiples of 256, so the model is widened with zeros, which changes no result.
They are made as published ones are: by llama.cpp's programs, with an importance matrix from plain text.
"""

import argparse
import contextlib
import io
import subprocess

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import optlinear
from benchmarks.common import CACHE, machine, print_table
from benchmarks.finetune import HELD_OUT, METHODS, MODEL, fit, problems
from benchmarks.gguf_speed import quantize, unquantized_file
from optlinear import Init, QuantizationConfig

FOLDER = CACHE / "smollm2-wide"
ROWS = ["NF4", "Q4_K_M", "Q3_K_M", "Q2_K"]


def save_widened():
    narrow = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    share = narrow.config.hidden_size / 768
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    config = AutoConfig.from_pretrained(MODEL, **sizes, rms_norm_eps=narrow.config.rms_norm_eps * share)
    wide = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, target in wide.state_dict().items():
        values = narrow.state_dict()[key] * (share**0.5 if target.dim() == 1 else 1)
        padding = [
            side
            for dim in reversed(range(values.dim()))
            for side in (0, target.shape[dim] - values.shape[dim])
        ]
        target.copy_(F.pad(values, padding))
    wide.save_pretrained(FOLDER)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)


def mix_file(mix, text):
    unquantized, matrix, file = FOLDER / "gguf/base.gguf", FOLDER / "imatrix.gguf", FOLDER / f"{mix}.gguf"
    if not matrix.exists():
        unquantized_file(FOLDER, unquantized.parent)
        options = ["-m", unquantized, "-f", text, "--chunks", "4", "--no-ppl", "-o", matrix]
        subprocess.run(["llama-imatrix", *options], check=True, capture_output=True)
    return file if file.exists() else quantize(unquantized, file, mix, "--imatrix", matrix)


def load(path, quant=None):
    torch.manual_seed(0)
    with Init(METHODS["LoRA"][0], quant, device="cpu"):
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)


def loss(model, held_out):
    """In training mode, whose loss is the quicker. There is no dropout."""
    return sum(model.train()(input_ids=ids, labels=ids).loss.item() for ids in held_out) / len(held_out)


def merged_loss(model, held_out):
    with contextlib.redirect_stdout(io.StringIO()):
        options = {"merge": True, "merge_format": "q4_k_m", "overwrite": True}
        folder = optlinear.export(model, CACHE / "smollm2-merged", target="gguf", **options)
    return loss(load(folder / "model.gguf"), held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--train", "--test", "--text"):
        parser.add_argument(name, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", nargs="+", default=ROWS)
    args = parser.parse_args()
    if not (FOLDER / "tokenizer.json").exists():
        save_widened()
    training, held_out = problems(args.train, args.steps, "cpu"), problems(args.test, HELD_OUT, "cpu")
    rows = []
    for row in args.rows:
        quant = QuantizationConfig(format="nf4") if row == "NF4" else None
        model = load(FOLDER if quant else mix_file(row, args.text), quant)
        before = loss(model, held_out)
        fit(model, METHODS["LoRA"][2], training, held_out[:1], last_share=0.1)
        after = loss(model, held_out)
        rows.append([row, before, after, merged_loss(model, held_out) if row in ROWS[:2] else ""])
        print(*rows[-1], flush=True)
    print(machine())
    print_table(["Base", "Loss before", "After", "Merged into Q4_K_M"], rows)


if __name__ == "__main__":
    main()
