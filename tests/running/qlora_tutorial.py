"""A script as the QLoRA tutorials have them. It knows nothing of optlinear."""

import argparse
import json
import os

import bitsandbytes as bnb
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bits", type=int, default=4)
parser.add_argument("--deepspeed")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()
set_seed(0)

quantization = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
)
options = {"quantization_config": quantization, "device_map": "auto"} if args.bits == 4 else {}
model = AutoModelForCausalLM.from_pretrained(args.model, **options)
model.config.use_cache = False
model = prepare_model_for_kbit_training(model)
tokenizer = AutoTokenizer.from_pretrained(args.model)

kind = bnb.nn.Linear4bit if args.bits == 4 else torch.nn.Linear
names = {name.split(".")[-1] for name, module in model.named_modules() if isinstance(module, kind)}
lora = LoraConfig(r=4, lora_alpha=16, target_modules=sorted(names - {"lm_head"}), task_type="CAUSAL_LM")
model = get_peft_model(model, lora)
model.print_trainable_parameters()

texts = [" ".join(f"w{3 + (7 * row + 5 * word) % 90}" for word in range(9)) for row in range(16)]
data = Dataset.from_dict({"text": texts}).map(lambda row: tokenizer(row["text"]))
settings = TrainingArguments(
    "out",
    per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=3,
    learning_rate=1e-2,
    logging_steps=1,
    gradient_checkpointing=True,
    use_cpu=True,
    deepspeed=args.deepspeed,
    report_to="none",
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, settings, train_dataset=data, data_collator=collator)
trainer.train()
trainer.save_model("adapter")

ids = tokenizer(texts[:2], return_tensors="pt")
with torch.no_grad():
    logits = model.eval()(**ids).logits.float()
if "WORLD_SIZE" not in os.environ:
    model.merge_and_unload().save_pretrained("merged")
if trainer.is_world_process_zero():
    result = {"is_peft": isinstance(model, PeftModel), "ids": ids["input_ids"].tolist()}
    with open("result.json", "w") as file:
        json.dump(result | {"logits": logits.tolist(), "local_rank": args.local_rank}, file)
