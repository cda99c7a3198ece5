"""Fine-tune a quantized model with LoRA, save the adapter, load it back and generate.

python examples/finetune.py
python examples/finetune.py --data problems.csv --columns problem solution --steps 200
python examples/finetune.py --data openai/gsm8k --subset main
torchrun --nproc-per-node 2 examples/finetune.py --sharding auto --deepspeed examples/zero2.json
"""

import argparse
import gc
import os
import sys
from typing import Any

import datasets
import torch
from data_files import DEFAULT_DATA, DataError, as_chat, as_dataset, read_examples
from precision import best_precision
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from optlinear import (
    ActivationConfig,
    Init,
    LoRAConfig,
    QuantizationConfig,
    load_adapter,
    report,
    save_adapter,
)
from optlinear.errors import OptlinearError

MOST_HELD_OUT = 64
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' }}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# transformers 5.20 has only the older name, which later versions deprecate.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def sharding(text: str) -> int | str:
    return text if text == "auto" else positive(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="hub id or folder")
    add("--data", default=DEFAULT_DATA, help="a JSONL, JSON, CSV, text or Parquet file, a folder or a hub id")
    add("--subset", help="of a data set that has several")
    add("--split", help="of a data set: train by default, or such as train[:1000]")
    add("--columns", nargs="+", default=(), help="a chat or text column, or a prompt and a completion column")
    add("--encoding", help="of the data, if it is not Unicode")
    add("--plain-chats", action="store_true", help="write chats as plain text if the model has no template")
    add("--format", default="nf4", help="nf4, fp4, fp6, fp8, int8, fp12, or none for a dense base")
    add("--embedding-format", help="pack the embedding and the head too, or only shard them with dense")
    add("--steps", type=positive, default=40)
    add("--output", default="output", help="folder for the adapter")
    add("--rank", type=positive, default=16, help="of LoRA")
    add("--learning-rate", type=float, default=5e-4)
    add("--max-length", type=positive, default=512, help="tokens per example")
    add("--batch-size", type=positive, default=8, help="examples per step and process")
    add("--gradient-checkpointing", action="store_true")
    add("--offload-checkpoints", action="store_true", help="checkpoint, with the inputs in host memory")
    add("--offload-dir", help="checkpoint, with the inputs in a file in this folder")
    add("--sharding", type=sharding, default=1, help="processes that share one base, or auto for all")
    add("--deepspeed", help="DeepSpeed config file")
    return parser.parse_args(argv)


def say(*text: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(*text, flush=True)


def as_plain(example: dict[str, Any]) -> dict[str, str]:
    """Without a chat template, the system prompt and the prompt each get a line."""
    lines = [f"{example[name]}\n" for name in ("system", "prompt") if example.get(name)]
    return {"prompt": "".join(lines), "completion": example["completion"]}


def split_examples(
    examples: datasets.Dataset, tokenizer: Any, plain_chats: bool = False
) -> datasets.DatasetDict:
    """The examples in the form that this tokenizer needs, with a tenth held out."""
    if len(examples) < 2:
        raise DataError("The data holds one example, but one to train on and one to hold out are needed.")
    if any(isinstance(value, list) for value in examples[0].values()) and not tokenizer.chat_template:
        if not plain_chats:
            raise DataError(
                f"The data holds chats, but {tokenizer.name_or_path} has no chat template. Pass "
                "--plain-chats or an instruction-tuned --model, or see examples/chat_template.py."
            )
        if any(row.get("tools") for row in examples):
            raise DataError("--plain-chats cannot write tools. Pass a --model whose chat template can.")
        tokenizer.chat_template = PLAIN_TEMPLATE
    if "prompt" in examples.column_names:
        examples = as_dataset([(as_chat if tokenizer.chat_template else as_plain)(row) for row in examples])
    return examples.train_test_split(min(MOST_HELD_OUT, max(1, len(examples) // 10)), seed=0)


def opening_of(example: dict[str, Any], tokenizer: Any) -> Any:
    """The tokenized start of an example, for the model to continue."""
    if "text" in example:
        return tokenizer(" ".join(example["text"].split()[:8]), return_tensors="pt")
    prompt = example.get("prompt") or example["messages"][:-1] or example["messages"]
    if isinstance(prompt, str):
        return tokenizer(prompt, return_tensors="pt")
    return tokenizer.apply_chat_template(
        prompt, example.get("tools"), add_generation_prompt=True, return_tensors="pt"
    )


def load_model(args: argparse.Namespace, settings: SFTConfig, tokenizer: Any, data: datasets.Dataset) -> Any:
    torch.manual_seed(settings.seed)
    lora = LoRAConfig(lora_r=args.rank, lora_alpha=2 * args.rank, base_weight_sharding=args.sharding)
    quantization = None if args.format.lower() == "none" else QuantizationConfig(format=args.format)
    offloads = args.offload_checkpoints or args.offload_dir is not None
    with Init(
        lora,
        quantization,
        device=settings.device,
        tokenizer=tokenizer,
        train_dataset=data,
        embedding_format=args.embedding_format,
        activations=ActivationConfig(offload=True, offload_dir=args.offload_dir) if offloads else None,
    ):
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=best_precision().dtype)


def training_settings(args: argparse.Namespace) -> SFTConfig:
    precision = best_precision()
    return SFTConfig(
        output_dir=args.output,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        max_length=args.max_length,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        **{CHECKPOINTING: args.gradient_checkpointing},
        deepspeed=args.deepspeed,
        use_cpu=precision.use_cpu,
        bf16=precision.bf16,
        fp16=precision.fp16,
        # ZeRO 1 and 2 can evaluate only from inside `train`.
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=args.steps,
        save_strategy="no",
        report_to="none",
    )


def make_trainer(model: Any, settings: SFTConfig, tokenizer: Any, data: datasets.DatasetDict) -> SFTTrainer:
    return SFTTrainer(
        model, settings, train_dataset=data["train"], eval_dataset=data["test"], processing_class=tokenizer
    )


def train(args: argparse.Namespace, trainer: SFTTrainer, model: Any) -> None:
    if not (len(trainer.train_dataset) and len(trainer.eval_dataset)):
        raise DataError(f"No reply begins within --max-length {args.max_length} tokens. Raise it.")
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    say(f"Held-out loss: {losses[0]:.4f} before, {losses[-1]:.4f} after {args.steps} steps")
    save_adapter(model, args.output)
    say(f"Saved the adapter to {args.output}")


def reload(args: argparse.Namespace, settings: SFTConfig, tokenizer: Any, data: datasets.DatasetDict) -> Any:
    """The saved folder records its base, the format and the dtype, so `Init` needs no config."""
    with Init(device=settings.device):
        model = AutoModelForCausalLM.from_pretrained(args.output)
    loss = make_trainer(model, settings, tokenizer, data).evaluate()["eval_loss"]
    say(f"Held-out loss of the reloaded model: {loss:.4f}")
    return model


def generate(model: Any, tokenizer: Any, example: dict[str, Any]) -> None:
    inputs = opening_of(example, tokenizer).to(model.device)
    length = inputs["input_ids"].shape[1]
    output = model.eval().generate(
        **inputs, max_length=length + 64, do_sample=False, use_cache=True, pad_token_id=tokenizer.pad_token_id
    )
    say("Prompt:", tokenizer.decode(output[0, :length], skip_special_tokens=True).strip())
    say("Reloaded model:", tokenizer.decode(output[0, length:], skip_special_tokens=True).strip())


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    datasets.disable_progress_bars()
    examples = read_examples(args.data, args.columns, args.encoding, args.subset, args.split)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    data, settings = split_examples(examples, tokenizer, args.plain_chats), training_settings(args)
    model = load_model(args, settings, tokenizer, data["train"])
    say(report(model))
    train(args, make_trainer(model, settings, tokenizer, data), model)
    if settings.world_size == 1 and args.deepspeed is None:
        del model
        gc.collect()
        model = reload(args, settings, tokenizer, data)
    else:
        # A base that needs several processes takes long to read, so the one in memory stays.
        load_adapter(model, args.output)
    generate(model, tokenizer, data["test"][0])
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (DataError, OptlinearError) as error:
        sys.exit(f"error: {error}")
