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
from pathlib import Path
from typing import Any

import datasets
import torch
from data_layouts import DataError
from model_rows import load_rows
from precision import best_precision
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import optlinear
from optlinear import ActivationConfig, Init, LoRAConfig, QuantizationConfig
from optlinear.errors import OptlinearError

DEFAULT_DATA = Path(__file__).parent / "data" / "questions.jsonl"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="hub id or folder")
    add("--data", default=DEFAULT_DATA, help="a JSONL, JSON, CSV, text or Parquet file, a folder or a hub id")
    add("--subset", help="of a data set that has several")
    add("--split", help="of a data set: train by default, or such as train[:1000]")
    add("--columns", nargs="+", default=(), help="a chat or text column, or a prompt and a completion column")
    add("--ignore", nargs="+", default=(), help="columns, or keys of turns, to do without")
    add("--encoding", help="of the data, if it is not UTF-8")
    add("--skip-unfit", action="store_true", help="leave out what is too long or does not suit the template")
    add("--plain-chats", action="store_true", help="write chats as plain text if the model has no template")
    add("--format", default="nf4", help="nf4, fp4, fp6, fp8, int8, fp12, or none for a dense base")
    add("--embedding-format", help="pack the embedding and the head too, or only shard them with dense")
    add("--steps", type=positive, default=40)
    add("--output", default="output", help="folder for the adapter")
    add("--rank", type=positive, default=16, help="of LoRA")
    add("--learning-rate", type=float, default=5e-4)
    add("--max-length", type=positive, default=1024, help="tokens per example; plain text is cut to it")
    add("--batch-size", type=positive, default=8, help="examples per step and process")
    add("--gradient-checkpointing", action="store_true")
    add("--offload-checkpoints", action="store_true", help="checkpoint, with the inputs in host memory")
    add("--offload-dir", help="checkpoint, with the inputs in a file in this folder")
    add("--sharding", default="1", help="processes that share one base, or auto for all")
    add("--deepspeed", help="DeepSpeed config file")
    return parser.parse_args(argv)


def say(*text: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(*text, flush=True)


def load_model(args: argparse.Namespace, settings: SFTConfig, tokenizer: Any, data: datasets.Dataset) -> Any:
    torch.manual_seed(settings.seed)
    sharding = int(args.sharding) if args.sharding.isdecimal() else args.sharding
    lora = LoRAConfig(lora_r=args.rank, lora_alpha=2 * args.rank, base_weight_sharding=sharding)
    quantization = None if args.format.lower() == "none" else QuantizationConfig(format=args.format)
    offloads = args.offload_checkpoints or args.offload_dir is not None
    activations = ActivationConfig(offload=True, offload_dir=args.offload_dir) if offloads else None
    memory = {"embedding_format": args.embedding_format, "activations": activations}
    with Init(lora, quantization, tokenizer=tokenizer, train_dataset=data, device=settings.device, **memory):
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=best_precision().dtype)


def training_settings(output: str, checkpointing: bool, **options: Any) -> SFTConfig:
    _, use_cpu, bf16, fp16 = best_precision()
    # transformers 5.20 has only the older name, which later versions deprecate.
    is_renamed = hasattr(SFTConfig, "activation_checkpointing")
    options["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = checkpointing
    return SFTConfig(output, use_cpu=use_cpu, bf16=bf16, fp16=fp16, save_strategy="no", **options)


def train(trainer: SFTTrainer) -> None:
    batch = trainer.data_collator([trainer.train_dataset[0]])
    whole = trainer.processing_class.decode(batch["input_ids"][0])
    prompt = trainer.processing_class.decode(batch["input_ids"][batch["labels"] == -100])
    say(f"One of {len(trainer.train_dataset)} rows as the model sees it, with the trained part in « »:")
    say(f"{prompt}«{whole[len(prompt) :]}»")
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    say(f"Held-out loss: {losses[0]:.4f} before, {losses[-1]:.4f} after {trainer.args.max_steps} steps")


def generate(model: Any, tokenizer: Any, row: dict[str, Any]) -> None:
    if "chat_template_kwargs" in row:
        chat, options = row.get("prompt") or row["messages"][:-1], row["chat_template_kwargs"]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]
    else:
        ids = tokenizer.encode(row.get("prompt") or " ".join(row["text"].split()[:8]))
    inputs = torch.tensor([ids], device=model.device)
    padding = {"attention_mask": torch.ones_like(inputs), "pad_token_id": tokenizer.pad_token_id}
    output = model.generate(inputs, max_length=len(ids) + 64, do_sample=False, use_cache=True, **padding)
    say("Prompt:", tokenizer.decode(ids, skip_special_tokens=True).strip())
    say("Reloaded model:", tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True).strip())


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    datasets.disable_progress_bars()
    tokenizer, rows, held_out = load_rows(args)
    settings = training_settings(
        args.output,
        args.gradient_checkpointing,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        max_length=args.max_length,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        deepspeed=args.deepspeed,
        # ZeRO 1 and 2 can evaluate only from inside `train`.
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=args.steps,
    )
    inputs = {"train_dataset": rows, "eval_dataset": held_out, "processing_class": tokenizer}
    model = load_model(args, settings, tokenizer, rows)
    say(optlinear.report(model))
    train(SFTTrainer(model, settings, **inputs))
    optlinear.save_adapter(model, args.output)
    say(f"Saved the adapter to {args.output}")
    if settings.world_size == 1 and args.deepspeed is None:
        del model
        gc.collect()
        # The saved folder records its base, the format and the dtype, so `Init` needs no config.
        with Init(device=settings.device):
            model = AutoModelForCausalLM.from_pretrained(args.output)
        loss = SFTTrainer(model, settings, **inputs).evaluate()["eval_loss"]
        say(f"Held-out loss of the reloaded model: {loss:.4f}")
    else:
        # A base that needs several processes takes long to read, so the one in memory stays.
        optlinear.load_adapter(model, args.output)
    generate(model.eval(), tokenizer, held_out[0])
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A console may lack some of the data's letters.
    try:
        main()
    except (DataError, OptlinearError) as error:
        sys.exit(f"error: {error}")
