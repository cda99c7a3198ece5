"""Teach a base model its Instruct sibling's chat template, without and with the token fixes.

The base never trained `<|im_start|>` and `<|im_end|>`: their rows are nearly the same as those of eleven
other unused tokens, so LoRA alone cannot make the end of a reply likely. `Init(tokenizer=...)` resets
the two rows and trains them.

    python examples/chat_template.py
"""

import argparse
import tempfile
from typing import Any

import datasets
import torch
from finetune import parse_arguments, training_settings
from model_rows import load_rows
from precision import best_precision
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import SFTTrainer

from optlinear import Init, LoRAConfig

HELD_OUT = 20
REPLY_TOKENS = 32


def train(args: argparse.Namespace, fixes: bool) -> tuple[Any, Any, datasets.Dataset]:
    tokenizer, chats, held_out = load_rows(parse_arguments(["--model", args.template_from]), HELD_OUT)
    torch.manual_seed(0)
    with Init(LoRAConfig(lora_r=16, lora_alpha=32), tokenizer=tokenizer if fixes else None):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=best_precision().dtype)
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": args.steps, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
        settings = training_settings(folder, checkpointing=False, disable_tqdm=True, **options)
        trainer = SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model.eval(), tokenizer, held_out


def replies(model: Any, tokenizer: Any, prompts: list[Any], sample: bool) -> torch.Tensor:
    tokenizer.padding_side = "left"
    texts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(model.device)
    length = inputs["input_ids"].shape[1]
    torch.manual_seed(0)
    ends = {"max_length": length + REPLY_TOKENS, "eos_token_id": tokenizer.eos_token_id}
    return model.generate(**inputs, **ends, do_sample=sample, use_cache=True)[:, length:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the base model")
    sibling = "a model with the same vocabulary, whose tokenizer has the template and ends turns with its eos"
    parser.add_argument("--template-from", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=sibling)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)
    datasets.disable_progress_bars()
    for fixes in (False, True):
        model, tokenizer, held_out = train(args, fixes)
        print("With the fixes:" if fixes else "Without the fixes:")
        for sample in (False, True):
            ids = replies(model, tokenizer, list(held_out["prompt"]), sample)
            stopped = int((ids == tokenizer.eos_token_id).any(1).sum())
            first = "".join(tokenizer.decode(ids[0]).partition(tokenizer.eos_token)[:2])
            print(f"  {'sampled' if sample else 'greedy'}: {stopped} of {HELD_OUT} replies stop; {first!r}")


if __name__ == "__main__":
    main()
