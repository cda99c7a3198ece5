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
from data_files import DEFAULT_DATA, as_chat, read_examples
from precision import best_precision
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer

from optlinear import Init, LoRAConfig

HELD_OUT = 20
REPLY_TOKENS = 32
# transformers 5.20 has only the older name, which later versions deprecate.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
)


def train(args: argparse.Namespace, chats: datasets.Dataset, fixes: bool) -> tuple[Any, Any]:
    precision = best_precision()
    tokenizer = AutoTokenizer.from_pretrained(args.template_from)
    torch.manual_seed(0)
    with Init(LoRAConfig(lora_r=16, lora_alpha=32), tokenizer=tokenizer if fixes else None):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=precision.dtype)
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_steps=args.steps,
            learning_rate=1e-3,
            per_device_train_batch_size=4,
            **{CHECKPOINTING: False},
            use_cpu=precision.use_cpu,
            bf16=precision.bf16,
            fp16=precision.fp16,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model.eval(), tokenizer


def replies(model: Any, tokenizer: Any, prompts: list[Any], sample: bool) -> torch.Tensor:
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    torch.manual_seed(0)
    output = model.generate(
        **inputs.to(model.device),
        max_length=length + REPLY_TOKENS,
        do_sample=sample,
        eos_token_id=tokenizer.eos_token_id,
        use_cache=True,
    )
    return output[:, length:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the base model")
    parser.add_argument(
        "--template-from",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model with the same vocabulary, whose tokenizer has the template and ends turns with its eos",
    )
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)
    datasets.disable_progress_bars()
    data = read_examples(DEFAULT_DATA).map(as_chat).train_test_split(HELD_OUT, seed=0)
    prompts = list(data["test"]["prompt"])

    for fixes in (False, True):
        model, tokenizer = train(args, data["train"], fixes)
        print("With the fixes:" if fixes else "Without the fixes:")
        for sample in (False, True):
            ids = replies(model, tokenizer, prompts, sample)
            stopped = int((ids == tokenizer.eos_token_id).any(1).sum())
            first = "".join(tokenizer.decode(ids[0]).partition(tokenizer.eos_token)[:2])
            print(f"  {'sampled' if sample else 'greedy'}: {stopped} of {HELD_OUT} replies stop; {first!r}")


if __name__ == "__main__":
    main()
